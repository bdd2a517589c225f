/* For ISAs of four lanes: loads of 16-bit values, built on their transpose and low_half. */
OP words join_parts(const eight_halves *parts) { return (words)parts[0]; }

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
