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


cdef void select_experts(
    const Kernels* kernels, const Selection* how, float* logits, int experts,
    float* scratch, int32_t* ids, float* weights,
) noexcept nogil:
    """`scratch` holds 3 * experts floats. A NaN logit gives valid ids with NaN weights."""
    cdef float* scores = scratch
    cdef float* ranking = scratch + experts
    cdef float total = 0
    cdef int k
    if how.gating == SOFTMAX:
        softmax(kernels, logits, scores, experts)
    elif how.gating == SOFTMAX_OF_CHOSEN:
        scores = logits
    else:
        kernels.score(
            SIGMOID if how.gating == SIGMOID_GATE else SQRT_SOFTPLUS, logits, 0, scores, experts
        )
    memcpy(ranking, logits if how.on_logits else scores, 4 * <size_t>experts)
    if how.bias:
        kernels.scale_and_shift(ranking, experts, 1, how.bias)
    if not (
        (how.groups <= 1 or keep_best_groups(how, ranking, experts, ranking + experts))
        and choose_best(ranking, experts, ids, how.top_k)
    ):
        for k in range(how.top_k):
            ids[k], weights[k] = k, NAN
        return

    for k in range(how.top_k):
        weights[k] = scores[ids[k]]
    if how.gating == SOFTMAX_OF_CHOSEN:
        softmax(kernels, weights, weights, how.top_k)
    for k in range(how.top_k):
        total += weights[k]
    for k in range(how.top_k):
        if how.normalize:
            weights[k] /= max(total, how.least_sum)
        weights[k] *= how.scale


cdef void reserve(const void* operands, Run* run, Scratch* scratch) noexcept nogil:
    cdef const Route* step = <Route*>operands
    cdef size_t size = 4 * step.selection.top_k
    run.worker_floats = max(run.worker_floats, 3 * <size_t>step.selection.experts)
    if step.result_is_scratch:
        run.buffers[step.ids] = Buffer(<char*>take(scratch, run.tokens * size), size, 4)
        run.buffers[step.weights] = Buffer(<char*>take(scratch, run.tokens * size), size, 4)


cdef Work begin(const void* operands, Run* run) noexcept nogil:
    cdef const Route* step = <Route*>operands
    if run.top_k != step.selection.top_k:
        run.status = INVALID_PLAN
    return Work(run.tokens, <int64_t>LOGIT_COST * step.selection.experts, MICROSECOND)


cdef void compute(
    const void* operands, const Run* run, int64_t begin, int64_t end, int worker
) noexcept nogil:
    cdef const Route* step = <Route*>operands
    cdef int64_t token
    for token in range(begin, end):
        select_experts(
            run.kernels, &step.selection, <float*>row_of(run, step.logits, token, 0),
            step.selection.experts, worker_scratch(run, worker),
            <int32_t*>row_of(run, step.ids, token, 0), <float*>row_of(run, step.weights, token, 0),
        )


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


cdef void add_route(
    Plan* plan, int logits, const Selection* selection, int ids, int weights
) noexcept nogil:
    cdef Route step = Route(logits, ids, weights, ids >= plan.argument_count, selection[0])
    add_step(
        plan, &KIND, &step, sizeof(step), buffer_set(logits), buffer_set(ids) | buffer_set(weights)
    )


cdef void add_sigmoid(Plan* plan, int values) noexcept nogil:
    add_step(plan, &SIGMOID_KIND, &values, sizeof(values), buffer_set(values), buffer_set(values))
