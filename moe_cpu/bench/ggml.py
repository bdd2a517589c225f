"""The CPU backend of llama.cpp or ik_llama.cpp through ctypes: the peer to race and compare with.

`build` is the path of a peer's shared library: `libggml-cpu` of llama.cpp, or `libggml` of
ik_llama.cpp. None stands for the llama.cpp that the `peer` extra installs.
"""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.tensor import Tensor

type Build = Path | None
Pointer = ctypes.c_void_p
_LAST_LLAMA_CPP_TYPE = FORMATS["F8_E4M3"].type_id
_IK_SILU = 10
_REPACK_BUFFER_TYPE = "_Z35ggml_backend_cpu_repack_buffer_typev"
_DISCARD_LOG = ctypes.CFUNCTYPE(None)(lambda: None)


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", Pointer), ("no_alloc", ctypes.c_bool))


class _TensorHead(ctypes.Structure):
    """ggml_tensor, as far as the field that llama.cpp sets once its weights can be repacked."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("fields", ctypes.c_char * 244),
        ("data", Pointer),
        ("name", ctypes.c_char * 64),
        ("extra", Pointer),
    )


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@functools.cache
def library(build: Build = None) -> ctypes.CDLL:
    if build is None:
        spec = importlib.util.find_spec("llama_cpp")
        if spec is None or spec.origin is None:
            raise ImportError("comparing with llama.cpp needs the `peer` extra")
        loaded = ctypes.CDLL(min(Path(spec.origin).parent.glob("lib/*ggml-cpu.*")))
    else:  # its own symbols come first, as another ggml may be loaded
        loaded = ctypes.CDLL(build.resolve(), mode=getattr(os, "RTLD_DEEPBIND", 0))
    if hasattr(loaded, "ggml_cpu_init"):  # ik_llama.cpp sets itself up with its first context
        loaded.ggml_cpu_init()
        loaded.ggml_log_set(_DISCARD_LOG, None)
    return loaded


def is_ik(build: Build) -> bool:
    return build is not None and hasattr(library(build), "iqk_repack_tensor")


def name_of(build: Build) -> str:
    return "ik_llama.cpp" if is_ik(build) else "llama.cpp"


def has_type(type: str, build: Build = None) -> bool:
    type_id = FORMATS[type].type_id
    if not is_ik(build):
        return type_id <= _LAST_LLAMA_CPP_TYPE
    name = call("type_name", type_id, returns=ctypes.c_char_p, build=build)
    return name is not None and name.decode().upper() == type


def call(name: str, *arguments: Any, returns: Any = Pointer, build: Build = None) -> Any:
    """ggml_<name>. Python integers are passed as 64 bits, and arrays as their address."""
    function = library(build)[name if name.startswith(("_", "iqk_")) else f"ggml_{name}"]
    function.restype = returns
    converted = (
        ctypes.c_int64(a) if isinstance(a, int) else a.ctypes if isinstance(a, np.ndarray) else a
        for a in arguments
    )
    result = function(*converted)
    return Pointer(result) if returns is Pointer else result


def _value_type(array: NDArray[Any]) -> str:
    return "I32" if array.dtype.kind == "i" else "F32"


class _Graphs:
    """A copy of some weights in ggml's memory, and a graph for each shape of input.

    With `in_place`, llama.cpp reads the weights where they lie, as it reads a mapped file.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        threads: int,
        repack: bool = False,
        build: Build = None,
        in_place: bool = False,
    ) -> None:
        self._build, self._shape = build, tensors[0].shape
        self._call = functools.partial(call, build=build)
        self._arenas: list[NDArray[np.uint8]] = []
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, threads)
        self._graphs: dict[tuple[int, ...], tuple[Pointer, list[NDArray[Any]]]] = {}
        memory = _REPACK_BUFFER_TYPE if repack and not is_ik(build) else "backend_cpu_buffer_type"
        with self._new_context(1 << 20, holds_values=False):
            self.weights = [self._tensor(t.type, t.shape) for t in tensors]
            self._buffer = self.op("backend_alloc_ctx_tensors_from_buft", self._call(memory))
        for target, tensor in zip(self.weights, tensors, strict=True):
            if in_place:
                _TensorHead.from_address(target.value or 0).data = tensor.packed.ctypes.data
            elif not self._store(target, tensor, repack):
                self.close()
                raise NotImplementedError("the peer does not repack these weights on this CPU")

    @contextlib.contextmanager
    def _new_context(self, size: int, holds_values: bool) -> Iterator[None]:
        """What `op` makes inside outlives the context, as ik_llama.cpp allows only 64 at once."""
        self._arenas.append(np.frombuffer(mmap.mmap(-1, size), np.uint8))
        parameters = _InitParams(size, self._arenas[-1].ctypes.data, not holds_values)
        self._context = self._call("init", parameters)
        yield
        self._call("free", self._context)

    def _store(self, target: Pointer, tensor: Tensor, repack: bool) -> bool:
        """False if the peer cannot repack. llama.cpp does so while storing, and ik afterwards."""
        head = _TensorHead.from_address(target.value or 0)
        if repack and not is_ik(self._build) and not head.extra:
            return False
        packed = np.ascontiguousarray(tensor.packed)
        self._call("backend_tensor_set", target, packed, 0, tensor.nbytes)
        if repack and is_ik(self._build):
            self._call("iqk_repack_tensor", target)
            return bool(head.type != FORMATS[tensor.type].type_id)
        return True

    def op(self, name: str, *arguments: Any) -> Pointer:
        result: Pointer = self._call(name, self._context, *arguments)
        return result

    def _tensor(self, type: str, shape: Sequence[int]) -> Pointer:
        return self.op(
            "new_tensor", FORMATS[type].type_id, len(shape), np.array(shape[::-1], np.int64)
        )

    def _view(self, node: Pointer, shape: Sequence[int], type: str) -> NDArray[Any]:
        """The values of a node of the last context. The view keeps their memory alive."""
        arena = self._arenas[-1]
        offset = self._call("get_data", node).value - arena.ctypes.data
        return np.ndarray(shape, np.int32 if type == "I32" else np.float32, arena, offset)

    def run(
        self,
        output_of: Callable[..., Pointer],
        inputs: list[NDArray[Any]],
        columns: int,
        floats: int,
    ) -> NDArray[np.float32]:
        """`floats` bounds the graph's values. The next call of this shape overwrites the result."""
        key = tuple(array.size for array in inputs)
        if key not in self._graphs:
            with self._new_context((16 << 20) + 4 * floats, holds_values=True):
                nodes = [self._tensor(_value_type(a), a.shape) for a in inputs]
                nodes.append(output_of(*nodes))
                graph = self.op("new_graph")
                self._call("build_forward_expand", graph, nodes[-1])
            views = [
                self._view(n, a.shape, _value_type(a)) for n, a in zip(nodes, inputs, strict=False)
            ]
            views.append(self._view(nodes[-1], (len(inputs[0]), columns), "F32"))
            self._graphs[key] = graph, views
        graph, views = self._graphs[key]
        for view, array in zip(views, inputs, strict=False):
            view[...] = array
        library(self._build).ggml_backend_graph_compute(self._backend, graph)
        return views[-1]

    def close(self) -> None:
        self._call("backend_buffer_free", self._buffer)
        self._call("backend_free", self._backend)
        self._graphs.clear()
        self._arenas.clear()


