"""The step that divides each token by its root mean square."""
from libc.math cimport sqrt
from libc.stdint cimport int64_t

from moe_cpu.engine.plan cimport *
from moe_cpu.engine.scratch cimport Scratch, take

cdef enum:
    PARTIALS = 8  # independent chains, in an order that no ISA changes
    VALUE_COST = 32

ctypedef struct Normalize:
    int x
    int out
    int width
    Norm norm


cdef double sum_of_squares(const float* values, size_t count) noexcept nogil:
    """In doubles, where no square of a float overflows or vanishes."""
    cdef double partial[PARTIALS]
    cdef double total = 0
    cdef size_t block, i, whole = count - count % PARTIALS
    for i in range(<size_t>PARTIALS):
        partial[i] = <double>values[whole + i] * values[whole + i] if whole + i < count else 0
    for block in range(whole // PARTIALS):
        for i in range(<size_t>PARTIALS):
            partial[i] += <double>values[block * PARTIALS + i] * values[block * PARTIALS + i]
    for i in range(<size_t>PARTIALS):
        total += partial[i]
    return total


cdef void normalize(const Norm* norm, const float* values, float* out, int width) noexcept nogil:
    cdef const float* weight = norm.weight
    cdef size_t i, count = width
    if weight and norm.weight_first:
        for i in range(count):
            out[i] = values[i] * weight[i]
        values, weight = out, NULL
    cdef double mean = sum_of_squares(values, count) / count
    cdef float scale = 1 / sqrt(mean + norm.epsilon) + (mean - mean)  # infinity becomes NaN
    for i in range(count):
        out[i] = values[i] * scale * weight[i] if weight else values[i] * scale


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Normalize* step = <Normalize*>operands
    cdef size_t size = sizeof(float) * step.width
    run.buffers[step.out] = Buffer(<char*>take(scratch, run.tokens * size), size, 0)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    return Work(run.tokens, <int64_t>VALUE_COST * (<Normalize*>operands).width, MICROSECOND)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Normalize* step = <Normalize*>operands
    cdef int64_t token
    for token in range(begin, end):
        normalize(
            &step.norm, <float*>row_of(run, step.x, token, 0),
            <float*>row_of(run, step.out, token, 0), step.width,
        )


cdef StepKind KIND = StepKind(NORMALIZE, reserve, begin, compute)


cdef void add_normalize(Plan* plan, int x, int width, const Norm* norm, int out) noexcept nogil:
    cdef Normalize step = Normalize(x, out, width, norm[0])
    add_step(plan, &KIND, &step, sizeof(step), buffer_set(x), buffer_set(out))
