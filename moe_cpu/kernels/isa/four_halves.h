/* For ISAs of four lanes: loads of 16-bit values, built on their transpose and low_half. */
OP words join_parts(const eight_halves *parts) { return (words)parts[0]; }

OP floats load_halves(const uint8_t *p, size_t stride) {
    words v = {0};
    for (int lane = 0; lane < LANES; lane++) v[lane] = read_half(p + lane * stride);
    return low_half(v);
}

OP void transpose_halves(const uint8_t *p, size_t stride, floats *out) {
    words pairs[8];
    transpose(p, stride, pairs);
    transpose(p + 16, stride, pairs + 4);
    for (int i = 0; i < 16; i++) out[i] = low_half(pairs[i / 2] >> 16 * (i % 2));
}
