from moe_cpu.engine.plan cimport Matrix, Plan

# Quantises the float buffer `x`, which has `rows` rows for each token, into the form that `matrix`
# multiplies, after any rotation. Returns the buffer of the result, which similar matrices share.
cdef int add_prepare(Plan* plan, int x, int rows, const Matrix* matrix) noexcept nogil
