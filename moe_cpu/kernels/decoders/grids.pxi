# IQ1, IQ2 and IQ3: runs of four or eight weights are 16-bit entries of a grid, two to a word.

ctypedef struct Entries:
    const words* grid
    int size
    const words* stored  # indices, or the entries themselves where the ISA searches such a grid


cdef inline Entries find_entries(
    const words* grid, int size, words* indices, int count
) noexcept nogil:
    """Takes a whole block's indices, and may overwrite them.

    Searches go in one loop, which keeps the grid in registers. Scalar loads wait until `entries`
    asks for them, so that they overlap with the arithmetic.
    """
    cdef size_t i
    keep_in_memory(indices)
    if size <= MOST_SEARCHED:
        for i in range(<size_t>opaque(<uint8_t*><size_t>count)):  # not unrolled
            indices[i] = search(grid, size, indices[i])
    return Entries(grid, size, indices)


cdef inline unsigned next_group(Entries found, unsigned group) noexcept nogil:
    """Where entries take scalar loads, the loop over a block's groups is too long to unroll."""
    return group + 1 if found.size <= MOST_SEARCHED else next_rolled(group)


cdef inline words entries(Entries found, int index) noexcept nogil:
    if found.size <= MOST_SEARCHED:
        return found.stored[index]
    return gather(found.grid, found.stored + index)


cdef inline words two_bytes(words v, int first, int second) noexcept nogil:
    return pick_bytes(v, first, NO_BYTE, second, NO_BYTE)


cdef inline words top_bits(words high, int first, int second, int width) noexcept nogil:
    """Two fields of `high`, placed to extend the indices that two_bytes gives."""
    cdef uint32_t mask = (1 << width) - 1
    return bits(high, first - 8, mask << 8) | bits(high, second - 24, mask << 24)


cdef inline words with_parity(words sevens) noexcept nogil:
    """Each byte holds seven signs. The eighth makes their count even."""
    return sevens | lookup(PARITY, (sevens ^ (sevens >> 4)) & 0x0F0F0F0F)


cdef inline words sign_bytes(words packed) noexcept nogil:
    """Four fields of seven signs, as four bytes of eight."""
    cdef words pairs = (packed & 0x3FFF) | bits(packed, -2, 0x3FFF0000)
    return with_parity(pairs + (pairs & 0x3F803F80))


cdef inline words sign_nibbles(words signs, int first, int second) noexcept nogil:
    """Two bytes of signs, as the low nibbles of four."""
    cdef words pair = two_bytes(signs, first, second)
    return pair | pair << 4


cdef inline void sixteen_codes(
    const uint8_t* tables, words levels, words signs, words* codes
) noexcept nogil:
    """An index is a level and two signs. Each word has its own table, which heeds one of them."""
    cdef uint32_t level
    cdef int k
    for k in range(4):
        level = 0x0C0C0C0C if k < 2 else 0x03030303
        codes[k] = lookup(
            tables + 16 * k, bits(levels, 4 * (k % 2), level) | (signs & (level ^ 0x0F0F0F0F))
        )


