/* AVX2, FMA and F16C. maddubs gives int16 pair sums, so the size of the codes picks the mode. */
#define LANES 8
#include "x86.h"

enum { TILE_TOKENS = 5, HOLDS_TOTALS = 0, SIGN_FLIP = 0 };
enum {
    NARROW,   /* a whole span fits int16 */
    CENTRED,  /* it fits once the codes are centred, which pair_bias does; the adds wrap */
    WIDENING, /* one maddubs fits */
    OPPOSED,  /* it fits because a pair's activations have opposite signs; see oppose_pairs */
    DOT_MODES
};

OP int dot_mode(int largest, int length) {
    int reach = largest * length;
    return reach <= 128 ? NARROW : reach <= 256 ? CENTRED : largest <= 127 ? WIDENING : OPPOSED;
}
OP int dot_centre(int largest, int length) {
    return dot_mode(largest, length) == CENTRED ? 128 / length : 0;
}
OP int dot_opposes(int mode) { return mode == OPPOSED; }
OP words widen(raw pairs) { return (words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

OP words dot_begin(int mode, uint32_t bias, uint32_t pair_bias) {
    return splat_word(mode == NARROW ? 0 : mode == CENTRED ? pair_bias : bias);
}
OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k, int strips) {
    raw pairs = _mm256_maddubs_epi16((raw)codes, (raw)splat_word(x[k]));
    if (mode == NARROW && k == 0) return (words)pairs;
    /* Given intrinsics, compilers reassociate the chain of adds and spill. */
    if (mode >= WIDENING) __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(widen(pairs)));
    else __asm__("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
    return sum;
}
OP words dot_quarter(words sum, uint32_t bias) { return (words)_mm256_srai_epi16((raw)sum, 2); }
OP words dot_end(int mode, words sum, uint32_t bias) {
    return mode >= WIDENING ? sum : widen((raw)sum) + bias;
}
