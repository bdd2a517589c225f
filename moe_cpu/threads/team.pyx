"""Shares a range among threads. team.pxd has the interface."""
from cpython.pythread cimport WAIT_LOCK, PyThread_acquire_lock, PyThread_release_lock
from cpython.time cimport PyTime_PerfCounterRaw as now_ns
from libc.stdlib cimport calloc, free

from moe_cpu.arrays.float_mode cimport FE_DFL_ENV, enter_default_mode, fenv_t, fesetenv


cdef extern from "pythread.h" nogil:  # neither needs the GIL
    PyThread_type_lock PyThread_allocate_lock()
    void PyThread_free_lock(PyThread_type_lock)

cdef enum:
    SPINS_PER_YIELD = 32
    SPINS_BEFORE_YIELDING = 2048  # for a lent thread, whose host has given it a core
    SLOWEST = 5  # a thread this many times slower than the others delays nobody

THREAD_LIMIT = MAX_THREADS

ctypedef void (*GompParallel)(
    void (*body)(void*) noexcept nogil, void* argument, unsigned threads, unsigned flags
) noexcept nogil

ctypedef struct OpenMpLoan:
    Loan* loan
    int threads
    int64_t arrived


cdef PyThread_type_lock new_lock(bint held) noexcept nogil:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock and held:
        PyThread_acquire_lock(lock, WAIT_LOCK)
    return lock


cdef void free_lock(PyThread_type_lock lock) noexcept nogil:
    if lock:
        PyThread_free_lock(lock)


cdef Team* allocate_team(int most_threads) noexcept nogil:
    cdef Team* team = <Team*>calloc(1, sizeof(Team) + most_threads * sizeof(Share))
    if team:
        team.shares = <Share*>(team + 1)
    return team


cdef Team* new_lent_team() noexcept nogil:
    return allocate_team(MAX_THREADS)


cdef Team* new_team(int threads, int64_t spin_ns) noexcept nogil:
    cdef Team* team = allocate_team(threads)
    cdef int worker
    if team == NULL:
        return NULL
    team.threads, team.spin_ns = threads, spin_ns
    team.sleepers = <Sleeper*>calloc(threads, sizeof(Sleeper))
    for worker in range(threads):
        if team.sleepers:
            team.sleepers[worker].wakeup = new_lock(True)
        if team.sleepers == NULL or team.sleepers[worker].wakeup == NULL:
            free_team(team)
            return NULL
    return team


cdef void free_team(Team* team) noexcept nogil:
    cdef int worker
    if team and team.sleepers:
        for worker in range(team.threads):
            free_lock(team.sleepers[worker].wakeup)
        free(team.sleepers)
    free(team)


cdef inline int64_t share_start(const Team* team, int share) noexcept nogil:
    return team.units * share // team.share_count


