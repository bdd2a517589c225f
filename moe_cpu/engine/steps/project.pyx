"""The step that multiplies every token by a matrix."""
from libc.stdint cimport int64_t, uint8_t, uint32_t

from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport *
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.engine.steps.prepare cimport add_prepare

ctypedef struct Project:
    int x  # prepared
    int out
    bint out_is_scratch
    int rows
    Matrix matrix


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Project* step = <Project*>operands
    cdef size_t size = sizeof(float) * step.matrix.rows, token_size = step.rows * size
    if step.out_is_scratch:
        run.buffers[step.out] = Buffer(
            <char*>take(scratch, run.tokens * token_size), token_size, size
        )


cdef inline int batch_count(const Run* run) noexcept nogil:
    return ceil_div(run.tokens, MAX_BATCH)


cdef inline int first_token(const Run* run, int64_t batch) noexcept nogil:
    """Batches are of nearly equal size."""
    return batch * run.tokens // batch_count(run)


cdef inline int block_rows(const Run* run) noexcept nogil:
    """As few rows as fill a kernel, since a router has few rows to share out."""
    return ROW_BLOCK if run.tokens > run.guard else run.kernels.lanes


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    """An item is a block of the matrix's rows, for one batch and one of the tokens' rows."""
    cdef const Project* step = <Project*>operands
    cdef int batch, tokens = 0
    for batch in range(batch_count(run)):
        tokens = first_token(run, batch + 1) - first_token(run, batch)
        for _ in range(step.rows):
            count_product(run, &step.matrix, tokens)
    return Work(
        <int64_t>step.rows * batch_count(run) * ceil_div(step.matrix.rows, block_rows(run)),
        block_rows(run) * row_cost(&step.matrix, tokens),
        MICROSECOND,
    )


cdef void project_batch(
    const Project* step, const Run* run, int token_row, int batch, int row, int end_row
) noexcept nogil:
    cdef const Matrix* matrix = &step.matrix
    cdef const uint32_t* x[MAX_BATCH]
    cdef int t, first = first_token(run, batch), tokens = first_token(run, batch + 1) - first
    cdef int expert = <int64_t>token_row * matrix.experts // step.rows
    cdef const uint8_t* weights = weights_of(matrix, expert)
    cdef Ahead ahead = Ahead(NULL, NULL, 0)
    if end_row < matrix.rows:
        ahead.rows = weights + end_row * matrix.row_stride
    for t in range(tokens):
        x[t] = <uint32_t*>row_of(run, step.x, first + t, token_row)
    multiply_rows(
        run, RowRange(matrix, weights, expert, row, end_row - row), x, tokens,
        <float*>row_of(run, step.out, first, token_row) + row,
        run.buffers[step.out].token_stride // sizeof(float), ahead,
    )


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Project* step = <Project*>operands
    cdef int64_t product, blocks = ceil_div(step.matrix.rows, block_rows(run))
    for product in range(begin // blocks, ceil_div(end, blocks)):
        project_batch(
            step, run, product // batch_count(run), product % batch_count(run),
            max(0, begin - product * blocks) * block_rows(run),
            min((end - product * blocks) * block_rows(run), step.matrix.rows),
        )


cdef StepKind KIND = StepKind(PROJECT, reserve, begin, compute)


cdef void add_project(Plan* plan, int x, int rows, const Matrix* matrix, int out) noexcept nogil:
    cdef Project step = Project(
        add_prepare(plan, x, rows, matrix), out, out >= plan.argument_count, rows, matrix[0]
    )
    add_step(plan, &KIND, &step, sizeof(step), buffer_set(step.x), buffer_set(out))
