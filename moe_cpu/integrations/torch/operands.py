"""Passing our objects to torch's custom operators, and torch's tensors to our kernels."""

import itertools
import weakref
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_OPERANDS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_KEYS = itertools.count()


class Operand:
    """Frozen weights that an operator runs. It takes only tensors, so it finds them by `key`."""

    def __init__(self) -> None:
        key = next(_KEYS)
        _OPERANDS[key] = self
        with torch.inference_mode(False):
            self.key = torch.tensor(key, device="cpu")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def find(cls, key: torch.Tensor) -> Self:
        operand: Self = _OPERANDS[int(key)]
        return operand

    def keep_for_backward(self, result: torch.Tensor) -> torch.Tensor:
        """The graph holds the weights, since it may outlive their module."""
        if not torch.compiler.is_compiling() and result.grad_fn is not None:
            node: Any = result.grad_fn
            node.metadata["moe_cpu"] = self
        return result


def check_dtype(x: torch.Tensor) -> None:
    if x.dtype not in _DTYPES:
        raise TypeError(f"x must be float32, float16, bfloat16 or float64, not {x.dtype}")


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def can_run_directly(x: torch.Tensor) -> bool:
    """Whether no graph needs to know of a call. An operator's call costs tens of microseconds."""
    return not (
        torch.compiler.is_compiling() or x.is_meta or (x.requires_grad and torch.is_grad_enabled())
    )


def floats(x: torch.Tensor) -> NDArray[np.float32]:
    """CPU float32 is not copied."""
    if x.dtype is torch.float32 and x.is_cpu and not x.requires_grad:
        return x.numpy()
    return x.float().numpy(force=True)


def like(x: torch.Tensor, values: NDArray[np.float32]) -> torch.Tensor:
    """`values` with the dtype and the device of `x`."""
    result = torch.from_numpy(values)
    return result if x.dtype is torch.float32 and x.is_cpu else result.to(x.device, x.dtype)
