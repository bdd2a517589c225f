"""The queue of jobs. queue.pxd has the interface."""
from cpython.pythread cimport WAIT_LOCK, PyThread_acquire_lock, PyThread_release_lock
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from moe_cpu.engine.plan cimport NO_MEMORY, SUCCEEDED, Buffer, Plan, buffer_set
from moe_cpu.engine.runner cimport run_window
from moe_cpu.engine.scratch cimport release
from moe_cpu.threads.team cimport free_lock, new_lock, stop

cdef enum:
    MOST_MERGED = 64


cdef bint open_queue(Queue* queue, Engine* engine, Team* team) noexcept nogil:
    queue.engine, queue.team, queue.lock = engine, team, new_lock(False)
    queue.waiting.wakeup, queue.finished.wakeup = new_lock(True), new_lock(True)
    return queue.lock != NULL and queue.waiting.wakeup != NULL and queue.finished.wakeup != NULL


cdef void free_queue(Queue* queue) noexcept nogil:
    free_lock(queue.lock)
    free_lock(queue.waiting.wakeup)
    free_lock(queue.finished.wakeup)


cdef inline void lock(Queue* queue) noexcept nogil:
    PyThread_acquire_lock(queue.lock, WAIT_LOCK)


cdef inline void unlock(Queue* queue) noexcept nogil:
    PyThread_release_lock(queue.lock)


cdef void unlock_and_wake(Queue* queue, JobList* jobs) noexcept nogil:
    cdef bint was_awaited = jobs.is_awaited
    jobs.is_awaited = False
    unlock(queue)
    if was_awaited:
        PyThread_release_lock(jobs.wakeup)


cdef void unlock_and_sleep(Queue* queue, JobList* jobs) noexcept nogil:
    jobs.is_awaited = True
    unlock(queue)
    PyThread_acquire_lock(jobs.wakeup, WAIT_LOCK)


cdef void insert(JobList* jobs, Job* job, Job* before) noexcept nogil:
    """After `before`, or at the front if that is NULL. `remove` takes the same."""
    cdef Job** link = &before.next if before else &jobs.first
    job.next, link[0] = link[0], job
    if job.next == NULL:
        jobs.last = job


cdef void remove(JobList* jobs, Job* job, Job* before) noexcept nogil:
    cdef Job** link = &before.next if before else &jobs.first
    link[0] = job.next
    if job.next == NULL:
        jobs.last = before


cdef void stop_waiting(Queue* queue, Job* job, Job* before) noexcept nogil:
    remove(&queue.waiting, job, before)
    job.is_waiting = False
    queue.length -= 1


cdef bint enqueue(Queue* queue, Job* job, bint urgent) noexcept nogil:
    lock(queue)
    cdef bint is_open = not queue.closed
    if is_open:
        job.started_windows, job.is_waiting, job.status = 0, True, SUCCEEDED
        insert(&queue.waiting, job, NULL if urgent else queue.waiting.last)
        queue.length += 1
    unlock_and_wake(queue, &queue.waiting)
    return is_open


cdef bint withdraw(Queue* queue, Job* job, bint only_if_alone) noexcept nogil:
    cdef Job* before = NULL
    lock(queue)
    cdef bint found = (
        job.is_waiting and job.started_windows == 0 and (queue.length == 1 or not only_if_alone)
    )
    if found:
        while (before.next if before else queue.waiting.first) != job:
            before = before.next if before else queue.waiting.first
        stop_waiting(queue, job, before)
    unlock(queue)
    return found


cdef bint has_jobs(Queue* queue) noexcept nogil:
    lock(queue)
    cdef bint found = queue.length > 0
    unlock(queue)
    return found


cdef void close_queue(Queue* queue) noexcept nogil:
    lock(queue)
    queue.closed = True
    unlock_and_wake(queue, &queue.waiting)


cdef inline bint is_one_token(const Job* job) noexcept nogil:
    return job.window_count == 1 and job.windows.tokens == 1


