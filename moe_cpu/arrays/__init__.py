"""Turns a user's arrays and CPU torch tensors into the arrays that native code reads and writes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.arrays.float_mode import in_default_mode
from moe_cpu.arrays.ids import narrow_ids

type Floats = NDArray[np.float32]
type Ids = NDArray[np.int64]
type Out = Any  # a float32 array, or a CPU torch tensor of any float type

FLOAT32, INT32, INT64 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int64)


def _is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _detached(tensor: Any, name: str) -> Any:
    if not tensor.is_cpu:
        raise TypeError(f"{name} must be on the CPU, not on {tensor.device}")
    if not tensor.requires_grad:
        return tensor
    if sys.modules["torch"].is_grad_enabled():
        raise TypeError(
            f"{name} requires a gradient, which this call would drop; "
            "detach it, or use the modules of moe_cpu.integrations.torch"
        )
    return tensor.detach()


def _plain_array(value: ArrayLike, name: str) -> NDArray[Any]:
    if _is_torch_tensor(value):
        tensor = _detached(value, name)
        if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy has no bfloat16
            tensor = tensor.float()
        return np.asarray(tensor.numpy(force=True))
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values; fill them first")
    return np.asarray(value)


def real_array(value: ArrayLike, name: str) -> NDArray[Any]:
    """`value` as an array of floats, integers or booleans. It is not copied if it is one."""
    array = value if type(value) is np.ndarray else _plain_array(value, name)
    if array.dtype.kind not in "fiu" and not np.can_cast(array.dtype, np.float32):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def token_array(x: ArrayLike, width: int, name: str = "x") -> NDArray[Any]:
    array = x if type(x) is np.ndarray and x.dtype is FLOAT32 else real_array(x, name)
    if array.shape[-1:] != (width,):
        raise ValueError(f"{name} must have shape (..., {width}), not {array.shape}")
    return array


def to_floats(array: NDArray[Any], copy: bool = False) -> Floats:
    """Contiguous float32, rounded to nearest in any floating-point mode of the caller."""
    if array.dtype is FLOAT32:
        return array.astype(FLOAT32, "C", copy=copy)
    return in_default_mode(array.astype, FLOAT32, "C")


def float_constants(values: ArrayLike, shape: tuple[int, ...], name: str) -> Floats:
    """A read-only copy with no NaN. `values` must have `shape`, apart from axes of length one."""
    array = real_array(values, name)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    constants = to_floats(array, copy=True).reshape(shape)
    if np.isnan(constants).any():
        raise ValueError(f"{name} holds a NaN")
    constants.flags.writeable = False
    return constants


def to_ids(values: ArrayLike, experts: int) -> NDArray[np.int32]:
    """A contiguous copy of expert ids, each of which is -1 or below `experts`."""
    given = exact = real_array(values, "ids")
    if given.dtype.kind != "i":  # fractions, NaN and huge values must not become valid ids
        if given.dtype.kind == "b":
            raise TypeError("ids must hold expert numbers, not booleans; np.nonzero gives them")
        wide = given.astype(np.float64)
        exact = np.where((wide == np.floor(wide)) & (abs(wide) < 2**31), wide, -2)
    ids = np.empty(given.shape, INT32)
    bad = narrow_ids(exact.astype(INT64, "C", copy=False), ids, experts)
    if bad >= 0:
        raise ValueError(
            f"expert id {given.flat[bad]} is out of range: "
            f"use 0 to {experts - 1}, or -1 to skip a slot"
        )
    return ids


def direct_output(
    out: Out,
    shape: tuple[int, ...],
    inputs: Sequence[NDArray[Any]],
    weights: Sequence[NDArray[Any]],
) -> Floats | None:
    """Checks `out`. Returns it as an array, unless the result must go through `copy_output`."""
    array = out
    if type(out) is not np.ndarray and _is_torch_tensor(out) and out.is_floating_point():
        if out.requires_grad:
            raise TypeError("out must not require a gradient")
        integers = getattr(sys.modules["torch"], f"int{8 * out.itemsize}")
        array = _detached(out, "out").view(integers).numpy().view(f"f{max(2, out.itemsize)}")
    elif not isinstance(out, np.ndarray) or out.dtype != FLOAT32:
        kind = getattr(out, "dtype", type(out))
        raise TypeError(f"out must be a float32 array or a torch tensor of floats, not {kind}")
    elif type(out) is not np.ndarray:
        array = _plain_array(out, "out")
    flags = array.flags
    if array.shape != shape or not flags.writeable:
        raise ValueError(f"out must be writeable and of shape {shape}; its shape is {array.shape}")
    if not flags.c_contiguous and any(
        size > 1 and stride == 0 for size, stride in zip(shape, array.strides, strict=True)
    ):
        raise ValueError("out is broadcast, so its elements overlap each other")
    for packed in weights:
        if np.may_share_memory(array, packed) and np.shares_memory(array, packed):
            raise ValueError("out overlaps the weights, which the call would overwrite")
    for source in inputs:
        if np.may_share_memory(array, source):
            return None
    return array if array.dtype == FLOAT32 and flags.carray else None


def copy_output(result: Floats, out: Out) -> None:
    if _is_torch_tensor(out):
        torch = sys.modules["torch"]
        with torch.inference_mode(out.is_inference()):  # a future may finish on another thread
            out.copy_(torch.from_numpy(result))
    else:
        out[...] = result
