/* Tells ThreadSanitizer about Python's locks, whose own code is not instrumented. */
#include <Python.h>
#include <sanitizer/tsan_interface.h>

static inline int note_acquired(void *lock, int status) {
    if (status == PY_LOCK_ACQUIRED) __tsan_acquire(lock);
    return status;
}

static inline void note_and_release(void *lock) {
    __tsan_release(lock);
    PyThread_release_lock(lock);
}

#define PyThread_acquire_lock(lock, waits) note_acquired(lock, PyThread_acquire_lock(lock, waits))
#define PyThread_acquire_lock_timed(lock, ...) note_acquired(lock, PyThread_acquire_lock_timed(lock, __VA_ARGS__))
#define PyThread_release_lock note_and_release
