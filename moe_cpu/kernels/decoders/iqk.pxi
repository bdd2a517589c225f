# ik_llama.cpp's IQK formats, and its Q6_0. An IQK block has 256 indices into a table of levels.
# Each span has an integer factor for the scale, and a flag that raises all its levels a little.
# The scale is the block's in the _K formats, and the row's in the others.
cdef uint8_t IQ2_K_CODES[32]
cdef uint8_t IQ3_K_CODES[32]
cdef uint8_t IQ5_K_CODES[32]
cdef uint8_t IQ6_K_CODES[64]
cdef uint8_t IQ2_KL_CODES[64]  # the first weight of each of 32 pairs, then the second

IQ2_K_CODES = [level + 31 for level in codebooks.by_bit_pair(codebooks.IQ2_K_LEVELS, 5)]
IQ3_K_CODES = [level + 63 for level in codebooks.by_bit_pair(codebooks.IQ3_K_LEVELS, 4)]
IQ5_K_CODES = [(level & 0xFF) ^ SIGN_FLIP for level in codebooks.IQ5_K_LEVELS]
IQ6_K_CODES = [(level & 0xFF) ^ SIGN_FLIP for level in codebooks.IQ6_K_LEVELS]
IQ2_KL_CODES = [pair[k] + 63 for k in range(2) for pair in codebooks.IQ2_KL_PAIRS]

# The scale of a block, and one byte for each of its spans.
ctypedef struct SpanScales:
    floats scale
    words factors[4]  # signed
    words flags[4]  # 0, or the one bit that raises an index or a code


cdef inline Rows advanced(Rows rows, int count) noexcept nogil:
    """`count` bytes further on. The compiler would otherwise keep a pointer for every lane."""
    return Rows(opaque(rows.start + count), <size_t>opaque(<uint8_t*>rows.stride))


cdef inline words each_byte(int value) noexcept nogil:
    return splat_word(<uint8_t>value * 0x01010101U)


cdef inline words repeat_byte(words v, int index) noexcept nogil:
    return pick_bytes(v, index, index, index, index)


cdef inline words spread_bits(words v, int start, int target) noexcept nogil:
    """Four bits from `start` on, one in each byte, at bit `target`."""
    return times(bits(v, start, 0xF), 0x00204081U << target) & each_byte(1 << target)


cdef inline words spread_bit_pairs(words v, int index) noexcept nogil:
    """The four pairs of bits of a byte, one in each byte, at bits 4 and 5."""
    cdef words pairs = byte(v, index)
    pairs |= pairs << 12
    return (pairs << 4 | pairs << 10) & 0x30303030


