"""Packed weights in someone else's memory."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.engine._native import Plan
from moe_cpu.errors import ModelError
from moe_cpu.kernels import available_isas, load_kernels, supported_types
from moe_cpu.weights.formats import FORMATS

MAX_DIMENSION = 1 << 24


class Tensor:
    """Weights of a ggml `type`, such as "Q4_K", whose logical `shape` is in NumPy order.

    `packed` is any buffer. It is not copied, unless it is an array with gaps between its rows.
    """

    def __init__(self, packed: Any, type: str, shape: Sequence[int], name: str = "tensor") -> None:
        self.type = type
        self.shape = tuple(map(operator.index, shape))
        self.name = name
        self._refusal: ModelError | None = None
        if type not in supported_types():
            raise ValueError(f"type {type!r} is not one of {', '.join(supported_types())}")
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"a tensor needs positive dimensions, not {self.shape}")
        self.nbytes = FORMATS[type].nbytes(self.shape)
        array = packed if isinstance(packed, np.ndarray) else np.asarray(memoryview(packed))
        if array.nbytes != self.nbytes:
            raise ValueError(
                f"{type} of shape {self.shape} takes {self.nbytes} bytes, not {array.nbytes}"
            )
        if not array.dtype.isnative or array.strides[-1:] != (array.itemsize,):
            array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        rows = np.asarray(array).view(np.uint8).reshape(*self.shape[:-1], -1)
        adjacent = rows[(0,) * max(0, rows.ndim - 2)].flags.c_contiguous
        self._packed = rows if adjacent else rows.copy()

    @classmethod
    def _refused(
        cls, type: str, shape: tuple[int, ...], name: str, nbytes: int, refusal: ModelError
    ) -> Tensor:
        """A file's tensor that can be listed, and raises `refusal` when it is used."""
        tensor = cls.__new__(cls)
        tensor.type, tensor.shape, tensor.name, tensor.nbytes = type, shape, name, nbytes
        tensor._refuse(refusal)
        return tensor

    def _refuse(self, refusal: ModelError) -> None:
        self._refusal = refusal
        self._packed = np.empty(0, np.uint8)

    @property
    def packed(self) -> NDArray[np.uint8]:
        """The bytes, shaped like the tensor but for the last axis."""
        packed = self._packed
        if self._refusal:
            raise ModelError(*self._refusal.args)
        return packed

    def __getitem__(self, index: Any) -> Tensor:
        """Some experts or rows. Integers and contiguous slices give a view."""
        packed = self.packed[(*np.index_exp[index], slice(None))]
        if packed.shape[-1] != self.packed.shape[-1]:
            raise IndexError("a tensor's last axis cannot be indexed")
        return Tensor(packed, self.type, (*packed.shape[:-1], self.shape[-1]), self.name)

    def _matrices(self) -> NDArray[np.uint8]:
        """The bytes as (matrices, rows, row bytes), which is what the kernels take."""
        packed = self.packed
        if max(self.shape) > MAX_DIMENSION:
            raise ValueError(f"{self.name} has shape {self.shape}; the limit is {MAX_DIMENSION}")
        return packed.reshape(-1, *np.atleast_2d(packed).shape[-2:])

    def dequantize(self) -> NDArray[np.float32]:
        matrices = self._matrices()
        plan = Plan(load_kernels(available_isas()[0]))
        plan.set_projection((matrices, self.type, self.shape[-1], None, None))
        values = np.empty((*matrices.shape[:2], self.shape[-1]), np.float32)
        plan.dequantize(values)
        return values.reshape(self.shape)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.type}, {self.shape})"
