"""The one loop that runs every plan. runner.pxd has the interface."""
from cpython.time cimport PyTime_PerfCounterRaw as now_ns
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset

from moe_cpu.arrays.float_mode cimport enter_default_mode, fenv_t, fesetenv
from moe_cpu.engine.layer_stats cimport clear_layers
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.scratch cimport grow, release, take
from moe_cpu.kernels.interface cimport ceil_div
from moe_cpu.threads.team cimport free_lock, new_lock, parallel_for, shared_load
from moe_cpu.weights.faults cimport begin_reading, end_reading

# Steps that do not depend on each other, with their units numbered one after another.
ctypedef struct Stage:
    const Run* run
    const Step* steps
    int step_count
    int64_t units
    int64_t least_claim
    int64_t clock  # when time was last added to the stats
    Work work[MAX_STEPS]


cdef Engine* new_engine(const Kernels* kernels, int guard, bint linear) noexcept nogil:
    cdef Engine* engine = <Engine*>calloc(1, sizeof(Engine))
    if engine:
        engine.kernels, engine.guard, engine.linear = kernels, guard, linear
        engine.lock = new_lock(False)
        if engine.lock:
            return engine
    free(engine)
    return NULL


cdef void free_engine(Engine* engine) noexcept nogil:
    if engine:
        free_lock(engine.lock)
        release(&engine.scratch)
        clear_layers(&engine.stats_by_layer)
        free(engine.expert_tokens)
        free(engine)


cdef bint make_room_for_counts(Engine* engine, size_t experts) noexcept nogil:
    cdef size_t counted = engine.counted_experts
    if experts <= counted:
        return True
    cdef int64_t* counts = <int64_t*>realloc(engine.expert_tokens, sizeof(int64_t) * experts)
    if counts:
        memset(counts + counted, 0, sizeof(int64_t) * (experts - counted))
        engine.expert_tokens, engine.counted_experts = counts, experts
    return counts != NULL


cdef bint reserve_buffers(const Plan* plan, Run* run, Scratch* scratch) noexcept nogil:
    """Whether they fit the memory that the scratch has."""
    cdef int index
    scratch.used = run.worker_floats = 0
    for index in range(plan.step_count):
        if plan.steps[index].kind.reserve:
            plan.steps[index].kind.reserve(plan.steps[index].operands, run, scratch)
    run.worker_floats = ceil_div(run.worker_floats, 16) * 16
    run.worker_scratch = <float*>take(scratch, sizeof(float) * run.worker_floats * run.threads)
    return scratch.used <= scratch.capacity


cdef void compute_units(void* context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """Computes the items whose first unit lies in [begin, end)."""
    cdef const Stage* stage = <Stage*>context
    cdef const Step* step
    cdef Work work
    cdef int64_t first, last
    cdef int index
    for index in range(stage.step_count):
        step, work = stage.steps + index, stage.work[index]
        if end > 0 and begin < work.items * work.item_units:
            first = ceil_div(max(begin, 0), work.item_units)
            last = min(ceil_div(end, work.item_units), work.items)
            if first < last:
                step.kind.compute(step.operands, stage.run, first, last, worker)
        begin -= work.items * work.item_units
        end -= work.items * work.item_units


cdef inline void add_time(Stage* stage, Run* run, const Step* step) noexcept nogil:
    cdef int64_t now = now_ns()
    run.stats.nanoseconds[<int>step.kind.name] += now - stage.clock
    stage.clock = now


cdef void begin_stage(Stage* stage, Run* run, const Step* steps, int count) noexcept nogil:
    cdef uint64_t reads = 0, writes = 0
    cdef const Step* step
    cdef Work work
    stage.run, stage.steps = run, steps
    stage.step_count = stage.units = stage.least_claim = run.repeats_step = 0
    while stage.step_count < count and not run.repeats_step:
        step = steps + stage.step_count
        if step.reads & writes or step.writes & (reads | writes):
            return
        reads |= step.reads
        writes |= step.writes
        work = stage.work[stage.step_count] = step.kind.begin(step.operands, run)
        stage.units += work.items * work.item_units
        stage.least_claim = max(stage.least_claim, work.least_claim, work.item_units)
        stage.step_count += 1
        if step.kind.compute == NULL:
            add_time(stage, run, step)


cdef void run_steps(Window* window, Run* run, Team* team) noexcept nogil:
    cdef const Plan* plan = window.plan
    cdef Stage stage
    cdef int name, done = 0
    stage.clock = now_ns()
    while done < plan.step_count:
        if shared_load(&window.cancelled):
            run.status = CANCELLED
        else:
            begin_stage(&stage, run, plan.steps + done, plan.step_count - done)
        if run.status != SUCCEEDED:
            return
        if stage.units:
            parallel_for(team, compute_units, &stage, stage.units, stage.least_claim)
            add_time(&stage, run, stage.steps)
            name = stage.steps.kind.name
            run.stats.units[name], run.stats.least_claim[name] = stage.units, stage.least_claim
        done += stage.step_count - run.repeats_step


cdef Status run_window(Engine* engine, Window* window, Team* team) noexcept nogil:
    cdef const Plan* plan = window.plan
    cdef fenv_t callers
    cdef Run run
    if plan.invalid:
        return INVALID_PLAN
    if window.tokens == 0:
        return SUCCEEDED
    run.kernels, run.guard, run.linear = engine.kernels, engine.guard, engine.linear
    run.threads, run.tokens, run.top_k = team.threads, window.tokens, window.top_k
    memcpy(run.buffers, window.arguments, plan.argument_count * sizeof(Buffer))
    if not make_room_for_counts(engine, plan.counted_experts):
        return NO_MEMORY
    while not reserve_buffers(plan, &run, &engine.scratch):
        if not grow(&engine.scratch):
            return NO_MEMORY
    run.status, run.stats, run.expert_tokens = SUCCEEDED, &engine.stats, engine.expert_tokens
    run.stats_by_layer, run.cleanups = &engine.stats_by_layer, NULL
    engine.stats.windows += 1
    engine.stats.tokens += window.tokens
    enter_default_mode(&callers)
    begin_reading()
    run_steps(window, &run, team)
    end_reading()
    while run.cleanups:
        run.cleanups.run(run.cleanups)
        run.cleanups = run.cleanups.next
    fesetenv(&callers)
    return run.status


cdef void lead_window(void* context) noexcept nogil:
    cdef LentWindow* lent = <LentWindow*>context
    lent.status = run_window(lent.engine, lent.window, lent.loan.team)


cdef void begin_loan(LentWindow* lent, Engine* engine, Window* window, Team* team) noexcept nogil:
    lent.loan = Loan(team, lead_window, lent, 0)
    lent.engine, lent.window, lent.status = engine, window, SUCCEEDED
