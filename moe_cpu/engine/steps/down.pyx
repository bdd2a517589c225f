"""The steps that run the second half of the experts: the down projection, and the weighted sum.

In a short window, `down` keeps each slot's output, so that a thread reads long runs of one expert,
and `sum` adds them. A long window has no room for that. There the thread that owns some columns of
the output multiplies and adds every expert itself. The additions are the same either way.
A norm on each slot's output needs all of its columns, so then every window counts as short.
"""
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from moe_cpu.engine.batches cimport *
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport *
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.engine.steps.fetch cimport next_wave
from moe_cpu.engine.steps.gate_up cimport activation_words
from moe_cpu.engine.steps.normalize cimport normalize

cdef enum:
    ROOM_PER_THREAD = 2 << 20  # bytes, for the outputs of slots
    MOST_THREADS_COUNTED = 64
    VALUE_COST = 32

ctypedef struct Down:
    const Grouping* grouping
    int hidden  # columns of the output
    int slot_outputs  # a buffer, whose data is NULL in a long window
    int out
    bint out_is_scratch
    bint normalizes


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Down* step = <Down*>operands
    cdef size_t size = sizeof(float) * step.hidden, slots = 0
    cdef size_t room = min(run.threads, <int>MOST_THREADS_COUNTED) * ROOM_PER_THREAD
    cdef int index
    for index in range(step.grouping.set_count):
        slots += slot_count(run, &step.grouping.sets[index])
    run.buffers[step.slot_outputs] = Buffer(NULL, size, 0)
    if slots * size <= room or step.normalizes:
        run.buffers[step.slot_outputs].data = <char*>take(scratch, slots * size)
    if step.out_is_scratch:
        run.buffers[step.out] = Buffer(<char*>take(scratch, run.tokens * size), size, 0)
    run.worker_floats = max(run.worker_floats, 2 * <size_t>PASS_FLOATS)


cdef inline bint is_short(const Down* step, const Run* run) noexcept nogil:
    return run.buffers[step.slot_outputs].data != NULL


cdef inline float* outputs_of(const Down* step, const Run* run, const Batch* batch) noexcept nogil:
    cdef const Batches* batches = batches_in(run, step.grouping.batches)
    return <float*>row_of(run, step.slot_outputs, batch.slots - batches.slots, 0)


cdef void project_activations(
    const Run* run, const Batch* batch, int row, int count,
    float* out, size_t out_stride, Ahead ahead,
) noexcept nogil:
    cdef const uint32_t* x[MAX_BATCH]
    cdef size_t stride = activation_words(batch.experts)
    cdef int t
    for t in range(batch.tokens):
        x[t] = batch.activations + t * stride
    multiply_rows(
        run, batch_rows(batch, DOWN_PART, row, count), x, batch.tokens, out, out_stride, ahead
    )


cdef inline float* output_of(const Down* step, const Run* run, int token) noexcept nogil:
    return <float*>row_of(run, step.out, token, 0)


cdef void add_slots(
    const Down* step, const Run* run, const Batch* batch, int column, int count,
    const float* values, size_t stride,
) noexcept nogil:
    cdef int t
    for t in range(batch.tokens):
        run.kernels.accumulate(
            output_of(step, run, batch.slots[t].token) + column, values + t * stride, count,
            1 if batch.experts.weights_input else batch.slots[t].weight,
        )


cdef void clear_columns(const Down* step, const Run* run, int column, int count) noexcept nogil:
    cdef int token
    for token in range(run.tokens):
        memset(output_of(step, run, token) + column, 0, sizeof(float) * count)


cdef Ahead after_batch(
    const Down* step, const Run* run, const Batch* batch, int column, int count, Region* regions
) noexcept nogil:
    """What to prefetch: the output that a batch is added to, and what the next batch reads."""
    cdef const Batches* batches = wave_in(run, step.grouping.batches)
    cdef const Batch* following = batch + 1
    cdef int t
    for t in range(batch.tokens):
        regions[t] = Region(output_of(step, run, batch.slots[t].token) + column, 4 * count)
    if following == batches.items + batches.count:
        return Ahead(NULL, regions, batch.tokens)
    regions[batch.tokens] = Region(
        following.activations, 4 * following.tokens * activation_words(following.experts)
    )
    return Ahead(row_address(following, DOWN_PART, column), regions, batch.tokens + 1)


