from moe_cpu.engine.plan cimport Plan
from moe_cpu.engine.steps.group cimport Grouping

# Multiplies each batch's activations by its down matrix, and writes each token's weighted sum to
# the float buffer `out`. An `out` that is not an argument of the plan is given scratch memory.
cdef void add_down_and_sum(Plan* plan, const Grouping* grouping, int out) noexcept nogil
