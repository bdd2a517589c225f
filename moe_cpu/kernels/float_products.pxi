# Attention's two products, of queries with keys and of weights with values, in float32.
cdef enum:
    TILE_QUERIES = 6
    PANEL = 4 - 2 * (LANES // 8 % 2)  # vectors in a tile's row; ISAs of 8 lanes have 16 registers
    BLOCK_VECTORS = CONTEXT_BLOCK // LANES
    STEPS_BETWEEN_PREFETCHES = 16
    SCORE_RUN = 16
    FEW_QUERIES = 8  # for which storing keys and values as floats costs more than it saves

# The upcoming keys and values, which are prefetched a few lines at a time.
ctypedef struct Lookahead:
    Runs runs[2]
    size_t offset  # within the next run
    int index  # of `runs`
    int lines  # to prefetch at a time

# out += left @ right, where left has a row for each query. Their strides are in floats.
ctypedef struct FloatProduct:
    const float* left
    size_t left_stride
    const uint8_t* right
    size_t right_stride  # in bytes
    float* out
    size_t out_stride
    int depth
    int run  # terms that are summed before they are added to out, which rounds less than one sum
    bint overwrites


cdef inline void prefetch_some(Lookahead* ahead) noexcept nogil:
    cdef Runs* runs = &ahead.runs[ahead.index]
    cdef size_t offset = ahead.offset
    if runs.count == 0:
        return
    for _ in range(ahead.lines):
        prefetch(runs.data + offset, True)
        offset += 64
        if offset >= runs.size:
            runs.data += runs.stride
            runs.count -= 1
            offset = 0
            if runs.count == 0:
                ahead.index = 1
                break
    ahead.offset = offset


cdef inline void float_tile(
    const FloatProduct* p, int queries, bint halves, Lookahead* ahead
) noexcept nogil:
    cdef floats sums[TILE_QUERIES * PANEL]
    cdef floats right[PANEL]
    cdef floats factor
    cdef const uint8_t* row = p.right
    cdef const float* left = p.left
    cdef const float* end = left + p.depth
    cdef const float* pause
    cdef const float* run_end
    cdef float* out = p.out
    cdef size_t left_stride = p.left_stride, right_stride = p.right_stride
    cdef size_t out_stride = p.out_stride
    cdef bint adds = not p.overwrites
    cdef int q, v, run = p.run
    while left < end:
        run_end = left + min(end - left, run)
        for q in range(queries * PANEL):
            sums[q] = splat(0)
        while left < run_end:
            prefetch_some(ahead)
            pause = left + min(run_end - left, <int>STEPS_BETWEEN_PREFETCHES)
            while left < pause:
                for v in range(PANEL):
                    right[v] = (
                        load_halves(row + 2 * v * LANES) if halves
                        else load_whole(row + 4 * v * LANES)
                    )
                for q in range(queries):
                    factor = splat(left[q * left_stride])
                    for v in range(PANEL):
                        sums[q * PANEL + v] = fused(factor, right[v], sums[q * PANEL + v])
                row += right_stride
                left += 1
        # All the loads come first, as some CPUs hold a load back until earlier stores are done.
        if adds:
            for q in range(queries):
                for v in range(PANEL):
                    sums[q * PANEL + v] += load_whole(out + q * out_stride + v * LANES)
        for q in range(queries):
            for v in range(PANEL):
                store_whole(out + q * out_stride + v * LANES, sums[q * PANEL + v])
        adds = True


cdef inline void float_tiles(
    FloatProduct whole, int queries, int columns, bint halves, Lookahead* ahead
) noexcept nogil:
    """Cuts the queries into tiles of nearly equal size. Each branch makes that size a constant."""
    cdef FloatProduct p
    cdef int column, tiles, size, left
    for column from 0 <= column < columns by PANEL * LANES:
        p, left = whole, queries
        p.right += column * (2 if halves else 4)
        p.out += column
        for tiles in range(ceil_div(queries, TILE_QUERIES), 0, -1):
            size = TILE_QUERIES if left >= TILE_QUERIES * tiles else left // tiles
            if size == 6:
                float_tile(&p, 6, halves, ahead)
            elif size == 5:
                float_tile(&p, 5, halves, ahead)
            elif size == 4:
                float_tile(&p, 4, halves, ahead)
            elif size == 3:
                float_tile(&p, 3, halves, ahead)
            elif size == 2:
                float_tile(&p, 2, halves, ahead)
            else:
                float_tile(&p, 1, halves, ahead)
            p.left += size * p.left_stride
            p.out += size * p.out_stride
            left -= size


cdef void multiply_floats(
    FloatProduct p, int queries, int columns, bint halves, Lookahead* ahead
) noexcept nogil:
    """With `halves`, the right side is float16."""
    if halves:
        float_tiles(p, queries, columns, True, ahead)
    else:
        float_tiles(p, queries, columns, False, ahead)


cdef inline void score_strips(
    const CacheRows* keys, const float* rows, int queries, float* scores, Lookahead* ahead
) noexcept nogil:
    """The sums of float_tile, for so few queries that the keys can stay in registers."""
    cdef floats columns[SCORE_RUN]
    cdef floats totals[FEW_QUERIES]
    cdef floats sums[FEW_QUERIES]
    cdef const uint8_t* data = keys.data
    cdef size_t stride = keys.stride, width = keys.width, column
    cdef int strip, q, k
    for strip in range(BLOCK_VECTORS):
        for q in range(queries):
            totals[q] = splat(0)
        for column from 0 <= column < width by SCORE_RUN:
            prefetch_some(ahead)
            transpose_halves(Rows(opaque(data + 2 * column), stride), 0, columns)
            for k in range(SCORE_RUN):
                for q in range(queries):
                    sums[q] = fused(
                        splat(rows[q * width + column + k]), columns[k], sums[q] if k else splat(0)
                    )
            for q in range(queries):
                totals[q] += sums[q]
        for q in range(queries):
            store_whole(scores + q * CONTEXT_BLOCK + strip * LANES, totals[q])
        data += LANES * stride


cdef void score_few_queries(
    const CacheRows* keys, const float* rows, int queries, float* scores, Lookahead* ahead
) noexcept nogil:
    cdef int size
    while queries:
        size = 8 if queries == 8 else 4 if queries >= 4 else 2 if queries >= 2 else 1
        if size == 8:
            score_strips(keys, rows, 8, scores, ahead)
        elif size == 4:
            score_strips(keys, rows, 4, scores, ahead)
        elif size == 2:
            score_strips(keys, rows, 2, scores, ahead)
        else:
            score_strips(keys, rows, 1, scores, ahead)
        rows += size * keys.width
        scores += size * CONTEXT_BLOCK
        queries -= size
