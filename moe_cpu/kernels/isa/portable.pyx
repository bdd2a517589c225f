cdef extern from "portable.h":
    pass

include "../module.pxi"
