"""llama.cpp's CPU backend through ctypes, as the peer to race and to compare errors with."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.tensor import Tensor

Pointer = ctypes.c_void_p
_F32, _I32 = FORMATS["F32"].type_id, FORMATS["I32"].type_id
_DISCARD_LOG = ctypes.CFUNCTYPE(None)(lambda: None)


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", Pointer), ("no_alloc", ctypes.c_bool))


class _TensorHead(ctypes.Structure):
    """ggml_tensor, as far as the field that is set once its weights can be repacked."""

    _fields_ = (("fields", ctypes.c_char * 320), ("extra", Pointer))


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def has_type(type: str) -> bool:
    return type != "PQ2_0"


@functools.cache
def library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        raise ImportError("comparing with llama.cpp needs the `peer` extra")
    loaded = ctypes.CDLL(str(min(Path(spec.origin).parent.glob("lib/*ggml-cpu.*"))))
    loaded.ggml_cpu_init()
    loaded.ggml_log_set(_DISCARD_LOG, None)
    return loaded


def call(name: str, *arguments: Any, returns: Any = Pointer) -> Any:
    """ggml_<name>. Python integers are passed as 64 bits, and arrays as their address."""
    function = library()[name if name.startswith("_") else f"ggml_{name}"]
    function.restype = returns
    converted = (
        ctypes.c_int64(a) if isinstance(a, int) else a.ctypes if isinstance(a, np.ndarray) else a
        for a in arguments
    )
    result = function(*converted)
    return Pointer(result) if returns is Pointer else result


class _Graphs:
    """A copy of some weights in ggml's memory, and a graph for each shape of input."""

    def __init__(self, tensors: Sequence[Tensor], threads: int, repack: bool) -> None:
        self._backend = call("backend_cpu_init")
        call("backend_cpu_set_n_threads", self._backend, threads)
        self._contexts = [call("init", _InitParams(1 << 20, None, True))]
        self._graphs: dict[tuple[int, ...], tuple[Pointer, list[NDArray[Any]]]] = {}
        self.weights = [self._tensor(FORMATS[t.type].type_id, t.shape) for t in tensors]
        memory = "_Z35ggml_backend_cpu_repack_buffer_typev" if repack else "backend_cpu_buffer_type"
        self._buffer = call("backend_alloc_ctx_tensors_from_buft", self._contexts[0], call(memory))
        if repack and not all(_TensorHead.from_address(w.value or 0).extra for w in self.weights):
            self.close()
            raise NotImplementedError("ggml does not repack these weights on this CPU")
        for target, tensor in zip(self.weights, tensors, strict=True):
            call(
                "backend_tensor_set", target, np.ascontiguousarray(tensor.packed), 0, tensor.nbytes
            )

    def op(self, name: str, *arguments: Any) -> Pointer:
        result: Pointer = call(name, self._contexts[-1], *arguments)
        return result

    def _tensor(self, type_id: int, shape: Sequence[int]) -> Pointer:
        return self.op("new_tensor", type_id, len(shape), np.array(shape[::-1], np.int64))

    def run(
        self, build: Callable[..., Pointer], inputs: list[NDArray[Any]], columns: int, floats: int
    ) -> NDArray[np.float32]:
        """`floats` bounds the graph's values. The next call of this shape overwrites the result."""
        key = tuple(array.size for array in inputs)
        if key not in self._graphs:
            self._contexts.append(call("init", _InitParams((16 << 20) + 4 * floats, None, False)))
            nodes = [self._tensor(_I32 if a.dtype.kind == "i" else _F32, a.shape) for a in inputs]
            nodes.append(build(*nodes))
            graph = self.op("new_graph")
            call("build_forward_expand", graph, nodes[-1])
            kinds = [
                (ctypes.c_int32 if a.dtype.kind == "i" else ctypes.c_float, a.shape) for a in inputs
            ]
            kinds.append((ctypes.c_float, (len(inputs[0]), columns)))
            self._graphs[key] = (
                graph,
                [
                    np.ctypeslib.as_array(
                        call("get_data", node, returns=ctypes.POINTER(kind)), shape
                    )
                    for node, (kind, shape) in zip(nodes, kinds, strict=True)
                ],
            )
        graph, views = self._graphs[key]
        for view, array in zip(views, inputs, strict=False):
            view[...] = array
        library().ggml_backend_graph_compute(self._backend, graph)
        return views[-1]

    def close(self) -> None:
        call("backend_buffer_free", self._buffer)
        call("backend_free", self._backend)
        for context in self._contexts:
            call("free", context)


class GgmlMatmul(_Graphs):
    def __init__(self, tensors: Sequence[Tensor], threads: int, repack: bool = False) -> None:
        super().__init__(tensors, threads, repack)
        self._rows = tensors[0].shape[0]

    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        floats = x.size + len(x) * self._rows
        return self.run(lambda x: self.op("mul_mat", self.weights[0], x), [x], self._rows, floats)


class GgmlExperts(_Graphs):
    """Routed SwiGLU experts as llama.cpp builds them: three mul_mat_id and a weighted sum."""

    def __init__(self, tensors: Sequence[Tensor], threads: int, repack: bool = False) -> None:
        super().__init__(tensors, threads, repack)
        _, self._width, self._hidden = tensors[0].shape

    def __call__(
        self, x: NDArray[np.float32], ids: NDArray[Any], weights: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        floats = ids.size * (4 * self._width + 5 * self._hidden)
        build = functools.partial(self._build, *ids.shape)
        return self.run(build, [x[:, None], ids, weights[..., None]], self._hidden, floats)

    def _build(
        self, tokens: int, top_k: int, x: Pointer, ids: Pointer, weights: Pointer
    ) -> Pointer:
        op, row = self.op, 4 * self._hidden
        gate, up, down = self.weights
        hidden = op("swiglu_split", op("mul_mat_id", gate, x, ids), op("mul_mat_id", up, x, ids))
        slots = op("mul", op("mul_mat_id", down, hidden, ids), weights)
        views = [
            op("view_2d", slots, self._hidden, tokens, top_k * row, k * row) for k in range(top_k)
        ]
        return functools.reduce(functools.partial(op, "add"), views)
