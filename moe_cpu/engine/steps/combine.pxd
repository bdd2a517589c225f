from moe_cpu.engine.plan cimport Plan

# total = (total + addend) * scale, for each token's `width` floats. `addend` may be NO_BUFFER.
cdef void add_combine(Plan* plan, int total, int addend, int width, float scale) noexcept nogil
