# What the steps that multiply have in common: calling the kernel, and what that costs.
from libc.stdint cimport int64_t, uint8_t, uint32_t

from moe_cpu.engine.plan cimport Matrix, Run
from moe_cpu.kernels.interface cimport *

cdef enum:
    ROW_BLOCK = GROUP  # the fewest rows that a thread takes, so that a group has one owner
    PASS_FLOATS = 1 << 14  # outputs that a thread computes at a time into its own scratch
    UNPACK_COST = 2  # unpacking a weight costs as much as multiplying it by this many tokens
    BYTE_COST = 8  # units that reading a byte from memory costs

# Rows [row, row + count) of one expert's matrix, which starts at `weights`.
ctypedef struct RowRange:
    const Matrix* matrix
    const uint8_t* weights
    int expert
    int row
    int count


cdef inline const uint8_t* weights_of(const Matrix* matrix, int expert) noexcept nogil:
    return matrix.data + expert * matrix.expert_stride


cdef inline size_t row_bytes(const Matrix* matrix) noexcept nogil:
    return row_size(&matrix.format.coding, matrix.width)


cdef inline size_t prepared_words(const Matrix* matrix, int width) noexcept nogil:
    """What the first `width` inputs of a matrix take once they are prepared."""
    return ceil_div(width, matrix.format.coding.span) * matrix.format.prepared_span


cdef inline int64_t row_cost(const Matrix* matrix, int64_t tokens) noexcept nogil:
    return max(matrix.width * (tokens + UNPACK_COST), BYTE_COST * <int64_t>row_bytes(matrix))


cdef inline int rows_per_pass(int tokens) noexcept nogil:
    return PASS_FLOATS // tokens // ROW_BLOCK * ROW_BLOCK


cdef inline void count_product(Run* run, const Matrix* matrix, int tokens) noexcept nogil:
    """Adds one expert's matrix times these tokens to the stats."""
    cdef Path path = choose_path(&matrix.format, matrix.width, tokens, run.guard)
    cdef int64_t rows = matrix.rows
    run.stats.bytes_read += rows * row_bytes(matrix)
    if path == TWO_TOKENS:  # an odd token is left over
        run.stats.rows[<int>ONE_TOKEN] += rows * (tokens % 2)
        rows *= tokens // 2
    run.stats.rows[<int>path] += rows


cdef inline void multiply_rows(
    const Run* run, RowRange rows, const uint32_t** x, int tokens,
    float* out, size_t out_stride, Ahead ahead,
) noexcept nogil:
    """The rows times prepared tokens, with the matrix's scale and bias."""
    cdef const Matrix* matrix = rows.matrix
    cdef Product product
    cdef int t
    product.format = &matrix.format
    product.rows = rows.weights + rows.row * matrix.row_stride
    product.row_stride, product.row_count = matrix.row_stride, rows.count
    product.width, product.x, product.tokens = matrix.width, x, tokens
    product.path = choose_path(&matrix.format, matrix.width, tokens, run.guard)
    product.out, product.out_stride = out, out_stride
    product.ahead, product.linear = ahead, run.linear
    run.kernels.multiply(&product)
    if matrix.bias or matrix.scale:
        for t in range(tokens):
            run.kernels.scale_and_shift(
                out + t * out_stride,
                rows.count,
                matrix.scale[rows.expert] if matrix.scale else 1,
                matrix.bias + rows.expert * matrix.bias_stride + rows.row if matrix.bias else NULL,
            )
