# Weights as float32, from the same decoders that the matmul uses.


cdef inline void decode_codes(
    const Coding* coding, Order order, const words* span, floats* out
) noexcept nogil:
    cdef int k, b, length = coding.span // 4
    cdef words flip = splat_word(coding.zero - zero_point(coding[0]))
    cdef words zero = splat_word(coding.zero)
    cdef floats value, scale = as_floats(span[length])
    cdef bint has_minimum = coding.has_minimum
    for k in range(length):
        for b in range(4):
            value = to_floats((bits(span[k], 8 * b, 0xFF) ^ flip) - zero) * scale
            if has_minimum:
                value += as_floats(span[length + 1])
            out[position(order, k, b)] = value


cdef void span_values(const Coding* coding, const words* span, floats* out) noexcept nogil:
    cdef int k
    if coding.largest == 0:
        for k in range(FLOAT_SPAN):
            out[k] = as_floats(span[k])
    elif coding.order == NATURAL:  # a constant makes the commonest order quick
        decode_codes(coding, NATURAL, span, out)
    else:
        decode_codes(coding, coding.order, span, out)


cdef void store_columns(
    const Product* p, bint transposed, Strip strip, int column, int count, const floats* values
) noexcept nogil:
    """`values` has a vector for each of the strip's columns from `column` on."""
    cdef words square[LANES]
    cdef int k, lane
    cdef float* out
    if transposed:
        for k in range(count):
            out = p.out + (column + k) * p.out_stride + strip.first
            store_floats(out, values[k], LANES if strip.step else 1)
        return
    for k from 0 <= k < count by LANES:
        load_words(Rows(<const uint8_t*>(values + k), sizeof(floats)), 0, LANES, square)
        for lane in range(LANES):
            out = p.out + (strip.first + lane * strip.step) * p.out_stride + column + k
            store_floats(out, as_floats(square[lane]), count - k)


cdef void dequantize(const Product* p, bint transposed) noexcept nogil:
    """Row r, or if transposed column r, goes to out[r * out_stride]. There are no tokens."""
    cdef words spans[SLICE_ROOM]
    cdef floats values[GROUP]
    cdef const Coding* coding = &p.format.coding
    cdef int span_words = 2 * unpacked_words(arithmetic_of(coding[0]))
    cdef int index, column, count, span, held, blocks = blocks_per_slice(p)
    cdef Stream idle = Stream(p.rows, 0)
    cdef Strip strip
    for index in range(strip_count(p)):
        strip = adjacent_strip(p, index)
        column = held = 0
        while column < p.width:
            count = unpack(p, strip, column // coding.block_weights, blocks, spans, idle)
            for span in range(count):
                span_values(coding, spans + span * span_words, values + held)
                held += coding.span
                if held == GROUP or span == count - 1:
                    store_columns(p, transposed, strip, column, min(held, p.width - column), values)
                    column, held = column + held, 0
