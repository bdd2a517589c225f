"""The step that quantises activations."""
from libc.stdint cimport int64_t, uint32_t

from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport prepared_words
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.kernels.interface cimport Format, prepare_alike
from moe_cpu.weights.hadamard cimport rotate

cdef enum:
    VALUE_COST = 32

ctypedef struct Prepare:
    int x
    int out
    int rows
    int width
    size_t row_words
    Format format
    int rotation_block
    const float* rotation_signs


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Prepare* step = <Prepare*>operands
    cdef size_t size = 4 * step.row_words, token_size = step.rows * size
    run.buffers[step.out] = Buffer(<char*>take(scratch, run.tokens * token_size), token_size, size)
    if step.rotation_block:
        run.worker_floats = max(run.worker_floats, <size_t>step.width)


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
    cdef int64_t count = end - begin if adjacent and not step.rotation_block else 1
    cdef float* rotated = worker_scratch(run, worker)
    cdef const float* values
    while begin < end:
        values = <float*>row_of(run, step.x, begin // step.rows, begin % step.rows)
        if step.rotation_block:
            rotate(values, step.rotation_signs, rotated, step.width, step.rotation_block)
            values = rotated
        run.kernels.prepare(
            &step.format, values, count, step.width,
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
            and other.rotation_block == matrix.rotation_block
            and other.rotation_signs == matrix.rotation_signs
        ):
            return other.out
    cdef Prepare step = Prepare(
        x, new_buffer(plan), rows, matrix.width, prepared_words(matrix, matrix.width),
        matrix.format, matrix.rotation_block, matrix.rotation_signs,
    )
    add_step(plan, &KIND, &step, sizeof(step), buffer_set(x), buffer_set(step.out))
    return step.out
