# Activations, router scores and sums. libm's exp and log differ between platforms, so none is used.
from libc.math cimport sqrtf


cdef inline floats at_most(floats v, float limit) noexcept nogil:
    """Keeps a NaN, as does at_least."""
    return select_floats(floats_above(v, splat(limit)), splat(limit), v)


cdef inline floats at_least(floats v, float limit) noexcept nogil:
    return select_floats(floats_above(splat(limit), v), splat(limit), v)


cdef inline floats minus_magnitude(floats v) noexcept nogil:
    return as_floats(as_words(v) | 0x80000000U)


cdef inline floats exponential(floats x) noexcept nogil:
    """For x up to zero: 2**n times a Taylor series in the remainder. Subnormal results are zero."""
    cdef floats rounded = fused(x, splat(1.44269504), splat(MAGIC)), n = rounded - splat(MAGIC)
    cdef floats rest = fused(n, splat(2.12194440e-4), fused(n, splat(-0.693359375), x))
    cdef floats series = splat(1 / 5040.0)
    cdef int power, factorial = 5040
    for power in range(7, 0, -1):
        factorial //= power
        series = fused(series, rest, splat(1.0 / factorial))
    series *= as_floats((as_words(rounded) + 127) << 23)
    return select_floats(floats_above(splat(-87), x), splat(0), series)


cdef inline floats sigmoid(floats x) noexcept nogil:
    cdef floats small = exponential(minus_magnitude(x))
    return select_floats(floats_above(x, splat(0)), splat(1), small) / (small + splat(1))


cdef inline floats softplus(floats x) noexcept nogil:
    """max(x, 0) + log(1 + e), where log(1 + e) is twice the atanh of e / (2 + e)."""
    cdef floats small = exponential(minus_magnitude(x))
    cdef floats z = small / (small + splat(2)), series = splat(0)
    cdef int power
    for power in range(15, 0, -2):
        series = fused(series, z * z, splat(2.0 / power))
    return fused(series, z, at_least(x, 0))


cdef inline floats soft_clip(floats v, float limit) noexcept nogil:
    """limit * tanh(v / limit). Near zero the sigmoid would cancel, so a series takes over."""
    cdef floats x = v / splat(limit), square = x * x
    cdef floats series = fused(fused(square, splat(2 / 15.0), splat(-1 / 3.0)), square, splat(1))
    cdef floats far = fused(sigmoid(x + x), splat(2), splat(-1)) * splat(limit)
    return select_floats(floats_above(splat(0.01), square), v * series, far)


cdef inline floats activation(Activation how, floats gate, floats up) noexcept nogil:
    cdef floats slope
    if how.kind == SILU:
        return gate * sigmoid(gate) * up
    if how.kind == GELU:
        slope = fused(gate * gate, splat(0.0713548163), splat(1.59576912))  # of the tanh form
        return gate * sigmoid(gate * slope) * up
    if how.kind == RELU:
        return at_least(gate, 0) * up
    if how.kind == RELU_SQUARED:
        return at_least(gate, 0) * at_least(gate, 0) * up
    if how.kind == SITU:
        if how.up_limit > 0:
            up = soft_clip(up, how.up_limit)
        return soft_clip(gate, how.gate_limit) * sigmoid(gate) * up
    up = at_least(at_most(up, how.up_limit), -how.up_limit)
    if how.kind == SILU_CLAMP_AFTER:
        return at_most(gate * sigmoid(gate), how.gate_limit) * up
    gate = at_most(gate, how.gate_limit)
    if how.kind == SILU_CLAMP_BEFORE:
        return gate * sigmoid(gate) * up
    return gate * sigmoid(gate * splat(1.702)) * (up + splat(1))


cdef void activate(Activation how, const float* gate, float* up, int count) noexcept nogil:
    """Overwrites `up`. Without a gate, the function applies to `up` alone."""
    cdef floats g, u
    cdef int i
    for i from 0 <= i < count by LANES:
        g = load_floats((gate if gate else up) + i, count - i)
        u = load_floats(up + i, count - i) if gate else splat(1)
        store_floats(up + i, activation(how, g, u), count - i)


cdef void scale_and_shift(float* values, int count, float scale, const float* bias) noexcept nogil:
    cdef floats v
    cdef int i
    for i from 0 <= i < count by LANES:
        v = load_floats(values + i, count - i) * splat(scale)
        if bias:
            v += load_floats(bias + i, count - i)
        store_floats(values + i, v, count - i)


cdef void accumulate(float* total, const float* values, int count, float weight) noexcept nogil:
    cdef floats v
    cdef int i
    for i from 0 <= i < count by LANES:
        v = fused(
            load_floats(values + i, count - i), splat(weight), load_floats(total + i, count - i)
        )
        store_floats(total + i, with_one_nan(v), count - i)


cdef void score(
    Scoring scoring, const float* values, float offset, float* out, int count
) noexcept nogil:
    """out = the scoring function of values + offset."""
    cdef floats v
    cdef int i
    for i from 0 <= i < count by LANES:
        v = load_floats(values + i, count - i) + splat(offset)
        if scoring == EXPONENTIAL:
            v = exponential(v)
        elif scoring == SIGMOID:
            v = sigmoid(v)
        elif scoring == SQRT_SOFTPLUS:
            v = softplus(v)
        store_floats(out + i, v, count - i)
    if scoring == SQRT_SOFTPLUS:
        for i in range(count):
            out[i] = sqrtf(out[i])
