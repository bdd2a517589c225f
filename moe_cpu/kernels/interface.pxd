# What an ISA's module offers the engine. No kernel keeps state, allocates or starts a thread.
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t


cdef enum:
    GROUP = 32  # activations that share a scale
    MAX_BATCH = 64  # the most tokens in one product


cdef inline int64_t ceil_div(int64_t count, int64_t size) noexcept nogil:
    return (count + size - 1) // size


# The order in which a decoder yields the weights of a span. Activations are stored to match.
cdef enum Order:
    NATURAL
    ALTERNATING  # a word takes every second of 8 weights
    BY_FOURS  # a word takes every fourth of 16 weights
    BY_TWOS  # a word takes two neighbours, the later one first, from each half of 16 weights
    # A word is one bit field of four packed bytes. The first four words of a span are fields that
    # lie two bits too high, so they hold four times their codes. That saves shifts.
    PLANES_OF_4
    PLANES_OF_8

# A format, as the kernels see it: blocks that decode into spans of weights with one scale each.
# A weight is scale * (code - zero) + minimum.
ctypedef struct Coding:
    int block_weights
    int block_bytes
    int span  # 16 or 32 weights; 8 floats
    int zero
    int largest  # code; 0 for float weights
    bint has_minimum
    Order order
    int row_header_bytes  # before a row's first block: its scale, as a float16 or a float32


cdef inline size_t row_size(const Coding* coding, size_t width) noexcept nogil:
    """The bytes that hold a row of `width` weights."""
    return coding.row_header_bytes + width * coding.block_bytes // coding.block_weights


ctypedef struct Format:
    Coding coding
    void* kernel
    int prepared_span  # words that one span of activations takes
    int held_tokens  # the most whose sums fit in registers while it is unpacked


cdef inline bint prepare_alike(const Format* a, const Format* b) noexcept nogil:
    """Whether two formats multiply the same prepared activations."""
    return (
        a.coding.span == b.coding.span and a.coding.zero == b.coding.zero
        and a.coding.largest == b.coding.largest and a.coding.order == b.coding.order
    )


cdef enum Path:
    ONE_TOKEN  # weights are unpacked in registers
    TWO_TOKENS  # likewise, once for each pair of tokens
    REGISTER_TILE  # likewise, once for all the tokens
    TILE  # weights are unpacked into the L1 cache
    PATH_COUNT


cdef inline Path choose_path(const Format* format, int width, int tokens, int guard) noexcept nogil:
    """The one place that decides. Only tiles take a row that ends inside a block."""
    if width % format.coding.block_weights:
        return TILE
    if tokens <= guard:
        return ONE_TOKEN if tokens == 1 else TWO_TOKENS
    # Storing the unpacked weights would cost more than a tile this small.
    return REGISTER_TILE if 2 < tokens <= format.held_tokens else TILE


ctypedef struct Region:
    const void* start
    size_t size

# What the caller will use after a product. It is only prefetched.
ctypedef struct Ahead:
    const uint8_t* rows  # of the next product, or NULL
    const Region* regions
    int region_count

# out[t * out_stride + r] = row r times token t. Nothing outside the rows, or between them, is read.
ctypedef struct Product:
    const Format* format
    const uint8_t* rows
    size_t row_stride  # bytes from one row to the next, at least row_size
    int row_count
    int width
    const uint32_t** x  # prepared activations
    int tokens  # up to MAX_BATCH
    Path path
    float* out
    size_t out_stride
    Ahead ahead
    bint linear  # outside tiles, read the rows as one stream, instead of a stream for each lane

cdef enum ActivationKind:
    SILU
    SILU_CLAMP_BEFORE
    SILU_CLAMP_AFTER
    SILU_OAI
    GELU
    RELU
    RELU_SQUARED
    SITU

ctypedef struct Activation:
    ActivationKind kind
    float gate_limit
    float up_limit

cdef enum Scoring:
    EXPONENTIAL  # of values up to zero
    SIGMOID
    SQRT_SOFTPLUS

cdef enum:
    CONTEXT_BLOCK = 64  # positions that attention takes at a time
    PARTIAL_SUMS = 16  # of a query's weights, by position, so that no ISA changes their order
    MAX_HEAD_WIDTH = 2048
    VALUE_PANEL = 64  # a query's output is padded to a multiple of this

# Keys or values of one head, from a block's first position on.
ctypedef struct CacheRows:
    const Format* format
    bint is_f16
    const uint8_t* data
    size_t stride
    int width

# Memory to prefetch: `count` runs of `size` bytes.
ctypedef struct Runs:
    const uint8_t* data
    size_t stride
    size_t size
    int count

# A query's softmax so far. It is followed by the weighted sum of the values.
ctypedef struct Softmax:
    float sums[PARTIAL_SUMS]  # of the weights, exp(score - reference)
    float reference  # near the largest score
    float _padding[15]

# Some queries meet one block of a head's context.
ctypedef struct AttentionBlock:
    CacheRows keys
    CacheRows values
    int positions  # up to CONTEXT_BLOCK
    int queries
    const float* query_rows  # keys.width apart
    const uint16_t** masks  # for each query, float16 from the context's start; or NULL
    int first_position
    float scale
    float soft_cap  # or zero
    char* states  # for each query a Softmax and its sum, `state_bytes` apart
    float* scratch  # of `attention_scratch` floats
    Runs upcoming[2]


cdef inline size_t padded_values(int width) noexcept nogil:
    return ceil_div(width, VALUE_PANEL) * VALUE_PANEL


cdef inline size_t state_bytes(int value_width) noexcept nogil:
    return sizeof(Softmax) + sizeof(float) * padded_values(value_width)


cdef inline size_t attention_scratch(int queries, int key_width, int value_width) noexcept nogil:
    return CONTEXT_BLOCK * (queries + max(<size_t>key_width, padded_values(value_width) + 16))


ctypedef struct Kernels:
    int lanes  # rows that a kernel takes at once
    bint (*find_format)(str name, Format* found) except -1
    void (*prepare)(
        const Format*, const float* values, int rows, int width, uint32_t* out, size_t out_stride
    ) noexcept nogil
    void (*multiply)(const Product*) noexcept nogil
    void (*dequantize)(const Product*, bint transposed) noexcept nogil
    void (*scale_and_shift)(float* values, int count, float scale, const float* bias) noexcept nogil
    void (*activate)(Activation, const float* gate, float* up, int count) noexcept nogil
    void (*accumulate)(float* total, const float* values, int count, float weight) noexcept nogil
    void (*score)(Scoring, const float* values, float offset, float* out, int count) noexcept nogil
    void (*attend)(const AttentionBlock*) noexcept nogil
    # Adds each of `count` states to its total.
    void (*merge_states)(char* totals, const char* states, int count, int width) noexcept nogil
