"""A layer, or its routed experts, as an inference-only torch module."""

import itertools
import weakref
from typing import ClassVar

import torch

from moe_cpu.layers.experts import Experts
from moe_cpu.layers.layer import MoeLayer

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class _Target:
    """What a module runs. An operator takes only tensors, so a compiled graph finds it by key."""

    by_key: ClassVar[weakref.WeakValueDictionary[int, _Target]] = weakref.WeakValueDictionary()
    _keys = itertools.count()

    def __init__(self, runs: MoeLayer | Experts) -> None:
        self.runs = runs
        key = next(self._keys)
        self.by_key[key] = self
        self.key = torch.tensor(key, device="cpu")

    def __deepcopy__(self, memo: object) -> _Target:
        return self

    def run(
        self, x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        runs, values = self.runs, x.float().numpy(force=True)
        if ids is not None and weights is not None:
            experts = runs.experts if isinstance(runs, MoeLayer) else runs
            y = experts(values, ids.numpy(force=True), weights.float().numpy(force=True))
        elif isinstance(runs, MoeLayer) and ids is None and weights is None:
            y = runs(values)
        else:
            raise TypeError("routed experts need both ids and weights")
        return torch.from_numpy(y).to(x.device, x.dtype)


@torch.library.custom_op("moe_cpu::run", mutates_args=())
def _run(
    key: torch.Tensor, x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None
) -> torch.Tensor:
    return _Target.by_key[int(key)].run(x, ids, weights)


@_run.register_fake
def _(
    key: torch.Tensor, x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty(x.shape)


class MoeModule(torch.nn.Module):
    """`module(x)` runs a whole layer, and `module(x, ids, weights)` the routed experts alone.

    The result has the dtype and device of `x`; the work is done on the CPU in float32.
    Contiguous CPU float32 is not copied. The module has no parameters.
    """

    def __init__(self, layer: MoeLayer | Experts) -> None:
        super().__init__()
        if not isinstance(layer, MoeLayer | Experts):
            raise TypeError(f"expected a MoeLayer or Experts, not {type(layer).__name__}")
        self._target = _Target(layer)

    @property
    def layer(self) -> MoeLayer | Experts:
        return self._target.runs

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.dtype not in _DTYPES:
            raise TypeError(f"x must be float32, float16, bfloat16 or float64, not {x.dtype}")
        if torch.is_grad_enabled() and (
            x.requires_grad or (weights is not None and weights.requires_grad)
        ):
            raise RuntimeError(
                "moe_cpu is inference-only and computes no gradients: "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
        if torch.compiler.is_compiling() or x.is_meta:
            result: torch.Tensor = _run(self._target.key, x, ids, weights)
            return result
        return self._target.run(x, ids, weights)

    def extra_repr(self) -> str:
        return repr(self.layer)
