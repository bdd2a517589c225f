from moe_cpu.engine.plan cimport Matrix, Plan

# Row r of each token in `out` = the expert in its slot r, times its row r % `rows` in `x`. This is
# ggml's MUL_MAT_ID. The row of a skipped slot is left as it is.
cdef void add_project_by_expert(
    Plan* plan, int x, int rows, const Matrix* matrix, int ids, int out
) noexcept nogil
