from libc.stdint cimport uint8_t

from moe_cpu.engine.plan cimport Plan
from moe_cpu.kernels.interface cimport Format

# Rows that are indexed by sequence, head, and token or position. Strides are in bytes.
ctypedef struct HeadRows:
    uint8_t* data
    size_t stride  # between tokens or positions
    size_t head_stride
    size_t sequence_stride

ctypedef struct Cache:
    HeadRows rows
    const Format* format
    bint is_f16
    int width

# out = softmax(soft_cap(scale * q . keys) + mask, and the sink) @ values, for the window's tokens
# in every sequence. A query that sees no position gives zeros.
ctypedef struct Attention:
    HeadRows queries  # float32, as is out
    HeadRows out
    HeadRows mask  # float16 for each position, or NULL. Heads and sequences wrap around
    int mask_heads
    int mask_sequences
    Cache keys
    Cache values
    const float* sinks  # for each head, a score that has no value; or NULL
    int positions
    int heads
    int cache_heads  # each serves an equal run of heads
    int sequences
    float scale
    float soft_cap  # or zero

cdef enum:
    MAX_POSITIONS = 1 << 24

cdef void add_attention(Plan* plan, const Attention* attention) noexcept nogil
