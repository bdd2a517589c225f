# IQ1, IQ2 and IQ3: runs of four or eight weights are entries of a grid. Codes come out MIRRORED.


cdef inline words spread_signs(words signs) noexcept nogil:
    """Copies a byte so that its bits land on top of the nibbles of a grid entry."""
    return signs * 0x08040201


cdef inline void eight_codes(const uint8_t* table, words nibbles, words* codes) noexcept nogil:
    codes[0] = lookup(table, nibbles & 0x0F0F0F0F)
    codes[1] = lookup(table, bits(nibbles, 4, 0x0F0F0F0F))


cdef inline void iq2_codes(
    const uint32_t* grid, words index, words signs, words* codes
) noexcept nogil:
    eight_codes(IQ2_CODES, gather(grid, index) | (spread_signs(signs) & 0x88888888U), codes)


cdef inline words iq3_codes(
    const uint8_t* table, const uint32_t* grid, words index, words signs, int k
) noexcept nogil:
    """Word k of a span, whose 32 signs are in `signs`."""
    cdef words negative = bits(spread_signs(byte(signs, k // 2)), 4 * (k % 2), 0x08080808)
    return lookup(table, gather(grid, index) | negative)


cdef inline words with_parity(words sevens) noexcept nogil:
    """Each byte holds seven signs. The eighth makes their count even."""
    return sevens | lookup(PARITY, (sevens ^ (sevens >> 4)) & 0x0F0F0F0F)


cdef inline words sign_bytes(words packed) noexcept nogil:
    """Four fields of seven signs, as four bytes of eight."""
    cdef words pairs = (packed & 0x3FFF) | bits(packed, -2, 0x3FFF0000)
    return with_parity(pairs + (pairs & 0x3F803F80))


cdef inline floats odd_factor(words scales, int start, int width) noexcept nogil:
    """2 * field + 1."""
    return to_floats(bits(scales, start - 1, (2 << width) - 2) | 1)


cdef inline void decode_iq2_xxs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef words packed[16]
    cdef words codes[8]
    cdef words signs
    cdef int span, j
    load_words(rows, 2, 16, packed)
    for span in range(8):
        signs = sign_bytes(packed[2 * span + 1])
        for j in range(4):
            iq2_codes(IQ2_XXS_GRID, byte(packed[2 * span], j), byte(signs, j), codes + 2 * j)
        emit(sink, codes, scale * odd_factor(packed[2 * span + 1], 28, 4))


cdef inline void decode_iq2_xs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef Quad tail = load(rows, 58)
    cdef words packed[16]
    cdef words codes[4]
    cdef words signs, scales
    cdef int group, span, j
    load_words(rows, 2, 16, packed)
    for group in range(8):
        signs = with_parity(
            bits(packed[2 * group], 9, 0x007F007F) | bits(packed[2 * group + 1], 1, 0x7F007F00)
        )
        scales = byte(tail.w[2 + group // 4], group % 4)
        for span in range(2):
            for j in range(2):
                iq2_codes(
                    IQ2_XS_GRID,
                    bits(packed[2 * group + span], 16 * j, 0x1FF),
                    byte(signs, 2 * j + span),
                    codes + 2 * j,
                )
            emit(sink, codes, scale * odd_factor(scales, 4 * span, 4))


cdef inline void decode_iq2_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef Quad tail = load(rows, 66)
    cdef words packed[16]  # eight words of indices, then eight of signs
    cdef words codes[8]
    cdef words high, scales, index
    cdef int group, span, j
    load_words(rows, 2, 16, packed)
    for group in range(8):
        high = byte(tail.w[group // 4], group % 4)
        scales = byte(tail.w[2 + group // 4], group % 4)
        for span in range(2):
            for j in range(2 * span, 2 * span + 2):
                index = byte(packed[group], j) | bits(high, 2 * j - 8, 0x300)
                iq2_codes(IQ2_S_GRID, index, byte(packed[8 + group], j), codes + 2 * j)
            emit(sink, codes + 4 * span, scale * odd_factor(scales, 4 * span, 4))


cdef inline void decode_iq3_xxs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.25)
    cdef words packed[24]  # sixteen words of indices, then eight of signs and scales
    cdef words codes[8]
    cdef words signs, index
    cdef int span, k
    load_words(rows, 2, 24, packed)
    for span in range(8):
        signs = sign_bytes(packed[16 + span])
        for k in range(8):
            index = byte(packed[2 * span + k // 4], k % 4)
            codes[k] = iq3_codes(IQ3_XXS_CODES, IQ3_XXS_GRID, index, signs, k)
        emit(sink, codes, scale * odd_factor(packed[16 + span], 28, 4))


cdef inline void decode_iq3_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0)
    cdef words scales = load(rows, 94).w[3]
    cdef words packed[18]  # sixteen words of indices, then two of their ninth bits
    cdef words signs[8]
    cdef words codes[8]
    cdef words high, index
    cdef int span, k
    load_words(rows, 2, 16, packed)
    load_words(rows, 58, 4, packed + 14)
    load_words(rows, 74, 8, signs)
    for span in range(8):
        high = byte(packed[16 + span // 4], span % 4)
        for k in range(8):
            index = byte(packed[2 * span + k // 4], k % 4) | bits(high, k - 8, 0x100)
            codes[k] = iq3_codes(IQ3_S_CODES, IQ3_S_GRID, index, signs[span], k)
        emit(sink, codes, scale * odd_factor(scales >> 4 * span, 0, 4))


cdef inline void decode_iq1_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats block_scale = load_half(rows, 0), scale
    cdef words packed[12]  # eight words of indices, then 16 bits for each span
    cdef words codes[8]
    cdef words high, entry, shift
    cdef int span, j
    load_words(rows, 2, 12, packed)
    for span in range(8):
        high = packed[8 + span // 2] >> 16 * (span % 2)
        for j in range(4):
            entry = gather(IQ1_GRID, byte(packed[span], j) | bits(high, 3 * j - 8, 0x700))
            split_nibbles(&entry, 1, codes + 2 * j)
        scale = block_scale * odd_factor(high, 12, 3)
        shift = as_words(scale * splat(0.125)) ^ bits(high, -16, 0x80000000U)
        emit_with_minimum(sink, codes, scale, as_floats(shift))


cdef inline void decode_iq1_m(Rows rows, Sink sink) noexcept nogil:
    cdef Quad tail = load(rows, 40)
    # The float16 scale is spread over the top nibbles of the four 16-bit words of span scales.
    cdef words nibbles = bits(tail.w[2], 12, 0x000F000F) | bits(tail.w[3], 4, 0x0F000F00)
    cdef floats scale = low_half(nibbles | nibbles >> 12) * splat(0.125)
    cdef words packed[12]  # eight words of indices, then a nibble for each index
    cdef words codes[8]
    cdef words high, scales, entry, lowered
    cdef int group, span, j
    load_words(rows, 0, 12, packed)
    for group in range(8):
        high = packed[8 + group // 2] >> 16 * (group % 2)
        scales = tail.w[2 + group // 4] >> (16 * (group // 2 % 2) + 6 * (group % 2))
        for span in range(2):
            for j in range(2 * span, 2 * span + 2):
                entry = gather(IQ1_GRID, byte(packed[group], j) | bits(high, 4 * j - 8, 0x700))
                lowered = shift_signed(high << (28 - 4 * j), 31) & 0x88888888U
                eight_codes(IQ1_CODES, entry | lowered, codes + 2 * j)
            emit(sink, codes + 4 * span, scale * odd_factor(scales, 3 * span, 3))
