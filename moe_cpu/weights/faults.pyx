"""Survives SIGBUS, which is how a mapping reports a truncated file or a failed disk.

Only our own reads are rescued, since only they are followed by a check. Windows has no such
signal, and does not let a mapped file be truncated.
"""
cimport cython
from libc.stdint cimport uint8_t
from libc.stdlib cimport calloc

from moe_cpu.threads.team cimport shared_add, shared_load, shared_store


cdef extern from * nogil:
    """
    #ifdef _WIN32
    #define catch_bus_errors(rescue) ((void)0)
    #define map_zeros(address, end) 0
    #else
    #include <signal.h>
    #include <sys/mman.h>
    #include <unistd.h>
    static struct sigaction previous_action;
    static int (*rescue_address)(size_t);
    static void on_bus_error(int number, siginfo_t* info, void* context) {
        /* faulthandler sends the signal on without its address. The fault then comes again. */
        int is_sent_on = info->si_pid == getpid();
        if (info->si_code > 0 ? rescue_address((size_t)info->si_addr)
                              : is_sent_on && rescue_address(0))
            return;
        sigaction(SIGBUS, &previous_action, NULL);
        if (info->si_code <= 0) raise(SIGBUS);
    }
    static void catch_bus_errors(int (*rescue)(size_t)) {
        struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
        rescue_address = rescue;
        sigaction(SIGBUS, &action, &previous_action);
    }
    static int map_zeros(size_t address, size_t end) {
        size_t page = address / getpagesize() * getpagesize();
        int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
        return mmap((void*)page, end - page, PROT_READ, flags, -1, 0) != MAP_FAILED;
    }
    #endif
    """
    void catch_bus_errors(bint (*rescue)(size_t address) noexcept nogil)
    bint map_zeros(size_t address, size_t end)

# The handler may walk these at any time, so they are reused and never freed.
ctypedef struct Guarded:
    int64_t start
    int64_t size  # 0 while it is unused
    int64_t* lost_pages
    Guarded* next

cdef int64_t first_guarded = 0  # an address
cdef int64_t readers = 0


cdef void begin_reading() noexcept nogil:
    shared_add(&readers, 1)


cdef void end_reading() noexcept nogil:
    shared_add(&readers, -1)


cdef bint rescue(size_t address) noexcept nogil:
    """Whether the thread may go on. An address of 0 is unknown."""
    cdef Guarded* guarded = <Guarded*>shared_load(&first_guarded)
    if shared_load(&readers) == 0:
        return False
    while guarded and address - guarded.start >= <size_t>shared_load(&guarded.size):
        guarded = guarded.next
    if guarded == NULL:
        return address == 0
    shared_add(guarded.lost_pages, 1)
    return map_zeros(address, guarded.start + guarded.size)


cdef Guarded* unused_entry() except NULL:
    cdef Guarded* guarded = <Guarded*>first_guarded
    while guarded and guarded.size:
        guarded = guarded.next
    if guarded:
        return guarded
    guarded = <Guarded*>calloc(1, sizeof(Guarded))
    if guarded == NULL:
        raise MemoryError("a mapped file could not be guarded")
    if first_guarded == 0:
        catch_bus_errors(rescue)
    guarded.next = <Guarded*>first_guarded
    shared_store(&first_guarded, <int64_t>guarded)
    return guarded


@cython.final
cdef class Damage:
    """Whether a mapping has lost pages. It may outlive the mapping."""

    cdef bint has_occurred(self) noexcept:
        return shared_load(&self.lost_pages) > 0


@cython.final
@cython.no_gc_clear
cdef class FaultGuard:
    """Guards a mapping, which must outlive it."""
    cdef readonly size_t address
    cdef readonly Damage damage
    cdef Guarded* guarded

    def __cinit__(self, const uint8_t[::1] mapping not None):
        self.address, self.damage = <size_t>&mapping[0], Damage()
        self.guarded = unused_entry()
        self.guarded.start, self.guarded.lost_pages = self.address, &self.damage.lost_pages
        shared_store(&self.guarded.size, mapping.shape[0])

    def __dealloc__(self):
        if self.guarded:
            shared_store(&self.guarded.size, 0)


@cython.final
cdef class Reading:
    """For `with`, around reads of a file's bytes outside the engine. `watch` may be None."""
    cdef object watch

    def __cinit__(self, watch):
        self.watch = watch

    def __enter__(self):
        begin_reading()

    def __exit__(self, *exception):
        end_reading()
        if self.watch is not None:
            self.watch.check_unchanged()
