/* AVX2, FMA and F16C. maddubs gives int16 pair sums, so the size of the codes picks the mode. */
#define LANES 8
#define HAS_UNTRANSPOSED_DOT 1
#include "x86.h"

enum { TILE_TOKENS = 5, HOLDS_TOTALS = 0, MOST_HELD = 4, SIGN_FLIP = 0 };
enum {
    NARROW,           /* a whole span fits int16 */
    NARROW_UNBIASED,  /* and code 0 stands for zero, so the sum needs no bias */
    CENTRED,          /* it fits once the codes are centred, which pair_bias does; the adds wrap */
    CENTRED_UNBIASED, /* and their centre stands for zero */
    WIDENING,         /* one maddubs fits */
    OPPOSED,          /* it fits as a pair's activations have opposite signs; see oppose_pairs */
    DOT_MODES
};

OP int dot_mode(int zero, int largest, int length) {
    int most = 128 / length; /* the largest code that fits, times 2 * length activations of 127 */
    if (largest <= most) return zero ? NARROW : NARROW_UNBIASED;
    if (zero <= most && largest - zero <= most) return CENTRED_UNBIASED;
    return largest <= 2 * most ? CENTRED : largest <= 127 ? WIDENING : OPPOSED;
}
OP int dot_centre(int mode, int zero, int length) {
    return mode == CENTRED ? 128 / length : mode == CENTRED_UNBIASED ? zero : 0;
}
OP int dot_is_biased(int mode) { return mode != NARROW_UNBIASED && mode != CENTRED_UNBIASED; }
OP int dot_opposes(int mode) { return mode == OPPOSED; }
OP words widen(words pairs) { return (words)_mm256_madd_epi16((raw)pairs, _mm256_set1_epi16(1)); }

OP words dot_begin(int mode, uint32_t bias, uint32_t pair_bias) {
    return splat_word(mode < CENTRED ? 0 : mode < WIDENING ? pair_bias : bias);
}
/* Given intrinsics, compilers reassociate a chain of these and spill. */
OP words dot_add(int mode, words sum, words more) {
    if (mode >= WIDENING) __asm__("vpaddd %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(more));
    else __asm__("vpaddw %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(more));
    return sum;
}
OP words dot_words(int mode, int is_first, words sum, words codes, words x) {
    words pairs = (words)_mm256_maddubs_epi16((raw)codes, (raw)x);
    words products = mode >= WIDENING ? widen(pairs) : pairs;
    return is_first ? products : dot_add(mode, sum, products);
}
OP int dot_begins_at_zero(int mode) { return mode < CENTRED; }
OP words dot4(int mode, words sum, words codes, const uint32_t *x, int k, int strips) {
    return dot_words(mode, k == 0 && dot_begins_at_zero(mode), sum, codes, splat_word(x[k]));
}
OP words dot_quarter(words sum, uint32_t bias) { return (words)_mm256_srai_epi16((raw)sum, 2); }
OP words dot_end(int mode, words sum, uint32_t bias) {
    return mode >= WIDENING ? sum : widen(sum) + (dot_is_biased(mode) ? bias : 0);
}

OP words load_untransposed(Rows rows, int row, int offset) { return (words)load_every_fourth_row(rows, row, offset); }
OP words repeat_four(const uint32_t *x) { return (words)repeat_16_bytes(_mm_loadu_si128((const void *)x)); }
OP words even_words(words a, words b) { return (words)_mm256_shuffle_ps((floats)a, (floats)b, 0x88); }
OP words odd_words(words a, words b) { return (words)_mm256_shuffle_ps((floats)a, (floats)b, 0xDD); }