cdef void drain_share(Team* team, int share, int worker) noexcept nogil:
    """Claims shrink: each is what the slowest thread would finish while the others do the rest."""
    cdef int64_t* unclaimed = &team.shares[share].unclaimed
    cdef int64_t size, begin, done = 0, left = shared_load(unclaimed)
    while left > 0:
        size = max(shared_load(&team.least_claim), left // (SLOWEST * (team.threads - 1) + 1))
        left = shared_add(unclaimed, -size)
        if left <= 0:
            break
        size, begin = min(size, left), share_start(team, share + 1) - left
        team.task(team.context, begin, begin + size, worker)
        done += size
        left = shared_load(unclaimed)
    if done:
        shared_add(&team.unfinished, -done)


cdef void drain(Team* team, int worker) noexcept nogil:
    """Opens shares while there are any, and then helps with those of other threads."""
    cdef int64_t share = 0, opened, other
    while shared_load(&team.unopened) > 0:
        opened = shared_add(&team.unopened, -1) - 1
        if opened < 0:
            break
        share = opened
        shared_store(
            &team.shares[share].unclaimed, share_start(team, share + 1) - share_start(team, share)
        )
        drain_share(team, share, worker)
    for other in range(share + 1, share + 1 + team.threads):
        drain_share(team, other % team.threads, worker)


cdef bint mark_awake(Team* team, int worker) noexcept nogil:
    if not shared_swap(&team.sleepers[worker].asleep, 0):
        return False
    shared_add(&team.sleeping, -1)
    return True


cdef void wake(Team* team, int count) noexcept nogil:
    cdef int worker
    for worker in range(1, team.threads):
        if count == 0 or shared_load(&team.sleeping) == 0:
            return
        if shared_load(&team.sleepers[worker].asleep) and mark_awake(team, worker):
            PyThread_release_lock(team.sleepers[worker].wakeup)
            count -= 1


cdef inline bint is_wanted(Team* team) noexcept nogil:
    return shared_load(&team.stopping) or shared_load(&team.unopened) > 0


cdef bint spin(Team* team) noexcept nogil:
    """Whether the thread was wanted before its time ran out."""
    cdef int64_t deadline = now_ns() + team.spin_ns
    while now_ns() < deadline:
        for _ in range(SPINS_PER_YIELD):
            if is_wanted(team):
                return True
            relax_core()
        yield_core()
    return False


cdef void sleep(Team* team, int worker) noexcept nogil:
    shared_add(&team.sleeping, 1)
    shared_store(&team.sleepers[worker].asleep, 1)
    if not (is_wanted(team) and mark_awake(team, worker)):
        PyThread_acquire_lock(team.sleepers[worker].wakeup, WAIT_LOCK)
    if is_wanted(team):
        wake(team, 2)  # waking is a system call, so it fans out instead of holding up the leader


cdef void work(Team* team, int worker) noexcept nogil:
    fesetenv(FE_DFL_ENV)
    while not shared_load(&team.stopping):
        if not spin(team):
            sleep(team, worker)
        drain(team, worker)


cdef void stop(Team* team) noexcept nogil:
    """Ends `work`. A leader can still finish its ranges, alone."""
    shared_store(&team.stopping, 1)
    wake(team, team.threads)


cdef inline void wait_a_moment(int64_t* spins) noexcept nogil:
    relax_core()
    spins[0] += 1
    if spins[0] > SPINS_BEFORE_YIELDING and spins[0] % SPINS_PER_YIELD == 0:
        yield_core()


cdef void join_loan(Loan* loan, int thread, int threads) noexcept nogil:
    cdef fenv_t hosts
    cdef int64_t spins = 0
    if thread == 0:
        loan.team.threads = min(threads, <int>MAX_THREADS)
        loan.lead(loan.context)
        shared_store(&loan.finished, 1)
    elif thread < MAX_THREADS:
        enter_default_mode(&hosts)
        while not shared_load(&loan.finished):
            if shared_load(&loan.team.unopened) > 0:
                drain(loan.team, thread)
                spins = 0
            else:
                wait_a_moment(&spins)
        fesetenv(&hosts)


cdef void join_from_openmp(void* argument) noexcept nogil:
    cdef OpenMpLoan* lent = <OpenMpLoan*>argument
    cdef int thread = shared_add(&lent.arrived, 1)
    if thread < lent.threads:
        join_loan(lent.loan, thread, lent.threads)


cdef void lend_openmp(Loan* loan, size_t gomp_parallel, int threads) noexcept nogil:
    # The whole team is asked for, since OpenMP ends the threads that a smaller one leaves out.
    cdef OpenMpLoan lent = OpenMpLoan(loan, threads, 0)
    (<GompParallel>gomp_parallel)(join_from_openmp, &lent, 0, 0)


cpdef int share_count(int64_t units, int64_t least_claim, int threads) noexcept nogil:
    """How many threads a range is cut for."""
    return min((units + least_claim - 1) // least_claim, threads)


cdef void parallel_for(
    Team* team, Task task, void* context, int64_t units, int64_t least_claim
) noexcept nogil:
    cdef int64_t spins = SPINS_BEFORE_YIELDING if team.sleepers else 0
    if units <= least_claim or team.threads == 1:
        task(context, 0, units, 0)
        return
    team.task = task
    team.context = context
    team.units = units
    team.share_count = share_count(units, least_claim, team.threads)
    shared_store(&team.least_claim, least_claim)
    shared_store(&team.unfinished, units)
    shared_store(&team.unopened, team.share_count)
    wake(team, 2)
    drain(team, 0)
    while shared_load(&team.unfinished):
        wait_a_moment(&spins)
