# Where decoders and matmul meet: a decoder reads a block of LANES rows and emits its spans.
cdef enum:
    AHEAD = 384  # bytes that each lane prefetches
    # A span of prepared activations is its int8 words, then these.
    BIAS = 0  # MAGIC_BITS, less what the codes' zero point adds to the dot product
    PAIR_BIAS = 1
    SCALE = 2
    MAGIC_TIMES_SCALE = 3  # negated
    SUM = 4  # of the dequantised activations
    SPAN_FIELDS = 5  # and where the ISA opposes pairs, a mask for each word of codes
    # The float 1.5 * 2**23. Adding a small integer to its bits adds that integer to its value.
    MAGIC_BITS = 0x4B400000
    MAGIC = 12582912

ctypedef struct Rows:
    const uint8_t* start
    size_t stride

ctypedef struct Quad:
    words w[4]

# What multiplying needs of a Coding. Formats that agree on it share their tile kernels.
ctypedef struct Arithmetic:
    int length  # words of codes in a span
    bint is_float
    bint has_minimum
    int mode

# A span is added to the totals only after the next one's sums, which hides that step's latency.
ctypedef struct Progress:
    size_t done  # words of x, or of the unpacked spans
    floats totals[2]
    words sums[2]
    const uint32_t* fields[2]
    floats scale
    floats minimum
    Rows unfetched  # the lanes that have not prefetched for this block yet
    int unfetched_count

cdef uint32_t NO_FIELDS[SPAN_FIELDS]

# Passed by value, and with all that changes behind pointers, so that the compiler sees constants.
ctypedef struct Sink:
    Arithmetic arithmetic
    Coding coding
    int tokens  # 0 stores the spans instead of multiplying them
    const uint32_t** x
    words* unpacked
    Progress* progress


cdef inline Arithmetic arithmetic_of(Coding coding) noexcept nogil:
    if coding.largest == 0:
        return Arithmetic(coding.span, True, False, 0)
    cdef int length = coding.span // 4
    return Arithmetic(length, False, coding.has_minimum, dot_mode(coding.largest, length))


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
    return 4 * word + (3 - byte if order == MIRRORED else byte)


cdef inline floats splat_bits(uint32_t value) noexcept nogil:
    return as_floats(splat_word(value))


