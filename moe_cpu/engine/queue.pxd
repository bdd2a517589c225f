# Jobs that wait for an engine, and the thread that runs them. None of it needs the GIL.
from cpython.pythread cimport PyThread_type_lock

from moe_cpu.engine.plan cimport Status
from moe_cpu.engine.runner cimport Engine, Window
from moe_cpu.threads.team cimport Team

# The windows of one call. Their arguments are contiguous, so a token's stride is its size.
ctypedef struct Job:
    Window* windows
    int window_count
    PyThread_type_lock done  # held until the job has finished
    void* owner  # if not NULL, `next_finished` returns the job
    Status status
    # Guarded by the queue's lock.
    int started_windows
    bint is_waiting
    Job* next

ctypedef struct JobList:
    Job* first
    Job* last
    bint is_awaited  # by a sleeping thread; whoever clears it releases `wakeup`
    PyThread_type_lock wakeup

ctypedef struct Queue:
    Engine* engine
    Team* team
    PyThread_type_lock lock  # guards the rest
    JobList waiting
    JobList finished
    int length  # of `waiting`
    bint closed
    bint drained  # closed, and every job has finished

cdef bint open_queue(Queue* queue, Engine* engine, Team* team) noexcept nogil  # on a zeroed queue
cdef void free_queue(Queue* queue) noexcept nogil
cdef void close_queue(Queue* queue) noexcept nogil
# Runs jobs until the queue is closed and empty, and then stops the team.
cdef void run_queue(Queue* queue) noexcept nogil
# False if the queue is closed. An urgent job goes before the others.
cdef bint enqueue(Queue* queue, Job* job, bint urgent) noexcept nogil
# Takes a job back, unless it has started. With `only_if_alone`, also unless others are waiting.
cdef bint withdraw(Queue* queue, Job* job, bint only_if_alone) noexcept nogil
cdef bint has_jobs(Queue* queue) noexcept nogil
# Waits for a job that has an owner to finish. NULL once the queue is drained. For one thread.
cdef Job* next_finished(Queue* queue) noexcept nogil
