# Activations in the form that a format multiplies: floats, or int8 in groups with float32 scales.
cdef enum:
    GROUP_ROOM = 32  # words: two spans with their masks and fields, rounded up to whole vectors


cdef inline int zero_point(Coding coding) noexcept nogil:
    return SIGN_FLIP if coding.zero == 128 else coding.zero


cdef inline void oppose_pairs(words* span, int length) noexcept nogil:
    """Makes even activations positive and odd ones negative, so that no pair's sum overflows.

    Where an activation is negated, its mask turns the unsigned code c into 255 - c, and the bias
    makes up the rest. The mask also makes the signed code unsigned.
    """
    cdef words* fields = span + length
    cdef words value, negated, packed, mask
    cdef int k, b
    for k in range(length):
        packed, mask = splat_word(0), splat_word(0x80808080U)
        for b in range(4):
            value = shift_signed(span[k] << 24 - 8 * b, 24)
            negated = shift_signed(~value if b % 2 else value, 31)
            value = (value ^ negated) - negated
            packed |= (value & 0xFF) << 8 * b
            mask ^= (negated & 0xFF) << 8 * b
            fields[BIAS] += (value & negated) - (value << 7)
        span[k], fields[SPAN_FIELDS + k] = packed, mask


cdef void quantize_groups(
    const Coding* coding, const int* positions, const float* values, words* out
) noexcept nogil:
    """LANES groups, one per lane, as the words of their spans."""
    cdef words v[GROUP]
    cdef words peaks[4]  # side by side, as one chain would be slow
    cdef words rounded, packed
    cdef words sums[2]  # of the two pairs of bytes in a word
    cdef Arithmetic how = arithmetic_of(coding[0])
    cdef int length = how.length, centre = dot_centre(how.mode, coding.zero, length), k, b
    load_words(Rows(<const uint8_t*>values, 4 * GROUP), 0, GROUP, v)
    for k in range(GROUP):
        peaks[k % 4] = larger(peaks[k % 4] if k >= 4 else splat_word(0), v[k] & 0x7FFFFFFF)
    cdef words peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]))

    # A normal float whose last two bits are clear, so that MAGIC * scale is exact.
    cdef floats scale = as_floats(
        larger(as_words(as_floats(peak) / splat(127)) & 0x7FFFFFFC, splat_word(0x00800000))
    )
    cdef floats inverse = splat(1) / scale, offset = scale * splat(-MAGIC)
    scale += offset - offset  # infinity becomes NaN, which then reaches every output

    for _ in range(1 if coding.span == GROUP else 2):
        sums[0] = sums[1] = splat_word(0)
        for k in range(length):
            packed = splat_word(0)
            for b in range(4):
                rounded = as_words(fused(as_floats(v[positions[b]]), inverse, splat(MAGIC)))
                packed |= (rounded & 0xFF) << 8 * b
                sums[b // 2] += rounded - splat_word(MAGIC_BITS)
            out[k] = packed
            positions += 4
        out += length
        out[BIAS] = splat_word(MAGIC_BITS) + (sums[0] + sums[1]) * splat_word(
            centre - zero_point(coding[0])
        )
        out[PAIR_BIAS] = (sums[0] * splat_word(-centre) & 0xFFFF) | (
            sums[1] * splat_word(-centre) << 16
        )
        out[SCALE] = as_words(scale)
        out[MAGIC_TIMES_SCALE] = as_words(offset)
        out[SUM] = as_words(to_floats(sums[0] + sums[1]) * scale)
        if dot_opposes(how.mode):
            oppose_pairs(out - length, length)
        out += prepared_words(how) - length


cdef inline void join_lanes(const words* fields, int count, uint32_t* out) noexcept nogil:
    """Each lane's `count` words, one lane after another. Later stores mend what earlier spill."""
    cdef words square[LANES]
    cdef int first, lane
    for first in range(ceil_div(count, LANES) - 1, -1, -1):
        load_words(Rows(<const uint8_t*>(fields + first * LANES), sizeof(words)), 0, LANES, square)
        for lane in range(LANES):
            store_whole(out + lane * count + first * LANES, as_floats(square[lane]))


cdef void prepare_quantized(
    const Format* format, const float* values, int rows, int width, uint32_t* out, size_t out_stride
) noexcept nogil:
    cdef words fields[GROUP_ROOM]
    cdef uint32_t joined[LANES * GROUP_ROOM]
    cdef float padded[LANES * GROUP]
    cdef int positions[GROUP]
    cdef int group_words = format.prepared_span * GROUP // format.coding.span
    cdef int groups_per_row = width // GROUP, group = 0, lanes, lane, count, k
    cdef size_t left = <size_t>rows * groups_per_row
    for k in range(GROUP):
        positions[k] = position(format.coding.order, k // 4, k % 4)
    while left:
        lanes = min(left, <size_t>LANES)
        if lanes < LANES:
            memset(padded, 0, sizeof(padded))
            values = <float*>memcpy(padded, values, 4 * GROUP * lanes)
        if left > 2 * LANES:
            prefetch_bytes(<const uint8_t*>(values + 2 * LANES * GROUP), 4 * LANES * GROUP)
        quantize_groups(&format.coding, positions, values, fields)
        join_lanes(fields, group_words, joined)
        lane = 0
        while lane < lanes:
            count = min(lanes - lane, groups_per_row - group)
            memcpy(out + group * group_words, joined + lane * group_words, 4 * count * group_words)
            lane += count
            group += count
            if group == groups_per_row:
                group = 0
                out += out_stride
        values += GROUP * lanes
        left -= lanes


cdef void prepare(
    const Format* format, const float* values, int rows, int width, uint32_t* out, size_t out_stride
) noexcept nogil:
    """`values` is contiguous. Float rows are padded with zeros to whole spans."""
    if format.coding.largest:
        prepare_quantized(format, values, rows, width, out, out_stride)
        return
    cdef floats v
    cdef int row, column, padding = (format.coding.span - 1) & -width
    for row in range(rows):
        for column from 0 <= column < width by LANES:
            v = load_floats(values + <size_t>row * width + column, width - column)
            v += v - v  # infinity becomes NaN
            store_floats(out + row * out_stride + column, v, width - column)
        memset(out + row * out_stride + width, 0, 4 * padding)
