"""Allocates scratch memory. scratch.pxd has the interface."""
from libc.stdlib cimport free, malloc


cdef bint grow(Scratch* scratch) noexcept nogil:
    cdef size_t needed = scratch.used
    release(scratch)
    scratch.memory = <char*>malloc(needed + 64)
    scratch.capacity = needed if scratch.memory else 0
    return scratch.memory != NULL


cdef void release(Scratch* scratch) noexcept nogil:
    free(scratch.memory)
    scratch[0] = Scratch(NULL, 0, 0)