cdef inline void iq3_codes(
    const uint8_t* table, Entries found, int span, words signs, words* codes
) noexcept nogil:
    """A span's four words hold its entries j and j + 2, where j is 0, 1, 4 and 5."""
    cdef words pair, levels
    cdef int half, k
    for half in range(2):
        pair = two_bytes(signs, 2 * half, 2 * half + 1)
        pair |= pair << 9
        for k in range(4):
            levels = levels >> 4 if k % 2 else entries(found, 4 * span + 2 * half + k // 2)
            codes[4 * half + k] = lookup(table, levels | bits(pair, 2 * k - 2, 0x08080808))


cdef inline floats odd_factor(words scales, int start, int width) noexcept nogil:
    """2 * field + 1."""
    return to_floats(bits(scales, start - 1, (2 << width) - 2) | 1)


cdef inline void decode_iq2_xxs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef words packed[16]  # for each span, a word of indices and one of signs and scale
    cdef words indices[16]
    cdef words codes[8]
    cdef words signs
    cdef int j
    cdef unsigned span = 0
    load_words(rows, 2, 16, packed)
    for j in range(16):
        indices[j] = two_bytes(packed[j & ~1], 2 * (j % 2), 2 * (j % 2) + 1)
    cdef Entries found = find_entries(IQ2_XXS_GRID, 256, indices, 16)
    while span < 8:
        signs = sign_bytes(packed[2 * span + 1])
        for j in range(2):
            sixteen_codes(
                IQ2_CODES, entries(found, 2 * span + j), sign_nibbles(signs, 2 * j, 2 * j + 1),
                codes + 4 * j,
            )
        emit(sink, codes, scale * odd_factor(packed[2 * span + 1], 28, 4))
        span = next_group(found, span)


cdef inline void decode_iq2_xs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef Quad tail = load(rows, 58)
    cdef words packed[16]
    cdef words signs[8]
    cdef words codes[4]
    cdef words scales
    cdef int span, j
    cdef unsigned group = 0
    load_words(rows, 2, 16, packed)
    for j in range(8):
        signs[j] = with_parity(
            bits(packed[2 * j], 9, 0x007F007F) | bits(packed[2 * j + 1], 1, 0x7F007F00)
        )
        for span in range(2):
            packed[2 * j + span] &= 0x01FF01FF
    cdef Entries found = find_entries(IQ2_XS_GRID, 512, packed, 16)
    while group < 8:
        scales = tail.w[2 + group // 4] >> 8 * (group % 4)
        for span in range(2):
            sixteen_codes(
                IQ2_CODES, entries(found, 2 * group + span),
                sign_nibbles(signs[group], span, span + 2), codes,
            )
            emit(sink, codes, scale * odd_factor(scales, 4 * span, 4))
        group = next_group(found, group)


cdef inline void index_pairs(
    const words* low, const words* high, int group_bits, int spacing, int width, words* out
) noexcept nogil:
    """A block's 32 bytes of indices, each with `width` more bits from `high`, two to a word."""
    cdef int j, first, start
    for j in range(16):
        first = 2 * (j % 2)
        start = j // 2 * group_bits + first * spacing
        out[j] = two_bytes(low[j // 2], first, first + 1) | top_bits(
            high[start // 32], start % 32, start % 32 + spacing, width
        )


cdef inline void decode_iq2_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.125)
    cdef words packed[20]  # eight words of indices, eight of signs, two of high bits, two of scales
    cdef words indices[16]
    cdef words codes[4]
    cdef words scales, signs
    cdef int span
    cdef unsigned group = 0
    load_words(rows, 2, 20, packed)
    index_pairs(packed, packed + 16, 8, 2, 2, indices)
    cdef Entries found = find_entries(IQ2_S_GRID, 1024, indices, 16)
    while group < 8:
        scales = packed[18 + group // 4] >> 8 * (group % 4)
        for span in range(2):
            signs = sign_nibbles(packed[8 + group], 2 * span, 2 * span + 1)
            sixteen_codes(IQ2_CODES, entries(found, 2 * group + span), signs, codes)
            emit(sink, codes, scale * odd_factor(scales, 4 * span, 4))
        group = next_group(found, group)


cdef inline void decode_iq3_xxs(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0) * splat(0.25)
    cdef words packed[24]  # sixteen words of indices, then eight of signs and scales
    cdef words indices[32]
    cdef words codes[8]
    cdef int j
    cdef unsigned span = 0
    load_words(rows, 2, 24, packed)
    for j in range(32):
        indices[j] = two_bytes(packed[j // 2], j % 2, j % 2 + 2)
    cdef Entries found = find_entries(IQ3_XXS_GRID, 256, indices, 32)
    while span < 8:
        iq3_codes(IQ3_XXS_CODES, found, span, sign_bytes(packed[16 + span]), codes)
        emit(sink, codes, scale * odd_factor(packed[16 + span], 28, 4))
        span = next_group(found, span)


cdef inline void decode_iq3_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0)
    cdef words scales = load(rows, 94).w[3]
    cdef words packed[18]  # sixteen words of indices, then two of their ninth bits
    cdef words indices[32]
    cdef words signs[8]
    cdef words codes[8]
    cdef int k, j
    cdef unsigned span = 0
    load_words(rows, 2, 16, packed)
    load_words(rows, 58, 4, packed + 14)
    load_words(rows, 74, 8, signs)
    for k in range(16):
        for j in range(2):
            indices[2 * k + j] = two_bytes(packed[k], j, j + 2) | top_bits(
                packed[16 + k // 8] >> 4 * (k % 8), j, j + 2, 1
            )
    cdef Entries found = find_entries(IQ3_S_GRID, 512, indices, 32)
    while span < 8:
        iq3_codes(IQ3_S_CODES, found, span, signs[span], codes)
        emit(sink, codes, scale * odd_factor(scales >> 4 * span, 0, 4))
        span = next_group(found, span)


cdef inline void split_levels(words levels, int up, words rest, words* codes) noexcept nogil:
    """Sixteen levels, each moved up by some bits and joined to `rest`."""
    cdef int k
    for k in range(4):
        codes[k] = bits(levels, 4 * (k % 2) + 2 * (k < 2) - up, 0x03030303 << up) | rest


cdef inline void decode_iq1_s(Rows rows, Sink sink) noexcept nogil:
    cdef floats block_scale = load_half(rows, 0), scale
    cdef words packed[12]  # eight words of indices, then 16 more bits for each
    cdef words indices[16]
    cdef words codes[8]
    cdef words high, shift
    cdef int j
    cdef unsigned span = 0
    load_words(rows, 2, 12, packed)
    index_pairs(packed, packed + 8, 16, 3, 3, indices)
    cdef Entries found = find_entries(IQ1_GRID, 2048, indices, 16)
    while span < 8:
        for j in range(2):
            split_levels(entries(found, 2 * span + j), 0, splat_word(0), codes + 4 * j)
        high = packed[8 + span // 2] >> 16 * (span % 2)
        scale = block_scale * odd_factor(high, 12, 3)
        shift = as_words(scale * splat(0.125)) ^ bits(high, -16, 0x80000000U)
        emit_with_minimum(sink, codes, scale, as_floats(shift))
        span = next_group(found, span)


cdef inline void decode_iq1_m(Rows rows, Sink sink) noexcept nogil:
    cdef Quad tail = load(rows, 40)
    # The float16 scale is spread over the top nibbles of the four 16-bit words of span scales.
    cdef words nibbles = bits(tail.w[2], 12, 0x000F000F) | bits(tail.w[3], 4, 0x0F000F00)
    cdef floats scale = low_half(nibbles | nibbles >> 12) * splat(0.125)
    cdef words packed[12]  # eight words of indices, then a nibble for each: top bits and a sign
    cdef words indices[16]
    cdef words codes[4]
    cdef words scales, twos
    cdef int span, at
    cdef unsigned group = 0
    load_words(rows, 0, 12, packed)
    index_pairs(packed, packed + 8, 16, 4, 3, indices)
    cdef Entries found = find_entries(IQ1_GRID, 2048, indices, 16)
    while group < 8:
        scales = tail.w[2 + group // 4] >> (16 * (group // 2 % 2) + 6 * (group % 2))
        # Each entry's weights are an eighth above their levels, or below: codes differ by two.
        twos = two_bytes(~packed[8 + group // 2], 2 * (group % 2), 2 * (group % 2) + 1)
        twos = (twos >> 2 | twos << 2) & 0x02020202
        for span in range(2):
            at = 2 * span
            split_levels(
                entries(found, 2 * group + span), 3, pick_bytes(twos, at, at, at + 1, at + 1), codes
            )
            emit(sink, codes, scale * odd_factor(scales, 3 * span, 3))
        group = next_group(found, group)
