"""The step that multiplies each slot by one matrix of its expert, and adds nothing up."""
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset

from moe_cpu.engine.batches cimport *
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport *
from moe_cpu.engine.scratch cimport Scratch
from moe_cpu.engine.steps.fetch cimport add_fetch, next_wave
from moe_cpu.engine.steps.group cimport Grouping, add_group
from moe_cpu.engine.steps.prepare cimport add_prepare

ctypedef struct ProjectByExpert:
    int batches
    int x  # prepared
    int rows
    int out


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    run.worker_floats = max(run.worker_floats, <size_t>PASS_FLOATS)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef Batches* batches = batches_in(run, (<ProjectByExpert*>operands).batches)
    return share_rows(run, next_wave(run, batches, UP_PART, False), UP_PART)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const ProjectByExpert* step = <ProjectByExpert*>operands
    cdef Claim claim = claim_rows(wave_in(run, step.batches), UP_PART, begin, end)
    cdef float* products = worker_scratch(run, worker)
    cdef const uint32_t* x[MAX_BATCH]
    cdef const Slot* slots
    cdef int t
    while next_rows(&claim):
        slots = claim.batch.slots
        for t in range(claim.batch.tokens):
            x[t] = <uint32_t*>row_of(run, step.x, slots[t].token, slots[t].rank % step.rows)
        multiply_rows(
            run, batch_rows(claim.batch, UP_PART, claim.row, claim.count), x, claim.batch.tokens,
            products, claim.count, Ahead(claim.upcoming, NULL, 0),
        )
        for t in range(claim.batch.tokens):
            memcpy(
                <float*>row_of(run, step.out, slots[t].token, slots[t].rank) + claim.row,
                products + t * claim.count,
                sizeof(float) * claim.count,
            )


cdef StepKind KIND = StepKind(PROJECT, reserve, begin, compute)


cdef void add_project_by_expert(
    Plan* plan, int x, int rows, const Matrix* matrix, int ids, int out
) noexcept nogil:
    cdef int prepared = add_prepare(plan, x, rows, matrix)
    cdef ExpertSet experts
    memset(&experts, 0, sizeof(experts))
    experts.matrices[<int>UP_PART] = matrix[0]
    experts.ids, experts.weights = ids, NO_BUFFER
    cdef const Grouping* grouping = add_group(plan, &experts, 1)
    if grouping == NULL:
        return
    add_fetch(plan, grouping, x if rows == 1 else NO_BUFFER)
    cdef ProjectByExpert step = ProjectByExpert(grouping.batches, prepared, rows, out)
    add_step(
        plan, &KIND, &step, sizeof(step),
        buffer_set(prepared), buffer_set(grouping.batches) | buffer_set(out),
    )
