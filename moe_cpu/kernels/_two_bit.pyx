"""The quantiser of Q2_0 and PQ2_0: levels -1, 0, 1 and 2 times a least-squares scale."""
from libc.math cimport fabsf
from libc.stdint cimport uint8_t


cdef enum:
    PARTIALS = 8  # independent sums, which the compiler turns into vectors
    MAX_BLOCK = 128

ctypedef struct Fit:
    float scale
    float gain  # the squared error falls by this much


cdef inline int level(float scaled) noexcept nogil:
    return <int>(scaled > <float>0.5) + <int>(scaled > <float>1.5) - <int>(scaled < <float>-0.5)


cdef Fit fit(const float* block, int size, float scale, int rounds) noexcept nogil:
    """Alternates between the nearest levels and their best scale."""
    cdef float products[MAX_BLOCK]
    cdef float partial[PARTIALS]
    cdef float inverse, overlap = 0
    cdef int nearest, squares, part, i
    for _ in range(rounds):
        inverse, squares, overlap = 1 / scale, 0, 0
        for i in range(size):
            nearest = level(block[i] * inverse)
            products[i] = nearest * block[i]
            squares += (nearest & 1) + 4 * <int>(nearest == 2)
        for i in range(PARTIALS):
            partial[i] = 0
        for part in range(size // PARTIALS):
            for i in range(PARTIALS):
                partial[i] += products[<size_t>part * PARTIALS + i]
        for i in range(PARTIALS):
            overlap += partial[i]
        scale = overlap / squares if squares else 0
    return Fit(scale, overlap * scale)


cdef inline Fit better(Fit a, Fit b) noexcept nogil:
    return b if b.gain > a.gain else a


def best_scales(const float[:, ::1] blocks, float[::1] scales):
    """Of either sign. Starting from the peak and its half keeps weights that lie on the levels."""
    cdef const float* block
    cdef Fit best
    cdef float peak, typical
    cdef int i, size = min(blocks.shape[1], MAX_BLOCK)
    cdef Py_ssize_t index
    with nogil:
        for index in range(blocks.shape[0]):
            block = &blocks[index, 0]
            peak = typical = 0
            for i in range(size):
                peak = block[i] if fabsf(block[i]) > fabsf(peak) else peak
                typical += fabsf(block[i])
            typical *= <float>1.3 / size
            best = better(fit(block, size, peak, 1), fit(block, size, peak / 2, 2))
            best = better(best, better(fit(block, size, typical, 3), fit(block, size, -typical, 3)))
            scales[index] = best.scale


def pack_codes(const float[:, ::1] blocks, const float[::1] scales, uint8_t[:, ::1] codes):
    cdef float inverse
    cdef int byte, i, packed
    cdef Py_ssize_t index
    with nogil:
        for index in range(blocks.shape[0]):
            inverse = 1 / scales[index] if scales[index] else 0
            for byte in range(codes.shape[1]):
                packed = 0
                for i in range(4):
                    packed |= (level(blocks[index, 4 * byte + i] * inverse) + 1) << 2 * i
                codes[index, byte] = packed
