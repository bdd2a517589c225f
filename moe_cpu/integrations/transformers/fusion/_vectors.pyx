"""The small steps between a decoder layer's matmuls, each in one pass.

torch takes a dozen operators for each of them, which costs more than the matmuls of a small model.
"""
from libc.math cimport sqrtf
from libc.string cimport memcpy


cdef float inverse_rms(const float* x, Py_ssize_t count, float epsilon) noexcept nogil:
    cdef float sums[16]  # apart, so that the compiler may use vectors
    cdef float total = 0
    cdef Py_ssize_t block, i
    for i in range(16):
        sums[i] = 0
    for block in range(count // 16):
        for i in range(16):
            sums[i] += x[16 * block + i] * x[16 * block + i]
    for i in range(count - count % 16, count):
        total += x[i] * x[i]
    for i in range(16):
        total += sums[i]
    return 1 / sqrtf(total / count + epsilon)


def rms_norm(
    const float[::1] x, const float[::1] weight, float offset, float epsilon, float[::1] out
):
    """Normalises each run of len(weight) values, and scales it by `offset + weight`."""
    cdef Py_ssize_t width = weight.shape[0], row, i
    cdef float scale
    cdef const float* values
    cdef float* target
    if width == 0 or x.shape[0] % width or out.shape[0] != x.shape[0]:
        raise ValueError(f"{x.shape[0]} values are not rows of a norm's {width} weights")
    for row in range(x.shape[0] // width):
        values, target = &x[row * width], &out[row * width]
        scale = inverse_rms(values, width, epsilon)
        for i in range(width):
            target[i] = (offset + weight[i]) * (values[i] * scale)


def split_heads(
    const float[:, :, :, ::1] x,
    const float[:, :, ::1] cosines,
    const float[:, :, ::1] sines,
    Py_ssize_t pairs,
    float[:, :, :, ::1] out,
    Py_ssize_t start,
):
    """From (batch, tokens, heads, size) to (batch, heads, tokens from `start` on, size).

    Values i and i + `pairs` of each head are rotated by angle i of their token. The angles are
    (batch or 1, tokens, angles).
    """
    cdef Py_ssize_t batch = x.shape[0], tokens = x.shape[1], heads = x.shape[2], size = x.shape[3]
    cdef Py_ssize_t row, token, head, i
    cdef const float* values
    cdef const float* cosine
    cdef const float* sine
    cdef float* target
    cdef bint fits = (
        (out.shape[0], out.shape[1], out.shape[3]) == (batch, heads, size)
        and 0 <= start <= out.shape[2] - tokens
        and 0 <= pairs <= min(size // 2, cosines.shape[2], sines.shape[2])
        and cosines.shape[0] == sines.shape[0] and cosines.shape[0] in (1, batch)
        and cosines.shape[1] == sines.shape[1] == tokens
    )
    if not fits:
        raise ValueError("the tokens, their positions and the cache do not have the same shape")
    for row in range(batch):
        for token in range(tokens):
            cosine = &cosines[row % cosines.shape[0], token, 0]
            sine = &sines[row % cosines.shape[0], token, 0]
            for head in range(heads):
                values, target = &x[row, token, head, 0], &out[row, head, start + token, 0]
                for i in range(pairs):
                    target[i] = values[i] * cosine[i] - values[pairs + i] * sine[i]
                for i in range(pairs):
                    target[pairs + i] = values[pairs + i] * cosine[i] + values[i] * sine[i]
                memcpy(target + 2 * pairs, values + 2 * pairs, (size - 2 * pairs) * sizeof(float))
