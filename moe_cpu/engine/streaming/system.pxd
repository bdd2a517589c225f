# The system calls of streaming. Windows has only the threads, and there a model is always mapped.
from libc.stdint cimport int64_t


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_mutex_init(pthread_mutex_t*, const void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, const void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)
    int pthread_cond_broadcast(pthread_cond_t*)

cdef extern from * nogil:
    """
    #ifdef _WIN32
    #define pread(...) (-1)
    #define madvise(...) ((void)0)
    #define mincore(...) (-1)
    #define getpagesize() 4096
    #define pthread_atfork(...) ((void)0)
    #else
    #include <fcntl.h>
    #include <sys/mman.h>
    #include <unistd.h>
    #endif
    #ifndef POSIX_FADV_DONTNEED
    #define posix_fadvise(...) ((void)0)
    #endif
    """
    enum:
        MADV_DONTNEED
        MADV_NORMAL
        MADV_WILLNEED
        POSIX_FADV_DONTNEED
    Py_ssize_t pread(int descriptor, void* buffer, size_t size, int64_t offset)
    void madvise(void* start, size_t size, int advice)
    int mincore(void* start, size_t size, void* pages)
    void posix_fadvise(int descriptor, int64_t offset, int64_t size, int advice)
    int getpagesize()
    void pthread_atfork(
        void (*before)() noexcept nogil,
        void (*in_parent)() noexcept nogil,
        void (*in_child)() noexcept nogil,
    )
