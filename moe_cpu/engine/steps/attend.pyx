"""The steps that compute attention.

The context is cut into segments at fixed positions. A query gets a softmax for each segment, and
those are merged in order, so its bits depend on neither the threads nor the other queries. With few
queries, threads take segments and a second step merges them. With many, a thread takes a tile of
queries through the whole context.
"""
from libc.float cimport FLT_MAX
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcpy, memset

from moe_cpu.engine.plan cimport *
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.kernels.interface cimport *

cdef enum:
    # Segments double in length after every eight, so that their number has a small bound.
    FIRST_SEGMENT = 512
    SEGMENTS_OF_A_LENGTH = 8
    MAX_SEGMENTS = 104  # reach MAX_POSITIONS
    MAX_TILE = 192  # queries
    FEW_QUERIES = 512  # in all, and at most MAX_TILE for one head of the cache

ctypedef struct Attend:
    Attention attention
    int states  # a buffer, by segment, head of the cache and query

# Some of the queries that read one head of the cache. They are ordered by token, and then by head.
ctypedef struct Tile:
    int sequence
    int cache_head
    int first
    int count

# A thread's scratch memory.
ctypedef struct Workspace:
    float* queries
    const uint16_t** masks
    char* states
    char* totals
    float* kernel


cdef inline int segment_start(int segment) noexcept nogil:
    cdef int doublings = segment // SEGMENTS_OF_A_LENGTH - 1
    if doublings < 0:
        return segment * FIRST_SEGMENT
    return (SEGMENTS_OF_A_LENGTH + segment % SEGMENTS_OF_A_LENGTH) * FIRST_SEGMENT << doublings


cdef int segment_count(const Attention* a) noexcept nogil:
    cdef int count = 0
    while segment_start(count) < a.positions:
        count += 1
    return count


