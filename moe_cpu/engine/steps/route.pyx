"""The step that turns router logits into each token's experts and weights."""
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from moe_cpu.engine.plan cimport *
from moe_cpu.engine.scratch cimport Scratch, take
from moe_cpu.kernels.interface cimport EXPONENTIAL, SIGMOID, SQRT_SOFTPLUS, Kernels

cdef enum:
    PARTIALS = 8  # independent chains, in an order that no ISA changes
    COLUMNS = 32
    LOGIT_COST = 128

ctypedef struct Route:
    int logits
    int ids
    int weights
    bint result_is_scratch
    Selection selection
    int given  # token ids; with a group size, the chosen experts; or NO_BUFFER
    TokenRouting by_token
    int group_size


cdef void softmax(
    const Kernels* kernels, const float* values, float* out, int count
) noexcept nogil:
    cdef float partial[PARTIALS]
    cdef float peak = -INFINITY, total = 0
    cdef int block, i, whole = count - count % PARTIALS
    for i in range(PARTIALS):
        partial[i] = values[min(whole + i, count - 1)]
    for block in range(whole // PARTIALS):
        for i in range(PARTIALS):
            partial[i] = max(partial[i], values[block * PARTIALS + i])
    for i in range(PARTIALS):
        peak = max(peak, partial[i])
    kernels.score(EXPONENTIAL, values, -peak, out, count)
    for i in range(PARTIALS):
        partial[i] = out[whole + i] if whole + i < count else 0
    for block in range(whole // PARTIALS):
        for i in range(PARTIALS):
            partial[i] += out[block * PARTIALS + i]
    for i in range(PARTIALS):
        total += partial[i]
    kernels.scale_and_shift(out, count, 1 / total, NULL)


cdef float threshold_of(const float* scores, int count, int wanted) noexcept nogil:
    """A threshold that at least `wanted` scores reach, and usually few more."""
    cdef float peaks[COLUMNS]
    cdef int reaching[COLUMNS]
    cdef float threshold = -INFINITY
    cdef int i, other, row
    if count < 2 * COLUMNS:
        return threshold
    for i in range(COLUMNS):
        peaks[i], reaching[i] = -INFINITY, 0
    for row in range(count // COLUMNS):
        for i in range(COLUMNS):
            peaks[i] = max(peaks[i], scores[<size_t>row * COLUMNS + i])
    for other in range(COLUMNS):
        for i in range(COLUMNS):
            reaching[i] += peaks[other] >= peaks[i]
    for i in range(COLUMNS):
        threshold = max(threshold, peaks[i] if reaching[i] >= wanted else -INFINITY)
    return threshold


cdef bint choose_best(const float* scores, int count, int32_t* ids, int wanted) noexcept nogil:
    """Best first, and the lowest id among equals. False if a score is NaN."""
    cdef float score, threshold = threshold_of(scores, count, wanted)
    cdef int i, place, found = 0
    for i in range(count):
        score = scores[i]
        if score < threshold or (found == wanted and score <= scores[ids[found - 1]]):
            continue
        if score != score:
            return False
        found = min(found + 1, wanted)
        place = found - 1
        while place and scores[ids[place - 1]] < score:
            ids[place] = ids[place - 1]
            place -= 1
        ids[place] = i
    return True


cdef bint keep_best_groups(
    const Selection* how, float* scores, int experts, float* group_scores
) noexcept nogil:
    """A group scores the sum of its two best experts. False if a score is NaN."""
    cdef int32_t best[2]
    cdef int group, other, rank, i, size = experts // how.groups
    for group in range(how.groups):
        if not choose_best(scores + group * size, size, best, 2):
            return False
        group_scores[group] = scores[group * size + best[0]] + scores[group * size + best[1]]
    for group in range(how.groups):
        rank = 0
        for other in range(how.groups):
            rank += group_scores[other] > group_scores[group] or (
                group_scores[other] == group_scores[group] and other < group
            )
        if rank >= how.groups_used:
            for i in range(size):
                scores[group * size + i] = -INFINITY
    return True


cdef const float* score_experts(
    const Kernels* kernels, const Selection* how, const float* logits, float* scratch
) noexcept nogil:
    if how.gating == SOFTMAX_OF_CHOSEN:
        return logits
    if how.gating == SOFTMAX:
        softmax(kernels, logits, scratch, how.experts)
    else:
        kernels.score(
            SIGMOID if how.gating == SIGMOID_GATE else SQRT_SOFTPLUS,
            logits, 0, scratch, how.experts,
        )
    return scratch


cdef bint select_experts(
    const Kernels* kernels, const Selection* how, const float* values, const float* bias,
    float* ranking, int32_t* ids,
) noexcept nogil:
    """`ranking` has room for 2 * experts floats. False if a value is NaN."""
    cdef int experts = how.experts
    memcpy(ranking, values, 4 * <size_t>experts)
    if bias:
        kernels.scale_and_shift(ranking, experts, 1, bias)
    return (
        (how.groups <= 1 or keep_best_groups(how, ranking, experts, ranking + experts))
        and choose_best(ranking, experts, ids, how.top_k)
    )


cdef void weigh_experts(
    const Kernels* kernels, const Selection* how, const float* scores,
    const int32_t* ids, float* weights, int slots,
) noexcept nogil:
    """A slot of id -1 has no weight."""
    cdef float total = 0, skipped = -INFINITY if how.gating == SOFTMAX_OF_CHOSEN else 0
    cdef int k
    for k in range(slots):
        weights[k] = scores[ids[k]] if ids[k] >= 0 else skipped
    if how.gating == SOFTMAX_OF_CHOSEN:
        softmax(kernels, weights, weights, slots)
    for k in range(slots):
        total += weights[k]
    for k in range(slots):
        if how.normalize:
            weights[k] /= max(total, how.least_sum)
        weights[k] *= how.scale
        if weights[k] != weights[k]:  # CPUs differ in the NaNs that they make
            weights[k] = NAN


cdef void route_token(const Route* step, const Run* run, int token, float* scratch) noexcept nogil:
    """`scratch` holds 3 * experts floats. A NaN logit gives valid ids with NaN weights."""
    cdef const Selection* how = &step.selection
    cdef const float* logits = <float*>row_of(run, step.logits, token, 0)
    cdef const float* scores = score_experts(run.kernels, how, logits, scratch)
    cdef const float* bias = how.bias
    cdef const int32_t* given = NULL
    cdef int32_t* ids = <int32_t*>row_of(run, step.ids, token, 0)
    cdef float* weights = <float*>row_of(run, step.weights, token, 0)
    cdef int k
    if step.given != NO_BUFFER:
        given = <int32_t*>row_of(run, step.given, token, 0)
    if step.by_token.media_bias and given[0] < 0:
        bias = step.by_token.media_bias
    if step.group_size:
        for k in range(run.top_k):
            ids[k] = -1
            if given[k] >= 0 and k < how.experts // step.group_size:
                ids[k] = given[k] // step.group_size
    elif step.by_token.table and given[0] >= 0:
        memcpy(ids, step.by_token.table + <size_t>given[0] * how.top_k, 4 * <size_t>how.top_k)
    elif not select_experts(
        run.kernels, how, logits if how.on_logits else scores, bias, scratch + how.experts, ids
    ):
        for k in range(how.top_k):
            ids[k], weights[k] = k, NAN
        return
    weigh_experts(run.kernels, how, scores, ids, weights, run.top_k)


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Route* step = <Route*>operands
    cdef size_t size = 4 * run.top_k
    run.worker_floats = max(run.worker_floats, 3 * <size_t>step.selection.experts)
    if step.result_is_scratch:
        run.buffers[step.ids] = Buffer(<char*>take(scratch, run.tokens * size), size, 4)
        run.buffers[step.weights] = Buffer(<char*>take(scratch, run.tokens * size), size, 4)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const Route* step = <Route*>operands
    if run.top_k != step.selection.top_k and not step.group_size:
        run.status = INVALID_PLAN
    return Work(run.tokens, <int64_t>LOGIT_COST * step.selection.experts, MICROSECOND)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef int64_t token
    for token in range(begin, end):
        route_token(<Route*>operands, run, token, worker_scratch(run, worker))


cdef Work begin_sigmoid(const void* operands, Run* run) noexcept nogil:
    return Work(run.tokens, LOGIT_COST, MICROSECOND)


cdef void compute_sigmoid(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef float* value
    cdef int64_t token
    for token in range(begin, end):
        value = <float*>row_of(run, (<int*>operands)[0], token, 0)
        run.kernels.score(SIGMOID, value, 0, value, 1)


cdef StepKind KIND = StepKind(ROUTE, reserve, begin, compute)
cdef StepKind SIGMOID_KIND = StepKind(ROUTE, NULL, begin_sigmoid, compute_sigmoid)


cdef void add_any_route(
    Plan* plan, int logits, const Selection* selection, int given, TokenRouting by_token,
    int group_size, int ids, int weights,
) noexcept nogil:
    cdef Route step = Route(
        logits, ids, weights, ids >= plan.argument_count, selection[0], given, by_token, group_size
    )
    add_step(
        plan, &KIND, &step, sizeof(step),
        buffer_set(logits) | buffer_set(given), buffer_set(ids) | buffer_set(weights),
    )


cdef void add_route(
    Plan* plan, int logits, const Selection* selection, int ids, int weights
) noexcept nogil:
    add_any_route(plan, logits, selection, NO_BUFFER, TokenRouting(NULL, NULL), 0, ids, weights)


cdef void add_route_by_token(
    Plan* plan, int logits, const Selection* selection, int token_ids, const TokenRouting* by_token,
    int ids, int weights,
) noexcept nogil:
    add_any_route(plan, logits, selection, token_ids, by_token[0], 0, ids, weights)


cdef void add_route_to_groups(
    Plan* plan, int logits, const Selection* selection, int chosen, int group_size,
    int ids, int weights,
) noexcept nogil:
    add_any_route(
        plan, logits, selection, chosen, TokenRouting(NULL, NULL), group_size, ids, weights
    )


cdef void add_sigmoid(Plan* plan, int values) noexcept nogil:
    add_step(plan, &SIGMOID_KIND, &values, sizeof(values), buffer_set(values), buffer_set(values))
