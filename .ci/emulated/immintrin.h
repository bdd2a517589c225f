/* Stands in for the compiler's header, so that a CPU without an ISA can run that ISA's source. */
#pragma once
#include_next <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these two. */
#ifndef __AVX512F__
#define _mm512_cvtepi32_epi16(v) ((__m256i)__builtin_convertvector((__v16si)(v), __v16hi))
#define _mm512_cvtph_ps(v) convert_both_halves(v)
static inline __m512 convert_both_halves(__m256i v) {
    union { __m256 halves[2]; __m512 whole; } converted = {{
        _mm256_cvtph_ps(_mm256_castsi256_si128(v)), _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1))}};
    return converted.whole;
}
#endif
