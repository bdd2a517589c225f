from moe_cpu.engine.plan cimport Plan
from moe_cpu.engine.steps.group cimport Grouping

# Reads the grouped experts' weights once, and computes nothing. Benchmarks time it as the roof.
cdef void add_read(Plan* plan, const Grouping* grouping) noexcept nogil
