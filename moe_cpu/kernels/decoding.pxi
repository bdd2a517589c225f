# What a decoder calls to emit the spans of a block, and the kernels that are made of a decoder.

# A span whose sums are complete, and not yet in the totals.
ctypedef struct SummedSpan:
    words sums[MOST_HELD]  # by token
    const uint32_t* fields[MOST_HELD]
    floats scale
    floats minimum

cdef uint32_t EMPTY_FIELDS[SPAN_FIELDS]  # of a span that adds nothing

# The state of the rows being decoded.
ctypedef struct Progress:
    size_t done  # words of the unpacked spans
    bint untransposed  # whether load_codes has left the codes so
    words codes[8]  # of the span being emitted
    words sums[MOST_HELD]  # of that span, by token, or by row if untransposed
    words first_halves[2]  # of those sums
    SummedSpan previous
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


cdef inline bint is_paced(Sink sink) noexcept nogil:
    """Whether the kernel fixes the order of its steps, which pays where registers are few.

    A span then joins the totals halfway through the next one, so that the CPU has other work during
    that long chain of float steps. One token of short spans with minimums would have more to hold
    over than to do meanwhile.
    """
    if sink.most_tokens == 1 and sink.coding.span == 16 and sink.coding.has_minimum:
        return False
    return FEW_REGISTERS and sink.most_tokens > 0


cdef inline void multiply_word(Sink sink, int k, int first_token, int tokens) noexcept nogil:
    cdef Arithmetic how = sink.arithmetic
    cdef Progress* state = sink.progress
    cdef bint halved = sink.most_tokens <= 2 and how.length == 8 and DOT_MODES == 1
    cdef int t
    if leaves_untransposed(sink) and state.untransposed:
        add_untransposed_word(how, k, state.codes[k], sink.x[0], state.sums)
        return
    for t in range(first_token, first_token + tokens):
        add_word(
            how, fourfold_words(sink.coding), 1, k, state.codes[k], sink.x[t], state.sums + t,
            state.first_halves + t if halved else NULL,
        )
        if is_paced(sink):
            finished(as_floats(state.sums[t]))


cdef inline void multiply_words(Sink sink, int first_token, int tokens) noexcept nogil:
    cdef int k
    for k in range(sink.arithmetic.length):
        multiply_word(sink, k, first_token, tokens)


cdef inline void add_previous_span(Sink sink) noexcept nogil:
    cdef Progress* state = sink.progress
    cdef SummedSpan* span = &state.previous
    cdef int t
    for t in range(sink.most_tokens):
        state.totals[t] = finished(add_span(
            sink.arithmetic, state.totals[t], span.sums[t], span.fields[t], span.scale, span.minimum
        ))


cdef inline void emit_word(Sink sink, int k, words codes) noexcept nogil:
    """Takes word k of the codes of the block's next span. emit_scales must follow the last.

    A decoder needs the fewest registers if it emits each word as soon as it has it, and computes
    the span's scales afterwards.
    """
    cdef Progress* state = sink.progress
    cdef int length = sink.arithmetic.length
    if sink.most_tokens == 0:
        sink.unpacked[state.done + k] = codes >> 2 if k < fourfold_words(sink.coding) else codes
        return
    state.codes[k] = codes
    if FEW_REGISTERS:
        multiply_word(sink, k, 0, sink.most_tokens)
        if is_paced(sink) and k == length // 2:
            add_previous_span(sink)
    elif k == length - 1:
        multiply_words(sink, 0, sink.fewest_tokens)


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
    if is_paced(sink):
        state.previous.scale = scale if how.is_float else finished(scale)
        state.previous.minimum = finished(minimum) if how.has_minimum else minimum
    # A loop of unknown length here would keep GCC from unrolling the decoder's loops around it.
    for t in range(sink.most_tokens):
        if t >= sink.fewest_tokens:
            if t >= sink.tokens:
                break
            multiply_words(sink, t, 1)
        if is_paced(sink):
            state.previous.sums[t], state.previous.fields[t] = state.sums[t], sink.x[t] + how.length
        else:
            state.totals[t] = finished(add_span(
                how, state.totals[t], state.sums[t], sink.x[t] + how.length, scale, minimum
            ))
        sink.x[t] += prepared_words(how)
        if sink.most_tokens > 4:  # or GCC shares their offsets, and spills those
            sink.x[t] = <const uint32_t*>opaque(<const uint8_t*>sink.x[t])
    prefetch_after_span(sink.prefetcher, sink.coding, sink.most_tokens == 0)


cdef inline void emit_with_minimum(
    Sink sink, const words* codes, floats scale, floats minimum
) noexcept nogil:
    """Takes the next span of the block."""
    cdef int k
    for k in range(sink.arithmetic.length):
        emit_word(sink, k, codes[k])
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
            state.previous.sums[t], state.previous.fields[t] = splat_word(0), &EMPTY_FIELDS[0]
        state.previous.scale = state.previous.minimum = splat(0)
        for _ in range(call.blocks):
            state.untransposed = False
            prefetch_before_block(&prefetcher, coding, most_tokens == 0, rows)
            decode(rows, sink)
            # Or the compiler keeps a pointer for every lane and offset, and spills them all.
            rows.stride = <size_t>opaque(<uint8_t*>rows.stride)
            rows.start = opaque(rows.start + coding.block_bytes)
            if most_tokens == 1 and not FEW_REGISTERS and not has_small_blocks(coding):
                x[0] = <const uint32_t*>opaque(<const uint8_t*>x[0])
        if is_paced(sink):
            add_previous_span(sink)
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
    elif not has_small_blocks(coding) or (MOST_HELD <= 4 and not FEW_REGISTERS):
        decode_blocks(call, decode, coding, 3, held_tokens(coding))
    elif call.operation == 3:
        decode_blocks(call, decode, coding, 3, 3)
    elif call.operation == 4 or MOST_HELD == 4:
        decode_blocks(call, decode, coding, 4, 4)
    else:
        decode_blocks(call, decode, coding, 5, MOST_HELD)
