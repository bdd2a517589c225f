# A parallel loop. One thread, the leader, publishes a range and works on it with its team.
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t


cdef extern from "moe_cpu/threads/atomics.h" nogil:
    int64_t shared_load(int64_t*)
    void shared_store(int64_t*, int64_t)
    int64_t shared_add(int64_t*, int64_t)  # returns the old value, as does shared_swap
    int64_t shared_swap(int64_t*, int64_t)
    void relax_core()
    void yield_core()

cdef enum:
    MAX_THREADS = 1024

# Runs units [begin, end) of a range. `worker` numbers the thread within its team, from zero.
ctypedef void (*Task)(void* context, int64_t begin, int64_t end, int worker) noexcept nogil

ctypedef struct Sleeper:
    int64_t asleep  # set by the worker; the thread that clears it must release `wakeup`
    PyThread_type_lock wakeup  # held, except to wake the worker

# An equal part of a range. One thread does most of it, and so reads its weights as one stream.
ctypedef struct Share:
    int64_t unclaimed  # set by the thread that opens it, counted down by all; may go below zero
    char _padding[120]

# A thread reads the range's description only after it has opened a share or claimed units. The
# range cannot end before those are done, so even a late thread never mixes two ranges up.
ctypedef struct Team:
    int64_t unopened  # shares; set by the leader, counted down by all; may go below zero
    char _padding[128]
    int64_t unfinished  # units; likewise
    char _more_padding[128]
    Task task
    void* context
    int64_t units
    int share_count
    int64_t least_claim
    int threads  # with the leader
    Share* shares
    # Only for a team of our own threads.
    int64_t spin_ns
    int64_t sleeping
    int64_t stopping
    Sleeper* sleepers  # by worker; the leader's is unused

# One turn of a host's threads: its thread 0 calls `lead(context)`, and the rest work for `team`.
ctypedef struct Loan:
    Team* team  # from `new_lent_team`. It serves one loan at a time
    void (*lead)(void* context) noexcept nogil
    void* context
    int64_t finished  # zero at the start

# Both give NULL if there is no memory. The owner starts workers 1 to threads - 1 on `work`.
cdef Team* new_team(int threads, int64_t spin_ns) noexcept nogil
cdef Team* new_lent_team() noexcept nogil
cdef void free_team(Team* team) noexcept nogil
cdef void work(Team* team, int worker) noexcept nogil
cdef void stop(Team* team) noexcept nogil

# Each of the host's `threads` threads calls this once, and returns when `lead` has.
cdef void join_loan(Loan* loan, int thread, int threads) noexcept nogil
# The same on OpenMP's threads. `gomp_parallel` is the address of that function.
cdef void lend_openmp(Loan* loan, size_t gomp_parallel, int threads) noexcept nogil

# For the leader. No thread claims fewer than `least_claim` units, unless that ends a share.
cdef void parallel_for(
    Team* team, Task task, void* context, int64_t units, int64_t least_claim
) noexcept nogil

cdef PyThread_type_lock new_lock(bint held) noexcept nogil
cdef void free_lock(PyThread_type_lock lock) noexcept nogil