cdef int take_jobs(Queue* queue, Job** taken) noexcept nogil:
    """The first job, for its next window. A single token brings all that wait for the same plan."""
    cdef Job* first = queue.waiting.first
    cdef Job* job = first
    cdef Job* before = NULL
    cdef int count = 0
    while job and count < MOST_MERGED:
        if job == first or (
            is_one_token(job) and job.windows.plan == first.windows.plan
            and job.windows.top_k == first.windows.top_k
        ):
            taken[count] = job
            count += 1
            job.started_windows += 1
            if job.started_windows == job.window_count:
                stop_waiting(queue, job, before)
        else:
            before = job
        job = job.next if is_one_token(first) else NULL
    return count


cdef Status run_as_one_window(Queue* queue, Job** jobs, int count) noexcept nogil:
    """Single tokens share their reads of the weights. That changes no token's bits."""
    cdef Window window = jobs[0].windows[0]
    cdef const Plan* plan = window.plan
    cdef Buffer* rows
    cdef uint64_t written = 0
    cdef size_t token_size = 0
    cdef int index, token
    for index in range(plan.step_count):
        written |= plan.steps[index].writes
    for index in range(plan.argument_count):
        token_size += window.arguments[index].token_stride
    cdef char* memory = <char*>malloc(count * token_size)
    cdef char* unused = memory
    if memory == NULL:
        return NO_MEMORY
    for index in range(plan.argument_count):
        rows = &window.arguments[index]
        rows.data = unused
        for token in range(count):
            if not written & buffer_set(index):
                memcpy(unused, jobs[token].windows.arguments[index].data, rows.token_stride)
            unused += rows.token_stride
    window.tokens = count
    cdef Status status = run_window(queue.engine, &window, queue.team)
    for index in range(plan.argument_count):
        rows = &window.arguments[index]
        for token in range(count if status == SUCCEEDED and written & buffer_set(index) else 0):
            memcpy(
                jobs[token].windows.arguments[index].data,
                rows.data + token * rows.token_stride,
                rows.token_stride,
            )
    free(memory)
    return status


cdef void finish(Queue* queue, Job* job) noexcept nogil:
    """A job that has no owner may be gone as soon as `done` is released."""
    cdef bint has_owner = job.owner != NULL
    PyThread_release_lock(job.done)
    if has_owner:
        lock(queue)
        insert(&queue.finished, job, queue.finished.last)
        unlock_and_wake(queue, &queue.finished)


cdef void run_next_window(Queue* queue) noexcept nogil:
    cdef Job* jobs[MOST_MERGED]
    cdef Status status
    cdef int index, count
    # The engine comes first, so that jobs can gather, or be withdrawn, while it is busy.
    PyThread_acquire_lock(queue.engine.lock, WAIT_LOCK)
    lock(queue)
    count = take_jobs(queue, jobs)
    unlock(queue)
    if count > 1:
        status = run_as_one_window(queue, jobs, count)
    elif count == 1:
        status = jobs[0].status
        if status == SUCCEEDED:
            status = run_window(
                queue.engine, jobs[0].windows + jobs[0].started_windows - 1, queue.team
            )
    PyThread_release_lock(queue.engine.lock)
    for index in range(count):
        jobs[index].status = status
        if jobs[index].started_windows == jobs[index].window_count:
            finish(queue, jobs[index])


cdef void run_queue(Queue* queue) noexcept nogil:
    lock(queue)
    while queue.length or not queue.closed:
        if queue.length:
            unlock(queue)
            run_next_window(queue)
        else:
            unlock_and_sleep(queue, &queue.waiting)
        lock(queue)
    queue.drained = True
    unlock_and_wake(queue, &queue.finished)
    PyThread_acquire_lock(queue.engine.lock, WAIT_LOCK)
    stop(queue.team)
    release(&queue.engine.scratch)
    PyThread_release_lock(queue.engine.lock)


cdef Job* next_finished(Queue* queue) noexcept nogil:
    lock(queue)
    while queue.finished.first == NULL and not queue.drained:
        unlock_and_sleep(queue, &queue.finished)
        lock(queue)
    cdef Job* job = queue.finished.first
    if job:
        remove(&queue.finished, job, NULL)
    unlock(queue)
    return job
