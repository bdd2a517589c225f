# IQ1, IQ2 and IQ3: runs of four or eight weights are entries of a grid. Codes come out MIRRORED.
# A block's indices are all stored first, as a lane takes many cycles to reach a scalar load.


cdef inline void widen_indices(
    words low, words high, int spacing, int width, words* out
) noexcept nogil:
    """Four bytes, each with `width` more bits from `high`, as two words for wide_entry."""
    cdef uint32_t two_fields = (1 << 2 * spacing) - 1, mask = ((1 << width) - 1) * 0x01000100
    cdef words pairs = (high & two_fields) | bits(high, 2 * spacing - 16, two_fields << 16)
    out[0] = (low & 0x00FF00FF) | bits(pairs, -8, mask)
    out[1] = bits(low, 8, 0x00FF00FF) | bits(pairs, spacing - 8, mask)


cdef inline words wide_entry(const uint32_t* grid, const words* widened, int j) noexcept nogil:
    return gather(grid, widened + j % 2, j // 2, 2)


cdef inline words spread_signs(words signs, int index) noexcept nogil:
    """Copies a byte so that its bits land on top of the nibbles of a grid entry."""
    return times(byte(signs, index), 0x08040201)


cdef inline void eight_codes(
    const uint8_t* table, words entry, words negative, words* codes
) noexcept nogil:
    """These grids leave each nibble's lowest bit clear, so a shift alone makes it an index."""
    cdef words nibbles = entry | (negative & 0x88888888U)
    codes[0], codes[1] = lookup(table, nibbles >> 1), lookup(table, nibbles >> 5)


cdef inline words four_codes(const uint8_t* table, words entry, words signs, int k) noexcept nogil:
    """Word k of a span, whose 32 signs are in `signs`."""
    return lookup(table, entry | bits(spread_signs(signs, k // 2), 4 * (k % 2), 0x08080808))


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
    cdef words packed[16]  # for each span, a word of indices and one of signs and scale
    cdef words codes[8]
    cdef words signs, entry
    cdef int span, j
    load_words(rows, 2, 16, packed)
    store_now(packed)
    for span in range(8):
        signs = sign_bytes(packed[2 * span + 1])
        for j in range(4):
            entry = gather(IQ2_XXS_GRID, packed + 2 * span, j, 1)
            eight_codes(IQ2_CODES, entry, spread_signs(signs, j), codes + 2 * j)
        emit(sink, codes, scale * odd_factor(packed[2 * span + 1], 28, 4))


cdef inline void decode_iq2_xs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef Quad tail = load(rows, 58)
    cdef words packed[16]
    cdef words signs[8]
    cdef words codes[4]
    cdef words scales, entry
    cdef int group, span, j
    load_words(rows, 2, 16, packed)
    for group in range(8):
        signs[group] = with_parity(
            bits(packed[2 * group], 9, 0x007F007F) | bits(packed[2 * group + 1], 1, 0x7F007F00)
        )
        for span in range(2):
            packed[2 * group + span] &= 0x01FF01FF
    store_now(packed)
    for group in range(8):
        scales = tail.w[2 + group // 4] >> 8 * (group % 4)
        for span in range(2):
            for j in range(2):
                entry = gather(IQ2_XS_GRID, packed + 2 * group + span, j, 2)
                eight_codes(
                    IQ2_CODES, entry, spread_signs(signs[group], 2 * j + span), codes + 2 * j
                )
            emit(sink, codes, scale * odd_factor(scales, 4 * span, 4))


cdef inline void decode_iq2_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef words packed[20]  # eight words of indices, eight of signs, two of high bits, two of scales
    cdef words indices[16]
    cdef words codes[8]
    cdef words scales, entry
    cdef int group, span, j
    load_words(rows, 2, 20, packed)
    for group in range(8):
        widen_indices(
            packed[group], packed[16 + group // 4] >> 8 * (group % 4), 2, 2, indices + 2 * group
        )
    store_now(indices)
    for group in range(8):
        scales = packed[18 + group // 4] >> 8 * (group % 4)
        for span in range(2):
            for j in range(2 * span, 2 * span + 2):
                entry = wide_entry(IQ2_S_GRID, indices + 2 * group, j)
                eight_codes(IQ2_CODES, entry, spread_signs(packed[8 + group], j), codes + 2 * j)
            emit(sink, codes + 4 * span, scale * odd_factor(scales, 4 * span, 4))


cdef inline void decode_iq3_xxs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.25)
    cdef words packed[24]  # sixteen words of indices, then eight of signs and scales
    cdef words codes[8]
    cdef words signs, entry
    cdef int span, k
    load_words(rows, 2, 24, packed)
    store_now(packed)
    for span in range(8):
        signs = sign_bytes(packed[16 + span])
        for k in range(8):
            entry = gather(IQ3_XXS_GRID, packed + 2 * span + k // 4, k % 4, 1)
            codes[k] = four_codes(IQ3_XXS_CODES, entry, signs, k)
        emit(sink, codes, scale * odd_factor(packed[16 + span], 28, 4))


cdef inline void decode_iq3_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0)
    cdef words scales = load(rows, 94).w[3]
    cdef words packed[18]  # sixteen words of indices, then two of their ninth bits
    cdef words indices[32]
    cdef words signs[8]
    cdef words codes[8]
    cdef words entry
    cdef int span, k
    load_words(rows, 2, 16, packed)
    load_words(rows, 58, 4, packed + 14)
    load_words(rows, 74, 8, signs)
    for k in range(16):
        widen_indices(packed[k], packed[16 + k // 8] >> 4 * (k % 8), 1, 1, indices + 2 * k)
    store_now(indices)
    for span in range(8):
        for k in range(8):
            entry = wide_entry(IQ3_S_GRID, indices + 4 * span + 2 * (k // 4), k % 4)
            codes[k] = four_codes(IQ3_S_CODES, entry, signs[span], k)
        emit(sink, codes, scale * odd_factor(scales >> 4 * span, 0, 4))


cdef inline void load_iq1(
    Rows rows, int offset, int spacing, words* high, words* indices
) noexcept nogil:
    """`high` gets 16 bits for each group: the indices' top bits, and more."""
    cdef words packed[12]
    cdef int group
    load_words(rows, offset, 12, packed)
    for group in range(8):
        high[group] = packed[8 + group // 2] >> 16 * (group % 2)
        widen_indices(packed[group], high[group], spacing, 3, indices + 2 * group)
    store_now(indices)


cdef inline void decode_iq1_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats block_scale = load_half(rows, 0) * splat(0.5), scale
    cdef words high[8]
    cdef words indices[16]
    cdef words codes[8]
    cdef words entry, shift
    cdef int span, j
    load_iq1(rows, 2, 3, high, indices)
    for span in range(8):
        for j in range(4):
            entry = wide_entry(IQ1_GRID, indices + 2 * span, j)
            split_nibbles(&entry, 1, codes + 2 * j)
        scale = block_scale * odd_factor(high[span], 12, 3)
        shift = as_words(scale * splat(0.25)) ^ bits(high[span], -16, 0x80000000U)
        emit_with_minimum(sink, codes, scale, as_floats(shift))


cdef inline void decode_iq1_m(Rows rows, Sink sink) noexcept nogil:
    cdef Quad tail = load(rows, 40)
    # The float16 scale is spread over the top nibbles of the four 16-bit words of span scales.
    cdef words nibbles = bits(tail.w[2], 12, 0x000F000F) | bits(tail.w[3], 4, 0x0F000F00)
    cdef floats scale = low_half(nibbles | nibbles >> 12) * splat(0.125)
    cdef words high[8]
    cdef words indices[16]
    cdef words codes[8]
    cdef words scales, entry
    cdef int group, span, j
    load_iq1(rows, 0, 4, high, indices)
    for group in range(8):
        scales = tail.w[2 + group // 4] >> (16 * (group // 2 % 2) + 6 * (group % 2))
        for span in range(2):
            for j in range(2 * span, 2 * span + 2):
                entry = wide_entry(IQ1_GRID, indices + 2 * group, j)
                eight_codes(
                    IQ1_CODES, entry, shift_signed(high[group] << (28 - 4 * j), 31), codes + 2 * j
                )
            emit(sink, codes + 4 * span, scale * odd_factor(scales, 3 * span, 3))
