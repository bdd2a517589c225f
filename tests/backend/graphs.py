"""Builds ggml graphs through ctypes, and computes them with and without our backend.

Importing this installs the backend into the library that GGML_LIBRARY names, for good.
"""

import ctypes
import os

import numpy as np

from moe_cpu.integrations.llama_cpp import install
from moe_cpu.weights.formats import FORMATS

if "TEST_ISA" in os.environ:  # conftest.py removes our own variables
    os.environ["MOE_CPU_ISA"] = os.environ["TEST_ISA"]
library = ctypes.CDLL(os.environ["GGML_LIBRARY"])
I32, WEIGHTS = 26, 1


class Pointer(ctypes.c_void_p):
    """A subclass, so that ctypes does not turn it into an int."""


class _Parameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", Pointer), ("no_alloc", ctypes.c_bool))


def call(name, *arguments, returns=Pointer):
    function = library[f"ggml_{name}"]
    function.restype = returns
    widened = {int: ctypes.c_int64, float: ctypes.c_float}
    return function(*(widened.get(type(a), lambda a: a)(a) for a in arguments))


def _cpu_backend(threads):
    backend = call("backend_init_by_type", 0, None)
    call("backend_cpu_set_n_threads", backend, threads)
    return backend


library.llama_backend_init()
STOCK = _cpu_backend(1)
assert install(library)
OURS = {threads: _cpu_backend(threads) for threads in (1, 3)}


def has_type(name):
    """The oldest build that we test ends at Q1_0."""
    last = 43 if hasattr(library, "ggml_swiglu_clamp") else 41
    return FORMATS[name].type_id <= last


class Graph:
    """Methods that are not defined here are ggml's functions on this graph's context."""

    def __init__(self):
        self.context, self.weights = (call("init", _Parameters(1 << 22, None, True)) for _ in "ab")
        self.contents = []

    def __getattr__(self, name):
        return lambda *arguments: call(name, self.context, *arguments)

    def _new(self, context, type_id, shape, array):
        node = call("new_tensor_4d", context, type_id, *(1, 1, 1, *shape)[:-5:-1])
        self.contents.append((node, np.ascontiguousarray(array)))
        return node

    def weight(self, tensor):
        return self._new(self.weights, FORMATS[tensor.type].type_id, tensor.shape, tensor.packed)

    def input(self, array):
        type_id = {"float32": 0, "float16": 1, "int32": I32}[array.dtype.name]
        node = self._new(self.context, type_id, array.shape, array)
        call("set_input", node)
        return node

    def compute(self, outputs, backend):
        """Nodes share memory as they do in llama.cpp, through ggml's own allocator."""
        if "graph" not in vars(self):
            memory = call("backend_cpu_buffer_type")
            self.buffer = call("backend_alloc_ctx_tensors_from_buft", self.weights, memory)
            if self.buffer:
                call("backend_buffer_set_usage", self.buffer, WEIGHTS)
            self.graph, self.allocator = self.new_graph(), call("gallocr_new", memory)
            for node in self.order + outputs:
                call("build_forward_expand", self.graph, node)
            for node in outputs:
                call("set_output", node)
            assert call("gallocr_alloc_graph", self.allocator, self.graph, returns=ctypes.c_bool)
        for node, array in self.contents:
            if data := call("get_data", node):
                ctypes.memmove(data, array.ctypes.data, array.nbytes)
        self.status = call("backend_graph_compute", backend, self.graph, returns=ctypes.c_int)
        sizes = [call("nbytes", node, returns=ctypes.c_size_t) for node in outputs]
        return [
            np.frombuffer(ctypes.string_at(call("get_data", node), size), np.float32)
            for node, size in zip(outputs, sizes, strict=True)
        ]

    order = []  # noqa: RUF012 (nodes that are computed before the outputs; assigned, not changed)

    def __del__(self):
        if "graph" in vars(self):
            call("gallocr_free", self.allocator)
            call("backend_buffer_free", self.buffer)
        call("free", self.context)
        call("free", self.weights)
