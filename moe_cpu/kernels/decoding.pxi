# What a decoder calls to load a block of LANES rows and emit its spans, and the kernels made of it.
cdef enum:
    MOST_HELD = 4  # the most tokens whose sums are held in registers
    # Bytes that each lane prefetches beyond its block: from memory, and behind a linear stream.
    AHEAD = 360
    AHEAD_IN_CACHE = 32
    # A busy core drops prefetches, so a stream asks for each line twice, this many bytes apart.
    FAR_AHEAD = 3136

# Memory to prefetch, a little with every span.
ctypedef struct Stream:
    const uint8_t* next
    size_t advance

ctypedef struct Quad:
    words w[4]

# The state of the rows being decoded.
# A span is added to the totals only after the next one's sums, which hides that step's latency.
ctypedef struct Progress:
    size_t done  # words of x, or of the unpacked spans
    floats totals[MOST_HELD]
    words sums[MOST_HELD]
    const uint32_t* fields[MOST_HELD]
    floats scale
    floats minimum
    floats row_scale  # from the rows' headers, in the formats that have one
    Rows unfetched  # for the lanes that have not prefetched during this block yet
    int unfetched_count
    Stream upcoming

cdef uint32_t NO_FIELDS[SPAN_FIELDS]

# Where a decoder's spans go: into the products with a few tokens, or into memory.
# Passed by value, and with all that changes behind pointers, so that the compiler sees constants.
ctypedef struct Sink:
    Arithmetic arithmetic
    Coding coding
    int tokens  # 0 stores the spans instead of multiplying them
    bint linear  # as in Product
    const uint32_t** x
    words* unpacked
    Progress* progress


cdef inline Quad load(Rows rows, int offset) noexcept nogil:
    """The 16 bytes at `offset` of each lane's block. They must lie inside the block."""
    cdef Quad quad
    transpose(rows, offset, quad.w)
    return quad


