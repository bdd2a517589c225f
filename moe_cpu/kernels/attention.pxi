# Attention for one block of a context. Keys and values become floats once for all the queries.
# A lane is a position while scoring and a column of the values while summing, so no sum crosses
# lanes, and the bits do not depend on their number.
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

include "float_products.pxi"

cdef enum:
    SUM_VECTORS = PARTIAL_SUMS // LANES
    BLOCK_ROWS = 8  # of the values, loaded before any is stored
    MASKED = 0xFC00  # minus infinity, as a float16
    HEADROOM = 6  # by which a score may pass the reference before the sums are rescaled


cdef inline bint is_quick(const CacheRows* rows, int positions) noexcept nogil:
    """Whether the rows can go straight to floats, without their decoder's spans."""
    return rows.is_f16 and rows.width % 16 == 0 and positions == CONTEXT_BLOCK


cdef void decode_rows(
    const CacheRows* rows, int positions, bint transposed, float* out, size_t out_stride
) noexcept nogil:
    cdef Product p
    memset(&p, 0, sizeof(p))
    p.format, p.rows, p.row_stride = rows.format, rows.data, rows.stride
    p.row_count, p.width, p.out, p.out_stride = positions, rows.width, out, out_stride
    dequantize(&p, transposed)


cdef void load_keys(const AttentionBlock* block, float* out, Lookahead* ahead) noexcept nogil:
    """Transposed: a row of CONTEXT_BLOCK floats for each column of the keys."""
    cdef CacheRows keys = block.keys
    cdef floats columns[16]
    cdef int strip, column, k
    if not is_quick(&keys, block.positions):
        if block.positions < CONTEXT_BLOCK:
            memset(out, 0, sizeof(float) * CONTEXT_BLOCK * keys.width)
        decode_rows(&keys, block.positions, True, out, CONTEXT_BLOCK)
        return
    for strip in range(BLOCK_VECTORS):
        for column from 0 <= column < keys.width by 16:
            prefetch_some(ahead)
            transpose_halves(
                Rows(opaque(keys.data + strip * LANES * keys.stride + 2 * column), keys.stride),
                0, columns,
            )
            for k in range(16):
                store_whole(out + (column + k) * CONTEXT_BLOCK + strip * LANES, columns[k])


cdef bint load_values(
    const AttentionBlock* block, float* out, size_t stride, Lookahead* ahead
) noexcept nogil:
    """Returns whether they are all finite."""
    cdef CacheRows values = block.values
    cdef bint quick = is_quick(&values, block.positions)
    cdef words exponents = splat_word(0)  # an infinity or a NaN carries into the top bit
    cdef floats v[BLOCK_ROWS]
    cdef int position, column, i
    if values.width % VALUE_PANEL or block.positions % BLOCK_ROWS:
        memset(out, 0, sizeof(float) * CONTEXT_BLOCK * stride)
    if not quick:
        decode_rows(&values, block.positions, False, out, stride)
    for position from 0 <= position < block.positions by BLOCK_ROWS:
        prefetch_some(ahead)
        for column from 0 <= column < values.width by LANES:
            for i in range(BLOCK_ROWS):
                v[i] = (
                    load_halves(values.data + i * values.stride + 2 * column) if quick
                    else load_whole(out + i * stride + column)
                )
                exponents |= (as_words(v[i]) & 0x7F800000) + 0x00800000
            for i in range(BLOCK_ROWS):
                store_whole(out + i * stride + column, v[i])
        values.data += BLOCK_ROWS * values.stride
        out += BLOCK_ROWS * stride
    return not any_lane(shift_signed(exponents, 31))


cdef inline floats capped(floats score, float limit) noexcept nogil:
    """limit * tanh(score / limit). Below 1, a continued fraction is the more accurate."""
    cdef floats x = score / splat(limit), square = x * x
    cdef floats above = fused(square + splat(378), square, splat(17325))
    cdef floats below = fused(fused(square, splat(28), splat(3150)), square, splat(62370))
    return select_floats(
        floats_above(splat(1), square),
        score * (fused(above, square, splat(135135)) / fused(below, square, splat(135135))),
        soft_clip(score, limit),
    )


