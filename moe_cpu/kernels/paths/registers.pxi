# The path for one or two tokens at a time, whose weights never leave the registers.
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


cdef void strips_in_registers(
    const Product* p, Strip first, int run, const uint8_t* upcoming
) noexcept nogil:
    """`run` strips from `first` on. Each starts one row later, or LANES if linear."""
    cdef floats totals[2 * MAX_RUN]
    cdef float* out
    cdef Strip strip
    cdef int token, tokens, t, square, row, blocks = p.width // p.format.coding.block_weights
    cdef Call call
    call.rows, call.blocks, call.run, call.out = rows_of(p, first), blocks, run, &totals[0]
    cdef int pitch = LANES if p.linear else 1
    call.gap = (pitch - 1) * p.row_bytes
    call.upcoming, call.linear = Stream(upcoming, 0), p.linear
    for token in range(0, p.tokens, 2):
        tokens = min(2, p.tokens - token)
        call.operation = ONE_TOKEN if tokens == 1 else TWO_TOKENS
        call.x = p.x + token
        (<Kernel>p.format.kernel)(&call)
        for t in range(tokens):
            out = p.out + (token + t) * p.out_stride + first.first
            if run < LANES or p.linear:
                for row in range(run):
                    strip = Strip(first.first + row * pitch, first.step)
                    store_strip(p, strip, token + t, totals[row * tokens + t])
                continue
            for square in range((run + LANES - 1) // LANES):
                row = min(square * LANES, run - LANES)
                store_square(out + row, first.step, totals + row * tokens + t, tokens)


cdef inline int longest_run(const Product* p) noexcept nogil:
    return MAX_RUN if p.tokens <= 2 else 1  # further pairs must find the rows in the cache


cdef int runs_in_registers(const Product* p) noexcept nogil:
    """Gives each lane its own run of rows, and so its own stream. Returns the strips done."""
    cdef int run = p.row_count // LANES, row, index
    cdef int most = longest_run(p)
    if run > 1 and run * p.row_bytes % 2048 == 0:
        run -= 1  # or all lanes would compete for the same cache sets
    for index in range((p.format.coding.block_bytes + AHEAD + 63) // 64 * LANES):
        prefetch(p.rows + index % LANES * run * p.row_bytes + index // LANES * 64, False)
    for row from 0 <= row < run by most:
        strips_in_registers(p, Strip(row, run), min(run - row, most), NULL)
    return run


cdef int stream_in_registers(const Product* p) noexcept nogil:
    """Takes whole strips in order, and prefetches some strips ahead. Returns the strips done."""
    cdef size_t strip_bytes = LANES * p.row_bytes
    cdef int strips = p.row_count // LANES, index = 0, count
    cdef int lead = min(<size_t>strips, (LINEAR_AHEAD + strip_bytes - 1) // strip_bytes)
    cdef const uint8_t* upcoming
    while index < strips:
        if index + lead < strips:
            count, upcoming = strips - lead - index, p.rows + (index + lead) * strip_bytes
        else:
            count, upcoming = strips - index, p.rows + index * strip_bytes
            if p.next_rows:
                upcoming = p.next_rows + (index + lead - strips) * strip_bytes
        count = min(count, longest_run(p))
        strips_in_registers(p, adjacent_strip(p, index), count, upcoming)
        index += count
    return strips


cdef void multiply_in_registers(const Product* p) noexcept nogil:
    cdef int index, done = stream_in_registers(p) if p.linear else runs_in_registers(p)
    for index in range(done, strip_count(p)):
        strips_in_registers(p, adjacent_strip(p, index), 1, p.rows)
