# What will be needed: later, which decides what is kept, and next, which is read ahead.
# All need the lock of the caches.
from moe_cpu.engine.plan cimport Buffer
from moe_cpu.engine.streaming.cache cimport Cache, Entry, Layer, Stack

# What a window tells of its layer's routing.
ctypedef struct Choice:
    int tokens
    int count
    int* experts  # each once
    bint starts_turn  # set by `begin_window`

# `stack` is the first tensor that the window reads. Withdraws the hints.
cdef void begin_window(Cache* cache, Stack* stack, Choice* choice) noexcept nogil
cdef void count_use(Cache* cache, Entry* entry, int tokens, const Choice* choice) noexcept nogil
# `x` has the window's tokens, of `width` floats. This lets go of the lock for a while.
cdef void guess_next_layer(
    Cache* cache, const Choice* choice, const Buffer* x, int width
) noexcept nogil
# Once the window has asked for all that it needs.
cdef void read_ahead(Cache* cache, const Layer* layer, const Choice* choice) noexcept nogil
