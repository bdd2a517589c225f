# What a decoder calls to load parts of a block from LANES rows, and to take their words apart.
ctypedef struct Quad:
    words w[4]


cdef inline Quad load(Rows rows, int offset) noexcept nogil:
    """The 16 bytes at `offset` of each lane's block. They must lie inside the block."""
    cdef Quad quad
    transpose(rows, offset, quad.w)
    return quad


cdef inline void load_words(Rows rows, int offset, int count, words* out) noexcept nogil:
    cdef int i
    for i in range(count // 8):
        transpose_twice(rows, offset + 32 * i, out + 8 * i)
    if count % 8:
        transpose(rows, offset + 4 * (count - 4), out + count - 4)


cdef inline size_t next_rolled(size_t counter) noexcept nogil:
    """`counter` + 1, for a loop that must not be unrolled. That keeps the build short."""
    return <size_t>opaque(<uint8_t*>(counter + 1))


cdef inline words bits(words v, int start, uint32_t mask) noexcept nogil:
    """`v` moved down by `start` bits, or up if that is negative, and masked."""
    return (v >> start if start >= 0 else v << -start) & mask


cdef inline words move_byte(words v, int source, int target) noexcept nogil:
    """The other three bytes of each word become zero."""
    return pick_bytes(
        v, source if target == 0 else NO_BYTE, source if target == 1 else NO_BYTE,
        source if target == 2 else NO_BYTE, source if target == 3 else NO_BYTE,
    )


cdef inline words byte(words v, int index) noexcept nogil:
    return move_byte(v, index, 0)
