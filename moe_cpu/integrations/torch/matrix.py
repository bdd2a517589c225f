"""A packed matrix as a torch operator, whose gradient is the product with its transpose."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from moe_cpu.arrays import Floats
from moe_cpu.engine import ExpertPool
from moe_cpu.integrations.torch.gradients import check_differentiable, times_weight
from moe_cpu.integrations.torch.operands import Operand, can_run_directly, floats, like
from moe_cpu.layers.matmul import Matmul
from moe_cpu.layers.projection import Projection

type Order = NDArray[np.intp] | None


def dequantize(projection: Projection) -> Floats:
    values = projection.weight.dequantize()
    return values if projection.scale is None else values * np.float32(np.ravel(projection.scale))


class SharedInput:
    """Matrices that are multiplied by the same input one after another, such as Q, K and V.

    The first to be asked computes all the products in one call. The others take theirs from that
    call if their input has the same bytes, so callers need no order and no promise.
    """

    def __init__(self, matrices: Sequence[Sequence[Projection]], pool: ExpertPool | None) -> None:
        self._matrices, self._pool = matrices, pool
        self._matmul = Matmul(*(part for parts in matrices for part in parts), pool=pool)
        self._is_split = any(len(parts) > 1 for parts in matrices)
        self._waiting: tuple[object, dict[int, Floats]] = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, (self._matrices, self._pool)

    def products(self, x: Floats) -> Sequence[Floats]:
        results = self._matmul(x)
        if not self._is_split:
            return results
        each = iter(results)
        return [np.concatenate([next(each) for _ in parts], axis=-1) for parts in self._matrices]

    def product(self, index: int, x: Floats) -> Floats:
        if len(self._matrices) == 1:
            return self.products(x)[0]
        (earlier, waiting), given = self._waiting, (x.shape, x.tobytes())
        result = waiting.pop(index, None) if earlier == given else None
        if result is None:
            waiting = dict(enumerate(self.products(x)))
            result = waiting.pop(index)
        self._waiting = (given if waiting else None), waiting
        return result


class Matrix(Operand, abc.ABC):
    """A frozen matrix of `shape` (outputs, inputs) that torch tensors can be multiplied by."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = shape

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """`x @ matrix.T`, with the dtype and the device of `x`."""
        if can_run_directly(x):
            return like(x, self.multiply(floats(x)))
        return self.keep_for_backward(_multiply(self.key, x, self.shape[0], False))

    @abc.abstractmethod
    def multiply(self, x: Floats) -> Floats:
        """`x @ matrix.T`."""

    @abc.abstractmethod
    def multiply_transposed(self, y: Floats) -> Floats:
        """`y @ matrix`."""

    @abc.abstractmethod
    def dequantize(self) -> Floats:
        """The whole matrix, as a new array."""


class PackedMatrix(Matrix):
    """The rows of `parts`, one after another, then `[rows][:, columns]`.

    llama.cpp's converter splits and permutes some matrices. Here the weights stay as it left
    them, and the activations are reordered instead.
    """

    def __init__(
        self,
        parts: Sequence[Projection],
        rows: Order = None,
        columns: Order = None,
        pool: ExpertPool | None = None,
        shared: tuple[SharedInput, int] | None = None,
    ) -> None:
        self.parts, self.rows, self.columns, self.pool = tuple(parts), rows, columns, pool
        self.shared, self._index = shared or (SharedInput([self.parts], pool), 0)
        self._heights = [part.weight.shape[0] for part in parts]
        super().__init__((sum(self._heights), parts[0].weight.shape[1]))
        self._stored_columns = None if columns is None else np.argsort(columns)

    def __reduce__(self) -> tuple[Any, ...]:
        shared = self.shared, self._index
        return PackedMatrix, (self.parts, self.rows, self.columns, self.pool, shared)

    def multiply(self, x: Floats) -> Floats:
        if self._stored_columns is not None and x.shape[-1:] == self._stored_columns.shape:
            x = x.take(self._stored_columns, axis=-1)
        return self.in_row_order(self.shared.product(self._index, x))

    def in_row_order(self, product: Floats) -> Floats:
        return product if self.rows is None else product.take(self.rows, axis=-1)

    def multiply_transposed(self, y: Floats) -> Floats:
        stored = y if self.rows is None else y.take(np.argsort(self.rows), axis=-1)
        pieces = np.split(stored, np.cumsum(self._heights)[:-1], axis=-1)
        for part in self.parts:
            check_differentiable(part)
        result, *others = map(
            times_weight, pieces, self.parts, [self.pool] * len(pieces), strict=True
        )
        for other in others:
            result += other
        return result if self.columns is None else result.take(self.columns, axis=-1)

    def dequantize(self) -> Floats:
        values = np.concatenate([dequantize(part) for part in self.parts])
        values = values if self.rows is None else values[self.rows]
        return values if self.columns is None else values.take(self.columns, axis=1)


def sharing_input(matrices: Sequence[PackedMatrix]) -> list[PackedMatrix]:
    """The same matrices, which compute their products with one input in one call."""
    shared = SharedInput([matrix.parts for matrix in matrices], matrices[0].pool)
    return [
        PackedMatrix(matrix.parts, matrix.rows, matrix.columns, matrix.pool, (shared, index))
        for index, matrix in enumerate(matrices)
    ]


@torch.library.custom_op("moe_cpu::multiply", mutates_args=())
def _multiply(key: torch.Tensor, x: torch.Tensor, width: int, transposed: bool) -> torch.Tensor:
    matrix = Matrix.find(key)
    return like(x, (matrix.multiply_transposed if transposed else matrix.multiply)(floats(x)))


@_multiply.register_fake
def _(key: torch.Tensor, x: torch.Tensor, width: int, transposed: bool) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    key, x, _, ctx.transposed = inputs
    ctx.width = x.shape[-1]
    ctx.save_for_backward(key)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return None, _multiply(*ctx.saved_tensors, grad, ctx.width, not ctx.transposed), None, None


_multiply.register_autograd(_backward, setup_context=_remember)
