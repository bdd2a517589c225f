# An engine's counts for each layer of a model's file.
from libc.stdint cimport int64_t

cdef enum:
    LAYER_BUCKETS = 256

# Hits and misses count an expert once for each of its tensors.
ctypedef struct LayerCounts:
    int64_t hits
    int64_t misses
    int64_t read_ahead  # misses whose read a hint had started
    int64_t bytes_read
    int64_t nanoseconds_waited

ctypedef struct LayerStats:
    int64_t index
    LayerStats* next  # in its bucket
    LayerCounts counts
    int experts
    int64_t* expert_tokens

ctypedef struct StatsByLayer:
    LayerStats* buckets[LAYER_BUCKETS]

# Adds the layer if it is new. NULL if there is no memory.
cdef LayerStats* stats_of_layer(StatsByLayer* table, int64_t index, int experts) noexcept nogil
cdef void clear_layers(StatsByLayer* table) noexcept nogil
# As `ExpertPool.stats` shows them.
cdef dict report_layers(const StatsByLayer* table)
