"""An engine with its threads and its queue, for Python."""
cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memset

from moe_cpu.engine.builder cimport PlanBuilder
from moe_cpu.engine.interface cimport *
from moe_cpu.engine.layer_stats cimport clear_layers, report_layers
from moe_cpu.engine.queue cimport *
from moe_cpu.kernels.tables cimport kernel_table

from moe_cpu.engine import plan as plan_module
from moe_cpu.engine.streaming.readers import latest_failure


cdef extern from "pythread.h" nogil:
    enum:
        PY_LOCK_ACQUIRED
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int interruptible)

CLOSED = "the pool is closed"
STEP_KEYS = tuple(step.name.lower().removesuffix("_slots") for step in plan_module.StepName)
PATH_KEYS = ("one_token", "two_tokens", "register_tile", "tile")  # in the order of Path


cdef int check(Status status) except -1:
    if status == NO_MEMORY:
        raise MemoryError("the pool could not allocate its scratch memory for this window")
    if status == BAD_EXPERT_ID:
        raise ValueError("an expert id is out of range")
    if status == READ_FAILED:
        raise latest_failure()
    if status != SUCCEEDED:
        raise ValueError("the layer has more steps or buffers than a plan can hold")
    return 0


cdef int fill_window(Window* window, PlanBuilder plan, int tokens, int top_k, arrays) except -1:
    """The arrays are C-contiguous, with the tokens in their leading axes."""
    cdef Py_buffer view
    cdef int index
    check(INVALID_PLAN if plan.plan.invalid else SUCCEEDED)
    window.plan, window.tokens, window.top_k, window.cancelled = &plan.plan, tokens, top_k, 0
    for index in range(plan.plan.argument_count):
        PyObject_GetBuffer(arrays[index], &view, PyBUF_C_CONTIGUOUS)
        window.arguments[index] = Buffer(<char*>view.buf, view.len // max(1, tokens), 0)
        PyBuffer_Release(&view)
    return 0


cdef inline list hold_files(PlanBuilder plan):
    """Keeps them mapped, and their experts' cache alive."""
    cdef list held = []
    for watch in plan.watches:
        mapping = watch.checked_mapping()
        held.append((mapping, mapping.attachment))
    return held


cdef inline check_files(PlanBuilder plan):
    """A file that changed or failed during the work has spoilt its result."""
    for watch in plan.watches:
        watch.check_unchanged()


@cython.final
cdef class QueuedJob:
    """A submitted call. `windows` lists each window's count of tokens and its arguments."""
    cdef Job job
    cdef PlanBuilder plan
    cdef object owners

    def __cinit__(self, PlanBuilder plan not None, int top_k, list windows not None):
        self.plan, self.owners = plan, (windows, hold_files(plan))
        self.job.windows = <Window*>PyMem_Malloc(len(windows) * sizeof(Window))
        self.job.window_count, self.job.owner = len(windows), <void*>self
        self.job.done = new_lock(True)
        if self.job.windows == NULL or self.job.done == NULL:
            raise MemoryError("the pool could not allocate a job")
        cdef int index
        for index, (tokens, arrays) in enumerate(windows):
            fill_window(self.job.windows + index, plan, tokens, top_k, arrays)

    def __dealloc__(self):
        PyMem_Free(self.job.windows)
        free_lock(self.job.done)

    @property
    def has_started(self):
        return self.job.started_windows > 0

    @property
    def is_cancelled(self):
        return self.job.status == CANCELLED

    def check(self):
        """Once it has finished: lets go of its arrays, and raises if it failed."""
        self.owners = None
        check_files(self.plan)
        check(self.job.status)


@cython.final
cdef class Scheduler:
    """Python starts its threads: on `work`, on `run_queue`, and to collect finished jobs.

    `openmp` is the address of a GOMP_parallel whose threads should do the work, or 0.
    """
    cdef Engine* engine
    cdef Team* team
    cdef Team* lent_team
    cdef Queue queue

    def __cinit__(self, str isa, int threads, int guard, int64_t spin_us, bint linear):
        self.engine = new_engine(kernel_table(isa), guard, linear)
        self.team, self.lent_team = new_team(threads, 1000 * spin_us), new_lent_team()
        if self.engine == NULL or self.team == NULL or self.lent_team == NULL or not open_queue(
            &self.queue, self.engine, self.team
        ):
            raise MemoryError("the pool could not allocate its workers")

    def __dealloc__(self):
        free_queue(&self.queue)
        free_team(self.team)
        free_team(self.lent_team)
        free_engine(self.engine)

    def work(self, int worker):
        with nogil:
            work(self.team, worker)

    def run_queue(self):
        with nogil:
            run_queue(&self.queue)

    def close(self):
        close_queue(&self.queue)

    cdef Status lead_and_unlock(self, Window* window, size_t openmp) noexcept nogil:
        cdef LentWindow lent
        if openmp:
            begin_loan(&lent, self.engine, window, self.lent_team)
            lend_openmp(&lent.loan, openmp, self.team.threads)
        else:
            lent.status = run_window(self.engine, window, self.team)
        PyThread_release_lock(self.engine.lock)
        return lent.status

    cdef Status run_in_turn(self, Window* window, size_t openmp) noexcept nogil:
        """A single token that finds the engine busy joins the queue, to run with others."""
        cdef Job job = Job(window, 1, NULL, NULL, SUCCEEDED, 0, False, NULL)
        if window.tokens == 1:
            if not has_jobs(&self.queue) and PyThread_acquire_lock(self.engine.lock, NOWAIT_LOCK):
                return self.lead_and_unlock(window, openmp)
            job.done = new_lock(True)
        if job.done and enqueue(&self.queue, &job, True):
            PyThread_acquire_lock(job.done, WAIT_LOCK)
        else:
            PyThread_acquire_lock(self.engine.lock, WAIT_LOCK)
            job.status = self.lead_and_unlock(window, openmp)
        free_lock(job.done)
        return job.status

    def run(self, PlanBuilder plan not None, int tokens, int top_k, arrays, size_t openmp):
        cdef Window window
        cdef Status status
        fill_window(&window, plan, tokens, top_k, arrays)
        mappings = hold_files(plan)
        with nogil:
            status = self.run_in_turn(&window, openmp)
        del mappings
        check_files(plan)
        check(status)

    def enqueue(self, QueuedJob job not None):
        if not enqueue(&self.queue, &job.job, False):
            raise ValueError(CLOSED)
        Py_INCREF(job)  # the queue's reference, until the job is withdrawn or collected

    def cancel(self, QueuedJob job not None):
        """Whether the job will never start."""
        if not withdraw(&self.queue, &job.job, False):
            return False
        Py_DECREF(job)
        job.owners, job.job.status = None, CANCELLED
        PyThread_release_lock(job.job.done)
        return True

    cdef bint take_over(self, Job* job, size_t openmp) noexcept nogil:
        """Runs a job that has not started, since that is quicker than waking a thread for it."""
        if job.window_count > 1 or not PyThread_acquire_lock(self.engine.lock, NOWAIT_LOCK):
            return False
        if not withdraw(&self.queue, job, True):
            PyThread_release_lock(self.engine.lock)
            return False
        job.started_windows = 1
        job.status = self.lead_and_unlock(job.windows, openmp)
        PyThread_release_lock(job.done)
        return True

    def wait(self, QueuedJob job not None, size_t openmp, on_end):
        """Calls `on_end(job)` once the job has finished or was cancelled. Ctrl-C interrupts it."""
        cdef bint ended
        with nogil:
            ended = self.take_over(&job.job, openmp)
        if ended:
            Py_DECREF(job)
        while not ended:
            with nogil:
                ended = PyThread_acquire_lock_timed(job.job.done, 100_000, 1) == PY_LOCK_ACQUIRED
            if ended:
                PyThread_release_lock(job.job.done)
            else:
                PyErr_CheckSignals()
        on_end(job)

    def next_finished(self):
        """Waits for a job to finish. None once the scheduler is closed and has no job left."""
        cdef Job* job
        with nogil:
            job = next_finished(&self.queue)
        if job == NULL:
            return None
        finished = <QueuedJob>job.owner
        Py_DECREF(finished)
        return finished

    def stats(self, bint reset=False):
        cdef Engine* engine = self.engine
        cdef int expert
        with nogil:
            PyThread_acquire_lock(engine.lock, WAIT_LOCK)
        try:
            counts = [engine.expert_tokens[expert] for expert in range(engine.counted_experts)]
            stats = <dict>engine.stats
            stats |= {"expert_tokens": counts, "layers": report_layers(&engine.stats_by_layer)}
            if reset:
                memset(&engine.stats, 0, sizeof(Stats))
                clear_layers(&engine.stats_by_layer)
                for expert in range(engine.counted_experts):
                    engine.expert_tokens[expert] = 0
            return stats
        finally:
            PyThread_release_lock(engine.lock)
