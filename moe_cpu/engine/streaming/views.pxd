# From the address of some weights to their entry, so that a plan needs nothing but pointers.
from libc.stdint cimport int64_t, uint8_t

from moe_cpu.engine.streaming.cache cimport Cache, File, Stack

# A mapping, ours or a host's, of a file or a part of it.
ctypedef struct View:
    const uint8_t* start
    size_t size
    int64_t offset  # of `start` in the file
    Cache* cache
    const File* file
    View* next

# A tensor, and where a view shows it.
ctypedef struct Place:
    Cache* cache
    Stack* stack
    const uint8_t* stack_address

# All need the lock of the caches.
cdef void add_view(View* view) noexcept nogil
cdef void remove_view(View* view) noexcept nogil
# Moves `place` to the tensor that holds this address. Its stack is NULL if there is none.
cdef void locate(const uint8_t* address, Place* place) noexcept nogil

# Has the system start reading mapped bytes, and no others, into the page cache.
cdef void start_paging_in(const uint8_t* start, size_t size) noexcept nogil
cdef size_t bytes_not_paged_in(const uint8_t* start, size_t size) noexcept nogil