cdef void raise_reference(Softmax* state, const float* scores, int width) noexcept nogil:
    cdef float reference = state.reference
    cdef int i
    for i in range(CONTEXT_BLOCK):
        reference = max(reference, scores[i])
    cdef float factor = lane_of(exponential(splat(state.reference - reference)), 0)
    scale_and_shift(state.sums, PARTIAL_SUMS, factor, NULL)
    scale_and_shift(<float*>(state + 1), padded_values(width), factor, NULL)
    state.reference = reference


cdef inline void weigh_query(
    const AttentionBlock* block, const uint16_t* mask, bint is_capped, float* row, Softmax* state
) noexcept nogil:
    """Turns a query's scores into weights."""
    cdef floats scores[BLOCK_VECTORS]
    cdef floats sums[SUM_VECTORS]
    cdef floats bias, score, scale = splat(block.scale), limit = splat(state.reference + HEADROOM)
    cdef words too_large = splat_word(0)
    cdef int v
    for v in range(BLOCK_VECTORS):
        score = load_whole(row + v * LANES) * scale
        if is_capped:
            score = capped(score, block.soft_cap)
        if mask:  # a masked key counts for nothing, even if it is NaN
            bias = load_halves(mask + v * LANES)
            score = select_floats(floats_above(bias, splat(-INFINITY)), score + bias, bias)
        scores[v] = score
        too_large |= floats_above(score, limit)
    if any_lane(too_large):
        for v in range(BLOCK_VECTORS):
            store_whole(row + v * LANES, scores[v])
        raise_reference(state, row, block.values.width)
    limit = splat(state.reference)
    for v in range(SUM_VECTORS):
        sums[v] = load_whole(state.sums + v * LANES)
    for v in range(BLOCK_VECTORS):
        score = exponential(scores[v] - limit)
        sums[v % SUM_VECTORS] += score
        store_whole(row + v * LANES, score)
    for v in range(SUM_VECTORS):
        store_whole(state.sums + v * LANES, sums[v])


cdef inline const uint16_t* mask_of(
    const AttentionBlock* block, int query, uint16_t* padded
) noexcept nogil:
    """The query's mask for a whole block, or NULL if it is all zeros."""
    cdef const uint16_t* mask = NULL
    cdef int i
    if block.masks:
        mask = block.masks[query] + block.first_position
    if block.positions == CONTEXT_BLOCK:
        return mask
    for i in range(CONTEXT_BLOCK):
        padded[i] = MASKED if i >= block.positions else mask[i] if mask else 0
    return padded