# Every product on every path is span_sums and then add_span, and each lane takes the same float
# steps in the same order at any vector width. That is why the bits never differ.
cdef inline void span_sums(
    Arithmetic how, int fourfold, int strips, int tokens,
    const words* spans, const uint32_t** x, size_t done, words* sums,
) noexcept nogil:
    """sums[t * strips + s] = the codes of span s times token t.

    The first `fourfold` words hold four times their codes.
    """
    cdef const uint32_t* token
    cdef const uint32_t* fields
    cdef words codes
    cdef int k, i
    for k in range(how.length):
        for i in range(tokens * strips):
            codes = spans[i % strips * unpacked_words(how) + k]
            token = x[i // strips] + done
            fields = token + how.length
            if how.is_float:
                sums[i] = as_words(
                    fused(as_floats(codes), splat_bits(token[k]), as_floats(sums[i])) if k
                    else as_floats(codes) * splat_bits(token[k])
                )
                continue
            if k == 0:
                sums[i] = dot_begin(how.mode, 0 if fourfold else fields[BIAS], fields[PAIR_BIAS])
            elif k == fourfold:
                sums[i] = dot_quarter(sums[i], fields[BIAS])
            if dot_opposes(how.mode):
                codes ^= splat_word(fields[SPAN_FIELDS + k])
            sums[i] = dot4(how.mode, sums[i], codes, token, k)


cdef inline floats add_span(
    Arithmetic how, floats total, words sum, const uint32_t* fields, floats scale, floats minimum
) noexcept nogil:
    if how.is_float:
        return total + as_floats(sum)
    cdef floats term = fused(
        as_floats(dot_end(how.mode, sum, fields[BIAS])),
        splat_bits(fields[SCALE]),
        splat_bits(fields[MAGIC_TIMES_SCALE]),
    )
    total = fused(term, scale, total)
    return fused(splat_bits(fields[SUM]), minimum, total) if how.has_minimum else total


cdef inline Quad load(Rows rows, int offset) noexcept nogil:
    """The 16 bytes at `offset` of each lane's block. They must lie inside the block."""
    cdef Quad quad
    transpose(rows.start + offset, rows.stride, quad.w)
    return quad


cdef inline floats load_half(Rows rows, int offset) noexcept nogil:
    return load_halves(rows.start + offset, rows.stride)


cdef inline void load_words(Rows rows, int offset, int count, words* out) noexcept nogil:
    cdef int i
    for i in range(count // 4):
        transpose(rows.start + offset + 16 * i, rows.stride, out + 4 * i)


cdef inline words bits(words v, int start, uint32_t mask) noexcept nogil:
    """`v` moved down by `start` bits, or up if that is negative, and masked."""
    return (v >> start if start >= 0 else v << -start) & mask


cdef inline words byte(words v, int index) noexcept nogil:
    return move_byte(v, index, 0)


cdef inline void prefetch_lanes(Sink sink, int count) noexcept nogil:
    cdef Progress* state = sink.progress
    cdef int line
    for _ in range(count):
        for line in range((sink.coding.block_bytes + 63) // 64):
            prefetch(state.unfetched.start + AHEAD + 64 * line)
        state.unfetched.start = opaque(state.unfetched.start + state.unfetched.stride)
    state.unfetched_count -= count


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
    cdef words sums[2]
    cdef int k, t, fourfold = 4 if sink.coding.order >= PLANES_OF_4 else 0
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
    if sink.coding.block_bytes > 64 and state.unfetched_count:  # a burst would stall
        prefetch_lanes(sink, max(1, LANES * sink.coding.span // sink.coding.block_weights))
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

cdef enum Operation:
    UNPACK
    ONE_TOKEN
    TWO_TOKENS
    DESCRIBE

ctypedef struct Call:
    Operation operation
    Rows rows
    int blocks
    int run  # rows for each lane, one after another; 1 when unpacking
    const uint32_t** x
    void* out  # unpacked spans, totals by row and token, or the Coding

ctypedef void (*Kernel)(const Call*) noexcept nogil


cdef inline void decode_blocks(
    const Call* call, Decoder decode, Coding coding, int tokens
) noexcept nogil:
    cdef const uint32_t* x[2]
    cdef Progress state
    cdef Sink sink = Sink(arithmetic_of(coding), coding, tokens, &x[0], <words*>call.out, &state)
    cdef Rows rows = call.rows
    cdef int row, t
    for t in range(tokens):
        x[t] = call.x[t]
    for row in range(call.run):
        state.done = 0
        state.scale = state.minimum = splat(0)
        for t in range(tokens):
            state.totals[t], state.sums[t], state.fields[t] = splat(0), splat_word(0), &NO_FIELDS[0]
        for _ in range(call.blocks):
            state.unfetched, state.unfetched_count = rows, LANES
            # A small block prefetches when it enters a line; a large one does so as it emits.
            if tokens and <int>(<size_t>rows.start & 63) < coding.block_bytes <= 64:
                prefetch_lanes(sink, LANES)
            decode(rows, sink)
            rows.stride = <size_t>opaque(<uint8_t*>rows.stride)
            rows.start = opaque(rows.start + coding.block_bytes)
        add_waiting_span(sink)
        for t in range(tokens):
            (<floats*>call.out)[row * tokens + t] = state.totals[t]


cdef inline void serve(const Call* call, Decoder decode, Coding coding) noexcept nogil:
    """Builds all three kernels of a format from its decoder."""
    if call.operation == ONE_TOKEN:
        decode_blocks(call, decode, coding, 1)
    elif call.operation == TWO_TOKENS:
        decode_blocks(call, decode, coding, 2)
    elif call.operation == UNPACK:
        decode_blocks(call, decode, coding, 0)
    else:
        (<Coding*>call.out)[0] = coding
