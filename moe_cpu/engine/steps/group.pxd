from moe_cpu.engine.batches cimport MAX_EXPERT_SETS, ExpertSet
from moe_cpu.engine.plan cimport Plan, Run

# What later steps need to know of a group step. It lies in the plan.
ctypedef struct Grouping:
    int batches  # the buffer that holds the Batches
    int set_count
    ExpertSet sets[MAX_EXPERT_SETS]

# Sorts the slots of each set by expert. The stats count the first set's experts. NULL if the plan
# is full, which the functions that take the result accept.
cdef const Grouping* add_group(Plan* plan, const ExpertSet* sets, int count) noexcept nogil
# That a window of this size can have.
cdef size_t most_batches(const Grouping* step, const Run* run) noexcept nogil
