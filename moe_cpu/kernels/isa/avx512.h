/* AVX-512 F, BW, DQ, VL and VNNI. No GFNI and no VBMI, which Cascade Lake lacks. */
#define LANES 16
#include "x86.h"
#include "wide_sums.h"

enum { TILE_TOKENS = 6, SIGN_FLIP = 0x80 };

OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k) {
    return (words)_mm512_dpbusd_epi32((raw)sum, (raw)codes, (raw)splat_word(x[k]));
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
