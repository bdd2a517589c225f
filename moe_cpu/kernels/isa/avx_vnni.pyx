cdef extern from "avx_vnni.h":
    pass

include "../module.pxi"
