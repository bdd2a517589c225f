# The path for a few tokens at a time, whose weights never leave the registers.
cdef enum:
    MAX_RUN = 32
    LINEAR_AHEAD = 6144  # bytes, at least


cdef inline void store_square(
    float* out, int step, const floats* totals, int tokens
) noexcept nogil:
    """LANES successive rows of every lane, transposed back."""
    cdef words rows[LANES]
    cdef int lane
    load_words(Rows(<const uint8_t*>totals, tokens * sizeof(floats)), 0, LANES, rows)
    for lane in range(LANES):
        store_whole(out + lane * step, with_one_nan(as_floats(rows[lane])))


cdef inline int tokens_per_pass(const Product* p) noexcept nogil:
    return p.tokens if p.path == REGISTER_TILE else 2


cdef void strips_in_registers(
    const Product* p, Strip first, int run, const uint8_t* upcoming
) noexcept nogil:
    """`run` strips from `first` on. Each starts one row later, or LANES if linear."""
    cdef floats totals[MOST_HELD * MAX_RUN]
    cdef float* out
    cdef int token, tokens, t, square, row, blocks = p.width // p.format.coding.block_weights
    cdef Call call
    call.rows, call.blocks, call.run, call.out = rows_of(p, first), blocks, run, &totals[0]
    cdef int pitch = LANES if p.linear else 1
    call.gap = pitch * p.row_stride - row_size(&p.format.coding, p.width)
    call.upcoming, call.linear = Stream(upcoming, 0), p.linear
    for token from 0 <= token < p.tokens by tokens_per_pass(p):
        call.operation = tokens = min(tokens_per_pass(p), p.tokens - token)
        call.x = p.x + token
        (<Kernel>p.format.kernel)(&call)
        for t in range(tokens):
            out = p.out + (token + t) * p.out_stride
            if run < LANES or p.linear:
                store_strips(out, pitch, run, first, totals + t, tokens)
                continue
            for square in range(ceil_div(run, LANES)):
                row = min(square * LANES, run - LANES)
                store_square(out + first.first + row, first.step, totals + row * tokens + t, tokens)


cdef inline int longest_run(const Product* p) noexcept nogil:
    """Further passes must find the rows in the cache."""
    return MAX_RUN if p.tokens <= tokens_per_pass(p) else 1


cdef int runs_in_registers(const Product* p) noexcept nogil:
    """Gives each lane its own run of rows, and so its own stream. Returns the strips done."""
    cdef int run = p.row_count // LANES, row, index
    cdef int most = longest_run(p)
    if run > 1 and run * p.row_stride % 2048 == 0:
        run -= 1  # or all lanes would compete for the same cache sets
    for index in range((p.format.coding.block_bytes + LANE_FAR + 63) // 64 * LANES):
        prefetch(p.rows + index % LANES * run * p.row_stride + index // LANES * 64, False)
    for row from 0 <= row < run by most:
        strips_in_registers(p, Strip(row, run), min(run - row, most), NULL)
    return run


cdef int stream_in_registers(const Product* p) noexcept nogil:
    """Takes whole strips in order, and prefetches some strips ahead. Returns the strips done."""
    cdef int strips = p.row_count // LANES, index = 0, count
    cdef int lead = min(strips, ceil_div(LINEAR_AHEAD, LANES * p.row_stride))
    cdef int turn = strip_count(p) - lead  # where the prefetches pass on to the next product
    while index < strips:
        count = min((turn if index < turn else strips) - index, longest_run(p))
        strips_in_registers(
            p, adjacent_strip(p, index), count, upcoming_rows(p, index + lead, lead)
        )
        index += count
    return strips


cdef void multiply_in_registers(const Product* p) noexcept nogil:
    cdef int index, done = stream_in_registers(p) if p.linear else runs_in_registers(p)
    for index in range(done, strip_count(p)):
        strips_in_registers(p, adjacent_strip(p, index), 1, p.rows)
