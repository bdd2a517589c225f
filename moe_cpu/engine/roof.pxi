# The benchmark's yardstick: the fastest way known to get some experts' bytes from memory.
cdef extern from * nogil:
    void __builtin_prefetch(const void*, int, int)

cdef enum:
    PARTS = 8  # of a matrix; a task reads its parts as one range
    STREAMS = 8  # where one stream per core leaves a third of the bandwidth unused
    STREAM_AHEAD = 256
    LINEAR_AHEAD = 4096

ctypedef struct Reading:
    const Bank* bank
    const int64_t* experts
    bint linear
    int64_t checksum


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


cdef void read_parts(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    cdef Reading* reading = <Reading*>context
    cdef const Bank* bank = reading.bank
    cdef const Matrix* matrix
    cdef int64_t index, first, last, part_bytes, total = 0
    for index in range(begin // PARTS, ceil_div(end, PARTS)):
        matrix = &bank.gate if index % 3 == 0 else &bank.up if index % 3 == 1 else &bank.down
        part_bytes = matrix.rows * matrix.row_bytes // PARTS
        first, last = max(0, begin - index * PARTS), min(end - index * PARTS, PARTS)
        if matrix.data:
            total += touch_lines(
                row_address(matrix, reading.experts[index // 3], 0) + first * part_bytes,
                (last - first) * part_bytes,
                reading.linear,
            )
    shared_add(&reading.checksum, total)
