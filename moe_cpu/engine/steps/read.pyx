"""The step that only reads weights, in the fastest way known: the benchmarks' yardstick."""
from libc.stdint cimport int64_t, uint8_t

from moe_cpu.engine.batches cimport *
from moe_cpu.engine.plan cimport *
from moe_cpu.kernels.interface cimport ceil_div


cdef extern from * nogil:
    void __builtin_prefetch(const void*, int, int)

cdef enum:
    SLICES = 8  # of a matrix; a thread reads its slices as one range
    STREAMS = 8  # where one stream per core leaves a third of the bandwidth unused
    STREAM_AHEAD = 256
    LINEAR_AHEAD = 4096


cdef int64_t touch_lines(const uint8_t* start, size_t size, bint linear) noexcept nogil:
    cdef int64_t line, stream, lines = size // 64 // STREAMS
    cdef int64_t total = 0
    if linear:
        for line in range(lines * STREAMS):
            __builtin_prefetch(start + 64 * line + LINEAR_AHEAD, 0, 3)
            total += start[64 * line]
        return total
    for line in range(lines):
        for stream in range(STREAMS):
            __builtin_prefetch(start + 64 * (stream * lines + line) + STREAM_AHEAD, 0, 2)
            total += start[64 * (stream * lines + line)]
    return total


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    run.worker_floats = max(run.worker_floats, <size_t>1)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    return Work(<int64_t>batches_in(run, (<int*>operands)[0]).count * PART_COUNT * SLICES, 1, 1)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Batches* batches = batches_in(run, (<int*>operands)[0])
    cdef const Batch* batch
    cdef Part part
    cdef int64_t index, first, last, size, total = 0
    for index in range(begin // SLICES, ceil_div(end, SLICES)):
        batch, part = batches.items + index // PART_COUNT, <Part>(index % PART_COUNT)
        if batch.weights[<int>part] == NULL or (
            batch != batches.items and (batch - 1).expert == batch.expert
        ):
            continue
        size = matrix_of(batch, part).rows * matrix_of(batch, part).row_stride // SLICES
        first, last = max(0, begin - index * SLICES), min(end - index * SLICES, SLICES)
        total += touch_lines(
            batch.weights[<int>part] + first * size, (last - first) * size, run.linear
        )
    worker_scratch(run, worker)[0] = total  # or the compiler would leave the reads out


cdef StepKind KIND = StepKind(READ, reserve, begin, compute)


cdef void add_read(Plan* plan, const Grouping* grouping) noexcept nogil:
    if grouping:
        add_step(plan, &KIND, &grouping.batches, sizeof(int), buffer_set(grouping.batches), 0)
