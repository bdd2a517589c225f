"""The plan for FLASH_ATTN_EXT, whose axes are values, tokens or positions, heads, sequences."""
from libc.math cimport fabsf
from libc.stdint cimport uint8_t
from libc.string cimport memset

from moe_cpu.engine.interface cimport (
    MAX_HEAD_WIDTH,
    MAX_POSITIONS,
    Attention,
    Cache,
    HeadRows,
    add_attention,
    begin_plan,
    row_size,
)
from moe_cpu.integrations.llama_cpp.ggml cimport *
from moe_cpu.integrations.llama_cpp.matmuls cimport begin_window

# Words of op_params, and sources. We always accumulate in float32, and the longest row of the mask
# is only a hint.
cdef enum:
    SCALE
    ALIBI_BIAS
    SOFT_CAP
    PRECISION
    LONGEST_MASK_ROW
    KNOWN_WORDS

cdef enum:
    QUERIES
    KEYS
    VALUES
    MASK
    SINKS
    KNOWN_SOURCES


cdef inline HeadRows rows_of(const Node* node) noexcept nogil:
    return HeadRows(<uint8_t*>node.data, node.nb[1], node.nb[2], node.nb[3])


cdef bint read_cache(const Node* node, Cache* cache) noexcept nogil:
    cache[0] = Cache(rows_of(node), format_of(node), node.type == build.f16, node.ne[0])
    return (
        cache.format != NULL and node.type != build.f32 and node.nb[0] == type_size(node)
        and 0 < node.ne[0] <= MAX_HEAD_WIDTH and 0 < node.ne[1] <= MAX_POSITIONS
        and node.nb[1] >= row_size(&cache.format.coding, cache.width)
    )


cdef bint is_known_form(const Node* node) noexcept nogil:
    cdef const Node* q = node.src[<int>QUERIES]
    cdef const Node* k = node.src[<int>KEYS]
    cdef const Node* v = node.src[<int>VALUES]
    cdef const Node* mask = node.src[<int>MASK]
    cdef const Node* sinks = node.src[<int>SINKS]
    cdef int index
    for index in range(KNOWN_WORDS, OPERATION_WORDS):
        if node.op_params[index]:
            return False
    for index in range(KNOWN_SOURCES, MAX_SOURCES):
        if node.src[index]:
            return False
    return (
        node.op_params[<int>ALIBI_BIAS] == 0 and node.type == q.type == build.f32
        and node.nb[0] == q.nb[0] == 4 and q.ne[1] * q.ne[2] * q.ne[3] < 1 << 30
        and k.ne[1] == v.ne[1] and k.ne[2] == v.ne[2] and k.ne[3] == v.ne[3]
        and k.ne[0] == q.ne[0] and q.ne[2] % k.ne[2] == 0 and q.ne[3] == k.ne[3]
        and (sinks == NULL or (sinks.type == build.f32 and sinks.nb[0] == 4))
        and (
            mask == NULL or (
                mask.type == build.f16 and mask.nb[0] == 2
                and mask.ne[0] >= k.ne[1] and mask.ne[1] >= q.ne[1]
            )
        )
    )


cdef bint plan_attention(const Node* node, Plan* plan, Window* window) noexcept nogil:
    cdef const Node* q = node.src[<int>QUERIES]
    cdef const Node* k = node.src[<int>KEYS]
    cdef const Node* mask = node.src[<int>MASK]
    cdef Attention a
    memset(&a, 0, sizeof(a))
    if not (
        is_known_form(node) and read_cache(k, &a.keys)
        and read_cache(node.src[<int>VALUES], &a.values)
    ):
        return False
    a.queries = rows_of(q)
    a.out = HeadRows(<uint8_t*>node.data, node.nb[2], node.nb[1], node.nb[3])  # heads, then tokens
    if mask:
        a.mask, a.mask_heads, a.mask_sequences = rows_of(mask), mask.ne[2], mask.ne[3]
    if node.src[<int>SINKS]:
        a.sinks = <float*>node.src[<int>SINKS].data
    a.heads, a.sequences = q.ne[2], q.ne[3]
    a.positions, a.cache_heads = k.ne[1], k.ne[2]
    a.scale = (<float*>node.op_params)[<int>SCALE]
    a.soft_cap = fabsf((<float*>node.op_params)[<int>SOFT_CAP])
    begin_plan(plan, 0)
    add_attention(plan, &a)
    begin_window(window, plan, q.ne[1], 0)
    return True