cdef inline void load_words(Rows rows, int offset, int count, words* out) noexcept nogil:
    cdef int i
    for i in range(count // 8):
        transpose_twice(rows, offset + 32 * i, out + 8 * i)
    if count % 8:
        transpose(rows, offset + 4 * (count - 4), out + count - 4)


cdef inline words bits(words v, int start, uint32_t mask) noexcept nogil:
    """`v` moved down by `start` bits, or up if that is negative, and masked."""
    return (v >> start if start >= 0 else v << -start) & mask


cdef inline words move_byte(words v, int source, int target) noexcept nogil:
    """The other three bytes of each word become zero."""
    return pick_bytes(
        v, source if target == 0 else NO_BYTE, source if target == 1 else NO_BYTE,
        source if target == 2 else NO_BYTE, source if target == 3 else NO_BYTE,
    )


cdef inline words byte(words v, int index) noexcept nogil:
    return move_byte(v, index, 0)


cdef inline void prefetch_bytes(const uint8_t* start, int size, bint into_l1) noexcept nogil:
    cdef int line
    for line in range(ceil_div(size, 64)):
        prefetch(start + 64 * line, into_l1)


cdef inline void prefetch_lanes(Sink sink, int count) noexcept nogil:
    cdef Progress* state = sink.progress
    for _ in range(count):
        prefetch_bytes(state.unfetched.start, sink.coding.block_bytes, sink.linear)
        state.unfetched.start = opaque(state.unfetched.start + state.unfetched.stride)
    state.unfetched_count -= count


cdef inline int span_bytes(Coding coding) noexcept nogil:
    """Of all the lanes."""
    return (LANES * coding.block_bytes * coding.span - 1) // coding.block_weights + 1


cdef inline void prefetch_for_span(Sink sink) noexcept nogil:
    """Spreads the prefetches over a block's spans, as a burst would stall."""
    cdef Progress* state = sink.progress
    cdef int line, lanes = max(1, LANES * sink.coding.span // sink.coding.block_weights)
    if sink.tokens == 0:  # the tile kernel does the other half, or more
        prefetch_bytes(state.upcoming.next, span_bytes(sink.coding) // 2, sink.linear)
        state.upcoming.next += state.upcoming.advance
    elif sink.linear:
        for line in range(ceil_div(span_bytes(sink.coding), 64)):
            prefetch(state.upcoming.next + 64 * line, True)
            prefetch(state.upcoming.next + 64 * line + FAR_AHEAD, True)
        state.upcoming.next += span_bytes(sink.coding)
    if (sink.tokens or sink.linear) and sink.coding.block_bytes > 64 and state.unfetched_count:
        prefetch_lanes(sink, lanes)


cdef inline void add_waiting_span(Sink sink) noexcept nogil:
    cdef Progress* state = sink.progress
    cdef int t
    for t in range(sink.tokens):
        state.totals[t] = add_span(
            sink.arithmetic, state.totals[t], state.sums[t], state.fields[t],
            state.scale, state.minimum,
        )


cdef inline void emit_with_minimum(
    Sink sink, const words* codes, floats scale, floats minimum
) noexcept nogil:
    """Takes the next span of the block."""
    cdef Arithmetic how = sink.arithmetic
    cdef Progress* state = sink.progress
    cdef words* unpacked
    cdef words sums[MOST_HELD]
    cdef int k, t, fourfold = 4 if sink.coding.order >= PLANES_OF_4 else 0
    prefetch_for_span(sink)
    if sink.tokens == 0:
        unpacked = sink.unpacked + state.done
        for k in range(how.length):
            unpacked[k] = codes[k] >> 2 if k < fourfold else codes[k]
        if not how.is_float:
            unpacked[how.length] = as_words(scale)
        if how.has_minimum:
            unpacked[how.length + 1] = as_words(minimum)
        state.done += 2 * unpacked_words(how)  # a tile's two strips alternate
        return
    span_sums(how, fourfold, 1, sink.tokens, codes, sink.x, state.done, sums)
    add_waiting_span(sink)
    for t in range(sink.tokens):
        state.sums[t] = sums[t]
        state.fields[t] = sink.x[t] + state.done + how.length
    state.scale, state.minimum = scale, minimum
    state.done += prepared_words(how)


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
    const Call* call, Decoder decode, Coding coding, int tokens, bint linear
) noexcept nogil:
    cdef const uint32_t* x[MOST_HELD]
    cdef Progress state
    cdef Sink sink = Sink(
        arithmetic_of(coding), coding, tokens, linear, &x[0], <words*>call.out, &state
    )
    cdef Rows rows = call.rows
    cdef int row, t, ahead = coding.block_bytes + (AHEAD_IN_CACHE if linear else AHEAD)
    state.upcoming = call.upcoming
    for t in range(tokens):
        x[t] = call.x[t]
    for row in range(call.run):
        if coding.row_header_bytes:
            state.row_scale = load_row_scale(rows, coding.row_header_bytes)
            rows.start += coding.row_header_bytes
            if tokens and linear:
                state.upcoming.next += LANES * coding.row_header_bytes
        if tokens == 0:
            rows.start += <size_t>call.first_block * coding.block_bytes
        state.done = 0
        state.scale = state.minimum = splat(0)
        for t in range(tokens):
            state.totals[t], state.sums[t], state.fields[t] = splat(0), splat_word(0), &NO_FIELDS[0]
        for _ in range(call.blocks):
            state.unfetched = Rows(rows.start + ahead, rows.stride)
            state.unfetched_count = LANES
            # A small block prefetches when it enters a line; a large one does so as it emits.
            if tokens and not linear and <int>(<size_t>rows.start & 63) < coding.block_bytes <= 64:
                prefetch_lanes(sink, LANES)
            decode(rows, sink)
            # Or the compiler keeps a pointer for every lane and offset, and spills them all.
            rows.stride = <size_t>opaque(<uint8_t*>rows.stride)
            rows.start = opaque(rows.start + coding.block_bytes)
        add_waiting_span(sink)
        for t in range(tokens):
            (<floats*>call.out)[row * tokens + t] = state.totals[t]
        rows.start += call.gap


cdef inline int held_tokens(Coding coding) noexcept nogil:
    """The most that a decoder multiplies as it goes. A large block needs more registers itself."""
    return MOST_HELD - (coding.block_weights > 128) if HOLDS_TOTALS else 2


cdef inline void run_operation(
    const Call* call, Decoder decode, Coding coding, bint linear
) noexcept nogil:
    if call.operation == 1:
        decode_blocks(call, decode, coding, 1, linear)
    elif call.operation == 2:
        decode_blocks(call, decode, coding, 2, linear)
    elif call.operation == 3 and held_tokens(coding) >= 3:
        decode_blocks(call, decode, coding, 3, linear)
    elif call.operation == 4 and held_tokens(coding) >= 4:
        decode_blocks(call, decode, coding, 4, linear)
    else:
        decode_blocks(call, decode, coding, UNPACK, linear)


cdef inline void run_format(const Call* call, Decoder decode, Coding coding) noexcept nogil:
    """Runs a call with a format's decoder. Inlining this builds all the kernels of the format."""
    if call.operation == DESCRIBE:
        (<Coding*>call.out)[0] = coding
    elif call.linear:
        run_operation(call, decode, coding, True)
    else:
        run_operation(call, decode, coding, False)
