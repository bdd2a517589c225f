/* AVX-512 F, BW, DQ, VL and VNNI. No GFNI and no VBMI, which Cascade Lake lacks. */
#define LANES 16
#include "x86.h"
#include "wide_sums.h"

enum { TILE_TOKENS = 6, HOLDS_TOTALS = 1, MOST_HELD = 8, SIGN_FLIP = 0x80 };

OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k, int strips) {
#ifdef __AVX512VNNI__ /* Left to itself, GCC 12 copies sums, reloads codes and embeds no broadcast. */
    if (strips > 1) __asm__("" : "+v"(codes));
    if (strips == 1) __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(x[k]));
    else __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(splat_word(x[k])));
    return sum;
#else /* on emulated intrinsics */
    return (words)_mm512_dpbusd_epi32((raw)sum, (raw)codes, (raw)splat_word(x[k]));
#endif
}

OP void transpose_twice(Rows rows, int offset, words *out) {
    raw first[4], second[4];
    for (int i = 0; i < 4; i++) {
        raw a = load_two_rows(rows, i, i + 4, offset), b = load_two_rows(rows, i + 8, i + 12, offset);
        first[i] = _mm512_shuffle_i32x4(a, b, 0x88), second[i] = _mm512_shuffle_i32x4(a, b, 0xDD);
    }
    interleave(first, out);
    interleave(second, out + 4);
}

/* A permute searches 64 entries, and each further bit of an index chooses between two searches. */
enum { MOST_SEARCHED = 1024 };
OP raw search_64(const words *grid, raw at) { return _mm512_permutex2var_epi16((raw)grid[0], at, (raw)grid[1]); }
#define SEARCH_HALVES(size, half)                                                             \
    OP raw search_##size(const words *grid, raw at) {                                         \
        return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(at, _mm512_set1_epi16(half)),   \
            search_##half(grid, at), search_##half(grid + half / 32, at));                    \
    }
SEARCH_HALVES(128, 64)
SEARCH_HALVES(256, 128)
SEARCH_HALVES(512, 256)
SEARCH_HALVES(1024, 512)

OP words search(const words *grid, int size, words indices) {
    raw at = (raw)indices;
    return (words)(size == 256 ? search_256(grid, at) : size == 512 ? search_512(grid, at) : search_1024(grid, at));
}
