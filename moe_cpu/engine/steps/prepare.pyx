"""The step that quantises activations."""
from libc.stdint cimport int64_t, uint32_t

from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport prepared_words
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.kernels.interface cimport Format, prepare_alike

cdef enum:
    VALUE_COST = 32

ctypedef struct Prepare:
    int x
    int out
    int rows
    int width
    size_t row_words
    Format format


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Prepare* step = <Prepare*>operands
    cdef size_t size = 4 * step.row_words, token_size = step.rows * size
    run.buffers[step.out] = Buffer(<char*>take(scratch, run.tokens * token_size), token_size, size)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const Prepare* step = <Prepare*>operands
    return Work(<int64_t>run.tokens * step.rows, <int64_t>VALUE_COST * step.width, MICROSECOND)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Prepare* step = <Prepare*>operands
    cdef const Buffer* x = &run.buffers[step.x]
    cdef size_t size = sizeof(float) * step.width
    cdef bint adjacent = (
        x.token_stride == step.rows * size and (step.rows == 1 or x.row_stride == size)
    )
    cdef int64_t count = end - begin if adjacent else 1
    while begin < end:
        run.kernels.prepare(
            &step.format, <float*>row_of(run, step.x, begin // step.rows, begin % step.rows),
            count, step.width,
            <uint32_t*>run.buffers[step.out].data + begin * step.row_words, step.row_words,
        )
        begin += count


cdef StepKind KIND = StepKind(PREPARE, reserve, begin, compute)


cdef int add_prepare(Plan* plan, int x, int rows, const Matrix* matrix) noexcept nogil:
    cdef const Prepare* other
    cdef int index
    for index in range(plan.step_count):
        other = <Prepare*>plan.steps[index].operands
        if (
            plan.steps[index].kind == &KIND and other.x == x and other.rows == rows
            and other.width == matrix.width and prepare_alike(&other.format, &matrix.format)
        ):
            return other.out
    cdef Prepare step = Prepare(
        x, new_buffer(plan), rows, matrix.width, prepared_words(matrix, matrix.width), matrix.format
    )
    add_step(plan, &KIND, &step, sizeof(step), buffer_set(x), buffer_set(step.out))
    return step.out
