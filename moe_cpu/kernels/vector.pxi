# The vector operations that each ISA's header supplies, and those built from them.
cdef extern from * nogil:
    # Declared as the widest scalars, so that Cython hands operators on to C's vectors unchanged.
    ctypedef unsigned long long words
    ctypedef long double floats
    ctypedef struct Rows:  # one for each lane
        const uint8_t* start
        size_t stride
    enum:
        LANES
        FEW_REGISTERS  # sixteen, which the kernels must take care not to spill
        TILE_TOKENS
        HOLDS_TOTALS  # whether a tile's totals fit in registers beside its sums
        MOST_HELD  # the most tokens that meet the weights while those are held in registers
        HAS_UNTRANSPOSED_DOT  # whether, for one token, adding across lanes beats transposing codes
        SIGN_FLIP  # xor with a signed byte to get the code that dot4 takes
        DOT_MODES
        NO_BYTE
        MOST_SEARCHED  # entries in a grid

    floats load_whole(const void*)
    void store_whole(void*, floats)
    words splat_word(uint32_t)
    floats splat(float)
    floats as_floats(words)
    words as_words(floats)
    floats to_floats(words)
    words shift_signed(words, int)
    words words_above(words, words)
    words larger(words, words)  # as signed integers
    words floats_above(floats, floats)
    words is_nan(floats)
    words times(words, uint32_t)
    words add_bytes(words, words)
    words bytes_above(words, uint8_t)
    float lane_of(floats, int)
    const uint8_t* opaque(const uint8_t*)
    floats finished(floats)
    void prefetch(const void*, bint into_l1)
    void keep_in_memory(const words*)

    floats fused(floats, floats, floats)
    floats low_half(words)
    floats load_halves(const void*)  # LANES float16 in a row
    bint any_lane(words mask)
    # One float16 from each row, and sixteen.
    floats load_half(Rows, int offset)
    void transpose_halves(Rows, int offset, floats* out)
    # By the low four bits of each byte of `index`, whose top bit must be clear.
    words lookup(const uint8_t* table, words index)
    # Each byte from `if_set` or `if_clear`, by one bit of the same byte of `selector`.
    words choose_bytes(words selector, int bit, words if_set, words if_clear)
    # Both turn each 16-bit index into its 16-bit entry: by scalar loads, and within registers.
    words gather(const words* grid, const words* indices)
    words search(const words* grid, int size, words indices)
    # Each word is made of its own bytes, from the lowest up. NO_BYTE gives a zero.
    words pick_bytes(words, int first, int second, int third, int fourth)
    # 16 bytes from each row as four words per lane, and 32 bytes as eight.
    void transpose(Rows, int offset, words* out)
    void transpose_twice(Rows, int offset, words* out)

    # The exact sum of codes times int8 activations, over `length` words of four. It is dot_begin,
    # a dot4 for each word, and dot_end. The mode says how the ISA keeps it from overflowing.
    int dot_mode(int zero, int largest, int length)
    int dot_centre(int mode, int zero, int length)  # the code that pair_bias takes off
    bint dot_is_biased(int mode)  # whether dot_end's result includes `bias`
    bint dot_opposes(int mode)
    words dot_begin(int mode, uint32_t bias, uint32_t pair_bias)
    words dot4(int mode, words sum, words codes, const uint32_t* x, int k, int strips)
    words dot_quarter(words sum, uint32_t bias)  # of a sum of small codes that began at zero
    words dot_end(int mode, words sum, uint32_t bias)

    # For untransposed codes, in which each four lanes hold 16 bytes of one row.
    words load_untransposed(Rows, int row, int offset)  # that row, and every fourth after it
    words repeat_four(const uint32_t*)
    words dot_words(int mode, bint is_first, words sum, words codes, words x)
    words dot_add(int mode, words sum, words more)
    bint dot_begins_at_zero(int mode)
    # Of each four lanes, two of the first argument and then two of the second.
    words even_words(words, words)
    words odd_words(words, words)


cdef inline words select(words mask, words chosen, words other) noexcept nogil:
    return (chosen & mask) | (other & ~mask)


cdef inline floats select_floats(words mask, floats chosen, floats other) noexcept nogil:
    return as_floats(select(mask, as_words(chosen), as_words(other)))


cdef inline floats high_half(words v) noexcept nogil:
    return low_half(v >> 16)


cdef inline floats with_one_nan(floats v) noexcept nogil:
    """CPUs differ in the sign and payload of the NaNs that they make."""
    return as_floats(select(is_nan(v), splat_word(0x7FC00000), as_words(v)))


cdef inline floats load_floats(const void* source, int available) noexcept nogil:
    """Lanes past `available` are zero, and their memory is not touched."""
    if available >= LANES:
        return load_whole(source)
    cdef floats partial = splat(0)
    memcpy(&partial, source, 4 * available)
    return partial


cdef inline void store_floats(void* target, floats v, int available) noexcept nogil:
    cdef floats partial
    if available >= LANES:
        store_whole(target, v)
    else:
        partial = v
        memcpy(target, &partial, 4 * available)
