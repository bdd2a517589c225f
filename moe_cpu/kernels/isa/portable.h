/* Any little-endian CPU: C's vector operators, and fmaf, which rounds once with or without FMA. */
#define LANES 4
#include "vector.h"
#include "wide_sums.h"

/* Inlining these would multiply the build time for little speed. */
#define NOT_INLINED static __attribute__((noinline))

enum { TILE_TOKENS = 2, HOLDS_TOTALS = 0, MOST_HELD = 4, SIGN_FLIP = 0x80 };
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

NOT_INLINED floats fused(floats a, floats b, floats c) {
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

NOT_INLINED floats low_half(words v) {
    words magnitude = (v & 0x7FFF) << 13, special = (words)((v & 0x7C00) == 0x7C00);
    return (floats)((words)((floats)magnitude * 0x1p112f) | (special & 0x7F800000) | (v & 0x8000) << 16);
}

NOT_INLINED words lookup(const uint8_t *table, words index) {
    bytes found = (bytes)index & 15;
    for (int i = 0; i < 4 * LANES; i++) found[i] = table[found[i]];
    return (words)found;
}

NOT_INLINED void gather_words(const uint8_t *p, size_t stride, words *out) {
    words r[LANES];
    for (int lane = 0; lane < LANES; lane++) memcpy(r + lane, p + lane * stride, 16);
    for (int i = 0; i < 4; i++) out[i] = (words){r[0][i], r[1][i], r[2][i], r[3][i]};
}
OP void transpose(Rows rows, int offset, words *out) { gather_words(rows.start + offset, rows.stride, out); }

OP words larger(words a, words b) { return b ^ ((a ^ b) & words_above(a, b)); }
OP words pick_byte(words v, int from) { return from == NO_BYTE ? (words){0} : v >> 8 * from & 0xFF; }
OP words pick_bytes(words v, int a, int b, int c, int d) {
    return pick_byte(v, a) | pick_byte(v, b) << 8 | pick_byte(v, c) << 16 | pick_byte(v, d) << 24;
}
OP words add_halves(shorts v) { return shift_signed((words)v << 16, 16) + shift_signed((words)v, 16); }

OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k, int strips) {
    words a = splat_word(x[k]);
    shorts even = (shorts)(codes & 0x00FF00FF) * ((shorts)(a << 8) >> 8);
    shorts odd = (shorts)(codes >> 8 & 0x00FF00FF) * ((shorts)a >> 8);
    return sum + add_halves(even) + add_halves(odd);
}

#include "four_halves.h"
