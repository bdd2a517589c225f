# Spans of weights and of activations, and their product.
cdef enum:
    FLOAT_SPAN = 8  # weights in a span of floats
    # A span of prepared activations is its int8 words, then these.
    BIAS = 0  # MAGIC_BITS, less what the codes' zero point adds to the dot product
    PAIR_BIAS = 1  # two int16 that centre the sums, where the ISA needs that
    SCALE = 2
    MAGIC_TIMES_SCALE = 3  # negated
    SUM = 4  # of the dequantised activations
    SPAN_FIELDS = 5  # and where the ISA opposes pairs, a mask for each word of codes
    # The float 1.5 * 2**23. Adding a small integer to its bits adds that integer to its value.
    MAGIC_BITS = 0x4B400000
    MAGIC = 12582912

# What multiplying needs of a Coding. Formats that agree on it share their tile kernels.
ctypedef struct Arithmetic:
    int length  # words of codes in a span
    bint is_float
    bint has_minimum
    int mode


cdef inline Arithmetic arithmetic_of(Coding coding) noexcept nogil:
    if coding.largest == 0:
        return Arithmetic(coding.span, True, False, 0)
    cdef int length = coding.span // 4, mode = dot_mode(coding.zero, coding.largest, length)
    return Arithmetic(length, False, coding.has_minimum, mode)


cdef inline int prepared_words(Arithmetic how) noexcept nogil:
    return how.length if how.is_float else how.length * (1 + dot_opposes(how.mode)) + SPAN_FIELDS


cdef inline int prepared_span(Coding coding) noexcept nogil:
    return prepared_words(arithmetic_of(coding))


cdef inline int unpacked_words(Arithmetic how) noexcept nogil:
    """An unpacked span is its floats, or its codes, scale and minimum."""
    return how.length + (0 if how.is_float else 2)


cdef inline int position(Order order, int word, int byte) noexcept nogil:
    """Which weight a byte of decoded codes stands for."""
    if order == PLANES_OF_4:
        return 16 * (word // 2 % 2) + 4 * byte + 2 * (word % 2) + (word < 4)
    if order == PLANES_OF_8:
        return 8 * byte + 4 * (word // 2 % 2) + word % 2 + 2 * (word < 4)
    if order == ALTERNATING:
        return 8 * (word // 2) + 2 * byte + word % 2
    if order == BY_FOURS:
        return 16 * (word // 4) + 4 * byte + word % 4
    if order == BY_TWOS:
        return 16 * (word // 4) + 8 * (byte // 2) + 2 * (word % 4) + 1 - byte % 2
    return 4 * word + byte


cdef inline floats splat_bits(uint32_t value) noexcept nogil:
    return as_floats(splat_word(value))


# Every product on every path is an exact integer sum and then add_span, in which each lane takes
# the same float steps in the same order at any vector width. That is why the bits never differ.
cdef inline void add_word(
    Arithmetic how, int fourfold, int strips, int k, words codes, const uint32_t* token,
    words* sum, words* first_half,
) noexcept nogil:
    """Adds word k of a span's codes, times a token, to `sum`. Word 0 begins it.

    The first `fourfold` words hold four times their codes. With room for a `first_half`, the sum
    is made in two halves, which hides dot4's latency.
    """
    cdef const uint32_t* fields = token + how.length
    if how.is_float:
        sum[0] = as_words(
            fused(as_floats(codes), splat_bits(token[k]), as_floats(sum[0])) if k
            else as_floats(codes) * splat_bits(token[k])
        )
        return
    if k == 0:
        sum[0] = dot_begin(how.mode, 0 if fourfold else fields[BIAS], fields[PAIR_BIAS])
    elif first_half and k == 4:
        first_half[0] = shift_signed(sum[0], 2) if fourfold else sum[0]
        sum[0] = splat_word(fields[BIAS] if fourfold else 0)
    elif k == fourfold:
        sum[0] = dot_quarter(sum[0], fields[BIAS])
    if dot_opposes(how.mode):
        codes ^= splat_word(fields[SPAN_FIELDS + k])
    sum[0] = dot4(how.mode, sum[0], codes, token, k, strips)
    if first_half and k == 7:
        sum[0] += first_half[0]


cdef inline words add_neighbours(int mode, words first, words second) noexcept nogil:
    return dot_add(mode, even_words(first, second), odd_words(first, second))


cdef inline void add_untransposed_word(
    Arithmetic how, int k, words codes, const uint32_t* token, words* sums
) noexcept nogil:
    """add_word for codes as load_untransposed leaves them. Its sum ends in the first of four.

    The sums are exact, so adding across lanes at the end gives the same ones.
    """
    cdef const uint32_t* fields = token + how.length
    cdef int row = k % 4
    if dot_opposes(how.mode):
        codes ^= repeat_four(fields + SPAN_FIELDS + k - row)
    sums[row] = dot_words(how.mode, k < 4, sums[row], codes, repeat_four(token + k - row))
    if k == how.length - 3:
        sums[0] = add_neighbours(how.mode, sums[0], sums[1])
    if k == how.length - 1:
        sums[0] = add_neighbours(how.mode, sums[0], add_neighbours(how.mode, sums[2], sums[3]))
        if not dot_begins_at_zero(how.mode):
            sums[0] = dot_add(
                how.mode, sums[0], dot_begin(how.mode, fields[BIAS], fields[PAIR_BIAS])
            )
    finished(as_floats(sums[0 if k in (how.length - 3, how.length - 1) else row]))


cdef inline floats add_span(
    Arithmetic how, floats total, words sum, const uint32_t* fields, floats scale, floats minimum
) noexcept nogil:
    if how.is_float:
        return total + as_floats(sum)
    cdef floats term  # either way, the sum times the activations' scale, rounded once
    sum = dot_end(how.mode, sum, fields[BIAS])
    if dot_is_biased(how.mode):
        term = fused(
            as_floats(sum), splat_bits(fields[SCALE]), splat_bits(fields[MAGIC_TIMES_SCALE])
        )
    else:
        term = to_floats(sum) * splat_bits(fields[SCALE])
    total = fused(term, scale, total)
    return fused(splat_bits(fields[SUM]), minimum, total) if how.has_minimum else total