cdef inline bint is_all(const uint16_t* mask, uint64_t half) noexcept nogil:
    cdef uint64_t word, differences = 0
    cdef int i
    for i in range(CONTEXT_BLOCK // 4):
        memcpy(&word, mask + 4 * i, 8)
        differences |= word ^ half * 0x0001000100010001ULL
    return differences == 0


cdef bint sees_block(const AttentionBlock* block, int query) noexcept nogil:
    cdef uint16_t padded[CONTEXT_BLOCK]
    return block.masks == NULL or not is_all(mask_of(block, query, padded), MASKED)


cdef bint weigh_queries(
    const AttentionBlock* block, int first, int end, float* scores
) noexcept nogil:
    """Returns whether any of them has a mask in this block."""
    cdef bint has_mask = False
    cdef uint16_t padded[CONTEXT_BLOCK]
    cdef const uint16_t* mask = NULL
    cdef size_t state_size = state_bytes(block.values.width)
    cdef Softmax* state
    cdef int query
    for query in range(first, end):
        if query == first or (block.masks and block.masks[query] != block.masks[query - 1]):
            mask = mask_of(block, query, padded)
            if mask and block.positions == CONTEXT_BLOCK:
                prefetch(mask + CONTEXT_BLOCK, False)
                prefetch(mask + CONTEXT_BLOCK + 32, False)
                if is_all(mask, 0):
                    mask = NULL
        state = <Softmax*>(block.states + query * state_size)
        if block.soft_cap:
            weigh_query(block, mask, True, scores, state)
        elif mask:
            weigh_query(block, mask, False, scores, state)
        else:
            weigh_query(block, NULL, False, scores, state)
        has_mask |= mask != NULL
        scores += CONTEXT_BLOCK
    return has_mask


cdef void sum_unmasked_values(
    const AttentionBlock* block, int first, int end, FloatProduct p
) noexcept nogil:
    """The same sum, one position at a time, so that a masked NaN reaches nobody."""
    cdef float total[MAX_HEAD_WIDTH]
    cdef int query, position, width = block.values.width
    for query in range(first, end):
        memset(total, 0, sizeof(float) * width)
        for position in range(block.positions):
            if block.masks[query][block.first_position + position] != MASKED:
                accumulate(
                    total, <float*>(p.right + position * p.right_stride), width, p.left[position]
                )
        accumulate(p.out, total, width, 1)
        p.left += p.left_stride
        p.out += p.out_stride


cdef Lookahead begin_lookahead(const AttentionBlock* block, int queries) noexcept nogil:
    """Spreads the lines evenly over the block's calls of prefetch_some."""
    cdef Lookahead ahead
    cdef int index, lines = 0, panels = ceil_div(block.values.width, PANEL * LANES)
    cdef int depth = CONTEXT_BLOCK * panels
    if queries > FEW_QUERIES:
        depth += block.keys.width * BLOCK_VECTORS // PANEL
    cdef int calls = ceil_div(queries, TILE_QUERIES) * depth // STEPS_BETWEEN_PREFETCHES
    if is_quick(&block.keys, block.positions):
        calls += BLOCK_VECTORS * block.keys.width // SCORE_RUN
    for index in range(2):
        ahead.runs[index] = block.upcoming[index]
        lines += block.upcoming[index].count * ceil_div(block.upcoming[index].size, 64)
    ahead.offset = ahead.index = 0
    ahead.lines = ceil_div(lines, calls)
    return ahead


cdef void attend(const AttentionBlock* block) noexcept nogil:
    cdef int first = 0, end = block.queries, key_width = block.keys.width
    while first < end and not sees_block(block, first):
        first += 1
    while first < end and not sees_block(block, end - 1):
        end -= 1
    if first == end:
        return
    cdef bint has_few = end - first <= FEW_QUERIES
    cdef Lookahead ahead = begin_lookahead(block, end - first)
    cdef float* scores = block.scratch
    cdef float* rows = scores + CONTEXT_BLOCK * block.queries  # the keys, and then the values
    cdef FloatProduct product = FloatProduct(
        block.query_rows + first * key_width, key_width, <uint8_t*>rows, 4 * CONTEXT_BLOCK,
        scores, CONTEXT_BLOCK, key_width, SCORE_RUN, True,
    )
    if has_few and is_quick(&block.keys, block.positions):
        score_few_queries(&block.keys, product.left, end - first, scores, &ahead)
    else:
        load_keys(block, rows, &ahead)
        multiply_floats(product, end - first, CONTEXT_BLOCK, False, &ahead)
    cdef bint has_mask = weigh_queries(block, first, end, scores)

    cdef int width = block.values.width
    cdef size_t stride = padded_values(width) + 16  # which spreads the rows over the cache
    product = FloatProduct(
        scores, CONTEXT_BLOCK, <uint8_t*>rows, 4 * stride,
        <float*>(block.states + first * state_bytes(width) + sizeof(Softmax)),
        state_bytes(width) // 4, block.positions, CONTEXT_BLOCK, False,
    )
    if has_few and not has_mask and block.values.is_f16 and width % (PANEL * LANES) == 0:
        product.right, product.right_stride = block.values.data, block.values.stride
        multiply_floats(product, end - first, width, True, &ahead)
    elif load_values(block, rows, stride, &ahead) or block.masks == NULL:
        multiply_floats(product, end - first, width, False, &ahead)
    else:
        sum_unmasked_values(block, first, end, product)


cdef inline void add_scaled(
    float* total, floats total_factor, const float* values, floats factor, int count
) noexcept nogil:
    cdef int i
    for i from 0 <= i < count by LANES:
        store_whole(
            total + i, fused(load_whole(values + i), factor, load_whole(total + i) * total_factor)
        )


cdef void merge_states(char* totals, const char* states, int count, int width) noexcept nogil:
    cdef Softmax* total
    cdef const Softmax* state
    cdef floats total_factor, factor
    cdef float reference
    cdef int index
    for index in range(count):
        total = <Softmax*>(totals + index * state_bytes(width))
        state = <Softmax*>(states + index * state_bytes(width))
        reference = max(total.reference, state.reference)
        total_factor = exponential(splat(total.reference - reference))
        factor = exponential(splat(state.reference - reference))
        total.reference = reference
        add_scaled(total.sums, total_factor, state.sums, factor, PARTIAL_SUMS)
        add_scaled(
            <float*>(total + 1), total_factor, <float*>(state + 1), factor, padded_values(width)
        )
