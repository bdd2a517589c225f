cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Damage:
    cdef int64_t lost_pages  # written by the signal handler

    cdef bint has_occurred(self) noexcept

# Between these, on any thread, a page of a guarded mapping that cannot be read does not end the
# process. The mapping reads as zeros from there on, and its watch raises.
cdef void begin_reading() noexcept nogil
cdef void end_reading() noexcept nogil
