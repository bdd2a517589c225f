"""The fast Walsh-Hadamard transform. hadamard.pxd has the interface.

It adds and subtracts pairs at distances 1, 2, 4 and so on, so its bits do not depend on the CPU.
"""
from libc.math cimport sqrtf

cdef enum:
    LANES = 4  # loops of this length become one vector instruction on every baseline CPU


cdef inline void butterfly(float* a, float* b, float* c, float* d) noexcept nogil:
    """Two rounds: a with b and c with d, then a with c and b with d."""
    cdef float low_sum = a[0] + b[0], low_difference = a[0] - b[0]
    cdef float high_sum = c[0] + d[0], high_difference = c[0] - d[0]
    a[0], b[0] = low_sum + high_sum, low_difference + high_difference
    c[0], d[0] = low_sum - high_sum, low_difference - high_difference


cdef inline void butterflies(float* values, size_t distance) noexcept nogil:
    """Of LANES neighbours. The local copy tells the compiler that nothing overlaps."""
    cdef float v[4][LANES]
    cdef size_t row, lane
    for row in range(4):
        for lane in range(<size_t>LANES):
            v[row][lane] = values[row * distance + lane]
    for lane in range(<size_t>LANES):
        butterfly(&v[0][lane], &v[1][lane], &v[2][lane], &v[3][lane])
    for row in range(4):
        for lane in range(<size_t>LANES):
            values[row * distance + lane] = v[row][lane]


cdef void transform(float* values, size_t width, size_t block) noexcept nogil:
    cdef size_t group, i, distance = 1
    cdef float* first
    if block >= 4:
        for group in range(width // 4):
            first = values + 4 * group
            butterfly(first, first + 1, first + 2, first + 3)
        distance = 4
    while 4 * distance <= block:
        for group in range(width // (4 * distance)):
            for i in range(distance // LANES):
                butterflies(values + 4 * distance * group + LANES * i, distance)
        distance *= 4
    if distance < block:
        for group in range(width // block):
            first = values + block * group
            for i in range(distance):
                first[i], first[distance + i] = (
                    first[i] + first[distance + i], first[i] - first[distance + i]
                )


cdef void rotate(
    const float* values, const float* signs, float* out, int width, int block
) noexcept nogil:
    cdef float scale = <float>1 / sqrtf(block)
    cdef size_t i
    for i in range(<size_t>width):
        out[i] = values[i] * (signs[i] * scale if signs else scale)
    transform(out, width, block)


def rotate_rows(float[:, ::1] rows, int block):
    """In place, and without signs."""
    cdef Py_ssize_t row
    with nogil:
        for row in range(rows.shape[0]):
            rotate(&rows[row, 0], NULL, &rows[row, 0], rows.shape[1], block)
