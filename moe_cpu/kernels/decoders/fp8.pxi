# F8_E4M3: a sign, four bits of exponent and three of mantissa. It is decoded by way of bfloat16,
# four weights at a time, since a float multiplication would be slow on its subnormals.
cdef uint8_t FP8_TOP_BYTES[16]  # by a weight's high nibble; only the sign where the rest is zero
cdef uint8_t FP8_SMALL_BYTES[32]  # of the sixteen smallest magnitudes: low bytes, then top bytes

FP8_TOP_BYTES = [(nibble & 8) << 4 | (60 + nibble % 8 if nibble % 8 else 0) for nibble in range(16)]
FP8_SMALL_BYTES = codebooks.bfloat16_bytes([mantissa / 512 for mantissa in range(16)])


cdef inline void four_fp8(words packed, words* values) noexcept nogil:
    cdef words magnitude = packed & 0x7F7F7F7F
    cdef words is_large = magnitude + 0x70707070, is_nan = magnitude + 0x01010101  # in the top bits
    cdef words top = lookup(FP8_TOP_BYTES, bits(packed, 4, 0x0F0F0F0F))
    cdef words low = choose_bytes(
        is_large, 7, bits(packed, -4, 0xF0F0F0F0U), lookup(FP8_SMALL_BYTES, magnitude)
    )
    top = choose_bytes(is_large, 7, top, top | lookup(&FP8_SMALL_BYTES[16], magnitude))
    top = choose_bytes(is_nan, 7, splat_word(0x7F7F7F7F), top)
    cdef words even = select(splat_word(0x00FF00FF), low, top << 8)
    cdef words odd = select(splat_word(0x00FF00FF), low >> 8, top)
    values[0], values[1] = even << 16, odd << 16
    values[2], values[3] = even & 0xFFFF0000U, odd & 0xFFFF0000U


cdef inline void decode_f8_e4m3(Rows rows, Sink sink) noexcept nogil:
    cdef words packed[8]
    cdef words values[8]
    cdef int span, k
    load_words(rows, 0, 8, packed)
    for span in range(4):
        for k in range(2):
            four_fp8(packed[2 * span + k], values + 4 * k)
        emit(sink, values, splat(1))
