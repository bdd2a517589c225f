# How a format's kernels prefetch the weights that they will decode next.
#
# They read one linear stream, or a stream for each lane. Either way a large block asks for each
# line twice, since a busy core drops prefetches: far ahead into L2, and later into L1. The two ways
# differ only in addresses there, as a branch between spans would cost registers.
cdef enum:
    LANE_NEAR = 32  # bytes beyond a lane's block
    LANE_FAR = 360
    LINEAR_FAR = 3136  # bytes beyond the nearer prefetch

# Memory to prefetch, a little at each step.
ctypedef struct Stream:
    const uint8_t* next
    size_t advance

ctypedef struct Prefetcher:
    bint linear  # as in Product
    Stream blocks  # a step is one lane's block
    size_t far  # bytes from there to the first of the two prefetches
    Stream upcoming  # while unpacking, the next strips; a step is a span
    unsigned spans  # of this block, so far


cdef inline Prefetcher begin_prefetching(
    Coding coding, Rows rows, bint unpacks, bint linear, Stream upcoming
) noexcept nogil:
    if linear and not unpacks:
        return Prefetcher(True, Stream(upcoming.next, coding.block_bytes), LINEAR_FAR, upcoming, 0)
    return Prefetcher(False, Stream(NULL, rows.stride), LANE_FAR - LANE_NEAR, upcoming, 0)


cdef inline int span_bytes(Coding coding) noexcept nogil:
    """Of all the lanes."""
    return (LANES * coding.block_bytes * coding.span - 1) // coding.block_weights + 1


cdef inline void prefetch_bytes(const uint8_t* start, int size) noexcept nogil:
    cdef int line
    for line in range(ceil_div(size, 64)):
        prefetch(start + 64 * line, True)


cdef inline void prefetch_small_block(Prefetcher* state, int size, Rows rows) noexcept nogil:
    """The lanes' own streams need it only when the block enters a line."""
    cdef const uint8_t* ahead = rows.start + size + LANE_FAR
    cdef int line
    if state.linear:
        for line in range(ceil_div(LANES * size, 64)):
            prefetch(state.blocks.next + 64 * line, True)
            prefetch(state.blocks.next + 64 * line + LINEAR_FAR, True)
        state.blocks.next += LANES * size
    elif <int>(<size_t>rows.start & 63) < size:
        for _ in range(LANES):
            prefetch(ahead, False)
            ahead = opaque(ahead + rows.stride)


cdef inline void prefetch_before_block(
    Prefetcher* state, Coding coding, bint unpacks, Rows rows
) noexcept nogil:
    state.spans = 0
    if coding.block_bytes > 64:
        if not state.linear:
            state.blocks.next = rows.start + coding.block_bytes + LANE_NEAR
    elif not unpacks:
        prefetch_small_block(state, coding.block_bytes, rows)


cdef inline void prefetch_after_span(Prefetcher* state, Coding coding, bint unpacks) noexcept nogil:
    """A large block spreads its prefetches over its spans, as a burst would stall."""
    cdef int line, spans = coding.block_weights // coding.span
    if unpacks:  # the tile kernel does the other half, or more
        prefetch_bytes(state.upcoming.next, span_bytes(coding) // 2)
        state.upcoming.next += state.upcoming.advance
    state.spans += 1
    if coding.block_bytes <= 64 or state.spans % max(1, spans // LANES):
        return
    for _ in range(max(1, LANES // spans)):
        for line in range(ceil_div(coding.block_bytes, 64)):
            prefetch(state.blocks.next + 64 * line, True)
            if not unpacks:
                prefetch(state.blocks.next + state.far + 64 * line, False)
        state.blocks.next = opaque(state.blocks.next + state.blocks.advance)
