/* Raw CPU identification. Each function gives zero on the other architectures. */
#include <stdint.h>

#if defined(__x86_64__)
#include <cpuid.h>
static uint32_t cpuid_register(int leaf, int subleaf, int index) {
    unsigned r[4] = {0};
    __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3);
    return r[index];
}
static uint32_t saved_registers(void) {
    uint32_t low = 0, high;
    if (cpuid_register(1, 0, 2) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#else
static uint32_t cpuid_register(int leaf, int subleaf, int index) { return 0; }
static uint32_t saved_registers(void) { return 0; }
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static int has_arm_dot_product(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
static int has_arm_dot_product(void) { return 1; }
#else
static int has_arm_dot_product(void) { return 0; }
#endif
