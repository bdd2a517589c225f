cdef extern from "avx512.h":
    pass

include "../module.pxi"