cdef inline words spread_nibbles(const words* packed, int offset) noexcept nogil:
    """The four nibbles of the two bytes at an even `offset`, one in each byte."""
    return sign_nibbles(packed[offset // 4], offset % 4, offset % 4 + 1) & 0x0F0F0F0F


cdef inline words word_at_2(Quad head, int index) noexcept nogil:
    """Word `index` of what follows the first two bytes."""
    return head.w[index] >> 16 | head.w[index + 1] << 16


cdef inline floats span_scale(Sink sink, floats scale, words factors, int index) noexcept nogil:
    if sink.coding.row_header_bytes == 4:  # times_byte would lose the bits of a tiny float32
        return scale * to_floats(shift_signed(factors << 24 - 8 * index, 24))
    return times_byte(scale, &factors, index)


cdef inline words lookup_32(const uint8_t* table, words low, words high, int bit) noexcept nogil:
    """By the nibbles `low`, and by one bit of each byte of `high`."""
    return choose_bytes(high, bit, lookup(table + 16, low), lookup(table, low))


cdef inline void emit_planes(
    Sink sink, const words* packed, const words* third, int first, const SpanScales* scales,
    size_t at,
) noexcept nogil:
    """The four spans of word `at` of the scales, from bit pair `first` of the packed bytes on.

    A nibble's two pairs stay where they lie, which saves shifts. Each has its own table, whose
    index also holds the flag and any third bit.
    """
    cdef const uint8_t* tables = &IQ3_K_CODES[0] if third else &IQ2_K_CODES[0]
    cdef words codes[8]
    cdef words flag, index
    cdef int span, k, plane, upper, word, length = sink.arithmetic.length
    for span in range(4):
        plane = first + span * length // 8
        upper = plane % 2
        flag = repeat_byte(scales.flags[at], span) >> 3 * upper
        for k in range(length):
            word = (span * length + k) % 8
            index = flag
            if third:  # unlike an or, this keeps the compiler to two three-way operations
                index ^= bits(third[word], plane - 2 + upper, 0x04040404 >> upper)
            index |= bits(packed[word], plane // 2 * 4, 0x03030303 << 2 * upper)
            codes[k] = lookup(tables + 16 * upper, index)
        emit(sink, codes, span_scale(sink, scales.scale, scales.factors[at], span))


cdef inline void emit_two_or_three_bits(
    Rows rows, Sink sink, const SpanScales* scales, bint has_third
) noexcept nogil:
    """64 bytes of bit pairs, and perhaps 32 of third bits."""
    cdef words packed[8]
    cdef words third_bits[8]
    cdef const words* third = &third_bits[0] if has_third else NULL
    cdef size_t half = 0
    cdef int k
    load_words(rows, 64, 8 * has_third, third_bits)
    while half < 2:
        load_words(rows, 0, 8, packed)
        rows = advanced(rows, 32)
        emit_planes(sink, packed, third, 0, scales, half * 32 // sink.coding.span)
        if sink.coding.span == 16:
            emit_planes(sink, packed, third, 2, scales, 2 * half + 1)
        for k in range(8 * has_third):
            third_bits[k] >>= 4
        half = next_rolled(half)


cdef inline void emit_four_to_six_bits(
    Rows rows, Sink sink, const SpanScales* scales, int index_bits
) noexcept nogil:
    """128 bytes of nibbles, then 32 bytes for each further bit. A flag is added to the code."""
    cdef words packed[8]
    cdef words high[16]
    cdef words codes[8]
    cdef words low, upper, flag
    cdef size_t step = 0, group  # of four spans, and of 32 weights
    cdef int span, k, word, bit, length = sink.arithmetic.length
    load_words(rows, 128, 8 * (index_bits - 4), high)
    while step < <size_t>(16 // length):
        for span in range(4):
            flag = repeat_byte(scales.flags[step], span)
            group = step * (length // 2) + span * length // 8
            if span * length % 16 == 0:
                load_words(rows, 0, 8, packed)
                rows = advanced(rows, 32)
            for k in range(length):
                word = (span * length + k) % 16
                if index_bits == 4:
                    low = bits(packed[word // 8 * 4 + word % 4], word & 4, 0x0F0F0F0F)
                else:
                    low = bits(packed[word % 8], word // 8 * 4, 0x0F0F0F0F)
                if index_bits == 4:
                    codes[k] = lookup(IQ4_CODES, low)
                elif index_bits == 5:
                    codes[k] = lookup_32(IQ5_K_CODES, low, high[word % 8], group)
                else:
                    upper, bit = high[step // 2 * 8 + word % 8], 2 * (group % 4)
                    codes[k] = choose_bytes(
                        upper, bit + 1,
                        lookup_32(&IQ6_K_CODES[32], low, upper, bit),
                        lookup_32(IQ6_K_CODES, low, upper, bit),
                    )
                codes[k] = add_bytes(codes[k], flag)
            emit(sink, codes, span_scale(sink, scales.scale, scales.factors[step], span))
        step = next_rolled(step)


cdef inline void read_scale_and_flags(words first, int target, SpanScales* scales) noexcept nogil:
    """The first word of a _K block: a float16, and the flags of its sixteen spans."""
    cdef int k
    scales.scale = low_half(first)
    for k in range(4):
        scales.flags[k] = spread_bits(first, 16 + 4 * k, target)


cdef inline void decode_iq2_k(Rows rows, Sink sink) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef SpanScales scales
    cdef int k
    read_scale_and_flags(head.w[0], 3, &scales)
    for k in range(4):
        scales.factors[k] = add_bytes(spread_nibbles(head.w, 4 + 2 * k), each_byte(-8))
    emit_two_or_three_bits(advanced(rows, 12), sink, &scales, False)


cdef inline void decode_iq3_k(Rows rows, Sink sink) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef SpanScales scales
    cdef words signs
    cdef int k
    read_scale_and_flags(head.w[0], 3, &scales)
    for k in range(4):  # an odd magnitude, which flipping its upper seven bits negates
        signs = spread_bits(head.w[1], 4 * k, 1)
        scales.factors[k] = (spread_nibbles(head.w, 6 + 2 * k) << 1 | 0x01010101) ^ (
            (signs << 7) - signs
        )
    emit_two_or_three_bits(advanced(rows, 14), sink, &scales, True)


cdef inline void decode_iq4_or_iq5_k(Rows rows, Sink sink, int index_bits) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef SpanScales scales
    cdef int k
    read_scale_and_flags(head.w[0], 6 - index_bits, &scales)
    for k in range(4):
        scales.factors[k] = add_bytes(
            spread_nibbles(head.w, 8 + 2 * k) | spread_bit_pairs(head.w[1], k), each_byte(-32)
        )
    emit_four_to_six_bits(advanced(rows, 16), sink, &scales, index_bits)


cdef inline void decode_iq4_k(Rows rows, Sink sink) noexcept nogil:
    decode_iq4_or_iq5_k(rows, sink, 4)


cdef inline void decode_iq5_k(Rows rows, Sink sink) noexcept nogil:
    decode_iq4_or_iq5_k(rows, sink, 5)


cdef inline void decode_iq6_k(Rows rows, Sink sink) noexcept nogil:
    cdef SpanScales scales
    read_scale_and_flags(load(rows, 0).w[0], 0, &scales)
    load_words(rows, 4, 4, scales.factors)
    emit_four_to_six_bits(advanced(rows, 20), sink, &scales, 6)


cdef inline void decode_iq2_or_iq3_ks(Rows rows, Sink sink, bint has_third) noexcept nogil:
    """Eight flags and the eight fifth bits of the factors, in either order, then their nibbles."""
    cdef Quad head = load(rows, 0)
    cdef SpanScales scales
    cdef words low
    cdef int k
    scales.scale = sink.progress.row_scale
    for k in range(2):
        if has_third:
            low = bits(word_at_2(head, 0), 4 * k, 0x0F0F0F0F)
        else:
            low = spread_nibbles(head.w, 2 + 2 * k)
        scales.flags[k] = spread_bits(head.w[0], 8 * has_third + 4 * k, 3)
        scales.factors[k] = add_bytes(
            low | spread_bits(head.w[0], 8 - 8 * has_third + 4 * k, 4), each_byte(-16)
        )
    emit_two_or_three_bits(advanced(rows, 6), sink, &scales, has_third)


cdef inline void decode_iq2_ks(Rows rows, Sink sink) noexcept nogil:
    decode_iq2_or_iq3_ks(rows, sink, False)


cdef inline void decode_iq3_ks(Rows rows, Sink sink) noexcept nogil:
    decode_iq2_or_iq3_ks(rows, sink, True)


cdef inline words odd_factors(words packed) noexcept nogil:
    """Each byte less its lowest bit, which is a flag, and less 127."""
    return (packed | 0x01010101) ^ 0x80808080U


cdef inline void decode_iq4_or_iq5_ks(Rows rows, Sink sink, int index_bits) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef SpanScales scales
    cdef int k
    scales.scale = sink.progress.row_scale
    for k in range(2):
        scales.flags[k] = (head.w[k] & 0x01010101) << 6 - index_bits
        scales.factors[k] = odd_factors(head.w[k])
    emit_four_to_six_bits(advanced(rows, 8), sink, &scales, index_bits)


cdef inline void decode_iq4_ks(Rows rows, Sink sink) noexcept nogil:
    decode_iq4_or_iq5_ks(rows, sink, 4)


cdef inline void decode_iq5_ks(Rows rows, Sink sink) noexcept nogil:
    decode_iq4_or_iq5_ks(rows, sink, 5)


cdef inline void decode_iq4_kss(Rows rows, Sink sink) noexcept nogil:
    """Each 16 bits are one bit of IQ4_KS's factor and flag, and four nibbles in a Gray code."""
    cdef words packed[8]
    cdef words nibbles[4]
    cdef words codes[8]
    cdef words factor, flag
    cdef size_t quarter = 0
    cdef int span, k
    while quarter < 4:
        load_words(rows, 0, 8, packed)
        rows = advanced(rows, 32)
        for span in range(2):
            factor = splat_word(0)
            for k in range(4):
                factor |= bits(packed[4 * span + k], -2 * k, 0x00010001 << 2 * k)
                nibbles[k] = packed[4 * span + k] & 0xFFFEFFFEU
                nibbles[k] ^= nibbles[k] >> 1
            flag = repeat_byte(bits(factor, -2, 4), 0)
            split_nibbles(nibbles, 4, codes)
            for k in range(8):
                codes[k] = add_bytes(lookup(IQ4_CODES, codes[k]), flag)
            factor = odd_factors(factor | factor >> 15)
            emit(sink, codes, span_scale(sink, sink.progress.row_scale, factor, 0))
        quarter = next_rolled(quarter)


cdef inline void decode_iq2_kl(Rows rows, Sink sink) noexcept nogil:
    """An index of five bits stands for two weights. There are no flags."""
    cdef Quad head = load(rows, 0), fifth = load(rows, 70)
    cdef words factors[2]
    cdef words packed[8]
    cdef words codes[8]
    cdef size_t half = 0
    cdef int span, k
    for k in range(2):
        factors[k] = add_bytes(
            bits(word_at_2(head, 0), 4 * k, 0x0F0F0F0F) | spread_bit_pairs(head.w[0], k),
            each_byte(-32),
        )
    while half < 2:
        load_words(rows, 6, 8, packed)
        rows = advanced(rows, 32)
        for span in range(4):
            for k in range(8):
                codes[k] = lookup_32(
                    &IQ2_KL_CODES[32 * (k % 2)],
                    bits(packed[span // 2 * 4 + k // 2], 4 * (span % 2), 0x0F0F0F0F),
                    fifth.w[k // 2], 4 * half + span,
                )
            emit(sink, codes, span_scale(sink, sink.progress.row_scale, factors[half], span))
        half = next_rolled(half)


cdef inline void decode_q6_0(Rows rows, Sink sink) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef words codes[8]
    cdef int k
    load_nibbles(rows, 10, codes)
    for k in range(8):
        codes[k] |= bits(word_at_2(head, k % 2), 4 * (k // 2 % 2) + 2 * (k // 4) - 4, 0x30303030)
    emit(sink, codes, low_half(head.w[0]))
