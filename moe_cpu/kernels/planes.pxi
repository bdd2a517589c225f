# Packed words that several spans of a block read, each for some bits of every byte.
cdef uint8_t MOVED_BITS[8 * 4 * 16]  # by the target, the bit of a nibble, and the nibble
MOVED_BITS = [
    (nibble >> bit & 1) << target for target in range(8) for bit in range(4) for nibble in range(16)
]


cdef inline void set_aside(Sink sink, const words* packed) noexcept nogil:
    """Leaves the registers to several tokens' sums, which the compiler would otherwise spill."""
    if FEW_REGISTERS and sink.most_tokens > 1:
        keep_in_memory(packed)


cdef inline bint looks_up_planes(Sink sink) noexcept nogil:
    """For words that must stay in memory, a lookup replaces a load, a shift and a mask."""
    return FEW_REGISTERS and sink.most_tokens > 0


cdef inline void ready_bit_planes(Sink sink, words* planes) noexcept nogil:
    """Readies eight words for bit_plane. There must be room for eight more."""
    cdef int k
    if looks_up_planes(sink):
        for k in range(8):
            planes[8 + k] = bits(planes[k], 4, 0x0F0F0F0F)
            planes[k] &= 0x0F0F0F0F
        keep_in_memory(planes)


cdef inline words bit_plane(Sink sink, const words* word, int bit, int target) noexcept nogil:
    """One bit of each byte of a readied word, moved to bit `target`."""
    if looks_up_planes(sink):
        return lookup(MOVED_BITS + 64 * target + 16 * (bit % 4), word[bit // 4 * 8])
    return bits(word[0], bit - target, 0x01010101U << target)
