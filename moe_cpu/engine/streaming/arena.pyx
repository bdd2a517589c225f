"""Places entries in the arena, and chooses which to evict.

Entries differ in size, so a new one replaces a run of neighbours. Of a sample of such runs, the one
with the least heat goes.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, malloc

from moe_cpu.engine.streaming.cache cimport *

cdef enum:
    SAMPLE = 128

cdef double EXPECTED_HEAT = 1e200  # more than uses ever add up to


cdef void evict(Cache* cache, Entry* entry) noexcept nogil:
    cache.arena.resident_bytes -= entry.extent.size
    entry.extent.owner = NULL
    entry.extent, entry.state = NULL, ABSENT


cdef void evict_all(Cache* cache) noexcept nogil:
    cdef Extent* extent
    while cache.arena.first:
        extent, cache.arena.first = cache.arena.first, cache.arena.first.next
        if extent.owner:
            extent.owner.pins = 0
            evict(cache, extent.owner)
        free(extent)
    cache.arena.last = cache.arena.hand = NULL
    cache.arena.used = 0


cdef Extent* new_extent(uint8_t* data, size_t size, Extent* following) noexcept nogil:
    cdef Extent* extent = <Extent*>malloc(sizeof(Extent))
    if extent:
        extent[0] = Extent(data, size, NULL, following)
    return extent


cdef Extent* extend(Arena* arena, size_t size) noexcept nogil:
    """Adds an extent of memory that was never used."""
    cdef Extent* extent = new_extent(arena.memory + arena.used, size, NULL)
    if extent:
        (&arena.last.next if arena.last else &arena.first)[0] = extent
        arena.last = extent
        arena.used += size
    return extent


cdef double eviction_cost(const Cache* cache, const Extent* extent, int64_t size) noexcept nogil:
    """Of `size` bytes from this extent on."""
    cdef const Entry* owner
    cdef double cost = 0
    while size > 0:
        if extent == NULL:
            return INFINITY
        owner = extent.owner
        if owner:
            if owner.pins or owner.state != RESIDENT:
                return INFINITY
            cost += extent.size * (
                EXPECTED_HEAT if owner.expected_turn >= cache.turn else owner.heat
            )
        size -= extent.size
        extent = extent.next
    return cost


cdef Extent* coldest_run(Cache* cache, size_t size, bint is_hint) noexcept nogil:
    cdef Extent* start = cache.arena.hand if cache.arena.hand else cache.arena.first
    cdef Extent* extent = start
    cdef Extent* best = NULL
    cdef double cost, least = EXPECTED_HEAT if is_hint else INFINITY
    cdef int seen = 0
    while extent and least > 0 and (seen < SAMPLE or least >= EXPECTED_HEAT):
        cost = eviction_cost(cache, extent, size)
        if cost < least:
            best, least = extent, cost
        extent = extent.next if extent.next else cache.arena.first
        seen += 1
        if extent == start:
            break
    cache.arena.hand = extent
    return best


cdef void clear_run(Cache* cache, Extent* extent, size_t size) noexcept nogil:
    """Makes the run that starts here one free extent of `size` bytes."""
    cdef Extent* other
    if extent.owner:
        evict(cache, extent.owner)
    while extent.size < size:
        other = extent.next
        if other.owner:
            evict(cache, other.owner)
        extent.size, extent.next = extent.size + other.size, other.next
        if cache.arena.hand == other:
            cache.arena.hand = extent
        free(other)
    if extent.size > size:
        other = new_extent(extent.data + size, extent.size - size, extent.next)
        if other:
            extent.size, extent.next = size, other


cdef bint make_room(Cache* cache, Entry* entry, bint is_hint) noexcept nogil:
    cdef size_t size = extent_size(entry.stack), unused = cache.arena.capacity - cache.arena.used
    cdef Extent* extent = extend(&cache.arena, min(size, unused)) if unused else NULL
    if unused < size and cache.arena.used == cache.arena.capacity:
        extent = coldest_run(cache, size, is_hint)
    if extent == NULL:
        return False
    clear_run(cache, extent, size)
    extent.owner, entry.extent = entry, extent
    entry.state, entry.is_unused = ARRIVING, True
    cache.arena.resident_bytes += extent.size
    return True
