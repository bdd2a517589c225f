# The leader's part: runs a window's stages in order, and keeps the counts.
cdef enum Stage:
    PREPARE
    PROJECT
    ROUTE
    GROUP_SLOTS
    GATE_UP
    DOWN
    SUM
    STAGE_COUNT

STAGE_NAMES = ("prepare", "project", "route", "group", "gate_up", "down", "sum")

cdef enum Path:
    ONE_TOKEN
    TWO_TOKENS
    TILE
    PATH_COUNT

PATH_NAMES = ("one_token", "two_tokens", "tile")

cdef enum:
    # A unit of work is one weight times one token. Unpacking costs about two tokens more.
    UNPACK_COST = 2
    BYTE_COST = 8  # of reading from memory
    LEAST_CLAIM_UNITS = 1 << 17  # about a microsecond
    LEAST_CLAIM_VALUES = 1 << 12  # in the stages that only stream floats

ctypedef struct Counts:
    int64_t windows
    int64_t tokens
    int64_t bytes_read
    int64_t rows[PATH_COUNT]
    int64_t nanoseconds[STAGE_COUNT]
    int64_t units[STAGE_COUNT]  # of the latest window, as is least_claim
    int64_t least_claim[STAGE_COUNT]

ctypedef struct Leader:
    Team team
    int guard
    bint linear
    # The rest belongs to whoever holds `turn`.
    PyThread_type_lock turn
    OpenMp openmp
    char* arena
    size_t arena_bytes
    Counts counts
    int64_t* expert_tokens
    int expert_count
    int64_t clock


cdef void lap(Leader* leader, Stage stage) noexcept nogil:
    cdef int64_t now = now_ns()
    leader.counts.nanoseconds[<int>stage] += now - leader.clock
    leader.clock = now


cdef void run(
    Leader* leader, Work* work, Stage stage, Task task, int64_t units, int64_t least_claim
) noexcept nogil:
    leader.counts.units[<int>stage] = units
    leader.counts.least_claim[<int>stage] = least_claim
    run_stage(&leader.team, leader.openmp, task, work, units, least_claim)
    lap(leader, stage)


