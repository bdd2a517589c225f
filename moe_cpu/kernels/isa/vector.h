/* Vector types, and the operations that need no intrinsic. One lane is one weight row.
   An ISA's header defines LANES, includes this one and adds the rest of vector.pxi. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The kernels are templates: they fold to straight code only when every call is inlined. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#define OP static CYTHON_INLINE

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t eight_halves __attribute__((vector_size(16)));
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef floats unaligned_floats __attribute__((aligned(1)));

OP floats load_whole(const void *p) { return *(const unaligned_floats *)p; }
OP void store_whole(void *p, floats v) { *(unaligned_floats *)p = v; }
OP words splat_word(uint32_t value) { return value + (words){0}; }
OP floats splat(float value) { return value - (floats){0}; }
OP floats as_floats(words v) { return (floats)v; }
OP words as_words(floats v) { return (words)v; }
OP floats to_floats(words v) { return __builtin_convertvector((signed_words)v, floats); }
OP words shift_signed(words v, int count) { return (words)((signed_words)v >> count); }
OP words words_above(words a, words b) { return (words)((signed_words)a > (signed_words)b); }
OP words floats_above(floats a, floats b) { return (words)(a > b); }
OP words is_nan(floats v) { return (words)(v != v); }
OP words add_bytes(words a, words b) { return (words)((bytes)a + (bytes)b); }
OP words bytes_above(words v, uint8_t limit) { return (words)((bytes)v > limit); }
OP float lane_of(floats v, int lane) { return v[lane]; }
OP uint16_t read_half(const uint8_t *p) {
    uint16_t half;
    memcpy(&half, p, 2);
    return half;
}
/* Hides where a pointer came from, to stop the compiler from spending registers on it. */
OP const uint8_t *opaque(const uint8_t *p) {
    __asm__ volatile("" : "+r"(p));
    return p;
}
#define FEW_REGISTERS (LANES == 8)
/* Makes the compiler compute `v` here, which frees its inputs' registers. */
OP floats finished(floats v) {
#if FEW_REGISTERS
    __asm__ volatile("" : : "x"(v));
#endif
    return v;
}
OP void prefetch(const void *p, int into_l1) {
    if (into_l1) __builtin_prefetch(p, 0, 3);
    else __builtin_prefetch(p, 0, 2);
}

typedef struct { const uint8_t *start; size_t stride; } Rows;

/* x86 reaches sixteen rows from four bases and two strides, if the compiler cannot rearrange them. */
OP size_t opaque_size(size_t v) {
    __asm__("" : "+r"(v));
    return v;
}
OP const void *row_at(Rows rows, int row, int offset) {
    const uint8_t *base = row < 4 ? rows.start : (const uint8_t *)opaque_size((size_t)rows.start + row / 4 * 4 * rows.stride);
    return base + (row % 4 == 3 ? opaque_size(3 * rows.stride) : row % 4 * rows.stride) + offset;
}

/* By a constant, which compilers would otherwise turn into a longer series of shifts. */
OP words times(words v, uint32_t factor) { return v * (uint32_t)opaque_size(factor); }

/* Keeps vectors in memory, or the compiler would take their lanes out of registers one by one. */
OP void keep_in_memory(const words *stored) { __asm__ volatile("" : : "r"(stored) : "memory"); }

/* Scalar loads: gather instructions are slow on Zen and under Intel's Downfall microcode. */
OP eight_halves gather_eight(const uint16_t *grid, const uint8_t *indices) {
    eight_halves found = {0};
    for (int i = 0; i < 8; i++) found[i] = grid[read_half(indices + 2 * i)];
    return found;
}
OP words join_parts(const eight_halves *parts);
OP words gather(const words *grid, const words *indices) {
    eight_halves parts[LANES / 4];
    for (int i = 0; i < LANES / 4; i++) parts[i] = gather_eight((const void *)grid, (const uint8_t *)indices + 16 * i);
    return join_parts(parts);
}

#if LANES < 16 /* narrower vectors gain nothing from longer loads, and hold too little of a grid */
OP void transpose(Rows rows, int offset, words *out);
OP void transpose_twice(Rows rows, int offset, words *out) {
    transpose(rows, offset, out);
    transpose(rows, offset + 16, out + 4);
}
enum { MOST_SEARCHED = 0 };
OP words search(const words *grid, int size, words indices) { __builtin_unreachable(); }
#endif

#ifndef HAS_UNTRANSPOSED_DOT /* it gains nothing where a dot product is one instruction */
#define HAS_UNTRANSPOSED_DOT 0
OP words load_untransposed(Rows rows, int row, int offset) { __builtin_unreachable(); }
OP words repeat_four(const uint32_t *x) { __builtin_unreachable(); }
OP words even_words(words a, words b) { __builtin_unreachable(); }
OP words odd_words(words a, words b) { __builtin_unreachable(); }
OP words dot_words(int mode, int is_first, words sum, words codes, words x) { __builtin_unreachable(); }
OP words dot_add(int mode, words sum, words more) { __builtin_unreachable(); }
OP int dot_begins_at_zero(int mode) { __builtin_unreachable(); }
#endif

/* For a byte shuffle: what pick_bytes adds to the position of each word. */
enum { NO_BYTE = 0x80 };
OP uint32_t byte_pattern(uint32_t a, uint32_t b, uint32_t c, uint32_t d) { return a | b << 8 | c << 16 | d << 24; }
