"""The step that runs the first half of the experts: gate, up, the activation, and quantising it.

A rotation before the down projection needs whole rows, which no one thread has. There the
activations are kept as floats, and a second step rotates and quantises them.
"""
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from moe_cpu.engine.batches cimport *
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport *
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.engine.steps.fetch cimport next_wave
from moe_cpu.weights.hadamard cimport rotate

cdef enum:
    ROTATION_COST = 64  # of a value

ctypedef struct GateUp:
    const Grouping* grouping
    int activations


cdef inline int rotated_width(const ExpertSet* experts) noexcept nogil:
    """The floats that a slot keeps for the second step, or 0 if it needs none."""
    cdef const Matrix* down = &experts.matrices[<int>DOWN_PART]
    return down.width if down.rotation_block else 0


cdef inline size_t slot_words(const ExpertSet* experts) noexcept nogil:
    return activation_words(experts) + rotated_width(experts)


cdef inline float* kept_floats(const Batch* batch, size_t slot) noexcept nogil:
    """They follow the batch's quantised activations."""
    cdef uint32_t* first = batch.activations + batch.tokens * activation_words(batch.experts)
    return <float*>first + slot * rotated_width(batch.experts)


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const GateUp* step = <GateUp*>operands
    cdef const ExpertSet* sets = &step.grouping.sets[0]
    cdef size_t words = 0
    cdef int index
    for index in range(step.grouping.set_count):
        words += slot_count(run, sets + index) * slot_words(sets + index)
    run.buffers[step.activations].data = <char*>take(scratch, 4 * words)
    run.worker_floats = max(run.worker_floats, 2 * <size_t>PASS_FLOATS)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const GateUp* step = <GateUp*>operands
    cdef Batches* batches = batches_in(run, step.grouping.batches)
    cdef uint32_t* activations = <uint32_t*>run.buffers[step.activations].data
    cdef int index
    for index in range(batches.count):
        batches.items[index].activations = activations
        activations += batches.items[index].tokens * slot_words(batches.items[index].experts)
    return share_rows(run, next_wave(run, batches, UP_PART, False), UP_PART)


cdef void project_slots(
    const Run* run, const Claim* claim, Part part, float* out, const uint8_t* upcoming
) noexcept nogil:
    cdef const Batch* batch = claim.batch
    cdef const uint32_t* x[MAX_BATCH]
    cdef int t
    for t in range(batch.tokens):
        x[t] = <uint32_t*>row_of(run, batch.experts.inputs[<int>part], batch.slots[t].token, 0)
    multiply_rows(
        run, batch_rows(batch, part, claim.row, claim.count), x, batch.tokens,
        out, claim.count, Ahead(upcoming, NULL, 0),
    )
    if batch.experts.weights_input:  # such experts have no bias here, so the order is free
        for t in range(batch.tokens):
            run.kernels.scale_and_shift(
                out + t * claim.count, claim.count, batch.slots[t].weight, NULL
            )


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const GateUp* step = <GateUp*>operands
    cdef Claim claim = claim_rows(wave_in(run, step.grouping.batches), UP_PART, begin, end)
    cdef const Batch* batch
    cdef const Matrix* down
    cdef float* up = worker_scratch(run, worker)
    cdef float* gate
    cdef int t
    while next_rows(&claim):
        batch = claim.batch
        gate = up + PASS_FLOATS if batch.weights[<int>GATE_PART] else NULL
        if gate:
            project_slots(run, &claim, GATE_PART, gate, row_address(batch, UP_PART, claim.row))
        project_slots(run, &claim, UP_PART, up, claim.upcoming)
        run.kernels.activate(batch.experts.activation, gate, up, batch.tokens * claim.count)
        down = matrix_of(batch, DOWN_PART)
        if down.rotation_block:
            for t in range(batch.tokens):
                memcpy(kept_floats(batch, t) + claim.row, up + t * claim.count, 4 * claim.count)
            continue
        run.kernels.prepare(
            &down.format, up, batch.tokens, claim.count,
            batch.activations + prepared_words(down, claim.row), activation_words(batch.experts),
        )


cdef Work begin_rotation(const void* operands, Run* run) noexcept nogil:
    """An item is a batch."""
    cdef const Batches* batches = batches_in(run, (<GateUp*>operands).grouping.batches)
    cdef int64_t values = 0
    cdef int index
    for index in range(batches.count):
        values += <int64_t>batches.items[index].tokens * rotated_width(batches.items[index].experts)
    return Work(batches.count, 1 + ROTATION_COST * values // max(1, batches.count), MICROSECOND)


cdef void compute_rotation(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Batches* batches = batches_in(run, (<GateUp*>operands).grouping.batches)
    cdef const Batch* batch
    cdef const Matrix* down
    cdef float* values
    cdef int64_t index
    cdef int t
    for index in range(begin, end):
        batch = batches.items + index
        down = matrix_of(batch, DOWN_PART)
        if not down.rotation_block:
            continue
        for t in range(batch.tokens):
            values = kept_floats(batch, t)
            rotate(values, down.rotation_signs, values, down.width, down.rotation_block)
        run.kernels.prepare(
            &down.format, kept_floats(batch, 0), batch.tokens, down.width,
            batch.activations, activation_words(batch.experts),
        )


cdef StepKind KIND = StepKind(GATE_UP, reserve, begin, compute)
cdef StepKind ROTATION_KIND = StepKind(PREPARE, NULL, begin_rotation, compute_rotation)


cdef void add_gate_up(Plan* plan, const Grouping* grouping) noexcept nogil:
    cdef GateUp step = GateUp(grouping, new_buffer(plan))
    cdef uint64_t reads = 0
    cdef bint rotates = False
    cdef int index
    if grouping == NULL:
        return
    for index in range(grouping.set_count):
        reads |= buffer_set(grouping.sets[index].inputs[0])
        reads |= buffer_set(grouping.sets[index].inputs[1])
        rotates |= rotated_width(&grouping.sets[index]) > 0
    add_step(plan, &KIND, &step, sizeof(step), reads, buffer_set(grouping.batches))
    if rotates:
        add_step(plan, &ROTATION_KIND, &step, sizeof(step), 0, buffer_set(grouping.batches))
