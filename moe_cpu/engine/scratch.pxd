# The memory between a window's steps. A window asks for its buffers twice: to measure, and to use.
ctypedef struct Scratch:
    char* memory
    size_t capacity
    size_t used


cdef inline void* take(Scratch* scratch, size_t size) noexcept nogil:
    """Whole cache lines. They are valid only if all that was taken fits the capacity."""
    cdef size_t address = (<size_t>scratch.memory + 63) // 64 * 64 + scratch.used
    scratch.used += (size + 63) // 64 * 64
    return <void*>address


# Makes room for all that was taken, and starts again. False if there is no memory.
cdef bint grow(Scratch* scratch) noexcept nogil
cdef void release(Scratch* scratch) noexcept nogil
