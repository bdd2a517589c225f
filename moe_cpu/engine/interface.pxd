# The way into the engine, for Python's classes and for any other host. Nothing here needs the GIL.
#
#     begin_plan(&plan, 2)                      # buffers 0 and 1 are the arguments
#     add_project(&plan, 0, 1, &matrix, 1)
#     window.plan, window.tokens, window.cancelled = &plan, tokens, 0
#     window.arguments[0], window.arguments[1] = Buffer(x, x_stride, 0), Buffer(y, y_stride, 0)
#     status = run_window(engine, &window, team)
#
# The host checks shapes, and keeps the weights and arguments alive while a window runs. A matrix's
# format comes from `kernels.find_format`, which does need the GIL, once for each format.
from moe_cpu.engine.batches cimport DOWN_PART, GATE_PART, MAX_EXPERT_SETS, UP_PART, ExpertSet
from moe_cpu.engine.plan cimport *
from moe_cpu.engine.runner cimport *
from moe_cpu.engine.steps.attend cimport *
from moe_cpu.engine.steps.combine cimport add_combine
from moe_cpu.engine.steps.down cimport add_down_and_sum
from moe_cpu.engine.steps.fetch cimport add_fetch
from moe_cpu.engine.steps.gate_up cimport add_gate_up
from moe_cpu.engine.steps.group cimport Grouping, add_group
from moe_cpu.engine.steps.normalize cimport add_normalize
from moe_cpu.engine.steps.prepare cimport add_prepare
from moe_cpu.engine.steps.project cimport add_project
from moe_cpu.engine.steps.project_by_expert cimport add_project_by_expert
from moe_cpu.engine.steps.read cimport add_read
from moe_cpu.engine.steps.route cimport *
from moe_cpu.kernels.interface cimport *
from moe_cpu.threads.team cimport *


cdef inline void prepare_for_experts(Plan* plan, int x, ExpertSet* experts) noexcept nogil:
    """Fills in `experts.inputs`."""
    cdef int part
    for part in range(2):
        experts.inputs[part] = (
            add_prepare(plan, x, 1, &experts.matrices[part]) if experts.matrices[part].data
            else NO_BUFFER
        )


cdef inline void add_experts(Plan* plan, int x, ExpertSet* sets, int count, int out) noexcept nogil:
    """out = the weighted sum of each token's experts, over all the sets."""
    cdef int index
    for index in range(count):
        prepare_for_experts(plan, x, sets + index)
    cdef const Grouping* grouping = add_group(plan, sets, count)
    add_fetch(plan, grouping, x)
    add_gate_up(plan, grouping)
    add_down_and_sum(plan, grouping, out)
