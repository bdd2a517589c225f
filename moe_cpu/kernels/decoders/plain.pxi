# Floats, and the formats whose blocks are a scale and packed codes.


cdef inline void decode_f32(Rows rows, Sink sink) noexcept nogil:
    cdef words values[16]
    cdef int span
    load_words(rows, 0, 16, values)
    for span in range(2):
        emit(sink, values + 8 * span, splat(1))


cdef inline void decode_f16(Rows rows, Sink sink) noexcept nogil:
    cdef floats values[16]
    cdef int span
    transpose_halves(rows, 0, values)
    for span in range(2):
        emit(sink, <words*>values + 8 * span, splat(1))


cdef inline void decode_bf16(Rows rows, Sink sink) noexcept nogil:
    cdef words pairs[8]
    cdef words values[8]
    cdef int span, k
    load_words(rows, 0, 8, pairs)
    for span in range(2):
        for k in range(4):
            values[2 * k] = pairs[4 * span + k] << 16
            values[2 * k + 1] = pairs[4 * span + k] & 0xFFFF0000U
        emit(sink, values, splat(1))


cdef inline void decode_q1_0(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0)
    cdef Quad packed = load(rows, 2)
    cdef words codes[8]
    cdef int span, k
    for span in range(4):
        for k in range(8):
            codes[k] = bits(packed.w[span], 4 * (k // 2 % 2) + k % 2 - 1, 0x02020202 << 2 * (k < 4))
        emit(sink, codes, scale)


cdef inline void emit_bit_pairs(Sink sink, Quad packed, floats scale) noexcept nogil:
    cdef words codes[8]
    cdef int span, k
    for span in range(2):
        for k in range(8):
            codes[k] = bits(packed.w[2 * span + k // 2 % 2], 4 * (k % 2), 0x03030303 << 2 * (k < 4))
        emit(sink, codes, scale)


cdef inline void decode_q2_0(Rows rows, Sink sink) noexcept nogil:
    emit_bit_pairs(sink, load(rows, 2), load_half(rows, 0))


cdef inline void decode_pq2_0(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 0)
    emit_bit_pairs(sink, load(rows, 2), scale)
    emit_bit_pairs(sink, load(rows, 18), scale)


cdef inline void split_nibbles(const words* packed, int count, words* codes) noexcept nogil:
    """The low nibbles of `count` words, then their high ones."""
    cdef int k
    for k in range(2 * count):
        codes[k] = bits(packed[k % count], 4 * (k // count), 0x0F0F0F0F)


cdef inline void load_nibbles(Rows rows, int offset, words* codes) noexcept nogil:
    cdef Quad packed = load(rows, offset)
    split_nibbles(packed.w, 4, codes)


cdef inline void load_nibble_codes(Sink sink, Rows rows, int offset, words* codes) noexcept nogil:
    """load_nibbles by way of load_codes."""
    cdef words packed[4]
    load_codes(sink, rows, offset, 4, packed)
    split_nibbles(packed, 4, codes)


cdef inline void translate(const uint8_t* table, words* codes, int count) noexcept nogil:
    cdef int k
    for k in range(count):
        codes[k] = lookup(table, codes[k])


cdef inline void add_fifth_bits(words fifth, words* codes) noexcept nogil:
    """Bit j of `fifth` belongs to weight j. The product moves four bits into four bytes."""
    cdef int k
    for k in range(8):
        codes[k] |= times(bits(fifth, 4 * k, 0xF), 0x02040810) & 0x10101010


cdef inline void decode_q4_0(Rows rows, Sink sink) noexcept nogil:
    cdef words codes[8]
    load_nibble_codes(sink, rows, 2, codes)
    emit(sink, codes, load_half(rows, 0))


cdef inline void decode_q4_1(Rows rows, Sink sink) noexcept nogil:
    cdef words head = load(rows, 0).w[0]
    cdef words codes[8]
    load_nibble_codes(sink, rows, 4, codes)
    emit_with_minimum(sink, codes, low_half(head), high_half(head))


cdef inline void decode_q5_0(Rows rows, Sink sink) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef words codes[8]
    load_nibbles(rows, 6, codes)
    add_fifth_bits(head.w[0] >> 16 | head.w[1] << 16, codes)
    emit(sink, codes, low_half(head.w[0]))


cdef inline void decode_q5_1(Rows rows, Sink sink) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef words codes[8]
    load_nibbles(rows, 8, codes)
    add_fifth_bits(head.w[1], codes)
    emit_with_minimum(sink, codes, low_half(head.w[0]), high_half(head.w[0]))


cdef inline void decode_q8_0(Rows rows, Sink sink) noexcept nogil:
    cdef words codes[8]
    cdef int k
    load_codes(sink, rows, 2, 8, codes)
    for k in range(8):
        codes[k] ^= splat_word(SIGN_FLIP) * 0x01010101
    emit(sink, codes, load_half(rows, 0))


cdef inline void decode_iq4_nl(Rows rows, Sink sink) noexcept nogil:
    cdef words codes[8]
    load_nibble_codes(sink, rows, 2, codes)
    translate(IQ4_CODES, codes, 8)
    emit(sink, codes, load_half(rows, 0))


cdef inline void decode_mxfp4(Rows rows, Sink sink) noexcept nogil:
    cdef words exponent = bits(load(rows, 0).w[0], -23, 0x7F800000)
    cdef words codes[8]
    load_nibble_codes(sink, rows, 1, codes)
    translate(FP4_CODES, codes, 8)
    # 2 ** (exponent - 128), which is subnormal for exponents 0 and 1.
    emit(sink, codes, as_floats(larger(exponent - 0x800000, (exponent >> 2) + 0x200000)))


cdef inline void decode_nvfp4(Rows rows, Sink sink) noexcept nogil:
    cdef words scales = load(rows, 0).w[0], e4m3
    cdef words packed[8]
    cdef words codes[4]
    cdef int span
    load_words(rows, 4, 8, packed)
    for span in range(4):
        split_nibbles(packed + 2 * span, 2, codes)
        translate(FP4_CODES, codes, 4)
        e4m3 = byte(scales, span)
        e4m3 &= words_above(e4m3 ^ 0x7F, splat_word(0))  # ggml reads the NaN, 0x7F, as zero
        emit(sink, codes, low_half(bits(e4m3, -7, 0x3F80)) * splat(128))


cdef inline void decode_tq2_0(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 64)
    cdef words packed[8]
    cdef words codes[8]
    cdef int half, span, k
    for half in range(2):
        load_words(rows, 32 * half, 8, packed)
        for span in range(4):
            for k in range(8):
                codes[k] = bits(packed[k], 2 * span, 0x03030303)
            emit(sink, codes, scale)


cdef inline words next_trits(words* fractions) noexcept nogil:
    """Each byte is a base-3 fraction of 256. Takes its leading digit off."""
    cdef words v = fractions[0]
    fractions[0] = add_bytes(add_bytes(v, v), v)
    return (bytes_above(v, 85) & 0x01010101) + (bytes_above(v, 170) & 0x01010101)


cdef inline void decode_tq1_0(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 52)
    cdef words fractions[13]
    cdef words codes[8]
    cdef int span, k
    load_words(rows, 0, 12, fractions)
    fractions[12] = load(rows, 36).w[3]
    for span in range(5):
        for k in range(8):
            codes[k] = next_trits(fractions + k)
        emit(sink, codes, scale)
    for span in range(3):
        for k in range(8):
            codes[k] = next_trits(fractions + (12 if span == 2 and k >= 4 else 8 + k % 4))
        emit(sink, codes, scale)
