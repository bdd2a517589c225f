"""The step that gets a window's experts into RAM, while those that are there are computed.

A window's needs are each batch's gate and up, and then each batch's down. It acquires them in that
order, as far as there is room, and releases each after its wave. So the first need that is left can
always be met, however small the cache is and however many windows share it.
"""
from cpython.time cimport PyTime_PerfCounterRaw as now_ns
from libc.stdint cimport int64_t, uint8_t

from moe_cpu.engine.batches cimport *
from moe_cpu.engine.layer_stats cimport LayerCounts, LayerStats, stats_of_layer
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.products cimport row_bytes
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.engine.steps.group cimport most_batches
from moe_cpu.engine.streaming.cache cimport *
from moe_cpu.engine.streaming.forecast cimport *
from moe_cpu.engine.streaming.readers cimport *
from moe_cpu.engine.streaming.system cimport pthread_cond_broadcast
from moe_cpu.engine.streaming.views cimport Place, bytes_not_paged_in, locate, start_paging_in


cdef extern from * nogil:
    void __builtin_prefetch(const void*)

cdef enum:
    # A window holds this much of what it has had read: enough to keep a disk busy.
    MOST_HELD_BYTES = 128 << 20
    SHARE_HELD = 8  # and at most this part of the arena
    SEEMS_WARM = 48  # matrices of a mapped file that were in RAM at their first use, in a row
    WARM_SAMPLE = 16  # after which one in this many is looked up

cdef enum NeedState:
    UNMET
    ACQUIRED  # its entries are pinned, and resident or arriving
    IN_WAVE
    RELEASED

ctypedef struct Need:
    NeedState state
    Entry* entries[2]  # by part, from the first. NULL for weights that are read where they lie
    size_t offsets[2]  # of the batch's weights in them
    size_t missed_bytes

ctypedef struct Fetch:
    Cleanup cleanup
    Cache* cache
    Stack* stack  # the first that the window reads
    LayerStats* stats
    Choice choice
    int batch_count
    Need* needs
    int first_left  # the needs before it are released
    int first_unmet
    bint has_read_ahead
    size_t held_bytes
    size_t most_held_bytes
    Batches wave

ctypedef struct FetchStep:
    const Grouping* grouping
    int x
    int state  # a buffer: a Fetch, then its needs, its wave's batches and its choice's experts


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const FetchStep* step = <FetchStep*>operands
    cdef size_t for_each = 2 * sizeof(Need) + sizeof(Batch) + sizeof(int)
    run.buffers[step.state].data = <char*>take(
        scratch, sizeof(Fetch) + most_batches(step.grouping, run) * for_each
    )


cdef inline Need* need_of(const Fetch* fetch, int batch, int part) noexcept nogil:
    return fetch.needs + batch + (fetch.batch_count if part == DOWN_PART else 0)


cdef Entry* find_entry(
    Fetch* fetch, const Batch* batch, Part part, Place* place, size_t* offset
) noexcept nogil:
    """A matrix may be any view of an entry's rows."""
    cdef const uint8_t* weights = batch.weights[<int>part]
    cdef const Matrix* matrix = matrix_of(batch, part)
    if weights == NULL:
        return NULL
    locate(weights, place)
    if place.stack == NULL or (fetch.cache and place.cache != fetch.cache):
        return NULL
    cdef size_t size = place.stack.expert_bytes, expert = (weights - place.stack_address) // size
    offset[0] = weights - place.stack_address - expert * size
    if offset[0] + (matrix.rows - 1) * matrix.row_stride + row_bytes(matrix) > size:
        return NULL
    if fetch.cache == NULL:
        fetch.cache, fetch.stack = place.cache, place.stack
    __builtin_prefetch(place.stack.entries + expert)  # the weights have pushed it out of the cache
    return place.stack.entries + expert


cdef void find_needs(Fetch* fetch, const Batches* batches) noexcept nogil:
    cdef Place place
    cdef Need* need
    cdef int index, part
    place.stack = NULL
    for part in range(<int>PART_COUNT):
        for index in range(batches.count):
            need = need_of(fetch, index, part)
            need.state, need.missed_bytes = UNMET, 0
            if part == DOWN_PART:
                need.entries[1] = NULL
            need.entries[part % 2] = find_entry(
                fetch, batches.items + index, <Part>part, &place, &need.offsets[part % 2]
            )


cdef void note_choice(Fetch* fetch, const Batches* batches) noexcept nogil:
    """By the ids that the experts have in the file, which a slice of a tensor does not keep."""
    cdef Choice* choice = &fetch.choice
    cdef const Entry* entry
    cdef int index, expert
    for index in range(batches.count):
        entry = fetch.needs[index].entries[<int>UP_PART]
        if entry == NULL or entry.stack.layer != fetch.stack.layer:
            continue
        expert = entry.stack.first_expert + (entry - entry.stack.entries)
        fetch.stats.expert_tokens[expert] += batches.items[index].tokens
        if choice.count == 0 or choice.experts[choice.count - 1] != expert:
            choice.experts[choice.count] = expert
            choice.count += 1


