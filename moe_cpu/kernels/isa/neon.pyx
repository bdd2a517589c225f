cdef extern from "neon.h":
    pass

include "../module.pxi"
