from moe_cpu.engine.plan cimport Norm, Plan

# out = the norm of each token's `width` floats in `x`. `out` must be a new buffer, and is given
# scratch memory.
cdef void add_normalize(Plan* plan, int x, int width, const Norm* norm, int out) noexcept nogil
# `out` may be `values`.
cdef void normalize(const Norm* norm, const float* values, float* out, int width) noexcept nogil
