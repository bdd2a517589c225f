/* What the x86 ISAs share, at either width. */
#include <immintrin.h>

#include "vector.h"

/* `raw` holds a word for each lane, and `narrow` a float16. */
#if LANES == 16
#define X86(name) _mm512_##name
typedef __m512i raw;
typedef __m256i narrow;
OP raw repeat_16_bytes(__m128i v) { return _mm512_broadcast_i32x4(v); }
OP raw load_every_fourth_row(Rows rows, int row, int offset) {
    raw v = _mm512_castsi128_si512(_mm_loadu_si128(row_at(rows, row, offset)));
    v = _mm512_inserti32x4(v, _mm_loadu_si128(row_at(rows, row + 4, offset)), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128(row_at(rows, row + 8, offset)), 2);
    return _mm512_inserti32x4(v, _mm_loadu_si128(row_at(rows, row + 12, offset)), 3);
}
OP raw load_two_rows(Rows rows, int first, int second, int offset) {
    raw v = _mm512_castsi256_si512(_mm256_loadu_si256(row_at(rows, first, offset)));
    return _mm512_inserti64x4(v, _mm256_loadu_si256(row_at(rows, second, offset)), 1);
}
OP raw load_every_eighth_row(Rows rows, int row, int offset) {
    raw first = _mm512_castsi256_si512(_mm256_loadu_si256(row_at(rows, row, offset)));
    raw second = _mm512_castsi256_si512(_mm256_loadu_si256(row_at(rows, row + 8, offset)));
    return _mm512_permutex2var_epi64(first, _mm512_set_epi64(11, 10, 3, 2, 9, 8, 1, 0), second);
}
OP narrow lower(raw v) { return _mm512_castsi512_si256(v); }
OP narrow upper(raw v) { return _mm512_extracti64x4_epi64(v, 1); }
OP narrow join_eights(const eight_halves *e) { return _mm256_set_m128i((__m128i)e[1], (__m128i)e[0]); }
OP words join_parts(const eight_halves *parts) {
    raw first = _mm512_castsi256_si512(join_eights(parts));
    return (words)_mm512_inserti64x4(first, join_eights(parts + 2), 1);
}
OP narrow low_halves(words v) { return _mm512_cvtepi32_epi16((raw)v); }
OP int any_lane(words mask) { return _mm512_test_epi32_mask((raw)mask, (raw)mask) != 0; }
OP words choose_bytes(words selector, int bit, words if_set, words if_clear) {
    __mmask64 is_set = _mm512_test_epi8_mask((raw)selector, (raw)splat_word(0x01010101u << bit));
    return (words)_mm512_mask_blend_epi8(is_set, (raw)if_clear, (raw)if_set);
}
#else
#define X86(name) _mm256_##name
typedef __m256i raw;
typedef __m128i narrow;
OP raw repeat_16_bytes(__m128i v) { return _mm256_broadcastsi128_si256(v); }
OP raw load_every_fourth_row(Rows rows, int row, int offset) {
    return _mm256_loadu2_m128i(row_at(rows, row + 4, offset), row_at(rows, row, offset));
}
OP raw load_every_eighth_row(Rows rows, int row, int offset) { return (raw)load_whole(row_at(rows, row, offset)); }
OP narrow lower(raw v) { return _mm256_castsi256_si128(v); }
OP narrow upper(raw v) { return _mm256_extracti128_si256(v, 1); }
OP narrow join_eights(const eight_halves *e) { return (narrow)e[0]; }
OP words join_parts(const eight_halves *parts) { return (words)_mm256_set_m128i((__m128i)parts[1], (__m128i)parts[0]); }
OP int any_lane(words mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
OP narrow low_halves(words v) {
    raw halves = _mm256_shuffle_epi8((raw)v, _mm256_set1_epi64x(0x0D0C090805040100));
    return lower(_mm256_permute4x64_epi64(halves, 8));
}
OP words choose_bytes(words selector, int bit, words if_set, words if_clear) {
    return (words)_mm256_blendv_epi8((raw)if_clear, (raw)if_set, (raw)(selector << (7 - bit)));
}
#endif

OP floats fused(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
OP words larger(words a, words b) { return (words)X86(max_epi32)((raw)a, (raw)b); }
OP floats low_half(words v) { return X86(cvtph_ps)(low_halves(v)); }
OP floats load_halves(const void *p) {
    narrow halves;
    memcpy(&halves, p, sizeof halves);
    return X86(cvtph_ps)(halves);
}

/* On its own, or GCC inserts into the last block's register, which chains all the blocks. */
OP eight_halves load_eight(Rows rows, int row, int offset) {
    eight_halves halves = {0};
    for (int i = 0; i < 8; i++) halves[i] = read_half(row_at(rows, row + i, offset));
    return halves;
}
OP floats load_half(Rows rows, int offset) {
    eight_halves halves[LANES / 8];
    for (int i = 0; i < LANES / 8; i++) halves[i] = load_eight(rows, 8 * i, offset);
    return X86(cvtph_ps)(join_eights(halves));
}

/* Three rounds of interleaving transpose 8 x 8 halves. A row's second eight are in `upper`. */
OP void transpose_halves(Rows rows, int offset, floats *out) {
    raw v[4][8];
    for (int i = 0; i < 8; i++) v[0][i] = load_every_eighth_row(rows, i, offset);
    for (int round = 0; round < 3; round++)
        for (int i = 0; i < 4; i++) {
            v[round + 1][2 * i] = X86(unpacklo_epi16)(v[round][i], v[round][i + 4]);
            v[round + 1][2 * i + 1] = X86(unpackhi_epi16)(v[round][i], v[round][i + 4]);
        }
    for (int i = 0; i < 16; i++) out[i] = X86(cvtph_ps)(i < 8 ? lower(v[3][i]) : upper(v[3][i - 8]));
}

OP words lookup(const uint8_t *table, words index) {
    return (words)X86(shuffle_epi8)(repeat_16_bytes(_mm_loadu_si128((const void *)table)), (raw)index);
}

OP words pick_bytes(words v, int a, int b, int c, int d) {
    words starts = (words)repeat_16_bytes(_mm_set_epi32(12, 8, 4, 0)) * 0x01010101;
    return (words)X86(shuffle_epi8)((raw)v, (raw)(starts + byte_pattern(a, b, c, d)));
}

/* Transposes 4 x 4 words in every 16 bytes. */
OP void interleave(const raw *r, words *out) {
    raw a = X86(unpacklo_epi32)(r[0], r[1]), b = X86(unpackhi_epi32)(r[0], r[1]);
    raw c = X86(unpacklo_epi32)(r[2], r[3]), d = X86(unpackhi_epi32)(r[2], r[3]);
    out[0] = (words)X86(unpacklo_epi64)(a, c), out[1] = (words)X86(unpackhi_epi64)(a, c);
    out[2] = (words)X86(unpacklo_epi64)(b, d), out[3] = (words)X86(unpackhi_epi64)(b, d);
}
OP void transpose(Rows rows, int offset, words *out) {
    raw r[4];
    for (int i = 0; i < 4; i++) r[i] = load_every_fourth_row(rows, i, offset);
    interleave(r, out);
}
