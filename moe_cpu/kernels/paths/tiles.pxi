# The path for many tokens, whose weights are unpacked into the L1 cache.
cdef enum:
    MOST_CACHED_TOKENS = 16  # a larger batch's output is likely to be out of the cache
    UNPACK_TOKENS = 4  # take about as long to multiply as their weights take to unpack
    SLICE_WORDS = 20 * 1024 // (4 * LANES)  # unpacked at a time, to stay in L1
    MAX_BLOCK_WORDS = 2 * 16 * 6  # one block of two strips, unpacked
    SLICE_ROOM = SLICE_WORDS + MAX_BLOCK_WORDS  # a slice ends with the block that crosses its size
    MAX_FLOAT_BLOCK_BYTES = 64


cdef int unpack(
    const Product* p, Strip strip, int first, int count, words* out, Stream upcoming
) noexcept nogil:
    """Up to `count` blocks from block `first` on. Returns the number of spans."""
    cdef const Coding* coding = &p.format.coding
    cdef uint8_t padded[LANES * MAX_FLOAT_BLOCK_BYTES]
    cdef int lane, whole = min(count, p.width // coding.block_weights - first)
    cdef int rest = p.width % coding.block_weights
    cdef Call call = Call(
        UNPACK, rows_of(p, strip), first, whole, 1, 0, NULL, out, upcoming, p.linear
    )
    (<Kernel>p.format.kernel)(&call)
    cdef int spans = whole * coding.block_weights // coding.span
    if whole == count or rest == 0:
        return spans

    # Only float rows can end inside a block.
    memset(padded, 0, sizeof(padded))
    for lane in range(LANES):
        memcpy(
            padded + MAX_FLOAT_BLOCK_BYTES * lane,
            call.rows.start + row_size(coding, p.width - rest) + lane * call.rows.stride,
            rest * coding.block_bytes // coding.block_weights,
        )
    call.rows, call.first_block, call.blocks = Rows(&padded[0], MAX_FLOAT_BLOCK_BYTES), 0, 1
    call.out = out + 2 * spans * coding.span
    (<Kernel>p.format.kernel)(&call)
    return spans + ceil_div(rest, coding.span)


cdef inline int unpacked_block_words(Coding coding) noexcept nogil:
    """Of two strips."""
    return 2 * unpacked_words(arithmetic_of(coding)) * coding.block_weights // coding.span


cdef inline int blocks_per_slice(const Product* p) noexcept nogil:
    cdef int blocks = ceil_div(p.width, p.format.coding.block_weights)
    return ceil_div(blocks, ceil_div(blocks * unpacked_block_words(p.format.coding), SLICE_WORDS))


# Some columns of two strips, unpacked, and the next rows to pull into the cache meanwhile.
ctypedef struct Slice:
    const words* spans
    int count
    size_t done  # words of x before it
    # Those rows are cut into as many streams as a step must prefetch lines.
    Stream upcoming  # the first of them
    int streams
    size_t stream_bytes
    RegionCursor regions
    const float* out  # to prefetch, for the first token; or NULL


cdef inline int spans_per_step(Arithmetic how) noexcept nogil:
    """A tile's loop takes short spans in pairs, which halves its own cost."""
    return 8 // how.length


cdef inline void tile_span(
    Arithmetic how, int tokens, const words* spans, const uint32_t** x, size_t done, floats* totals
) noexcept nogil:
    cdef words sums[2 * TILE_TOKENS]
    cdef floats scales[2]
    cdef floats minimums[2]
    cdef floats updated[2]
    cdef int k, s, t
    for k in range(how.length):
        for t in range(tokens):
            for s in range(2):
                add_word(
                    how, 0, 2, k, spans[s * unpacked_words(how) + k], x[t] + done,
                    sums + 2 * t + s, NULL,
                )
    # What a pair of totals needs is read before they are stored, as it might have changed then.
    for s in range(0 if how.is_float else 2):
        scales[s] = as_floats(spans[s * unpacked_words(how) + how.length])
        minimums[s] = as_floats(spans[s * unpacked_words(how) + how.length + 1])
    for t in range(tokens):
        for s in range(2):
            updated[s] = add_span(
                how, totals[2 * t + s], sums[2 * t + s], x[t] + done + how.length,
                scales[s], minimums[s],
            )
        totals[2 * t], totals[2 * t + 1] = updated[0], updated[1]


cdef inline void tile(
    Arithmetic how, int tokens, Slice* part, const uint32_t** x, floats* out
) noexcept nogil:
    cdef const uint32_t* tile_x[TILE_TOKENS]
    cdef floats held[2 * TILE_TOKENS]
    cdef const words* spans = part.spans
    cdef const uint8_t* upcoming = part.upcoming.next
    cdef const uint8_t* line
    cdef size_t done = part.done, advance = part.upcoming.advance, stream_bytes = part.stream_bytes
    cdef int i, streams = part.streams, together = spans_per_step(how)
    for i in range(tokens):
        tile_x[i] = x[i]
    for i in range(2 * tokens * HOLDS_TOTALS):
        held[i] = out[i]
    cdef const words* end = spans + part.count * 2 * unpacked_words(how)
    while spans < end:
        line = upcoming
        prefetch(line, True)
        for i in range(1, streams):
            line = opaque(line + stream_bytes)
            prefetch(line, True)
        upcoming += advance
        for i in range(together):
            tile_span(
                how, tokens, spans, tile_x, done + i * prepared_words(how),
                &held[0] if HOLDS_TOTALS else <floats*>opaque(<uint8_t*>out),
            )
            spans += 2 * unpacked_words(how)
        done = <size_t>opaque(<uint8_t*>(done + together * prepared_words(how)))
    for i in range(2 * tokens * HOLDS_TOTALS):
        out[i] = held[i]
    part.upcoming.next = upcoming


cdef inline int tile_count(int tokens) noexcept nogil:
    return ceil_div(tokens, TILE_TOKENS)


cdef void prefetch_for_tile(const Product* p, Slice* part, int first, int tokens) noexcept nogil:
    """The tile's share of the caller's regions, and the lines that it will be stored to."""
    cdef const float* out
    cdef int t
    prefetch_regions(&part.regions, tokens)
    for t in range(first, first + tokens if part.out else first):
        out = part.out + t * p.out_stride
        prefetch(out + LANES - 1, False)
        prefetch(out + 2 * LANES - 1, False)


cdef inline void tiles(Arithmetic how, const Product* p, Slice* part, floats* out) noexcept nogil:
    """Cuts the tokens into tiles of nearly equal size. Each branch makes that size a constant."""
    cdef int left, size, token = 0
    for left in range(tile_count(p.tokens), 0, -1):
        size = (p.tokens - token) // left
        prefetch_for_tile(p, part, token, size)
        if size == 1:
            tile(how, 1, part, p.x + token, out + 2 * token)
        elif TILE_TOKENS > 2 and size == 2:
            tile(how, 2, part, p.x + token, out + 2 * token)
        elif TILE_TOKENS > 3 and size == 3:
            tile(how, 3, part, p.x + token, out + 2 * token)
        elif TILE_TOKENS > 4 and size == 4:
            tile(how, 4, part, p.x + token, out + 2 * token)
        elif TILE_TOKENS > 5 and size == 5:
            tile(how, 5, part, p.x + token, out + 2 * token)
        else:
            tile(how, TILE_TOKENS, part, p.x + token, out + 2 * token)
        token += size


cdef inline void tiles_in_mode(int mode, const Product* p, Slice* part, floats* out) noexcept nogil:
    cdef const Coding* coding = &p.format.coding
    if coding.span == 32 and coding.has_minimum:
        tiles(Arithmetic(8, False, True, mode), p, part, out)
    elif coding.span == 32:
        tiles(Arithmetic(8, False, False, mode), p, part, out)
    elif coding.has_minimum:
        tiles(Arithmetic(4, False, True, mode), p, part, out)
    else:
        tiles(Arithmetic(4, False, False, mode), p, part, out)


# A function for each mode, since compilers take much longer over one that holds them all.
cdef void tiles_in_mode_0(const Product* p, Slice* part, floats* out) noexcept nogil:
    tiles_in_mode(0, p, part, out)

cdef void tiles_in_mode_1(const Product* p, Slice* part, floats* out) noexcept nogil:
    tiles_in_mode(1, p, part, out)

cdef void tiles_in_mode_2(const Product* p, Slice* part, floats* out) noexcept nogil:
    tiles_in_mode(2, p, part, out)

cdef void tiles_in_mode_3(const Product* p, Slice* part, floats* out) noexcept nogil:
    tiles_in_mode(3, p, part, out)

cdef void tiles_in_mode_4(const Product* p, Slice* part, floats* out) noexcept nogil:
    tiles_in_mode(4, p, part, out)

cdef void tiles_in_mode_5(const Product* p, Slice* part, floats* out) noexcept nogil:
    tiles_in_mode(5, p, part, out)


cdef void multiply_slice(const Product* p, Slice* part, floats* out) noexcept nogil:
    cdef Arithmetic how = arithmetic_of(p.format.coding)
    if how.is_float:
        tiles(Arithmetic(FLOAT_SPAN, True, False, 0), p, part, out)
    elif how.mode == 0 or DOT_MODES == 1:
        tiles_in_mode_0(p, part, out)
    elif how.mode == 1:
        tiles_in_mode_1(p, part, out)
    elif how.mode == 2:
        tiles_in_mode_2(p, part, out)
    elif how.mode == 3:
        tiles_in_mode_3(p, part, out)
    elif how.mode == 4:
        tiles_in_mode_4(p, part, out)
    else:
        tiles_in_mode_5(p, part, out)


cdef void multiply_in_tiles(const Product* p) noexcept nogil:
    """Unpacks two strips once for all the tokens. Both steps prefetch a share of the next two."""
    cdef words spans[SLICE_ROOM]
    cdef floats totals[2 * MAX_BATCH]
    cdef Strip strips[2]
    cdef const Coding* coding = &p.format.coding
    cdef Arithmetic how = arithmetic_of(coding[0])
    cdef int index, block, s, blocks = blocks_per_slice(p)
    cdef int slices = ceil_div(p.width, blocks * coding.block_weights)
    cdef size_t row_spans = ceil_div(p.width, coding.span)
    cdef size_t steps = tile_count(p.tokens) * row_spans // spans_per_step(how)
    cdef int whole = UNPACK_TOKENS + max(UNPACK_TOKENS, p.tokens)
    cdef Stream early = Stream(NULL, span_bytes(coding[0]) * UNPACK_TOKENS // whole)
    cdef size_t early_bytes = 2 * row_spans * early.advance
    cdef Slice part
    part.spans = spans
    cdef size_t late_bytes = max(2 * LANES * p.row_stride, early_bytes + 1) - early_bytes
    part.streams = ceil_div(late_bytes, 64 * steps)
    part.stream_bytes = late_bytes // part.streams
    part.upcoming.advance = ceil_div(part.stream_bytes, steps)
    part.regions = begin_regions(p.ahead, p.tokens * ceil_div(strip_count(p), 2) * slices)
    for index in range(0, strip_count(p), 2):
        for s in range(2):
            strips[s] = adjacent_strip(p, index + s)
        early.next = upcoming_rows(p, min(index + 2, strip_count(p)), 2)
        part.upcoming.next = early.next + early_bytes
        part.done = 0
        memset(totals, 0, 2 * p.tokens * sizeof(floats))
        for block from 0 <= block < slices * blocks by blocks:
            for s in range(2):
                part.count = unpack(
                    p, strips[s], block, blocks, spans + s * unpacked_words(how), early
                )
                early.next += part.count * early.advance
            part.out = NULL
            if block == 0 and p.tokens > MOST_CACHED_TOKENS:
                part.out = p.out + strips[0].first
            multiply_slice(p, &part, totals)
            part.done += part.count * prepared_words(how)
        for s in range(2):
            store_strips(p.out, p.out_stride, p.tokens, strips[s], totals + s, 2)
