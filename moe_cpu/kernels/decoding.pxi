# What a decoder calls to emit the spans of a block, and the kernels that are made of a decoder.

# The state of the rows being decoded.
ctypedef struct Progress:
    size_t done  # words of the unpacked spans
    bint untransposed  # whether load_codes has left the codes so
    words codes[8]  # of the span being emitted
    words sums[MOST_HELD]  # of that span, by token
    floats totals[MOST_HELD]
    floats row_scale  # from the rows' headers, in the formats that have one

# Where a decoder's spans go: into the products with a few tokens, or into memory if there are none.
# Passed by value, and with all that changes behind pointers, so that the compiler sees constants.
ctypedef struct Sink:
    Arithmetic arithmetic
    Coding coding
    # The range of tokens that the kernel is compiled for. It branches around those that it lacks.
    int fewest_tokens
    int most_tokens
    int tokens
    const uint32_t** x  # each token's next span
    words* unpacked
    Progress* progress
    Prefetcher* prefetcher


cdef inline bint leaves_untransposed(Sink sink) noexcept nogil:
    return HAS_UNTRANSPOSED_DOT and sink.most_tokens == 1


cdef inline void load_codes(Sink sink, Rows rows, int offset, int count, words* out) noexcept nogil:
    """load_words, for a decoder that treats all the bytes of each four words alike.

    Which of those bytes lies in which lane then matters only to the dot product, which may prefer
    them untransposed. Such a decoder must load all of its codes here.
    """
    cdef int i
    if leaves_untransposed(sink):
        sink.progress.untransposed = True
        for i in range(count):
            out[i] = load_untransposed(rows, i % 4, offset + i // 4 * 16)
    else:
        load_words(rows, offset, count, out)


cdef inline int fourfold_words(Coding coding) noexcept nogil:
    return 4 if coding.order >= PLANES_OF_4 else 0


cdef inline void sum_codes(Sink sink, int first_token, int tokens) noexcept nogil:
    cdef Arithmetic how = sink.arithmetic
    cdef Progress* state = sink.progress
    cdef bint halved = sink.most_tokens <= 2 and how.length == 8 and DOT_MODES == 1
    if leaves_untransposed(sink) and state.untransposed:
        state.sums[0] = untransposed_sum(how, state.codes, sink.x[0])
    else:
        span_sums(
            how, fourfold_words(sink.coding), halved, 1, tokens,
            state.codes, sink.x + first_token, 0, state.sums + first_token,
        )


cdef inline int tokens_at_once(Sink sink) noexcept nogil:
    """Those whose sums are made side by side. The others follow in turn, in fewer registers."""
    return sink.fewest_tokens if HOLDS_TOTALS or sink.most_tokens <= 2 else 0


cdef inline void emit_codes(Sink sink, const words* codes) noexcept nogil:
    """Takes the codes of the block's next span. emit_scales must follow.

    A decoder that computes the span's scales between the two needs fewer registers.
    """
    cdef Progress* state = sink.progress
    cdef int k, fourfold = fourfold_words(sink.coding)
    for k in range(sink.arithmetic.length):
        if sink.most_tokens:
            state.codes[k] = codes[k]
        else:
            sink.unpacked[state.done + k] = codes[k] >> 2 if k < fourfold else codes[k]
    sum_codes(sink, 0, tokens_at_once(sink))


cdef inline void emit_scales(Sink sink, floats scale, floats minimum) noexcept nogil:
    cdef Arithmetic how = sink.arithmetic
    cdef Progress* state = sink.progress
    cdef int t
    if sink.most_tokens == 0:
        if not how.is_float:
            sink.unpacked[state.done + how.length] = as_words(scale)
        if how.has_minimum:
            sink.unpacked[state.done + how.length + 1] = as_words(minimum)
        state.done += 2 * unpacked_words(how)  # a tile's two strips alternate
    # A loop of unknown length here would keep GCC from unrolling the decoder's loops around it.
    for t in range(sink.most_tokens):
        if t >= sink.fewest_tokens and t >= sink.tokens:
            break
        if t >= tokens_at_once(sink):
            sum_codes(sink, t, 1)
        state.totals[t] = finished(
            add_span(how, state.totals[t], state.sums[t], sink.x[t] + how.length, scale, minimum)
        )
        sink.x[t] += prepared_words(how)
        if sink.most_tokens > 4:  # or GCC shares their offsets, and spills those
            sink.x[t] = <const uint32_t*>opaque(<const uint8_t*>sink.x[t])
    prefetch_after_span(sink.prefetcher, sink.coding, sink.most_tokens == 0)


cdef inline void emit_with_minimum(
    Sink sink, const words* codes, floats scale, floats minimum
) noexcept nogil:
    """Takes the next span of the block."""
    emit_codes(sink, codes)
    emit_scales(sink, scale, minimum)


cdef inline void emit(Sink sink, const words* codes, floats scale) noexcept nogil:
    emit_with_minimum(sink, codes, scale, splat(0))


ctypedef void (*Decoder)(Rows, Sink) noexcept nogil

cdef enum:
    UNPACK = 0
    DESCRIBE = -1

# The arguments of a format's kernel.
ctypedef struct Call:
    int operation  # one of those, or a number of tokens to multiply
    Rows rows  # where they start
    int first_block  # 0 unless unpacking
    int blocks
    int run  # rows for each lane; 1 when unpacking
    size_t gap  # bytes from the end of one such row to the start of the next
    const uint32_t** x
    void* out  # unpacked spans, totals by row and token, or the Coding
    Stream upcoming
    bint linear

ctypedef void (*Kernel)(const Call*) noexcept nogil


cdef inline floats load_row_scale(Rows rows, int header_bytes) noexcept nogil:
    return load_half(rows, 0) if header_bytes == 2 else as_floats(load(rows, 0).w[0])


cdef inline void decode_blocks(
    const Call* call, Decoder decode, Coding coding, int fewest_tokens, int most_tokens
) noexcept nogil:
    cdef int row, t, tokens = call.operation if fewest_tokens < most_tokens else most_tokens
    cdef const uint32_t* x[MOST_HELD]
    cdef Progress state
    cdef Prefetcher prefetcher = begin_prefetching(
        coding, call.rows, most_tokens == 0, call.linear, call.upcoming
    )
    cdef Sink sink = Sink(
        arithmetic_of(coding), coding, fewest_tokens, most_tokens, tokens, &x[0],
        <words*>call.out, &state, &prefetcher,
    )
    cdef Rows rows = call.rows
    cdef floats* out = <floats*>call.out
    for row in range(call.run):
        if coding.row_header_bytes:
            state.row_scale = load_row_scale(rows, coding.row_header_bytes)
            rows.start += coding.row_header_bytes
            if most_tokens:
                prefetcher.blocks.next += LANES * coding.row_header_bytes
        if most_tokens == 0:
            rows.start += <size_t>call.first_block * coding.block_bytes
        state.done = 0
        for t in range(most_tokens):
            x[t], state.totals[t] = call.x[min(t, tokens - 1)], splat(0)
        for _ in range(call.blocks):
            state.untransposed = False
            prefetch_before_block(&prefetcher, coding, most_tokens == 0, rows)
            decode(rows, sink)
            # Or the compiler keeps a pointer for every lane and offset, and spills them all.
            rows.stride = <size_t>opaque(<uint8_t*>rows.stride)
            rows.start = opaque(rows.start + coding.block_bytes)
        for t in range(most_tokens):
            if t < tokens:
                out[t] = state.totals[t]
        out += tokens
        rows.start += call.gap


cdef inline bint has_small_blocks(Coding coding) noexcept nogil:
    """Their decoders leave more registers to the tokens, and are quick to compile."""
    return coding.block_weights <= 128


cdef inline int held_tokens(Coding coding) noexcept nogil:
    """The most that a decoder multiplies as it goes."""
    return MOST_HELD if has_small_blocks(coding) else MOST_HELD * 3 // 4


cdef inline void run_format(const Call* call, Decoder decode, Coding coding) noexcept nogil:
    """Runs a call with a format's decoder. Inlining this builds all the kernels of the format."""
    if call.operation == DESCRIBE:
        (<Coding*>call.out)[0] = coding
    elif call.operation == UNPACK:
        decode_blocks(call, decode, coding, 0, 0)
    elif call.operation == 1:
        decode_blocks(call, decode, coding, 1, 1)
    elif call.operation == 2:
        decode_blocks(call, decode, coding, 2, 2)
    elif MOST_HELD <= 4 or not has_small_blocks(coding):
        decode_blocks(call, decode, coding, 3, held_tokens(coding))
    elif call.operation == 3:
        decode_blocks(call, decode, coding, 3, 3)
    elif call.operation == 4:
        decode_blocks(call, decode, coding, 4, 4)
    else:
        decode_blocks(call, decode, coding, 5, MOST_HELD)