cdef void count_rows(
    Leader* leader, const Work* work, const Matrix* matrix, int tokens
) noexcept nogil:
    if matrix.data == NULL:
        return
    leader.counts.bytes_read += matrix.rows * matrix.row_bytes
    if is_tiled(work, matrix, tokens):
        leader.counts.rows[<int>TILE] += matrix.rows
    else:
        leader.counts.rows[<int>TWO_TOKENS] += matrix.rows * <int64_t>(tokens // 2)
        leader.counts.rows[<int>ONE_TOKEN] += matrix.rows * (tokens % 2)


cdef int64_t row_cost(const Matrix* matrix, int64_t tokens) noexcept nogil:
    return max(matrix.width * (tokens + UNPACK_COST), BYTE_COST * <int64_t>matrix.row_bytes)


cdef int64_t number_units(Work* work, bint is_down) noexcept nogil:
    """Gives each piece of each batch as many units as it costs."""
    cdef Batch* batch
    cdef int64_t units = 0
    cdef int index
    for index in range(work.batch_count):
        batch = work.batches + index
        batch.first_unit = units
        batch.piece_units = PIECE * (
            row_cost(&batch.bank.down, batch.tokens) if is_down
            else row_cost(&batch.bank.gate, batch.tokens) + row_cost(&batch.bank.up, batch.tokens)
        )
        units += batch.piece_units * ceil_div(rows_in_stage(batch, is_down), PIECE)
    return units


cdef void run_batches(Leader* leader, Work* work, Stage stage, Task task) noexcept nogil:
    """Each claim interrupts a stream, so the last ones are as large as the balance allows."""
    cdef int64_t units = number_units(work, stage == DOWN)
    cdef int64_t least = min(units // (32 * leader.team.threads), 32 * <int64_t>LEAST_CLAIM_UNITS)
    run(leader, work, stage, task, units, max(least, <int64_t>LEAST_CLAIM_UNITS))


cdef void run_dense(Leader* leader, Work* work) noexcept nogil:
    cdef const Matrix* matrix = &work.operands.projection
    cdef int batch, tokens = 0, batches = ceil_div(work.tokens, MAX_BATCH)
    for batch in range(batches):
        tokens = first_token(work, batch + 1) - first_token(work, batch)
        count_rows(leader, work, matrix, tokens)
        if gates_shared_expert(work):
            count_rows(leader, work, &work.operands.shared_gate, tokens)
    cdef int64_t least = ceil_div(LEAST_CLAIM_UNITS, dense_piece(work) * row_cost(matrix, tokens))
    run(leader, work, PROJECT, project_tokens, <int64_t>batches * dense_units(work), least)
    if work.operands.selection.top_k:
        least = ceil_div(LEAST_CLAIM_VALUES // 4, matrix.rows)
        run(leader, work, ROUTE, route_tokens, work.tokens, least)


cdef void run_experts(Leader* leader, Work* work) noexcept nogil:
    cdef const Batch* batch
    cdef int64_t slots = 1, least
    cdef int index
    group_by_expert(work)
    for index in range(work.batch_count):
        batch = work.batches + index
        slots += batch.tokens
        count_rows(leader, work, &batch.bank.gate, batch.tokens)
        count_rows(leader, work, &batch.bank.up, batch.tokens)
        count_rows(leader, work, &batch.bank.down, batch.tokens)
        if batch.bank == &work.operands.routed:
            leader.expert_tokens[batch.expert] += batch.tokens
    lap(leader, GROUP_SLOTS)
    run_batches(leader, work, GATE_UP, gate_up)
    if work.partials:
        run_batches(leader, work, DOWN, down)
        least = max(  # one long stretch of each slot for every thread
            ceil_div(LEAST_CLAIM_VALUES, PIECE * slots),
            ceil_div(work.width, PIECE * leader.team.threads),
        )
    else:  # every claim reads all the hidden activations
        least = max(1, work.width // (4 * PIECE * leader.team.threads))
    run(
        leader, work, SUM if work.partials else DOWN, sum_experts,
        ceil_div(work.width, PIECE), least,
    )


cdef bint reserve(Leader* leader, Work* work) noexcept nogil:
    cdef size_t needed = lay_out(work, &leader.team, NULL) + 64
    cdef int experts = work.operands.routed.down.experts
    cdef int64_t* tallies
    if experts > leader.expert_count:
        tallies = <int64_t*>realloc(leader.expert_tokens, 8 * <size_t>experts)
        if tallies == NULL:
            return False
        memset(tallies + leader.expert_count, 0, 8 * <size_t>(experts - leader.expert_count))
        leader.expert_tokens, leader.expert_count = tallies, experts
    if needed > leader.arena_bytes:
        free(leader.arena)
        leader.arena = <char*>malloc(needed)
        leader.arena_bytes = needed if leader.arena else 0
        if leader.arena == NULL:
            return False
    lay_out(work, &leader.team, leader.arena + (-<size_t>leader.arena & 63))
    return True


cdef bint run_window(Leader* leader, Work* work, OpenMp openmp) noexcept nogil:
    """False, with nothing written, if the scratch memory cannot be had."""
    cdef fenv_t callers
    cdef int64_t least_tokens = ceil_div(LEAST_CLAIM_VALUES, work.width)
    PyThread_acquire_lock(leader.turn, WAIT_LOCK)
    cdef bint reserved = reserve(leader, work)
    if reserved:
        fegetenv(&callers)
        fesetenv(FE_DFL_ENV)  # flush-to-zero and rounding modes would change the bits
        work.guard, work.linear = leader.guard, leader.linear
        leader.openmp = openmp
        leader.counts.windows += 1
        leader.counts.tokens += work.tokens
        leader.clock = now_ns()
        run(leader, work, PREPARE, prepare_tokens, work.tokens, least_tokens)
        if work.operands.projection.data:
            run_dense(leader, work)
        if work.operands.routed.down.data and work.out:
            run_experts(leader, work)
        fesetenv(&callers)
    PyThread_release_lock(leader.turn)
    return reserved
