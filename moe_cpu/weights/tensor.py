"""Packed weights in someone else's memory."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.arrays import Floats
from moe_cpu.arrays.float_mode import in_default_mode
from moe_cpu.errors import ModelError
from moe_cpu.kernels import supported_types
from moe_cpu.kernels.tables import dequantize
from moe_cpu.weights.faults import Reading
from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.mapping import MappedFile, Stamp, buffer_of, map_again
from moe_cpu.weights.rotation import Rotation
from moe_cpu.weights.watch import FileWatch

MAX_DIMENSION = 1 << 24


class Tensor:
    """Weights of a ggml `type`, such as "Q4_K", whose logical `shape` is in NumPy order.

    `packed` is any buffer. It is not copied, unless it is an array whose rows run backwards,
    overlap, or have gaps inside them. With a `rotation`, `packed` holds Hadamard-folded weights;
    products and `dequantize` give the results of the weights before folding.
    """

    refusal: ModelError | None = None  # why the tensor cannot be used
    watch: FileWatch | None = None  # of the mapped file that its bytes lie in
    rotation: Rotation | None = None

    def __init__(
        self,
        packed: Any,
        type: str,
        shape: Sequence[int],
        name: str = "tensor",
        rotation: Rotation | None = None,
    ) -> None:
        shape = tuple(map(operator.index, shape))
        if type not in supported_types():
            raise ValueError(f"type {type!r} is not one of {', '.join(supported_types())}")
        if not shape or min(shape) < 1:
            raise ValueError(f"a tensor needs positive dimensions, not {shape}")
        if rotation is not None:
            if not isinstance(rotation, Rotation):
                raise TypeError(f"rotation must be a Rotation, not {rotation!r}")
            rotation.check_width(shape[-1])
        self.type, self.shape, self.name, self.rotation = type, shape, name, rotation
        self.nbytes = FORMATS[type].nbytes(shape)
        array = packed if isinstance(packed, np.ndarray) else np.asarray(memoryview(packed))
        if array.nbytes != self.nbytes:
            raise ValueError(
                f"{type} of shape {shape} takes {self.nbytes} bytes, not {array.nbytes}"
            )
        if not array.dtype.isnative or array.strides[-1:] != (array.itemsize,):
            array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        rows = np.asarray(array).view(np.uint8).reshape(*shape[:-1], -1)
        in_order = rows.ndim == 1 or rows.shape[-2] == 1 or rows.strides[-2] >= rows.shape[-1]
        self._packed = rows if in_order else rows.copy()
        mapping = buffer_of(self._packed)
        if isinstance(mapping, MappedFile):
            self.watch = mapping.watch
            mapping.watch.tensors.add(self)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("type", "shape", "nbytes", "rotation") and name in vars(self):
            raise AttributeError(f"a tensor's {name} cannot change; make a new Tensor")
        super().__setattr__(name, value)

    def refuse(self, refusal: ModelError) -> None:
        """Lets go of the bytes. Later use raises `refusal`."""
        self.refusal = refusal
        self._packed = np.empty(0, np.uint8)

    @property
    def packed(self) -> NDArray[np.uint8]:
        """The bytes, shaped like the tensor but for the last axis."""
        packed = self._packed
        if self.refusal:
            raise ModelError(*self.refusal.args)
        if self.watch is not None:
            self.watch.checked_mapping()
        return packed

    def __getitem__(self, index: Any) -> Tensor:
        """Some experts or rows, as NumPy would choose them. Integers and slices give a view."""
        items, packed = np.index_exp[index], self.packed
        if not (items and isinstance(items[-1], slice) and items[-1] == slice(None)):
            axes = sum(
                max(1, np.ndim(item)) if np.asarray(item).dtype == bool else 1
                for item in items
                if item is not None and item is not ...
            )
            if axes >= packed.ndim or any(item is ... for item in items[:-1]):
                raise IndexError(
                    "a tensor's last axis is packed, and cannot be indexed; "
                    "choose rows with tensor[..., rows, :], or dequantize() first"
                )
        packed = packed[index]
        shape = (*packed.shape[:-1], self.shape[-1])
        return Tensor(packed, self.type, shape, self.name, self.rotation)

    def matrices(self) -> NDArray[np.uint8]:
        """The bytes as (matrices, rows, row bytes), which is what the kernels take."""
        packed = self.packed
        if max(self.shape) > MAX_DIMENSION:
            raise ValueError(f"{self.name} has shape {self.shape}; the limit is {MAX_DIMENSION}")
        return packed.reshape(-1, packed.shape[-2] if packed.ndim > 1 else 1, packed.shape[-1])

    def dequantize(self) -> Floats:
        values = np.empty(self.shape, np.float32)
        with Reading(self.watch):
            dequantize(self.matrices(), self.type, self.shape[-1], values)
        if self.rotation:
            in_default_mode(self.rotation.unfold, values)
        return values

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A tensor of a file is pickled by its path and place, without the bytes."""
        description = self.type, self.shape, self.name, self.rotation
        packed = self.packed
        file = buffer_of(packed)
        if not isinstance(file, MappedFile):
            return Tensor, (packed, *description)
        place = file.offset_of(packed), packed.shape, packed.strides
        return _tensor_in_file, (file.absolute_path, file.stamp, place, description)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.type}, {self.shape})"


def _tensor_in_file(
    path: Path,
    stamp: Stamp,
    place: tuple[int, tuple[int, ...], tuple[int, ...]],
    description: tuple[str, tuple[int, ...], str, Rotation | None],
) -> Tensor:
    offset, shape, strides = place
    data = np.frombuffer(map_again(path, stamp), np.uint8)
    return Tensor(np.ndarray(shape, np.uint8, data, offset, strides), *description)
