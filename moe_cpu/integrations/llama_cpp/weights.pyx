"""Calls streaming.py at the few moments that need Python. weights.pxd has the interface."""
from libc.stdint cimport int64_t

from moe_cpu.engine.plan cimport READ_FAILED
from moe_cpu.integrations.llama_cpp.ggml cimport USAGE_WEIGHTS, build
from moe_cpu.threads.team cimport shared_load, shared_store, shared_swap

from moe_cpu.engine.streaming.readers import latest_failure
from moe_cpu.integrations.llama_cpp import streaming
from moe_cpu.integrations.llama_cpp.messages import say


cdef extern from "Python.h" nogil:
    bint Py_IsFinalizing()

cdef IsNuma ggml_is_numa = NULL
cdef int64_t has_skipped_prefetch = False


cdef void forget_buffer(void* buffer) noexcept nogil:
    if not Py_IsFinalizing():
        with gil:
            streaming.detach(<size_t>buffer)


cdef void follow_experts(const Node* weights) noexcept nogil:
    """A buffer starts with the function that frees its memory, and a mapped one has none."""
    cdef int64_t* free_buffer = <int64_t*>weights.buffer
    if free_buffer == NULL or shared_load(free_buffer):
        return
    if build.buffer_usage(weights.buffer) != USAGE_WEIGHTS:
        return
    if shared_swap(free_buffer, <int64_t>&forget_buffer) == 0:
        with gil:
            streaming.attach(<size_t>weights.buffer, <size_t>weights.data)


cdef char is_numa_or_too_large() noexcept nogil:
    cdef bint is_too_large
    if ggml_is_numa():
        return True
    with gil:
        is_too_large = streaming.is_too_large_to_prefetch()
    if is_too_large:
        shared_store(&has_skipped_prefetch, True)
    return is_too_large


cdef IsNuma wrap_is_numa(IsNuma original) noexcept nogil:
    global ggml_is_numa
    ggml_is_numa = original
    if original == NULL:
        return NULL
    return is_numa_or_too_large


cdef void on_weights_mapped() noexcept nogil:
    if shared_swap(&has_skipped_prefetch, False):
        with gil:
            streaming.undo_random_advice()


cdef void explain(Status status) noexcept nogil:
    if status == READ_FAILED:
        with gil:
            say(latest_failure())
