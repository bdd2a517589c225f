# The one matmul. A strip is LANES rows, one per lane.
ctypedef struct Strip:
    int first  # row of lane 0
    int step  # rows from lane to lane


cdef inline Strip adjacent_strip(const Product* p, int index) noexcept nogil:
    """The last strip overlaps the one before. Fewer than LANES rows go one at a time."""
    if p.row_count < LANES:
        return Strip(min(index, p.row_count - 1), 0)
    return Strip(min(index * LANES, p.row_count - LANES), 1)


cdef inline int strip_count(const Product* p) noexcept nogil:
    return p.row_count if p.row_count < LANES else (p.row_count + LANES - 1) // LANES


cdef inline Rows rows_of(const Product* p, Strip strip) noexcept nogil:
    return Rows(p.rows + strip.first * p.row_bytes, strip.step * p.row_bytes)


cdef inline void store_strip(
    const Product* p, Strip strip, int token, floats totals
) noexcept nogil:
    cdef float* out = p.out + token * p.out_stride + strip.first
    cdef floats values = with_one_nan(totals)
    cdef int lane
    if strip.step == 1:
        store_floats(out, values, LANES)
    else:
        for lane in range(LANES):
            out[lane * strip.step] = lane_of(values, lane)


include "paths/registers.pxi"
include "paths/tiles.pxi"


cdef void multiply(const Product* p) noexcept nogil:
    if p.tiled:
        multiply_in_tiles(p)
    else:
        multiply_in_registers(p)