class GgmlMatmul(_Graphs):
    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        rows = self._shape[0]
        floats = x.size + len(x) * rows
        return self.run(lambda x: self.op("mul_mat", self.weights[0], x), [x], rows, floats)


class GgmlExperts(_Graphs):
    """Routed SwiGLU experts as the peer builds them, which in ik_llama.cpp is with fused ops."""

    def __call__(
        self, x: NDArray[np.float32], ids: NDArray[Any], weights: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        _, width, hidden = self._shape
        floats = ids.size * (4 * width + 5 * hidden)
        graph = functools.partial(self._graph, *ids.shape)
        return self.run(graph, [x[:, None], ids, weights[..., None]], hidden, floats)

    def _graph(
        self, tokens: int, top_k: int, x: Pointer, ids: Pointer, weights: Pointer
    ) -> Pointer:
        op, columns = self.op, self._shape[2]
        gate, up, down = self.weights
        if is_ik(self._build):
            hidden = op("moe_up_gate", up, gate, x, ids, _IK_SILU)
            return op("mul_multi_add", op("mul_mat_id", down, hidden, ids), weights)
        hidden = op("swiglu_split", op("mul_mat_id", gate, x, ids), op("mul_mat_id", up, x, ids))
        slots = op("mul", op("mul_mat_id", down, hidden, ids), weights)
        row = 4 * columns
        views = [op("view_2d", slots, columns, tokens, top_k * row, k * row) for k in range(top_k)]
        return functools.reduce(functools.partial(op, "add"), views)
