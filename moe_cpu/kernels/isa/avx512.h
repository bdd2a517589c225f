/* AVX-512 F, BW, DQ, VL and VNNI. No GFNI and no VBMI, which Cascade Lake lacks. */
#define LANES 16
#include "x86.h"
#include "wide_sums.h"

enum { TILE_TOKENS = 6, SIGN_FLIP = 0x80 };

OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k) {
    return (words)_mm512_dpbusd_epi32((raw)sum, (raw)codes, (raw)splat_word(x[k]));
}
