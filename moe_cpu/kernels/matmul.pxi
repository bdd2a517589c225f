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
    return p.row_count if p.row_count < LANES else ceil_div(p.row_count, LANES)


cdef inline Rows rows_of(const Product* p, Strip strip) noexcept nogil:
    return Rows(p.rows + strip.first * p.row_stride, strip.step * p.row_stride)


cdef inline const uint8_t* upcoming_rows(const Product* p, int index, int lead) noexcept nogil:
    """Strip `index`, counted on into the next product. If there is none, the one being read."""
    cdef int beyond = index - strip_count(p)
    if beyond >= 0 and p.ahead.rows:
        return p.ahead.rows + beyond * LANES * p.row_stride
    return rows_of(p, adjacent_strip(p, index if beyond < 0 else max(0, index - lead))).start


cdef inline void store_strips(
    float* out, size_t out_stride, int count, Strip strip, const floats* totals, int totals_stride
) noexcept nogil:
    cdef floats values
    cdef int i, lane
    out += strip.first
    for i in range(count):
        values = with_one_nan(totals[i * totals_stride])
        if strip.step == 1:
            store_whole(out, values)
        else:
            for lane in range(LANES):
                out[lane * strip.step] = lane_of(values, lane)
        out += out_stride


include "paths/registers.pxi"
include "paths/regions.pxi"
include "paths/tiles.pxi"


cdef void multiply(const Product* p) noexcept nogil:
    if p.path == TILE:
        multiply_in_tiles(p)
    else:
        multiply_in_registers(p)