cdef inline int queries_per_head(const Attention* a, const Run* run) noexcept nogil:
    """Of the cache."""
    return run.tokens * (a.heads // a.cache_heads)


cdef inline int64_t query_count(const Attention* a, const Run* run) noexcept nogil:
    return <int64_t>run.tokens * a.heads * a.sequences


cdef inline bint has_few_queries(const Attention* a, const Run* run) noexcept nogil:
    return query_count(a, run) <= FEW_QUERIES and queries_per_head(a, run) <= MAX_TILE


cdef int tile_size(const Attention* a, const Run* run) noexcept nogil:
    """Smaller where the threads would otherwise have too few tiles. The kernel likes sixes."""
    cdef int64_t most = min(max(query_count(a, run) // (4 * run.threads), 24), MAX_TILE)
    cdef int64_t tiles = ceil_div(queries_per_head(a, run), most)
    return min(ceil_div(ceil_div(queries_per_head(a, run), tiles), 6) * 6, MAX_TILE)


cdef size_t lay_out_workspace(const Attention* a, char* start, Workspace* space) noexcept nogil:
    """Returns its size in bytes."""
    cdef Scratch memory = Scratch(start, 0, 0)
    space.kernel = <float*>take(
        &memory, 4 * attention_scratch(MAX_TILE, a.keys.width, a.values.width)
    )
    space.states = <char*>take(&memory, MAX_TILE * state_bytes(a.values.width))
    space.totals = <char*>take(&memory, MAX_TILE * state_bytes(a.values.width))
    space.masks = <const uint16_t**>take(&memory, FEW_QUERIES * sizeof(void*))
    space.queries = <float*>take(&memory, FEW_QUERIES * sizeof(float) * a.keys.width)
    return memory.used


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Attend* step = <Attend*>operands
    cdef const Attention* a = &step.attention
    cdef Workspace space
    cdef size_t size = query_count(a, run) * state_bytes(a.values.width)
    run.worker_floats = max(run.worker_floats, lay_out_workspace(a, NULL, &space) // 4)
    if has_few_queries(a, run):
        run.buffers[step.states] = Buffer(<char*>take(scratch, MAX_SEGMENTS * size), size, 0)


cdef inline uint8_t* head_row(
    const HeadRows* rows, size_t sequence, size_t head, size_t index
) noexcept nogil:
    cdef uint8_t* first = rows.data + sequence * rows.sequence_stride + head * rows.head_stride
    return first + index * rows.stride


cdef inline (int, int) token_and_head(const Attention* a, Tile tile, int index) noexcept nogil:
    cdef int query = tile.first + index, shared = a.heads // a.cache_heads
    return query // shared, tile.cache_head * shared + query % shared


cdef void gather_queries(
    const Attention* a, Tile tile, float* queries, const uint16_t** masks
) noexcept nogil:
    cdef int index, token, head
    for index in range(tile.count):
        token, head = token_and_head(a, tile, index)
        memcpy(
            queries + index * a.keys.width, head_row(&a.queries, tile.sequence, head, token),
            sizeof(float) * a.keys.width,
        )
        if a.mask.data:
            masks[index] = <uint16_t*>head_row(
                &a.mask, tile.sequence % a.mask_sequences, head % a.mask_heads, token
            )


cdef void clear_states(const Attention* a, char* states, int count) noexcept nogil:
    cdef size_t size = state_bytes(a.values.width)
    cdef int index
    memset(states, 0, count * size)
    for index in range(count):
        (<Softmax*>(states + index * size)).reference = -FLT_MAX


cdef void begin_totals(const Attention* a, Tile tile, char* totals) noexcept nogil:
    cdef Softmax* total
    cdef float sink
    cdef int index
    clear_states(a, totals, tile.count)
    for index in range(tile.count if a.sinks else 0):
        total = <Softmax*>(totals + index * state_bytes(a.values.width))
        sink = a.sinks[token_and_head(a, tile, index)[1]]
        if not sink < -FLT_MAX:
            total.reference, total.sums[0] = sink, 1


cdef void write_outputs(
    const Attention* a, const Run* run, Tile tile, const char* totals
) noexcept nogil:
    cdef const Softmax* total
    cdef float* out
    cdef double weight
    cdef int index, i, token, head
    for index in range(tile.count):
        total, weight = <Softmax*>(totals + index * state_bytes(a.values.width)), 0
        for i in range(PARTIAL_SUMS):
            weight += total.sums[i]
        token, head = token_and_head(a, tile, index)
        out = <float*>head_row(&a.out, tile.sequence, head, token)
        memset(out, 0, sizeof(float) * a.values.width)
        if weight != 0:
            run.kernels.accumulate(out, <float*>(total + 1), a.values.width, 1 / weight)


cdef inline const uint8_t* cache_row(const Cache* cache, Tile tile, int position) noexcept nogil:
    return head_row(&cache.rows, tile.sequence, tile.cache_head, position)


cdef inline size_t row_bytes(const Cache* cache) noexcept nogil:
    return row_size(&cache.format.coding, cache.width)


cdef Runs rows_to_prefetch(
    const Attention* a, const Cache* cache, Tile tile, int position, int head, int heads
) noexcept nogil:
    """The next block of `heads` adjacent heads is prefetched in order, a part during each head."""
    cdef int first = min(position + CONTEXT_BLOCK + CONTEXT_BLOCK * head // heads, a.positions)
    cdef int end = min(position + CONTEXT_BLOCK + CONTEXT_BLOCK * (head + 1) // heads, a.positions)
    return Runs(
        cache_row(cache, tile, first), cache.rows.stride, heads * row_bytes(cache), end - first
    )


cdef void attend_segment(
    const Attention* a, const Run* run, const Workspace* space, Tile tile, int heads, int segment,
    char* states,
) noexcept nogil:
    """For `heads` adjacent heads of the cache from the tile's on, whose queries are gathered."""
    cdef AttentionBlock block
    cdef int position, head, end = min(segment_start(segment + 1), a.positions)
    clear_states(a, states, heads * tile.count)
    block.keys = CacheRows(a.keys.format, a.keys.is_f16, NULL, a.keys.rows.stride, a.keys.width)
    block.values = CacheRows(
        a.values.format, a.values.is_f16, NULL, a.values.rows.stride, a.values.width
    )
    block.queries, block.scratch, block.masks = tile.count, space.kernel, NULL
    block.scale, block.soft_cap = a.scale, a.soft_cap
    for position from segment_start(segment) <= position < end by CONTEXT_BLOCK:
        block.first_position, block.positions = position, min(end - position, <int>CONTEXT_BLOCK)
        for head in range(heads):
            block.keys.data = cache_row(&a.keys, tile, position) + head * a.keys.rows.head_stride
            block.values.data = (
                cache_row(&a.values, tile, position) + head * a.values.rows.head_stride
            )
            block.query_rows = space.queries + head * tile.count * a.keys.width
            if a.mask.data:
                block.masks = space.masks + head * tile.count
            block.states = states + head * tile.count * state_bytes(a.values.width)
            block.upcoming[0] = rows_to_prefetch(a, &a.keys, tile, position, head, heads)
            block.upcoming[1] = rows_to_prefetch(a, &a.values, tile, position, head, heads)
            if a.values.rows.data == a.keys.rows.data:  # as in latent attention
                block.upcoming[1].count = 0
            run.kernels.attend(&block)


cdef inline Tile whole_head(const Attention* a, const Run* run, int64_t index) noexcept nogil:
    return Tile(index // a.cache_heads, index % a.cache_heads, 0, queries_per_head(a, run))


cdef inline char* states_of(
    const Attend* step, const Run* run, int segment, int64_t head
) noexcept nogil:
    cdef const Attention* a = &step.attention
    cdef size_t head_size = queries_per_head(a, run) * state_bytes(a.values.width)
    return row_of(run, step.states, segment, 0) + head * head_size


cdef void attend_segments(
    const Attend* step, const Run* run, const Workspace* space, int64_t item, int64_t end
) noexcept nogil:
    """An item is one head in one segment. Heads that lie side by side are read together."""
    cdef const Attention* a = &step.attention
    cdef int all_heads = a.sequences * a.cache_heads, heads, head
    cdef bint adjacent = (
        a.keys.rows.head_stride == row_bytes(&a.keys)
        and a.values.rows.head_stride == row_bytes(&a.values)
    )
    cdef Tile tile
    while item < end:
        tile = whole_head(a, run, item % all_heads)
        heads = min(end - item, a.cache_heads - tile.cache_head) if adjacent else 1
        for head in range(heads):
            gather_queries(
                a, whole_head(a, run, item % all_heads + head),
                space.queries + head * tile.count * a.keys.width, space.masks + head * tile.count,
            )
        attend_segment(
            a, run, space, tile, heads, item // all_heads,
            states_of(step, run, item // all_heads, item % all_heads),
        )
        item += heads


cdef void attend_tile(
    const Attention* a, const Run* run, const Workspace* space, int64_t item
) noexcept nogil:
    """Later tiles come first, since a causal mask makes them the longer."""
    cdef int segment, size = tile_size(a, run), tiles = ceil_div(queries_per_head(a, run), size)
    cdef Tile tile = whole_head(a, run, item // tiles)
    tile.first = (tiles - 1 - item % tiles) * size
    tile.count = min(size, tile.count - tile.first)
    gather_queries(a, tile, space.queries, space.masks)
    begin_totals(a, tile, space.totals)
    for segment in range(segment_count(a)):
        attend_segment(a, run, space, tile, 1, segment, space.states)
        run.kernels.merge_states(space.totals, space.states, tile.count, a.values.width)
    write_outputs(a, run, tile, space.totals)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const Attention* a = &(<Attend*>operands).attention
    cdef int64_t heads = a.sequences * a.cache_heads, items = heads * segment_count(a)
    if has_few_queries(a, run):  # a claim of all the heads reads whole rows of the cache
        return Work(items, 1, min(a.cache_heads, ceil_div(items, run.threads)))
    return Work(heads * ceil_div(queries_per_head(a, run), tile_size(a, run)), 1, 1)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Attend* step = <Attend*>operands
    cdef Workspace space
    cdef int64_t item
    lay_out_workspace(&step.attention, <char*>worker_scratch(run, worker), &space)
    if has_few_queries(&step.attention, run):
        attend_segments(step, run, &space, begin, end)
        return
    for item in range(begin, end):
        attend_tile(&step.attention, run, &space, item)


cdef Work begin_merge(const void* operands, Run* run) noexcept nogil:
    cdef const Attention* a = &(<Attend*>operands).attention
    cdef int64_t values = (segment_count(a) + 2) * queries_per_head(a, run) * (a.values.width + 64)
    return Work(a.sequences * a.cache_heads * has_few_queries(a, run), 16 * values, MICROSECOND)


cdef void merge(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Attend* step = <Attend*>operands
    cdef const Attention* a = &step.attention
    cdef Workspace space
    cdef Tile tile
    cdef int head, segment
    lay_out_workspace(a, <char*>worker_scratch(run, worker), &space)
    for head in range(begin, end):
        tile = whole_head(a, run, head)
        begin_totals(a, tile, space.totals)
        for segment in range(segment_count(a)):
            run.kernels.merge_states(
                space.totals, states_of(step, run, segment, head), tile.count, a.values.width
            )
        write_outputs(a, run, tile, space.totals)


cdef StepKind KIND = StepKind(ATTEND, reserve, begin, compute)
cdef StepKind MERGE_KIND = StepKind(ATTEND, NULL, begin_merge, merge)


cdef void add_attention(Plan* plan, const Attention* attention) noexcept nogil:
    cdef Attend step = Attend(attention[0], new_buffer(plan))
    add_step(plan, &KIND, &step, sizeof(step), 0, buffer_set(step.states))
    add_step(plan, &MERGE_KIND, &step, sizeof(step), buffer_set(step.states), 0)
