"""The step that adds one branch of a layer to another, and scales the result."""
from libc.stdint cimport int64_t

from moe_cpu.engine.plan cimport *

cdef enum:
    VALUE_COST = 16

ctypedef struct Combine:
    int total
    int addend
    int width
    float scale


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    return Work(run.tokens, <int64_t>VALUE_COST * (<Combine*>operands).width, MICROSECOND)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Combine* step = <Combine*>operands
    cdef float* total
    cdef int64_t token
    for token in range(begin, end):
        total = <float*>row_of(run, step.total, token, 0)
        if step.addend != NO_BUFFER:
            run.kernels.accumulate(total, <float*>row_of(run, step.addend, token, 0), step.width, 1)
        if step.scale != 1:
            run.kernels.scale_and_shift(total, step.width, step.scale, NULL)


cdef StepKind KIND = StepKind(SUM, NULL, begin, compute)


cdef void add_combine(Plan* plan, int total, int addend, int width, float scale) noexcept nogil:
    cdef Combine step = Combine(total, addend, width, scale)
    add_step(plan, &KIND, &step, sizeof(step), buffer_set(addend), buffer_set(total))
