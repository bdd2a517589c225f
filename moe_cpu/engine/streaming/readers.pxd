# The threads that read entries, and the lock of all caches.
from moe_cpu.engine.streaming.cache cimport Cache, Entry

cdef void lock_caches() noexcept nogil
cdef void unlock_caches() noexcept nogil

# The rest need the lock, apart from `stop_readers`.
# Whether there is a reader. In a forked child, this first empties the cache.
cdef bint start_readers(Cache* cache) noexcept nogil
cdef void stop_readers(Cache* cache) noexcept nogil
# Queues an entry if it is absent. False if there is no room for it. A failed read leaves it absent.
cdef bint request(Cache* cache, Entry* entry) noexcept nogil
# After requests or hints.
cdef void wake_reader(Cache* cache) noexcept nogil
cdef void wait_for_change(Cache* cache) noexcept nogil
