# The body of every ISA's module.
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from moe_cpu.kernels.interface cimport *

include "vector.pxi"
include "span.pxi"
include "loading.pxi"
include "prefetching.pxi"
include "decoding.pxi"
include "planes.pxi"
include "decoders/tables.pxi"
include "decoders/plain.pxi"
include "decoders/k_quants.pxi"
include "decoders/grids.pxi"
include "decoders/fp8.pxi"
include "decoders/iqk.pxi"
include "decoders/trellis.pxi"
include "formats.pxi"
include "prepare.pxi"
include "matmul.pxi"
include "dequantize.pxi"
include "elementwise.pxi"
include "attention.pxi"


cdef extern from *:
    """
    #define require_at_compile_time(condition) _Static_assert(condition, #condition)
    """
    void require_at_compile_time(bint condition)

require_at_compile_time(TILE_TOKENS <= 6)  # the sizes that `tiles` has a branch for
require_at_compile_time(DOT_MODES <= 6)  # likewise in multiply_slice
require_at_compile_time(MOST_HELD >= 4)  # add_untransposed_word takes four of a span's sums
require_at_compile_time(LANES <= MAX_RUN)  # store_square reads LANES rows of totals
require_at_compile_time(<int>GROUP_ROOM % LANES == 0)  # join_lanes reads whole squares


cdef bint fits_buffers(Coding coding) noexcept:
    """Whether a format's spans and blocks fit the kernels' arrays, which have fixed sizes."""
    if coding.largest == 0:
        if coding.span != FLOAT_SPAN or coding.block_bytes > MAX_FLOAT_BLOCK_BYTES:
            return False
    elif coding.span not in (16, 32) or prepared_span(coding) * GROUP // coding.span > GROUP_ROOM:
        return False
    return (
        coding.block_weights % coding.span == 0
        and unpacked_block_words(coding) <= MAX_BLOCK_WORDS
        and coding.row_header_bytes in (0, 2, 4)
    )


cdef bint find_format(str name, Format* found) except -1:
    cdef Call call
    if name not in KERNEL_ADDRESSES:
        return False
    found.kernel = <void*><size_t>KERNEL_ADDRESSES[name]
    call.operation = DESCRIBE
    call.out = &found.coding
    (<Kernel>found.kernel)(&call)
    if not fits_buffers(found.coding):
        raise ValueError(f"the blocks of {name} do not fit the kernels' buffers")
    found.prepared_span = prepared_span(found.coding)
    found.held_tokens = held_tokens(found.coding)
    return True


cdef Kernels table = Kernels(
    LANES, find_format, prepare, multiply, dequantize, scale_and_shift, activate, accumulate, score,
    attend, merge_states,
)
kernels = PyCapsule_New(&table, NULL, NULL)
format_names = tuple(KERNEL_ADDRESSES)
