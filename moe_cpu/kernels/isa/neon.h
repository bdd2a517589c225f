/* AArch64 with the dot-product extension. sdot is signed by signed. */
#include <arm_neon.h>
#define LANES 4
#include "vector.h"
#include "wide_sums.h"

enum { TILE_TOKENS = 6, HOLDS_TOTALS = 0, MOST_HELD = 4, SIGN_FLIP = 0 };

OP floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
OP words larger(words a, words b) { return (words)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
OP floats low_half(words v) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(v))); }
OP words lookup(const uint8_t *table, words index) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index & 15);
}
OP words pick_bytes(words v, int a, int b, int c, int d) {
    words pattern = (words){0, 4, 8, 12} * 0x01010101 + byte_pattern(a, b, c, d);
    return (words)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)pattern);
}

OP void transpose(Rows rows, int offset, words *out) {
    uint32x4_t r[4];
    for (int i = 0; i < 4; i++) r[i] = (uint32x4_t)vld1q_u8(row_at(rows, i, offset));
    uint64x2_t a = (uint64x2_t)vzip1q_u32(r[0], r[1]), b = (uint64x2_t)vzip2q_u32(r[0], r[1]);
    uint64x2_t c = (uint64x2_t)vzip1q_u32(r[2], r[3]), d = (uint64x2_t)vzip2q_u32(r[2], r[3]);
    out[0] = (words)vzip1q_u64(a, c), out[1] = (words)vzip2q_u64(a, c);
    out[2] = (words)vzip1q_u64(b, d), out[3] = (words)vzip2q_u64(b, d);
}

OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k, int strips) {
    int32x4_t s = (int32x4_t)sum;
    int8x16_t w = (int8x16_t)codes, four = (int8x16_t)vld1q_u32(x + (k & ~3));
    switch (k & 3) {
    case 0: return (words)vdotq_laneq_s32(s, w, four, 0);
    case 1: return (words)vdotq_laneq_s32(s, w, four, 1);
    case 2: return (words)vdotq_laneq_s32(s, w, four, 2);
    default: return (words)vdotq_laneq_s32(s, w, four, 3);
    }
}

#include "four_halves.h"
