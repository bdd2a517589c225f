# The path for many tokens, whose weights are unpacked into the L1 cache.
cdef enum:
    STREAMS = 4  # in which it prefetches, unless linear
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
    Stream upcoming  # the first stream
    size_t stream_bytes
    bint linear
    RegionCursor regions


cdef inline void tile_span(
    Arithmetic how, int tokens, const words* spans, const uint32_t** x, size_t done, floats* totals
) noexcept nogil:
    cdef words sums[2 * TILE_TOKENS]
    cdef floats scales[2]
    cdef floats minimums[2]
    cdef floats updated[2]
    cdef int s, t
    span_sums(how, 0, 2, tokens, spans, x, done, sums)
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
    cdef const uint8_t* line = upcoming
    cdef bint linear = part.linear
    cdef size_t done = part.done, advance = part.upcoming.advance, stream_bytes = part.stream_bytes
    cdef int i
    for i in range(tokens):
        tile_x[i] = x[i]
    for i in range(2 * tokens * HOLDS_TOTALS):
        held[i] = out[i]
    for _ in range(part.count):
        upcoming += advance
        while line < upcoming:
            if linear:
                prefetch(line, True)
            else:
                for i in range(STREAMS):
                    prefetch(line + i * stream_bytes, False)
            line = opaque(line + 64)
        tile_span(
            how, tokens, spans, tile_x, done,
            &held[0] if HOLDS_TOTALS else <floats*>opaque(<uint8_t*>out),
        )
        spans += 2 * unpacked_words(how)
        done += prepared_words(how)
    for i in range(2 * tokens * HOLDS_TOTALS):
        out[i] = held[i]
    part.upcoming.next = upcoming


cdef inline int tile_count(int tokens) noexcept nogil:
    return ceil_div(tokens, TILE_TOKENS)


cdef inline void tiles(Arithmetic how, const Product* p, Slice* part, floats* out) noexcept nogil:
    """Cuts the tokens into tiles of nearly equal size. Each branch makes that size a constant."""
    cdef int left, size, token = 0
    for left in range(tile_count(p.tokens), 0, -1):
        size = (p.tokens - token) // left
        prefetch_regions(&part.regions, size)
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


cdef void multiply_slice(const Product* p, Slice* part, floats* out) noexcept nogil:
    cdef Arithmetic how = arithmetic_of(p.format.coding)
    if how.is_float:
        tiles(Arithmetic(FLOAT_SPAN, True, False, 0), p, part, out)
    elif how.mode == 0 or DOT_MODES == 1:
        tiles_in_mode(0, p, part, out)
    elif how.mode == 1:
        tiles_in_mode(1, p, part, out)
    elif how.mode == 2:
        tiles_in_mode(2, p, part, out)
    else:
        tiles_in_mode(3, p, part, out)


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
    cdef size_t steps = tile_count(p.tokens) * row_spans
    cdef int whole = UNPACK_TOKENS + max(UNPACK_TOKENS, p.tokens)
    cdef Stream early = Stream(NULL, span_bytes(coding[0]) * UNPACK_TOKENS // whole)
    cdef size_t early_bytes = 2 * row_spans * early.advance
    cdef Slice part
    part.spans = spans
    part.stream_bytes = max(2 * LANES * p.row_stride, early_bytes) - early_bytes
    part.stream_bytes //= 1 if p.linear else STREAMS
    part.upcoming.advance = ceil_div(part.stream_bytes, steps)
    part.linear = p.linear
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
            multiply_slice(p, &part, totals)
            part.done += part.count * prepared_words(how)
        for s in range(2):
            store_strips(p.out, p.out_stride, p.tokens, strips[s], totals + s, 2)
