/* For ISAs of four lanes: what is built on their transpose and low_half, or needs no intrinsic. */
OP words join_parts(const eight_halves *parts) { return (words)parts[0]; }

OP words choose_bytes(words selector, int bit, words if_set, words if_clear) {
    words is_clear = (words)((bytes)(selector & 0x01010101u << bit) == 0);
    return (if_clear & is_clear) | (if_set & ~is_clear);
}

OP int any_lane(words mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

OP floats load_halves(const void *p) {
    uint16_t halves __attribute__((vector_size(8)));
    memcpy(&halves, p, sizeof halves);
    return low_half(__builtin_convertvector(halves, words));
}

OP floats load_half(Rows rows, int offset) {
    words v = {0};
    for (int lane = 0; lane < LANES; lane++) v[lane] = read_half(row_at(rows, lane, offset));
    return low_half(v);
}

OP void transpose_halves(Rows rows, int offset, floats *out) {
    words pairs[8];
    transpose_twice(rows, offset, pairs);
    for (int i = 0; i < 16; i++) out[i] = low_half(pairs[i / 2] >> 16 * (i % 2));
}
