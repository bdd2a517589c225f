/* Sequentially consistent atomics, and the two ways to wait politely. */
#include <stdint.h>

#define shared_load(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define shared_store(p, value) __atomic_store_n(p, value, __ATOMIC_SEQ_CST)
#define shared_add(p, value) __atomic_fetch_add(p, value, __ATOMIC_SEQ_CST)
#define shared_swap(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)

#if defined(__x86_64__)
#define relax_core() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define relax_core() __asm__ volatile("isb")
#else
#define relax_core() ((void)0)
#endif

#ifdef _WIN32
#include <windows.h>
#define yield_core() SwitchToThread()
#else
#include <sched.h>
#define yield_core() sched_yield()
#endif
