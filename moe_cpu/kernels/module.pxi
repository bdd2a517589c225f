# The body of every ISA's module.
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer, PyCapsule_New
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from moe_cpu.kernels.interface cimport *

include "vector.pxi"
include "span.pxi"
include "decoding.pxi"
include "decoders/tables.pxi"
include "decoders/plain.pxi"
include "decoders/k_quants.pxi"
include "decoders/grids.pxi"
include "formats.pxi"
include "prepare.pxi"
include "matmul.pxi"
include "dequantize.pxi"
include "elementwise.pxi"


cdef bint find_format(str name, Format* found) except -1:
    cdef Call call
    exported = globals()["__pyx_capi__"].get(name)
    if exported is None:
        return False
    found.kernel = PyCapsule_GetPointer(exported, PyCapsule_GetName(exported))
    call.operation = DESCRIBE
    call.out = &found.coding
    (<Kernel>found.kernel)(&call)
    found.prepared_span = prepared_span(found.coding)
    return True


cdef Kernels table = Kernels(
    LANES, find_format, prepare, multiply, dequantize, scale_and_shift, activate, accumulate, score
)
kernels = PyCapsule_New(&table, NULL, NULL)
