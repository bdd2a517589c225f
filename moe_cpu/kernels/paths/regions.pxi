# Prefetches the regions that the caller will use next, a few cache lines at each step.
ctypedef struct RegionCursor:
    const Region* remaining
    int remaining_count
    const uint8_t* line
    const uint8_t* end
    size_t step_bytes


cdef inline RegionCursor begin_regions(Ahead ahead, size_t steps) noexcept nogil:
    cdef size_t size = 0
    cdef int i
    for i in range(ahead.region_count):
        size += ahead.regions[i].size + 64
    return RegionCursor(ahead.regions, ahead.region_count, NULL, NULL, size // steps + 1)


cdef void prefetch_regions(RegionCursor* cursor, int steps) noexcept nogil:
    for _ in range(ceil_div(steps * cursor.step_bytes, 64)):
        if cursor.line >= cursor.end:
            if cursor.remaining_count == 0:
                return
            cursor.line = <const uint8_t*>(<size_t>cursor.remaining.start & ~63)
            cursor.end = <const uint8_t*>cursor.remaining.start + cursor.remaining.size
            cursor.remaining += 1
            cursor.remaining_count -= 1
        prefetch(cursor.line, False)
        cursor.line += 64
