"""A host written in Cython, which drives the engine through its .pxd files."""
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from moe_cpu.engine.interface cimport *
from moe_cpu.kernels.tables cimport find_format, kernel_table

STATUS_NAMES = ("succeeded", "invalid plan", "no memory", "bad expert id", "cancelled")


cdef Work cancel_window(const void* operands, Run* run) noexcept nogil:
    shared_store(&(<Window**>operands)[0].cancelled, 1)
    return Work(0, 1, 1)


cdef StepKind CANCEL = StepKind(READ, NULL, cancel_window, NULL)


cdef class Host:
    """Runs a router and its experts on threads that it lends to the engine."""
    cdef Engine* engine
    cdef Team* team
    cdef Matrix router
    cdef ExpertSet experts
    cdef Plan plan
    cdef Window window
    cdef LentWindow lent

    def __cinit__(self, isa, router, gate, up, down):
        self.engine, self.team = new_engine(kernel_table(isa), 2, False), new_lent_team()
        self.bind(&self.router, router)
        self.bind(&self.experts.matrices[<int>GATE_PART], gate)
        self.bind(&self.experts.matrices[<int>UP_PART], up)
        self.bind(&self.experts.matrices[<int>DOWN_PART], down)

    def __dealloc__(self):
        free_engine(self.engine)
        free_team(self.team)

    cdef bind(self, Matrix* matrix, tensor):
        cdef const uint8_t[:, :, :] data = tensor.matrices()
        memset(matrix, 0, sizeof(Matrix))
        find_format(self.engine.kernels, tensor.type, &matrix.format)
        matrix.data, matrix.width = &data[0, 0, 0], tensor.shape[-1]
        matrix.experts, matrix.rows = data.shape[0], data.shape[1]
        matrix.expert_stride, matrix.row_stride = data.strides[0], data.strides[1]

    def begin(self, float[:, :] x, float[:, :] out, int top_k, int repeats=1, bint cancels=False):
        cdef Selection how = Selection(self.router.rows, top_k, SOFTMAX, 0, NULL, 1, 1, 1, 0, 1)
        cdef Plan* plan = &self.plan
        cdef Window* window = &self.window
        cdef int logits
        with nogil:
            begin_plan(plan, 2)
            logits = new_buffer(plan)
            self.experts.ids, self.experts.weights = new_buffer(plan), new_buffer(plan)
            for _ in range(repeats):
                add_project(plan, 0, 1, &self.router, logits)
            add_route(plan, logits, &how, self.experts.ids, self.experts.weights)
            if cancels:
                add_step(plan, &CANCEL, &window, sizeof(window), 0, 0)
            add_experts(plan, 0, &self.experts, 1, 1)
            window.plan, window.tokens, window.top_k, window.cancelled = plan, x.shape[0], top_k, 0
            window.arguments[0] = Buffer(<char*>&x[0, 0], x.strides[0], 0)
            window.arguments[1] = Buffer(<char*>&out[0, 0], out.strides[0], 0)
            begin_loan(&self.lent, self.engine, window, self.team)

    def join(self, int thread, int threads):
        with nogil:
            join_loan(&self.lent.loan, thread, threads)
        return STATUS_NAMES[<int>self.lent.status]


ctypedef struct Tally:
    int64_t* workers  # who ran each unit, plus one
    int64_t units
    int64_t done
    int64_t slow_worker_has_begun


cdef void mark_units(void* context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """Worker 1 stalls in its first claim until the others have done all the rest."""
    cdef Tally* tally = <Tally*>context
    cdef int64_t unit
    for unit in range(begin, end):
        shared_add(tally.workers + unit, worker + 1)
    shared_add(&tally.done, end - begin)
    if worker == 1:
        shared_store(&tally.slow_worker_has_begun, 1)
    while shared_load(&tally.done) < tally.units if worker == 1 else not shared_load(
        &tally.slow_worker_has_begun
    ):
        yield_core()


cdef class StalledLoop:
    cdef Tally tally
    cdef Loan loan

    def __cinit__(self, int64_t[::1] workers):
        self.tally = Tally(&workers[0], workers.shape[0], 0, 0)
        self.loan = Loan(new_lent_team(), lead_loop, <void*>self, 0)

    def __dealloc__(self):
        free_team(self.loan.team)

    def join(self, int thread, int threads):
        with nogil:
            join_loan(&self.loan, thread, threads)


cdef void lead_loop(void* context) noexcept nogil:
    cdef Tally* tally = &(<StalledLoop>context).tally
    parallel_for((<StalledLoop>context).loan.team, mark_units, tally, tally.units, 1)
