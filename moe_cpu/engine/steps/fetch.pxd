from moe_cpu.engine.batches cimport Batches, Part
from moe_cpu.engine.plan cimport Plan, Run
from moe_cpu.engine.steps.group cimport Grouping

# Starts reading the grouped experts that are not in RAM, if they lie in a file that an Attachment
# describes. `x` holds one row of floats for each token, which the layer's router saw, or is
# NO_BUFFER. Every later step that reads the experts' weights must get its batches from `next_wave`.
cdef void add_fetch(Plan* plan, const Grouping* grouping, int x) noexcept nogil

# For a step's `begin`, first with UP_PART and then with DOWN_PART. Sets `batches.wave` to batches
# whose weights are in RAM, waiting if there are none, and has the step run again until every batch
# has been in a wave. The last wave may be empty. `in_order` keeps the order of the batches.
cdef Batches* next_wave(Run* run, Batches* batches, Part part, bint in_order) noexcept nogil
