from moe_cpu.engine.batches cimport DOWN_PART, ExpertSet
from moe_cpu.engine.plan cimport Matrix, Plan
from moe_cpu.engine.products cimport prepared_words
from moe_cpu.engine.steps.group cimport Grouping

# Multiplies each batch by its gate and up, and leaves the activation's result in the batch.
cdef void add_gate_up(Plan* plan, const Grouping* grouping) noexcept nogil


cdef inline size_t activation_words(const ExpertSet* experts) noexcept nogil:
    """Of one slot."""
    cdef const Matrix* down = &experts.matrices[<int>DOWN_PART]
    return prepared_words(down, down.width)