cdef inline Entry* counted_entry(const Fetch* fetch, int index, int slot) noexcept nogil:
    """NULL for a repeat: in an expert's next batch, or in a tensor that fuses gate and up."""
    cdef const Need* need = fetch.needs + index
    if slot and need.entries[1] == need.entries[0]:
        return NULL
    return NULL if index and need.entries[slot] == (need - 1).entries[slot] else need.entries[slot]


cdef size_t page_in_if_absent(
    Cache* cache, const uint8_t* start, size_t size, bint is_whole
) noexcept nogil:
    """Returns the absent bytes. Asking is a system call, so a file that seems warm is sampled."""
    cdef size_t missing = 0
    cache.found_in_a_row += 1
    if cache.found_in_a_row > SEEMS_WARM and cache.found_in_a_row % WARM_SAMPLE:
        return 0
    unlock_caches()
    if bytes_not_paged_in(start + size // 2, 1):
        missing = bytes_not_paged_in(start, size)
        if not is_whole:
            start_paging_in(start, size)
    lock_caches()
    if missing:
        cache.found_in_a_row = 0
    return missing


cdef void page_in_new_experts(Fetch* fetch, const Batches* batches) noexcept nogil:
    """For a model that is only mapped. An entry is taken to stay in RAM after its first use.

    The system's own reading ahead is quicker for a whole layer, but reads twice too much of a part.
    """
    cdef LayerCounts* counts = &fetch.stats.counts
    cdef bint is_whole = 16 * fetch.choice.count >= 15 * fetch.stack.layer.experts
    cdef const uint8_t* start
    cdef Entry* entry
    cdef size_t missing
    cdef int index, slot, part
    for index in range(2 * batches.count):
        for slot in range(2):
            entry, missing = counted_entry(fetch, index, slot), 0
            if entry == NULL:
                continue
            if entry.state == ABSENT:
                entry.state = RESIDENT
                part = slot if index < batches.count else <int>DOWN_PART
                start = batches.items[index % batches.count].weights[part]
                start -= fetch.needs[index].offsets[slot]
                missing = page_in_if_absent(fetch.cache, start, entry.stack.expert_bytes, is_whole)
            counts.hits += missing == 0
            counts.misses += missing > 0
            counts.bytes_read += missing


cdef void count_uses(Fetch* fetch, const Batches* batches) noexcept nogil:
    cdef Entry* entry
    cdef int index, slot
    for index in range(2 * batches.count):
        for slot in range(2):
            entry = fetch.needs[index].entries[slot]
            if entry and not (slot and entry == fetch.needs[index].entries[0]):
                count_use(
                    fetch.cache, entry, batches.items[index % batches.count].tokens, &fetch.choice
                )


cdef bint acquire(Fetch* fetch, int index) noexcept nogil:
    """All of a need's entries or none, or two windows could each wait for the other's room."""
    cdef Need* need = fetch.needs + index
    cdef LayerCounts* counts = &fetch.stats.counts
    cdef bint[2] was_absent
    cdef Entry* entry
    cdef int slot
    for slot in range(2):
        entry = need.entries[slot]
        was_absent[slot] = entry != NULL and entry.state == ABSENT
        if entry and not request(fetch.cache, entry):
            if slot and need.entries[0]:
                need.entries[0].pins -= 1
            return False
        if entry:
            entry.pins += 1
    for slot in range(2):
        entry = counted_entry(fetch, index, slot)
        if entry and entry.is_unused:
            entry.is_unused = False
            counts.misses += 1
            counts.read_ahead += not was_absent[slot]
            need.missed_bytes += entry.stack.expert_bytes
        elif entry:
            counts.hits += 1
    need.state = ACQUIRED
    fetch.held_bytes += need.missed_bytes
    return True


cdef void acquire_more(Fetch* fetch) noexcept nogil:
    while (
        fetch.first_unmet < 2 * fetch.batch_count and fetch.held_bytes < fetch.most_held_bytes
        and acquire(fetch, fetch.first_unmet)
    ):
        fetch.first_unmet += 1
    wake_reader(fetch.cache)


cdef void release_needs(Fetch* fetch, NeedState state) noexcept nogil:
    cdef Need* need
    cdef int index, slot
    for index in range(fetch.first_left, fetch.first_unmet):
        need = fetch.needs + index
        if need.state != state:
            continue
        for slot in range(2):
            if need.entries[slot]:
                need.entries[slot].pins -= 1
                need.entries[slot].expected_turn = 0
        need.state = RELEASED
        fetch.held_bytes -= need.missed_bytes
    while fetch.first_left < fetch.first_unmet and fetch.needs[fetch.first_left].state == RELEASED:
        fetch.first_left += 1
    pthread_cond_broadcast(&fetch.cache.has_changed)


cdef void end_fetch(Cleanup* cleanup) noexcept nogil:
    """A window that has failed or was cancelled still has pins. Its reads go on without it."""
    cdef Fetch* fetch = <Fetch*>cleanup
    lock_caches()
    release_needs(fetch, IN_WAVE)
    release_needs(fetch, ACQUIRED)
    fetch.stats.counts.bytes_read += fetch.stack.layer.unreported_bytes
    fetch.stack.layer.unreported_bytes = 0
    unlock_caches()


cdef bint has_arrived(Run* run, const Need* need) noexcept nogil:
    cdef int slot
    for slot in range(2):
        if need.entries[slot] and need.entries[slot].state != RESIDENT:
            if need.entries[slot].state == ABSENT:
                run.status = READ_FAILED
            return False
    return True


cdef void fill_wave(
    Run* run, Fetch* fetch, const Batches* batches, int first_need, bint in_order
) noexcept nogil:
    """A wave takes at most half of what may be held, so that the disk has work meanwhile."""
    cdef int index, slot, first_part = <int>(DOWN_PART if first_need else GATE_PART)
    cdef size_t missed_bytes = 0
    cdef Batch* batch
    cdef Need* need
    for index in range(fetch.first_left, min(fetch.first_unmet, first_need + batches.count)):
        need = fetch.needs + index
        if need.state != ACQUIRED:
            continue
        if not has_arrived(run, need):
            if in_order:
                return
            continue
        need.state, batch = IN_WAVE, fetch.wave.items + fetch.wave.count
        batch[0] = batches.items[index - first_need]
        for slot in range(2):
            if need.entries[slot]:
                batch.weights[first_part + slot] = (
                    need.entries[slot].extent.data + padding_before(need.entries[slot])
                    + need.offsets[slot]
                )
        fetch.wave.count += 1
        missed_bytes += need.missed_bytes
        if 2 * missed_bytes >= fetch.most_held_bytes:
            return


cdef Batches* next_wave(Run* run, Batches* batches, Part part, bint in_order) noexcept nogil:
    cdef Fetch* fetch = <Fetch*>batches.fetch
    if fetch == NULL:
        return batches
    cdef int first_need = batches.count if part == DOWN_PART else 0
    cdef int64_t start
    lock_caches()
    release_needs(fetch, IN_WAVE)
    fetch.wave.count, fetch.wave.is_first = 0, fetch.first_left == first_need
    while fetch.first_left < first_need + batches.count:
        acquire_more(fetch)
        if fetch.first_unmet == 2 * batches.count and not fetch.has_read_ahead:
            fetch.has_read_ahead = True
            read_ahead(fetch.cache, fetch.stack.layer, &fetch.choice)
        fill_wave(run, fetch, batches, first_need, in_order)
        if fetch.wave.count or run.status != SUCCEEDED:
            run.repeats_step = True
            break
        start = now_ns()
        wait_for_change(fetch.cache)
        fetch.stats.counts.nanoseconds_waited += now_ns() - start
    unlock_caches()
    return batches.wave


cdef void begin_streaming(
    const FetchStep* step, Run* run, Fetch* fetch, Batches* batches
) noexcept nogil:
    if not start_readers(fetch.cache):
        run.status = NO_MEMORY
        return
    fetch.first_left = fetch.first_unmet = fetch.held_bytes = fetch.has_read_ahead = 0
    fetch.most_held_bytes = min(fetch.cache.arena.capacity // SHARE_HELD, <size_t>MOST_HELD_BYTES)
    fetch.cleanup = Cleanup(end_fetch, run.cleanups)
    run.cleanups, batches.fetch, batches.wave = &fetch.cleanup, fetch, &fetch.wave
    begin_window(fetch.cache, fetch.stack, &fetch.choice)
    count_uses(fetch, batches)
    acquire_more(fetch)
    if step.x != NO_BUFFER:  # here, since a later step may write over x
        guess_next_layer(
            fetch.cache, &fetch.choice, &run.buffers[step.x],
            step.grouping.sets[0].matrices[<int>UP_PART].width,
        )


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const FetchStep* step = <FetchStep*>operands
    cdef Batches* batches = batches_in(run, step.grouping.batches)
    cdef Fetch* fetch = <Fetch*>run.buffers[step.state].data
    fetch.cache, fetch.batch_count, fetch.needs = NULL, batches.count, <Need*>(fetch + 1)
    fetch.wave.items = <Batch*>(fetch.needs + 2 * batches.count)
    fetch.choice = Choice(run.tokens, 0, <int*>(fetch.wave.items + batches.count), False)
    lock_caches()
    find_needs(fetch, batches)
    if fetch.cache:
        fetch.stats = stats_of_layer(
            run.stats_by_layer, fetch.stack.layer.index, fetch.stack.layer.experts
        )
        if fetch.stats == NULL:
            run.status = NO_MEMORY
        else:
            note_choice(fetch, batches)
            if fetch.cache.arena.memory:
                begin_streaming(step, run, fetch, batches)
            else:
                page_in_new_experts(fetch, batches)
    unlock_caches()
    return Work(0, 1, 1)


cdef StepKind KIND = StepKind(FETCH, reserve, begin, NULL)


cdef void add_fetch(Plan* plan, const Grouping* grouping, int x) noexcept nogil:
    cdef FetchStep step = FetchStep(grouping, x, new_buffer(plan))
    if grouping:
        add_step(plan, &KIND, &step, sizeof(step), buffer_set(x), buffer_set(grouping.batches))
