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

ctypedef void (*PythonCall)(void* argument) noexcept nogil
ctypedef void (*PythonEntry)(PythonCall call, void* argument) noexcept nogil


cdef void call_directly(PythonCall call, void* argument) noexcept nogil:
    call(argument)


# Whatever takes the GIL must be called through this. interpreter.py says why.
cdef PythonEntry enter_python = call_directly
cdef IsNuma ggml_is_numa = NULL
cdef int64_t has_skipped_prefetch = False


def enter_python_through(size_t address):
    global enter_python
    enter_python = <PythonEntry>address


cdef void attach(void* weights) noexcept with gil:
    streaming.attach(<size_t>(<Node*>weights).buffer, <size_t>(<Node*>weights).data)


cdef void detach(void* buffer) noexcept with gil:
    streaming.detach(<size_t>buffer)


cdef void check_size(void* is_too_large) noexcept with gil:
    (<bint*>is_too_large)[0] = streaming.is_too_large_to_prefetch()


cdef void undo_advice(void* unused) noexcept with gil:
    streaming.undo_random_advice()


cdef void report_failure(void* unused) noexcept with gil:
    say(latest_failure())


cdef void forget_buffer(void* buffer) noexcept nogil:
    if not Py_IsFinalizing():
        enter_python(detach, buffer)


cdef void follow_experts(const Node* weights) noexcept nogil:
    """A buffer starts with the function that frees its memory, and a mapped one has none."""
    cdef int64_t* free_buffer = <int64_t*>weights.buffer
    if free_buffer == NULL or shared_load(free_buffer):
        return
    if build.buffer_usage(weights.buffer) != USAGE_WEIGHTS:
        return
    if shared_swap(free_buffer, <int64_t>&forget_buffer) == 0:
        enter_python(attach, <void*>weights)


cdef char is_numa_or_too_large() noexcept nogil:
    cdef bint is_too_large = False
    if ggml_is_numa():
        return True
    enter_python(check_size, &is_too_large)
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
        enter_python(undo_advice, NULL)


cdef void explain(Status status) noexcept nogil:
    if status == READ_FAILED:
        enter_python(report_failure, NULL)
