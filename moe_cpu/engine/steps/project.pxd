from moe_cpu.engine.plan cimport Matrix, Plan

# out = matrix @ x, for each of the `rows` rows that a token has in the float buffers `x` and `out`.
# Where the matrix has several experts, each takes an equal run of those rows. An `out` that is not
# an argument of the plan is given scratch memory.
cdef void add_project(Plan* plan, int x, int rows, const Matrix* matrix, int out) noexcept nogil
