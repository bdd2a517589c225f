# Blocks of 256 weights whose spans have integer scales of their own.


cdef inline floats times_byte(floats scale, const words* factors, int index) noexcept nogil:
    """`scale` times the signed byte `index`. On top of a word, a byte needs no sign extension."""
    return scale * splat(1.0 / (1 << 24)) * to_floats(move_byte(factors[index // 4], index % 4, 3))


cdef inline void decode_q2_k(Rows rows, Sink sink) noexcept nogil:
    cdef Quad pairs = load(rows, 0)
    cdef words tail = load(rows, 68).w[3]
    cdef floats scale = low_half(tail), minimum = -high_half(tail)
    cdef words factors[2]
    cdef words packed[8]
    cdef words codes
    cdef int half, span, plane, k
    for half in range(2):
        load_words(rows, 16 + 32 * half, 8, packed)
        set_aside(sink, packed)
        for span in range(8):
            plane = span // 2  # odd ones stay in place, as four times their codes
            for k in range(4):
                codes = bits(
                    packed[4 * (span % 2) + k], plane // 2 * 4, 0x03030303 << plane % 2 * 2
                )
                emit_word(sink, k, codes)
            split_nibbles(pairs.w + 2 * half + span // 4, 1, factors)
            emit_scales(
                sink,
                times_byte(scale * splat(0.25) if plane % 2 else scale, factors, span % 4),
                times_byte(minimum, factors + 1, span % 4),
            )


cdef inline void decode_q3_k(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 108)
    cdef Quad tail = load(rows, 92)
    cdef words scales[4]
    cdef words high[16]
    cdef words packed[8]
    cdef words codes
    cdef int half, span, k, word
    split_nibbles(tail.w + 1, 2, scales)
    for k in range(4):
        scales[k] |= bits(tail.w[3], 2 * k - 4, 0x30303030)
        scales[k] = add_bytes(scales[k], splat_word(0xE0E0E0E0U))  # minus 32
    load_words(rows, 0, 8, high)
    ready_bit_planes(sink, high)
    for half in range(2):
        load_words(rows, 32 + 32 * half, 8, packed)
        set_aside(sink, packed)
        for span in range(8):
            for k in range(4):
                word = 4 * (span % 2) + k
                codes = bits(packed[word], 2 * (span // 2), 0x03030303)
                emit_word(sink, k, codes | bit_plane(sink, high + word, 4 * half + span // 2, 2))
            emit_scales(sink, times_byte(scale, scales, 8 * half + span), splat(0))


cdef inline void decode_q4_or_q5_k(Rows rows, Sink sink, bint has_fifth) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef floats scale = low_half(head.w[0]), minimum = -high_half(head.w[0])
    cdef words factors[4]  # eight 6-bit scales, then eight minimums
    cdef words fifth[16]
    cdef words packed[8]
    cdef words codes
    cdef int span, k
    for k in range(2):
        factors[2 * k] = head.w[1 + k] & 0x3F3F3F3F
        factors[2 * k + 1] = bits(head.w[3], 4 * k, 0x0F0F0F0F) | bits(head.w[1 + k], 2, 0x30303030)
    if has_fifth:
        load_codes(sink, rows, 16, 8, fifth)
        ready_bit_planes(sink, fifth)
    for span in range(8):
        if span % 2 == 0:
            load_codes(sink, rows, 16 + 32 * has_fifth + 16 * span, 8, packed)
        for k in range(8):
            codes = bits(packed[k], 4 * (span % 2), 0x0F0F0F0F)
            emit_word(sink, k, codes | bit_plane(sink, fifth + k, span, 4) if has_fifth else codes)
        emit_scales(sink, times_byte(scale, factors, span), times_byte(minimum, factors + 2, span))


cdef inline void decode_q4_k(Rows rows, Sink sink) noexcept nogil:
    decode_q4_or_q5_k(rows, sink, False)


cdef inline void decode_q5_k(Rows rows, Sink sink) noexcept nogil:
    decode_q4_or_q5_k(rows, sink, True)


cdef inline void decode_q6_k(Rows rows, Sink sink) noexcept nogil:
    cdef floats scale = load_half(rows, 208)
    cdef Quad scales = load(rows, 192)
    cdef words low[16]
    cdef words high[8]
    cdef words codes
    cdef int half, span, k
    for half in range(2):
        for span in range(8):
            if span == 0 or span == 2:
                load_words(rows, 64 * half + 16 * span, 8, low + 4 * span)
            if span == 0:
                load_words(rows, 128 + 32 * half, 8, high)
                set_aside(sink, high)
            for k in range(4):
                codes = bits(low[4 * (span % 4) + k], 4 * (span // 4), 0x0F0F0F0F)
                codes |= bits(high[4 * (span % 2) + k], 2 * (span // 2) - 4, 0x30303030)
                emit_word(sink, k, codes)
            emit_scales(sink, times_byte(scale, scales.w, 8 * half + span), splat(0))


cdef inline void decode_iq4_xs(Rows rows, Sink sink) noexcept nogil:
    cdef Quad head = load(rows, 0)
    cdef floats scale = low_half(head.w[0])
    cdef words codes[8]
    cdef words factors[2]  # of the even spans, and of the odd ones
    # Each byte of `high` gets the four top bits of two spans.
    cdef words high = move_byte(head.w[0], 2, 0) | move_byte(head.w[0], 3, 2)
    cdef int span, k
    high |= high << 4
    split_nibbles(head.w + 1, 1, factors)
    for span in range(2):
        factors[span] |= bits(high, 2 * span - 4, 0x30303030)
        factors[span] = add_bytes(factors[span], splat_word(0xE0E0E0E0U))  # minus 32
    for span in range(8):
        load_nibble_codes(sink, rows, 8 + 16 * span, codes)
        for k in range(8):
            emit_word(sink, k, lookup(IQ4_CODES, codes[k]))
        emit_scales(sink, times_byte(scale, factors + span % 2, span // 2), splat(0))
