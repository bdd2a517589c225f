"""Builds plans. plan.pxd has the interface."""
from libc.string cimport memcpy


cdef void begin_plan(Plan* plan, int argument_count) noexcept nogil:
    plan.argument_count = plan.buffer_count = argument_count
    plan.step_count = plan.counted_experts = plan.operand_words = 0
    plan.invalid = not 0 <= argument_count <= MAX_ARGUMENTS


cdef int new_buffer(Plan* plan) noexcept nogil:
    if plan.buffer_count >= MAX_BUFFERS:
        plan.invalid = True
        return 0
    plan.buffer_count += 1
    return plan.buffer_count - 1


cdef const void* add_step(
    Plan* plan, const StepKind* kind, const void* operands, size_t size,
    uint64_t reads, uint64_t writes,
) noexcept nogil:
    cdef size_t words = (size + 7) // 8
    if plan.step_count == MAX_STEPS or plan.operand_words + words > OPERAND_WORDS:
        plan.invalid = True
    if plan.invalid:
        return NULL
    cdef void* copy = memcpy(&plan.operands[plan.operand_words], operands, size)
    plan.steps[plan.step_count] = Step(kind, copy, reads, writes)
    plan.step_count += 1
    plan.operand_words += words
    return copy
