/* Writes zeros to memory and leaves them out of the caches. `start` and `size` are whole lines. */
#include <stddef.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
static void zero_uncached(char *start, size_t size) {
    for (size_t at = 0; at < size; at += 16) _mm_stream_si128((void *)(start + at), _mm_setzero_si128());
    _mm_mfence();
}
#else
static void zero_uncached(char *start, size_t size) {
    memset(start, 0, size);
#if defined(__aarch64__)
    for (size_t at = 0; at < size; at += 64) __asm__ volatile("dc civac, %0" : : "r"(start + at) : "memory");
    __asm__ volatile("dsb ish" : : : "memory");
#endif
}
#endif
