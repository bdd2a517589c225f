"""The expert pool's native side. Once a window exists, running it needs no GIL."""
cimport cython
from cpython.buffer cimport PyBUF_ND, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.time cimport PyTime_PerfCounterRaw as now_ns
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memset

from moe_cpu.kernels.interface cimport *

include "team.pxi"
include "operands.pxi"
include "selection.pxi"
include "layout.pxi"
include "tasks.pxi"
include "stages.pxi"
include "roof.pxi"

NO_SCRATCH = "the pool could not allocate its scratch memory for this window"

ctypedef struct Queued:
    Work work
    Queued* next
    PyThread_type_lock done  # held until the window has run
    bint succeeded


cdef PyThread_type_lock new_lock(bint held) except NULL:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        raise MemoryError("the pool could not allocate a lock")
    if held:
        PyThread_acquire_lock(lock, WAIT_LOCK)
    return lock


cdef void free_lock(PyThread_type_lock lock) noexcept:
    if lock:
        PyThread_free_lock(lock)


# Far quicker to make than a typed memoryview.
ctypedef struct Table:
    void* data
    Py_ssize_t size
    Py_ssize_t columns


cdef Table table_of(object array) except *:
    """A C-contiguous array, for as long as it lives, or NULL if there are no values."""
    cdef Py_buffer view
    cdef Table table = Table(NULL, 0, 0)
    if array is not None:
        PyObject_GetBuffer(array, &view, PyBUF_ND)
        if view.len:
            table = Table(view.buf, view.len // view.itemsize, view.shape[view.ndim - 1])
        PyBuffer_Release(&view)
    return table


def first_bad_id(ids, int64_t experts):
    """The flat index of the first int64 outside -1 .. experts - 1, or -1."""
    cdef Table table = table_of(ids)
    cdef Py_ssize_t index
    for index in range(table.size):
        if not -1 <= (<int64_t*>table.data)[index] < experts:
            return index
    return -1


@cython.final
cdef class Window:
    """Some tokens to run through a plan. `ids` and `weights` are written if the plan routes.

    The arrays are C-contiguous, of float32 and int64, with the tokens in their leading axes.
    """
    cdef Queued queued
    cdef tuple owners

    def __init__(self, Plan plan not None, x not None, out, ids, weights):
        cdef Work* work = &self.queued.work
        cdef Table tokens = table_of(x), slots = table_of(ids)
        self.owners = (plan, x, out, ids, weights)
        work.kernels, work.operands = plan.kernels, &plan.operands
        work.tokens, work.width = tokens.size // tokens.columns, tokens.columns
        work.x, work.out = <float*>tokens.data, <float*>table_of(out).data
        work.top_k = slots.columns
        work.ids, work.weights = <int64_t*>slots.data, <float*>table_of(weights).data

    def __dealloc__(self):
        free_lock(self.queued.done)

    def wait(self):
        """Whether an enqueued window got its memory. Call it once."""
        with nogil:
            PyThread_acquire_lock(self.queued.done, WAIT_LOCK)
        Py_DECREF(self)
        return self.queued.succeeded


@cython.final
cdef class Engine:
    """The state that a pool's threads share. Python starts them, on `work` and `run_queue`."""
    cdef Leader leader
    # Guarded by queue_lock. Whoever clears `queue_idle` rings the bell.
    cdef PyThread_type_lock queue_lock, queue_bell
    cdef Queued* first
    cdef Queued* last
    cdef bint queue_idle, closed

    def __cinit__(self, int threads, int guard, int64_t spin_us, bint linear):
        cdef Team* team = &self.leader.team
        team.workers = <Worker*>calloc(threads, sizeof(Worker))
        team.shares = <Share*>calloc(threads, sizeof(Share))
        if team.workers == NULL or team.shares == NULL:
            raise MemoryError("the pool could not allocate its workers")
        team.threads = threads
        team.spin_ns = 1000 * spin_us
        for seat in range(1, threads):
            team.workers[seat].bell = new_lock(True)
        self.leader.guard, self.leader.linear = guard, linear
        self.leader.turn = new_lock(False)
        self.queue_lock = new_lock(False)
        self.queue_bell = new_lock(True)

    def __dealloc__(self):
        for seat in range(self.leader.team.threads):
            free_lock(self.leader.team.workers[seat].bell)
        free_lock(self.leader.turn)
        free_lock(self.queue_lock)
        free_lock(self.queue_bell)
        free(self.leader.team.workers)
        free(self.leader.team.shares)
        free(self.leader.arena)
        free(self.leader.expert_tokens)

    def work(self, int seat):
        with nogil:
            work(&self.leader.team, seat)

    def run(self, Window window not None, size_t openmp):
        """`openmp` is the address of a GOMP_parallel whose threads should do the work, or 0."""
        cdef bint succeeded
        with nogil:
            succeeded = run_window(&self.leader, &window.queued.work, <OpenMp>openmp)
        if not succeeded:
            raise MemoryError(NO_SCRATCH)

    def read_experts(self, Plan plan not None, const int64_t[::1] experts not None):
        """Reads these routed experts' bytes and computes nothing: the memory roof."""
        cdef Reading reading = Reading(&plan.operands.routed, &experts[0], self.leader.linear, 0)
        with nogil:
            PyThread_acquire_lock(self.leader.turn, WAIT_LOCK)
            run_stage(
                &self.leader.team, NULL, read_parts, &reading, 3 * PARTS * experts.shape[0], 1
            )
            PyThread_release_lock(self.leader.turn)
        return reading.checksum

    cdef void unlock_queue_and_ring(self) noexcept nogil:
        if self.queue_idle:
            self.queue_idle = False
            PyThread_release_lock(self.queue_bell)
        PyThread_release_lock(self.queue_lock)

    def enqueue(self, list windows):
        """Queues all the windows, or none and returns False if the engine is closed."""
        cdef Window window
        for window in windows:
            window.queued.done = new_lock(True)
        if self.closed:
            return False
        PyThread_acquire_lock(self.queue_lock, WAIT_LOCK)
        for window in windows:
            Py_INCREF(window)  # until `wait`, whatever becomes of the caller
            if self.first:
                self.last.next = &window.queued
            else:
                self.first = &window.queued
            self.last = &window.queued
        self.unlock_queue_and_ring()
        return True

    def run_queue(self):
        """Leads the enqueued windows, in order, until the engine is closed and none is left."""
        cdef Queued* queued
        cdef bint closed
        with nogil:
            while True:
                PyThread_acquire_lock(self.queue_lock, WAIT_LOCK)
                queued, closed = self.first, self.closed
                if queued:
                    self.first = queued.next
                self.queue_idle = queued == NULL and not closed
                PyThread_release_lock(self.queue_lock)
                if queued:
                    queued.succeeded = run_window(&self.leader, &queued.work, NULL)
                    PyThread_release_lock(queued.done)
                elif closed:
                    break
                else:
                    PyThread_acquire_lock(self.queue_bell, WAIT_LOCK)
            stop(&self.leader.team)

    def close(self):
        PyThread_acquire_lock(self.queue_lock, WAIT_LOCK)
        self.closed = True
        self.unlock_queue_and_ring()

    def counts(self, bint reset=False):
        cdef Counts counts
        cdef bytearray tallies = bytearray(8 * self.leader.expert_count)
        cdef char* copy = tallies
        cdef size_t size = len(tallies)
        with nogil:
            PyThread_acquire_lock(self.leader.turn, WAIT_LOCK)
            counts = self.leader.counts
            if size:
                memcpy(copy, self.leader.expert_tokens, size)
            if reset:
                memset(&self.leader.counts, 0, sizeof(Counts))
                if size:
                    memset(self.leader.expert_tokens, 0, size)
            PyThread_release_lock(self.leader.turn)
        return {**<dict>counts, "expert_tokens": memoryview(tallies).cast("q").tolist()}
