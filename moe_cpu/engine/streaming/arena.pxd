from moe_cpu.engine.streaming.cache cimport Cache, Entry

# Gives an absent entry room, and makes it ARRIVING. False if the room is all pinned or arriving,
# or, for a hint, expected.
cdef bint make_room(Cache* cache, Entry* entry, bint is_hint) noexcept nogil
cdef void evict(Cache* cache, Entry* entry) noexcept nogil
cdef void evict_all(Cache* cache) noexcept nogil
