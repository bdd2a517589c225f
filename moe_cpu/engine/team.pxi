# A parallel loop over persistent threads. One leader at a time publishes a stage and works too.
cdef extern from "atomics.h" nogil:
    int64_t shared_load(int64_t*)
    void shared_store(int64_t*, int64_t)
    int64_t shared_add(int64_t*, int64_t)  # returns the old value, as does shared_swap
    int64_t shared_swap(int64_t*, int64_t)
    void relax_core()
    void yield_core()

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    const fenv_t* FE_DFL_ENV
    int fegetenv(fenv_t*)
    int fesetenv(const fenv_t*)

cdef enum:
    SPINS_PER_YIELD = 32
    SLOWEST = 5  # a thread this many times slower than the others delays nobody

# Runs units [begin, end) of a stage. No two threads use the same seat at once.
ctypedef void (*Task)(void* context, int64_t begin, int64_t end, int seat) noexcept nogil

# GOMP_parallel(body, argument, threads, flags)
ctypedef void (*OpenMp)(void (*)(void*) noexcept nogil, void*, unsigned, unsigned) noexcept nogil

ctypedef struct Worker:
    int64_t asleep  # set by the worker; whoever clears it decides whether the bell rings
    PyThread_type_lock bell  # held, except for the moment of ringing

# An equal part of a stage. One thread does most of it, and so reads its weights as one stream.
ctypedef struct Share:
    int64_t unclaimed  # set by the thread that opens it, counted down by all; may go below zero
    char _line[120]

ctypedef struct Team:
    # A thread reads the stage's description only after opening a share or claiming units. The
    # stage cannot end before those do, so however late a thread comes, it mixes no two stages up.
    int64_t unopened  # shares; set by the leader, counted down by all; may go below zero
    char _line[128]
    int64_t unfinished  # likewise
    char _another_line[128]
    Task task
    void* context
    int64_t units
    int share_count
    int64_t least_claim
    int64_t borrowing  # OpenMP's threads are working instead of ours
    int64_t borrowed_seats
    int64_t sleepers
    int64_t stopping
    int threads
    int64_t spin_ns
    Worker* workers  # by seat; seat 0 is the leader's
    Share* shares


cpdef int share_count(int64_t units, int64_t least_claim, int threads) noexcept nogil:
    return min(ceil_div(units, least_claim), threads)


cpdef int64_t claim_size(int64_t unclaimed, int64_t least, int threads) noexcept nogil:
    """What the slowest thread would finish while the others do the rest. So claims shrink."""
    return max(least, unclaimed // (SLOWEST * (threads - 1) + 1))


cdef inline int seat_count(const Team* team) noexcept nogil:
    """Borrowed threads have seats of their own, as one of ours may still be at work."""
    return 2 * team.threads


cdef inline int64_t share_start(const Team* team, int share) noexcept nogil:
    return team.units * share // team.share_count


cdef void drain_share(Team* team, int share, int seat) noexcept nogil:
    cdef int64_t* unclaimed = &team.shares[share].unclaimed
    cdef int64_t size, begin, done = 0, left = shared_load(unclaimed)
    while left > 0:
        size = claim_size(left, shared_load(&team.least_claim), team.threads)
        left = shared_add(unclaimed, -size)
        if left <= 0:
            break
        size, begin = min(size, left), share_start(team, share + 1) - left
        team.task(team.context, begin, begin + size, seat)
        done += size
        left = shared_load(unclaimed)
    if done:
        shared_add(&team.unfinished, -done)


cdef void drain(Team* team, int seat) noexcept nogil:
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
        drain_share(team, share, seat)
    for other in range(share + 1, share + 1 + team.threads):
        drain_share(team, other % team.threads, seat)


cdef bint mark_awake(Team* team, int seat) noexcept nogil:
    if not shared_swap(&team.workers[seat].asleep, 0):
        return False
    shared_add(&team.sleepers, -1)
    return True


cdef void wake(Team* team, int count) noexcept nogil:
    cdef int seat
    for seat in range(1, team.threads):
        if count == 0 or shared_load(&team.sleepers) == 0:
            return
        if shared_load(&team.workers[seat].asleep) and mark_awake(team, seat):
            PyThread_release_lock(team.workers[seat].bell)
            count -= 1


cdef inline bint is_wanted(Team* team) noexcept nogil:
    return shared_load(&team.stopping) or (
        shared_load(&team.unopened) > 0 and not shared_load(&team.borrowing)
    )


cdef bint spin(Team* team) noexcept nogil:
    """Whether the thread was wanted before its time ran out."""
    cdef int64_t deadline = now_ns() + team.spin_ns
    while now_ns() < deadline and not shared_load(&team.borrowing):
        for _ in range(SPINS_PER_YIELD):
            if is_wanted(team):
                return True
            relax_core()
        yield_core()
    return False


cdef void sleep(Team* team, int seat) noexcept nogil:
    shared_add(&team.sleepers, 1)
    shared_store(&team.workers[seat].asleep, 1)
    if not (is_wanted(team) and mark_awake(team, seat)):
        PyThread_acquire_lock(team.workers[seat].bell, WAIT_LOCK)
    if is_wanted(team):
        wake(team, 2)  # waking is a system call, so it fans out instead of holding up the leader


cdef void work(Team* team, int seat) noexcept nogil:
    fesetenv(FE_DFL_ENV)
    while not shared_load(&team.stopping):
        if not spin(team):
            sleep(team, seat)
        drain(team, seat)


cdef void stop(Team* team) noexcept nogil:
    """A leader can still finish its stages, alone."""
    shared_store(&team.stopping, 1)
    wake(team, team.threads)


cdef void drain_borrowed(void* argument) noexcept nogil:
    cdef Team* team = <Team*>argument
    cdef fenv_t theirs
    cdef int seat = shared_add(&team.borrowed_seats, 1)
    if seat < team.threads:
        fegetenv(&theirs)
        fesetenv(FE_DFL_ENV)
        drain(team, team.threads + seat)
        fesetenv(&theirs)


cdef void run_stage(
    Team* team, OpenMp openmp, Task task, void* context, int64_t units, int64_t least_claim
) noexcept nogil:
    cdef unsigned spins = 0
    if units <= least_claim or team.threads == 1:
        task(context, 0, units, 0)
        return
    team.task = task
    team.context = context
    team.units = units
    team.share_count = share_count(units, least_claim, team.threads)
    shared_store(&team.least_claim, least_claim)
    shared_store(&team.borrowing, openmp != NULL)
    shared_store(&team.unfinished, units)
    shared_store(&team.unopened, team.share_count)
    if openmp:
        shared_store(&team.borrowed_seats, 0)
        openmp(drain_borrowed, team, 0, 0)
    else:
        wake(team, 2)
        drain(team, 0)
    while shared_load(&team.unfinished):
        relax_core()
        spins += 1
        if spins % SPINS_PER_YIELD == 0:
            yield_core()
