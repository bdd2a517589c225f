cdef extern from "avx2.h":
    pass

include "../module.pxi"
