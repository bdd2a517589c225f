# Prefetches the caller's regions, a few lines at a time.
ctypedef struct Tour:
    const Region* unvisited
    int unvisited_count
    const uint8_t* line
    const uint8_t* end
    size_t step_bytes


cdef inline Tour begin_tour(Ahead ahead, size_t steps) noexcept nogil:
    cdef size_t size = 0
    cdef int i
    for i in range(ahead.region_count):
        size += ahead.regions[i].size + 64
    return Tour(ahead.regions, ahead.region_count, NULL, NULL, size // steps + 1)


cdef void continue_tour(Tour* tour, int steps) noexcept nogil:
    for _ in range(pieces(steps * tour.step_bytes, 64)):
        if tour.line >= tour.end:
            if tour.unvisited_count == 0:
                return
            tour.line = <const uint8_t*>(<size_t>tour.unvisited.start & ~63)
            tour.end = <const uint8_t*>tour.unvisited.start + tour.unvisited.size
            tour.unvisited += 1
            tour.unvisited_count -= 1
        prefetch(tour.line, False)
        tour.line += 64
