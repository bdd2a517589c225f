# Where decoders and matmul meet: a decoder reads a block of LANES rows and emits its spans.
cdef enum:
    MAX_SPAN_WORDS = 16
    # A span of prepared activations is its int8 words, then these.
    BIAS = 0  # MAGIC_BITS, less what the codes' zero point adds to the dot product
    PAIR_BIAS = 1
    SCALE = 2
    MAGIC_TIMES_SCALE = 3  # negated
    SUM = 4  # of the dequantised activations
    SPAN_FIELDS = 5
    # The float 1.5 * 2**23. Adding a small integer to its bits adds that integer to its value.
    MAGIC_BITS = 0x4B400000
    MAGIC = 12582912

ctypedef struct Rows:
    const uint8_t* start
    size_t stride

ctypedef struct Quad:
    words w[4]

# What multiply_span needs of a Coding. Formats that agree on it share their tile kernels.
ctypedef struct Arithmetic:
    int length  # words of codes in a span
    bint is_float
    bint has_minimum
    int mode

ctypedef struct Sink:
    Arithmetic arithmetic
    int tokens  # 0 stores the spans instead of multiplying them
    const uint32_t* x[2]
    size_t done  # words of x
    floats totals[2]
    words* unpacked


cdef inline Arithmetic arithmetic_of(Coding coding) noexcept nogil:
    if coding.largest == 0:
        return Arithmetic(coding.span, True, False, 0)
    cdef int length = coding.span // 4
    return Arithmetic(length, False, coding.has_minimum, dot_mode(coding.largest, length))


cdef inline int prepared_words(Arithmetic how) noexcept nogil:
    return how.length + (0 if how.is_float else SPAN_FIELDS)


cdef inline int prepared_span(Coding coding) noexcept nogil:
    return prepared_words(arithmetic_of(coding))


cdef inline int unpacked_words(Arithmetic how) noexcept nogil:
    """An unpacked span is its floats, or its codes, scale and minimum."""
    return how.length + (0 if how.is_float else 2)


cdef inline int position(Order order, int word, int byte) noexcept nogil:
    """Which weight a byte of decoded codes stands for."""
    if order == MIRRORED:
        return 4 * word + 3 - byte
    cdef int planes = 4 if order == PLANES_OF_4 else 8 if order == PLANES_OF_8 else 1
    return word // planes * 4 * planes + byte * planes + word % planes


cdef inline floats splat_bits(uint32_t value) noexcept nogil:
    return as_floats(splat_word(value))


cdef inline void multiply_span(
    Arithmetic how, int strips, int tokens,
    const words* spans, const uint32_t** x, size_t done, floats* totals,
) noexcept nogil:
    """totals[t * strips + s] += span s times token t.

    Every product on every path comes from here, and each lane takes the same float steps in the
    same order at any vector width. That is why the bits never differ.
    """
    cdef words sums[2 * TILE_TOKENS]
    cdef const words* span
    cdef const uint32_t* fields
    cdef floats term
    cdef int k, i
    for k in range(how.length):
        for i in range(tokens * strips):
            span = spans + i % strips * unpacked_words(how)
            if how.is_float:
                term = splat_bits(x[i // strips][done + k])
                sums[i] = as_words(
                    fused(as_floats(span[k]), term, as_floats(sums[i])) if k
                    else as_floats(span[k]) * term
                )
                continue
            if k == 0:
                fields = x[i // strips] + done + how.length
                sums[i] = dot_begin(how.mode, fields[BIAS], fields[PAIR_BIAS])
            sums[i] = dot4(how.mode, sums[i], span[k], x[i // strips] + done, k)
    for i in range(tokens * strips):
        if how.is_float:
            totals[i] += as_floats(sums[i])
            continue
        span = spans + i % strips * unpacked_words(how) + how.length
        fields = x[i // strips] + done + how.length
        term = fused(
            as_floats(dot_end(how.mode, sums[i], fields[BIAS])),
            splat_bits(fields[SCALE]),
            splat_bits(fields[MAGIC_TIMES_SCALE]),
        )
        totals[i] = fused(term, as_floats(span[0]), totals[i])
        if how.has_minimum:
            totals[i] = fused(splat_bits(fields[SUM]), as_floats(span[1]), totals[i])


cdef inline Quad load(Rows rows, int offset) noexcept nogil:
    """The 16 bytes at `offset` of each lane's block. They must lie inside the block."""
    cdef Quad quad
    transpose(rows.start + offset, rows.stride, quad.w)
    return quad


cdef inline void load_words(Rows rows, int offset, int count, words* out) noexcept nogil:
    cdef int i
    for i in range(count // 4):
        transpose(rows.start + offset + 16 * i, rows.stride, out + 4 * i)


cdef inline words bits(words v, int start, uint32_t mask) noexcept nogil:
    """`v` moved down by `start` bits, or up if that is negative, and masked."""
    return (v >> start if start >= 0 else v << -start) & mask


cdef inline words byte(words v, int index) noexcept nogil:
    return bits(v, 8 * index, 0xFF)


cdef inline void emit_with_minimum(
    Sink* sink, const words* codes, floats scale, floats minimum
) noexcept nogil:
    """Takes the next span of the block."""
    cdef words span[MAX_SPAN_WORDS + 2]
    cdef int k, length = sink.arithmetic.length
    for k in range(length):
        span[k] = codes[k]
    span[length] = as_words(scale)
    span[length + 1] = as_words(minimum)
    if sink.tokens:
        multiply_span(sink.arithmetic, 1, sink.tokens, span, sink.x, sink.done, sink.totals)
        sink.done += prepared_words(sink.arithmetic)
    else:
        for k in range(unpacked_words(sink.arithmetic)):
            sink.unpacked[k] = span[k]
        sink.unpacked += 2 * unpacked_words(sink.arithmetic)  # a tile's two strips alternate


cdef inline void emit(Sink* sink, const words* codes, floats scale) noexcept nogil:
    emit_with_minimum(sink, codes, scale, splat(0))


ctypedef void (*Decoder)(Rows, Sink*) noexcept nogil

cdef enum Operation:
    UNPACK = 0
    ONE_TOKEN = 1
    TWO_TOKENS = 2
    DESCRIBE

ctypedef struct Call:
    Operation operation
    Rows rows
    int blocks
    const uint32_t** x
    size_t ahead  # prefetch distance in bytes
    void* out  # unpacked spans, a total per token, or the Coding

ctypedef void (*Kernel)(const Call*) noexcept nogil


cdef inline void decode_blocks(
    const Call* call, Decoder decode, Coding coding, int tokens
) noexcept nogil:
    cdef Sink sink
    cdef Rows rows = call.rows
    cdef size_t ahead = call.ahead
    cdef unsigned block, blocks_per_line = max(1, 64 // coding.block_bytes)
    cdef int t, line, lane
    sink.arithmetic = arithmetic_of(coding)
    sink.tokens = tokens
    sink.done = 0
    sink.unpacked = <words*>call.out
    for t in range(tokens):
        sink.x[t] = call.x[t]
        sink.totals[t] = splat(0)
    for block in range(<unsigned>call.blocks):
        if ahead and block % blocks_per_line == 0:
            for line in range((coding.block_bytes + 63) // 64):
                for lane in range(LANES):
                    prefetch(rows.start + ahead + 64 * line + lane * rows.stride)
        decode(rows, &sink)
        rows.start += coding.block_bytes
    for t in range(tokens):
        (<floats*>call.out)[t] = sink.totals[t]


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
