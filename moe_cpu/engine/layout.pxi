# A window's state, and how it is laid out in the pool's scratch memory.
cdef enum:
    PIECE = GROUP  # rows in the smallest task: a group of hidden activations has one owner
    SEAT_FLOATS = 1 << 14  # for each of gate and up
    MAX_INPUTS = 6
    PARTIAL_BYTES_PER_THREAD = 2 << 20
    MOST_PARTIAL_SHARES = 64

# The window's tokens, prepared for one family of formats.
ctypedef struct Input:
    const Format* format
    uint32_t* data
    size_t stride

# Up to MAX_BATCH slots of one expert. A slot is one token's use of one expert.
ctypedef struct Batch:
    const Bank* bank
    int expert
    int first_slot
    int tokens
    uint32_t* hidden  # what the down projection reads
    int64_t first_unit  # in the stage that is running
    int64_t piece_units

ctypedef struct Work:
    const Kernels* kernels
    const Operands* operands
    int guard
    bint linear
    int tokens
    int width
    int top_k
    const float* x
    int64_t* ids
    float* weights
    float* out  # NULL when only routing is wanted

    Input inputs[MAX_INPUTS]
    int input_count
    float* projected
    float* shared_weights
    int* expert_slots
    int* slot_token
    float* slot_weight
    Batch* batches  # by expert, the shared one last: the order in which outputs are added
    int batch_count
    uint32_t* hidden
    # With `partials`, tasks take long runs of one expert's down rows and a later stage adds them.
    # Without, the owner of some output columns multiplies those rows of every expert.
    float* partials
    float* seats
    size_t seat_floats

ctypedef struct Arena:
    char* start  # NULL while only measuring
    size_t used


cdef inline size_t prepared_words(const Matrix* matrix, int width) noexcept nogil:
    return ceil_div(width, matrix.format.coding.span) * matrix.format.prepared_span


cdef inline size_t hidden_stride(const Bank* bank) noexcept nogil:
    return prepared_words(&bank.down, bank.down.width) if bank.down.data else 0


cdef const Input* input_for(const Work* work, const Matrix* matrix) noexcept nogil:
    cdef const Coding* wanted = &matrix.format.coding
    cdef const Coding* found
    cdef int i
    for i in range(work.input_count):
        found = &work.inputs[i].format.coding
        if (
            found.span == wanted.span and found.zero == wanted.zero
            and found.largest == wanted.largest and found.order == wanted.order
        ):
            return &work.inputs[i]
    return NULL


cdef void* take(Arena* arena, size_t size) noexcept nogil:
    cdef size_t offset = arena.used
    arena.used += ceil_div(size, 64) * 64
    return arena.start + offset if arena.start else NULL


cdef void add_input(Work* work, Arena* arena, const Matrix* matrix) noexcept nogil:
    if matrix.data == NULL or input_for(work, matrix):
        return
    cdef size_t stride = prepared_words(matrix, matrix.width)
    work.inputs[work.input_count] = Input(
        &matrix.format, <uint32_t*>take(arena, 4 * stride * work.tokens), stride
    )
    work.input_count += 1


cdef size_t lay_out(Work* work, const Team* team, char* start) noexcept nogil:
    """Points the work's buffers into `start`, and returns the bytes that they need."""
    cdef const Operands* operands = work.operands
    cdef Arena arena = Arena(start, 0)
    cdef size_t tokens = work.tokens, routed = tokens * work.top_k
    cdef size_t slots = routed + (tokens if operands.shared.down.data else 0)
    cdef size_t experts = operands.routed.down.experts, partial_bytes = 4 * slots * work.width
    cdef size_t logits = operands.projection.rows if operands.selection.top_k else 0
    work.seat_floats = max(<size_t>2 * SEAT_FLOATS, 3 * logits)
    work.seats = <float*>take(&arena, 4 * work.seat_floats * seat_count(team))
    work.input_count = 0
    add_input(work, &arena, &operands.projection)
    work.projected = <float*>take(&arena, 4 * tokens * logits) if logits else work.out
    if work.out == NULL or not experts:
        return arena.used

    add_input(work, &arena, &operands.routed.gate)
    add_input(work, &arena, &operands.routed.up)
    add_input(work, &arena, &operands.shared.gate)
    add_input(work, &arena, &operands.shared.up)
    add_input(work, &arena, &operands.shared_gate)
    work.shared_weights = <float*>take(&arena, 4 * tokens)
    work.expert_slots = <int*>take(&arena, 4 * experts)
    work.slot_token = <int*>take(&arena, 4 * slots)
    work.slot_weight = <float*>take(&arena, 4 * slots)
    work.batches = <Batch*>take(
        &arena, sizeof(Batch) * (min(routed, experts) + slots // MAX_BATCH + 1)
    )
    work.hidden = <uint32_t*>take(
        &arena,
        4 * (routed * hidden_stride(&operands.routed) + tokens * hidden_stride(&operands.shared)),
    )
    work.partials = NULL
    if partial_bytes <= <size_t>min(team.threads, MOST_PARTIAL_SHARES) * PARTIAL_BYTES_PER_THREAD:
        work.partials = <float*>take(&arena, partial_bytes)
    return arena.used


cdef uint32_t* add_batches(
    Work* work, const Bank* bank, int expert, int slot, int tokens, uint32_t* hidden
) noexcept nogil:
    """Cuts an expert's slots into batches of nearly equal size. Returns the rest of `hidden`."""
    cdef int left, size
    for left in range(ceil_div(tokens, MAX_BATCH), 0, -1):
        size = tokens // left
        work.batches[work.batch_count] = Batch(bank, expert, slot, size, hidden, 0, 0)
        work.batch_count += 1
        hidden += size * hidden_stride(bank)
        slot += size
        tokens -= size
    return hidden


cdef void group_by_expert(Work* work) noexcept nogil:
    cdef const Operands* operands = work.operands
    cdef int* next_slot = work.expert_slots
    cdef uint32_t* hidden = work.hidden
    cdef int i, token, expert, count, slot, used = 0
    memset(next_slot, 0, 4 * <size_t>operands.routed.down.experts)
    for i in range(work.tokens * work.top_k):
        if work.ids[i] >= 0:
            next_slot[work.ids[i]] += 1
    work.batch_count = 0
    for expert in range(operands.routed.down.experts):
        count = next_slot[expert]
        if count:
            hidden = add_batches(work, &operands.routed, expert, used, count, hidden)
            next_slot[expert] = used
            used += count
    for token in range(work.tokens):
        for i in range(token * work.top_k, (token + 1) * work.top_k):
            if work.ids[i] >= 0:
                slot = next_slot[work.ids[i]]
                next_slot[work.ids[i]] += 1
                work.slot_token[slot], work.slot_weight[slot] = token, work.weights[i]
    if operands.shared.down.data:
        add_batches(work, &operands.shared, 0, used, work.tokens, hidden)
        for token in range(work.tokens):
            work.slot_token[used + token] = token
            work.slot_weight[used + token] = (
                work.shared_weights[token] if operands.shared_gate.data else 1
            )
