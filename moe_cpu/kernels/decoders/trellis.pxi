# ik_llama.cpp's trellis formats, IQ1_KT to IQ4_KT. A run of four or eight weights is stored as the
# seed of a random number generator, which multiplies its 32-bit state by a constant at each step.
# A weight's level is the sum of the low six bits of the state's four bytes, less 126.
cdef enum:
    FIRST_SEED = 4096  # is added to every stored seed

cdef uint32_t TRELLIS_STEPS[8]  # what takes a seed to each of its states; doubled for odd weights
cdef uint32_t BYTE_SUM_FACTORS[4]  # as activations, of which dot4 may load four words

TRELLIS_STEPS = [codebooks.TRELLIS_MULTIPLIER ** (k + 1) << k % 2 & 0xFFFFFFFF for k in range(8)]
BYTE_SUM_FACTORS = [0x01010101, 0x80808080, 0, 0]  # four times 1, and four times -128


cdef inline words two_levels(words seed, int first) noexcept nogil:
    """Weights `first` and `first` + 1 of a run, as two bytes that are zero at 128.

    A dot product adds up the fields. No byte holds the 256 that would move the second sum into
    place, so its fields are complemented and doubled, and meet -128.
    """
    cdef int mode = dot_mode(1, 3, 2)  # that of small codes with a bias: these sums fit 16 bits too
    cdef uint32_t bias = 256 * 4 * 63 + 0x0202
    cdef words low = seed * splat_word(TRELLIS_STEPS[first]) & 0x3F3F3F3F
    cdef words high = ~(seed * splat_word(TRELLIS_STEPS[first + 1])) & 0x7E7E7E7E
    cdef words sum = dot4(mode, dot_begin(mode, bias, 0), low, BYTE_SUM_FACTORS, 0, 2)
    return dot_end(mode, dot4(mode, sum, high, BYTE_SUM_FACTORS, 1, 2), bias)


cdef inline words four_levels(words seed, int first) noexcept nogil:
    return two_levels(seed, first) | two_levels(seed, first + 2) << 16


cdef inline void runs_of_eight(const words* pairs, bint alternate, words* levels) noexcept nogil:
    """A span's levels from two words of 16-bit seeds. The runs may alternate between the words."""
    cdef words seed
    cdef int run, word, upper, k
    for run in range(4):
        word, upper = (run % 2, run // 2) if alternate else (run // 2, run % 2)
        seed = bits(pairs[word], 16 * upper, 0xFFFF) + FIRST_SEED
        for k in range(2):
            levels[2 * run + k] = four_levels(seed, 4 * k)


cdef inline void emit_levels(Sink sink, words* levels, floats factor) noexcept nogil:
    cdef int k
    for k in range(8):
        levels[k] ^= each_byte(0x80 ^ SIGN_FLIP)
    emit(sink, levels, sink.progress.row_scale * factor)


cdef inline floats iq4_level(words nibble) noexcept nogil:
    """IQ4_NL's level for the lowest nibble."""
    return to_floats(shift_signed((lookup(IQ4_CODES, nibble & 0xF) ^ SIGN_FLIP) << 24, 24))


cdef inline words factor_nibble(words packed, int span) noexcept nogil:
    """Moves a span's nibble to the bottom. The first four are the low ones of the four bytes."""
    return packed >> 8 * (span % 4) + span // 4 * 4


cdef inline void decode_iq1_kt(Rows rows, Sink sink) noexcept nogil:
    # A byte for each span, with its factor and its seeds' top bits. Then the seeds' low bytes,
    # and their middle nibbles.
    cdef words packed[14]
    cdef words pairs[2]
    cdef words levels[8]
    cdef words head, high
    cdef size_t span = 0
    load_words(rows, 0, 12, packed)
    load_words(rows, 40, 4, packed + 10)
    while span < 8:
        head = packed[span // 4] >> 8 * (span % 4)
        high = (packed[10 + span % 4] >> span // 4 * 4 & 0x0F0F0F0F) | spread_bits(head, 4, 4)
        pairs[0] = select(splat_word(0x00FF00FF), packed[2 + span], high << 8)
        pairs[1] = select(splat_word(0x00FF00FF), packed[2 + span] >> 8, high)
        runs_of_eight(pairs, True, levels)
        emit_levels(sink, levels, iq4_level(head))
        span = next_rolled(span)


cdef inline void decode_iq2_kt(Rows rows, Sink sink) noexcept nogil:
    cdef words factors = load(rows, 0).w[0]
    cdef words pairs[16]
    cdef words levels[8]
    cdef size_t span = 0
    load_words(rows, 4, 16, pairs)
    while span < 8:
        runs_of_eight(pairs + 2 * span, False, levels)
        emit_levels(sink, levels, iq4_level(factor_nibble(factors, span)))
        span = next_rolled(span)


cdef inline void decode_iq3_kt(Rows rows, Sink sink) noexcept nogil:
    """The generator gives only the magnitudes, and each weight has a sign bit."""
    cdef words factors = load(rows, 0).w[0], negated
    cdef words packed[24]  # sixteen words of seeds, then eight of signs
    cdef words levels[8]
    cdef size_t span = 0
    cdef int k
    load_words(rows, 4, 24, packed)
    while span < 8:
        runs_of_eight(packed + 2 * span, False, levels)
        for k in range(8):  # a level's top bit is set unless it is negative
            negated = splat_word(0x01010100) - levels[k]  # 256 less each byte, none of which is 0
            levels[k] = choose_bytes(levels[k] ^ packed[16 + k] << 7 - span, 7, levels[k], negated)
        emit_levels(sink, levels, to_floats(factor_nibble(factors, span) & 0xF))
        span = next_rolled(span)


cdef inline void decode_iq4_kt(Rows rows, Sink sink) noexcept nogil:
    # A word for each span: a sixteenth bit for all its seeds, its factor, and each seed's next
    # three bits. Then the seeds' low bytes, and their middle nibbles.
    cdef words packed[32]
    cdef words levels[8]
    cdef words head, first, middle, seed
    cdef size_t span = 0
    cdef int half, k
    load_words(rows, 0, 32, packed)
    while span < 8:
        head = packed[span]
        first = bits(head, -15, 0x8000) + FIRST_SEED
        for half in range(2):
            middle = packed[24 + span % 4 * 2 + half] >> span // 4 * 4 & 0x0F0F0F0F
            for k in range(4):
                seed = byte(packed[8 + 2 * span + half], k) | move_byte(middle, k, 1)
                seed |= bits(head, 3 * (4 * half + k) - 4, 0x7000)
                levels[4 * half + k] = four_levels(seed + first, 0)
        emit_levels(sink, levels, to_floats(bits(head, 1, 0x7F) - 64))
        span = next_rolled(span)
