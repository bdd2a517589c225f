"""The fast Walsh-Hadamard transform. hadamard.pxd has the interface.

It adds and subtracts pairs at distances 1, 2, 4 and so on, so its bits do not depend on the CPU.
"""
from libc.math cimport sqrtf


cdef extern from "quad.h" nogil:
    ctypedef float quad
    quad quad_of(float, float, float, float)
    quad swap_neighbours(quad)
    quad swap_halves(quad)


cdef inline quad first_rounds(quad v) noexcept nogil:
    """At distances 1 and 2."""
    v = swap_neighbours(v) + v * quad_of(1, -1, 1, -1)
    return swap_halves(v) + v * quad_of(1, 1, -1, -1)


cdef inline void two_rounds(quad* out, size_t step, quad a, quad b, quad c, quad d) noexcept nogil:
    """a with b and c with d, then a with c and b with d."""
    a, b, c, d = a + b, a - b, c + d, c - d
    out[0], out[step], out[2 * step], out[3 * step] = a + c, b + d, a - c, b - d


cdef inline quad scaled(
    const float* values, const float* signs, size_t index, quad scale
) noexcept nogil:
    return (<quad*>values)[index] * ((<quad*>signs)[index] * scale if signs else scale)


cdef size_t rounds_in_vectors(
    const float* values, const float* signs, float scale, float* out, size_t width, size_t block
) noexcept nogil:
    """Two rounds in each pass, for a block of 16 or more. Returns the next round's distance."""
    cdef quad* first
    cdef quad scales = quad_of(scale, scale, scale, scale)
    cdef size_t group, i, step = 4  # in quads
    for group in range(width // 16):
        two_rounds(
            <quad*>out + 4 * group, 1,
            first_rounds(scaled(values, signs, 4 * group, scales)),
            first_rounds(scaled(values, signs, 4 * group + 1, scales)),
            first_rounds(scaled(values, signs, 4 * group + 2, scales)),
            first_rounds(scaled(values, signs, 4 * group + 3, scales)),
        )
    while 16 * step <= block:
        for group in range(width // (16 * step)):
            for i in range(step):
                first = <quad*>out + 4 * step * group + i
                two_rounds(first, step, first[0], first[step], first[2 * step], first[3 * step])
        step *= 4
    return 4 * step


cdef void rotate(
    const float* values, const float* signs, float* out, int width, int block
) noexcept nogil:
    cdef float scale = <float>1 / sqrtf(block)
    cdef float* low
    cdef float* high
    cdef size_t group, i, distance = 1
    if block >= 16:
        distance = rounds_in_vectors(values, signs, scale, out, width, block)
    else:
        for i in range(<size_t>width):
            out[i] = values[i] * (signs[i] * scale if signs else scale)
    while distance < <size_t>block:
        for group in range(width // (2 * distance)):
            low = out + 2 * distance * group
            high = low + distance
            for i in range(distance):
                low[i], high[i] = low[i] + high[i], low[i] - high[i]
        distance *= 2


def rotate_rows(float[:, ::1] rows, int block):
    """In place, and without signs."""
    cdef Py_ssize_t row
    with nogil:
        for row in range(rows.shape[0]):
            rotate(&rows[row, 0], NULL, &rows[row, 0], rows.shape[1], block)
