# Weights as float32, from the same decoders that the matmul uses.


cdef void span_values(const Coding* coding, const words* span, floats* out) noexcept nogil:
    cdef int k, b, length = coding.span // 4
    cdef uint32_t flip = coding.zero - zero_point(coding[0])
    cdef floats value
    if coding.largest == 0:
        memcpy(out, span, coding.span * sizeof(floats))
        return
    for k in range(length):
        for b in range(4):
            value = to_floats((bits(span[k], 8 * b, 0xFF) ^ flip) - splat_word(coding.zero))
            value *= as_floats(span[length])
            if coding.has_minimum:
                value += as_floats(span[length + 1])
            out[position(coding.order, k, b)] = value


cdef inline void store_span(
    const Product* p, Strip strip, int column, const floats* values
) noexcept nogil:
    cdef int lane, k, count = min(p.format.coding.span, p.width - column)
    cdef float* out
    if p.out_stride:
        out = p.out + column * p.out_stride + strip.first
        for k in range(count):
            if strip.step:
                memcpy(out + k * p.out_stride, values + k, sizeof(floats))
            else:
                out[k * p.out_stride] = (<const float*>values)[k * LANES]
        return
    for lane in range(LANES):
        out = p.out + <size_t>(strip.first + lane * strip.step) * p.width + column
        for k in range(count):
            out[k] = (<const float*>values)[k * LANES + lane]


cdef void dequantize(const Product* p) noexcept nogil:
    """Writes row r to out[r * width], or with an out_stride, column c to out[c * out_stride].

    The product has no tokens.
    """
    cdef words spans[SLICE_ROOM]
    cdef floats values[GROUP]
    cdef const Coding* coding = &p.format.coding
    cdef int span_words = 2 * unpacked_words(arithmetic_of(coding[0]))
    cdef int index, column, count, span, blocks = blocks_per_slice(p)
    cdef Stream idle = Stream(p.rows, 0)
    cdef Strip strip
    for index in range(strip_count(p)):
        strip = adjacent_strip(p, index)
        column = 0
        while column < p.width:
            count = unpack(p, strip, column // coding.block_weights, blocks, spans, idle)
            for span in range(count):
                span_values(coding, spans + span * span_words, values)
                store_span(p, strip, column, values)
                column += coding.span