cdef void project_and_add_columns(
    const Down* step, const Run* run, int column, int end_column, float* scratch
) noexcept nogil:
    cdef const Batches* batches = wave_in(run, step.grouping.batches)
    cdef const Batch* batch
    cdef Region regions[MAX_BATCH + 1]
    cdef Ahead ahead
    cdef int index, count
    while column < end_column:
        count = min(end_column - column, 2 * rows_per_pass(MAX_BATCH))
        if batches.is_first:
            clear_columns(step, run, column, count)
        for index in range(batches.count):
            batch = batches.items + index
            ahead = after_batch(step, run, batch, column, count, regions)
            project_activations(run, batch, column, count, scratch, count, ahead)
            add_slots(step, run, batch, column, count, scratch, count)
        column += count


cdef Work begin_down(const void* operands, Run* run) noexcept nogil:
    cdef const Down* step = <Down*>operands
    cdef Batches* batches = batches_in(run, step.grouping.batches)
    cdef Batches* wave = next_wave(run, batches, DOWN_PART, not is_short(step, run))
    cdef Work rows = share_rows(run, wave, DOWN_PART)
    if is_short(step, run) or not (wave.count or wave.is_first):
        return rows
    # Every claim reads all the activations, so claims are few.
    return Work(ceil_div(step.hidden, ROW_BLOCK), 1, step.hidden // (4 * ROW_BLOCK * run.threads))


cdef void compute_down(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Down* step = <Down*>operands
    if not is_short(step, run):
        project_and_add_columns(
            step, run, begin * ROW_BLOCK, min(end * ROW_BLOCK, step.hidden),
            worker_scratch(run, worker),
        )
        return
    cdef Claim claim = claim_rows(wave_in(run, step.grouping.batches), DOWN_PART, begin, end)
    while next_rows(&claim):
        project_activations(
            run, claim.batch, claim.row, claim.count,
            outputs_of(step, run, claim.batch) + claim.row, step.hidden,
            Ahead(claim.upcoming, NULL, 0),
        )


cdef Work begin_norms(const void* operands, Run* run) noexcept nogil:
    """An item is a batch."""
    cdef const Down* step = <Down*>operands
    cdef const Batches* batches = batches_in(run, step.grouping.batches)
    cdef int64_t slots = batches.most_slots // max(1, batches.count)
    return Work(batches.count, VALUE_COST * slots * step.hidden, MICROSECOND)


cdef void compute_norms(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Down* step = <Down*>operands
    cdef const Batch* batch
    cdef float* values
    cdef int64_t index, t
    for index in range(begin, end):
        batch = batches_in(run, step.grouping.batches).items + index
        for t in range(batch.tokens if batch.experts.output_norm.epsilon else 0):
            values = outputs_of(step, run, batch) + t * step.hidden
            normalize(&batch.experts.output_norm, values, values, step.hidden)


cdef Work begin_sum(const void* operands, Run* run) noexcept nogil:
    """Each thread gets one long stretch of every slot."""
    cdef const Down* step = <Down*>operands
    cdef int64_t blocks = ceil_div(step.hidden, ROW_BLOCK) if is_short(step, run) else 0
    cdef int64_t units = VALUE_COST * ROW_BLOCK * (
        batches_in(run, step.grouping.batches).most_slots + 1
    )
    return Work(blocks, units, max(<int64_t>MICROSECOND, units * ceil_div(blocks, run.threads)))


cdef void compute_sum(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Down* step = <Down*>operands
    cdef const Batches* batches = batches_in(run, step.grouping.batches)
    cdef const Batch* batch
    cdef int index, column = begin * ROW_BLOCK, count = min(end * ROW_BLOCK, step.hidden) - column
    clear_columns(step, run, column, count)
    for index in range(batches.count):
        batch = batches.items + index
        add_slots(
            step, run, batch, column, count, outputs_of(step, run, batch) + column, step.hidden
        )


cdef StepKind DOWN_KIND = StepKind(DOWN, reserve, begin_down, compute_down)
cdef StepKind NORMS_KIND = StepKind(NORMALIZE, NULL, begin_norms, compute_norms)
cdef StepKind SUM_KIND = StepKind(SUM, NULL, begin_sum, compute_sum)


cdef void add_down_and_sum(Plan* plan, const Grouping* grouping, int out) noexcept nogil:
    if grouping == NULL:
        return
    cdef Down step = Down(
        grouping, grouping.sets[0].matrices[<int>DOWN_PART].rows,
        new_buffer(plan), out, out >= plan.argument_count, False,
    )
    cdef int index
    for index in range(grouping.set_count):
        step.normalizes |= grouping.sets[index].output_norm.epsilon > 0
    cdef uint64_t writes = buffer_set(grouping.batches) | buffer_set(out)
    add_step(plan, &DOWN_KIND, &step, sizeof(step), 0, writes)
    if step.normalizes:
        add_step(plan, &NORMS_KIND, &step, sizeof(step), 0, writes)
    add_step(plan, &SUM_KIND, &step, sizeof(step), 0, writes)
