/* AVX2 with the 256-bit VNNI instruction, in the encoding that the compiler flags enable. */
#define LANES 8
#include "x86.h"
#include "wide_sums.h"

enum { TILE_TOKENS = 6, HOLDS_TOTALS = 0, MOST_HELD = 4, SIGN_FLIP = 0x80 };

OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k, int strips) {
    return (words)_mm256_dpbusd_epi32((raw)sum, (raw)codes, (raw)splat_word(x[k]));
}
