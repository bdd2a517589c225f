"""The step that sorts a window's slots by expert, so that an expert's weights are read once."""
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy, memset

from moe_cpu.engine.batches cimport *
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport weights_of
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.kernels.interface cimport MAX_BATCH, ceil_div


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t)


cdef inline size_t expert_count(const ExpertSet* experts) noexcept nogil:
    return experts.matrices[<int>UP_PART].experts


cdef size_t most_slots(const Grouping* step, const Run* run) noexcept nogil:
    cdef size_t slots = 0
    cdef int index
    for index in range(step.set_count):
        slots += slot_count(run, &step.sets[index])
    return slots


cdef size_t most_batches(const Grouping* step, const Run* run) noexcept nogil:
    cdef size_t batches = most_slots(step, run) // MAX_BATCH
    cdef int index
    for index in range(step.set_count):
        batches += min(slot_count(run, &step.sets[index]), expert_count(&step.sets[index]))
    return batches


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    """The buffer is a Batches, then its slots, then its items."""
    cdef const Grouping* step = <Grouping*>operands
    cdef size_t experts, slots = most_slots(step, run), batches = most_batches(step, run)
    cdef int index
    for index in range(step.set_count):
        experts = expert_count(&step.sets[index])
        run.worker_floats = max(run.worker_floats, experts + 2 * <size_t>ceil_div(experts, 64))
    run.buffers[step.batches].data = <char*>take(
        scratch, sizeof(Batches) + (slots + 1) * sizeof(Slot) + batches * sizeof(Batch)
    )


cdef void add_batches(
    Batches* batches, const ExpertSet* experts, int expert, const Slot* slots, int tokens
) noexcept nogil:
    """Cuts an expert's slots into batches of nearly equal size."""
    cdef Batch* batch
    cdef int left, part
    for left in range(ceil_div(tokens, MAX_BATCH), 0, -1):
        batch = batches.items + batches.count
        batch.experts, batch.expert, batch.slots = experts, expert, slots
        batch.tokens = tokens // left
        for part in range(<int>PART_COUNT):
            batch.weights[part] = (
                weights_of(&experts.matrices[part], expert) if experts.matrices[part].data else NULL
            )
        batches.count += 1
        slots += batch.tokens
        tokens -= batch.tokens


cdef inline Slot slot_of(
    const Run* run, const ExpertSet* experts, int token, int rank
) noexcept nogil:
    if experts.weights == NO_BUFFER:
        return Slot(token, rank, 1)
    return Slot(token, rank, (<float*>row_of(run, experts.weights, token, 0))[rank])


cdef int group_routed(
    Run* run, Batches* batches, const ExpertSet* experts, Slot* slots, bint is_counted
) noexcept nogil:
    """Returns the slots used. A bitmap marks the chosen experts, so the others cost nothing."""
    cdef int words = ceil_div(expert_count(experts), 64)
    cdef uint64_t* chosen = <uint64_t*>worker_scratch(run, 0)
    cdef int* next_slot = <int*>(chosen + words)
    cdef const int32_t* ids
    cdef int token, rank, expert, word, count, used = 0
    memset(chosen, 0, sizeof(uint64_t) * words)
    for token in range(run.tokens):
        ids = <int32_t*>row_of(run, experts.ids, token, 0)
        for rank in range(run.top_k):
            expert = ids[rank]
            if expert == -1:
                continue
            if <size_t>expert >= expert_count(experts):
                run.status = BAD_EXPERT_ID
                return 0
            count = next_slot[expert] if chosen[expert // 64] >> expert % 64 & 1 else 0
            next_slot[expert] = count + 1
            chosen[expert // 64] |= (<uint64_t>1) << expert % 64
    for word in range(words):
        while chosen[word]:
            expert = 64 * word + lowest_bit(chosen[word])
            chosen[word] &= chosen[word] - 1
            count, next_slot[expert] = next_slot[expert], used
            add_batches(batches, experts, expert, slots + used, count)
            used += count
            if is_counted:
                run.expert_tokens[expert] += count
    for token in range(run.tokens):
        ids = <int32_t*>row_of(run, experts.ids, token, 0)
        for rank in range(run.top_k):
            if ids[rank] >= 0:
                slots[next_slot[ids[rank]]] = slot_of(run, experts, token, rank)
                next_slot[ids[rank]] += 1
    return used


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const Grouping* step = <Grouping*>operands
    cdef const ExpertSet* experts
    cdef Batches* batches = batches_in(run, step.batches)
    cdef size_t most = most_slots(step, run)
    cdef Slot* slots = <Slot*>(batches + 1)
    cdef int index, token
    cdef Batch* items = <Batch*>(slots + most + most % 2)  # aligned for pointers
    batches[0] = Batches(items, 0, slots, most, batches, True, NULL)
    for index in range(step.set_count):
        experts = &step.sets[index]
        if experts.ids != NO_BUFFER:
            slots += group_routed(
                run, batches, experts, slots, index == 0 and not experts.is_uncounted
            )
            continue
        add_batches(batches, experts, 0, slots, run.tokens)
        for token in range(run.tokens):
            slots[token] = slot_of(run, experts, token, 0)
        slots += run.tokens
    return Work(0, 1, 1)


cdef StepKind KIND = StepKind(GROUP_SLOTS, reserve, begin, NULL)


cdef const Grouping* add_group(Plan* plan, const ExpertSet* sets, int count) noexcept nogil:
    cdef Grouping step
    cdef uint64_t reads = 0
    cdef int index
    if not 0 < count <= MAX_EXPERT_SETS:
        plan.invalid = True
        return NULL
    step.batches, step.set_count = new_buffer(plan), count
    memcpy(step.sets, sets, count * sizeof(ExpertSet))
    for index in range(count):
        reads |= buffer_set(sets[index].ids) | buffer_set(sets[index].weights)
    plan.counted_experts = max(plan.counted_experts, <int>expert_count(sets))
    return <Grouping*>add_step(plan, &KIND, &step, sizeof(step), reads, buffer_set(step.batches))
