"""One weight matrix, or one for each expert, with its scale and bias."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import float_constants
from moe_cpu.layers.frozen import Frozen
from moe_cpu.weights.tensor import Tensor


def check_tensor(weight: object, name: str) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(
            f"{name} must be a Tensor, not {type(weight).__name__}; "
            "moe_cpu.quantize makes one from floats"
        )


@dataclass(frozen=True, eq=False)
class Projection(Frozen):
    """`scale * (weight @ x) + bias`. Each expert has one scale, and a bias for each row.

    The bias and the scale are kept as read-only float32 copies.
    """

    weight: Tensor
    bias: ArrayLike | None = None
    scale: ArrayLike | None = None

    def __post_init__(self) -> None:
        weight = self.weight
        check_tensor(weight, "a projection's weight")
        if self.bias is not None:
            name = f"the bias of {weight.name}"
            self._set(bias=float_constants(self.bias, weight.shape[:-1], name))
        if self.scale is not None:
            name = f"the scale of {weight.name}"
            scale = float_constants(self.scale, weight.shape[:-2], name)
            if np.isinf(scale).any():
                raise ValueError(f"{name} is infinite")
            self._set(scale=scale)

    def rows(self, rows: slice) -> Projection:
        """Some rows of every expert, as a view."""
        bias = None if self.bias is None else np.asarray(self.bias)[..., rows]
        return Projection(self.weight[..., rows, :], bias, self.scale)

    def halves(self) -> tuple[Projection, Projection]:
        """The first and the second half of the rows, as views: gate and up of a fused tensor."""
        weight = self.weight
        if len(weight.shape) not in (2, 3) or weight.shape[-2] % 2:
            raise ValueError(f"the rows of {weight.name} {weight.shape} have no two halves")
        half = weight.shape[-2] // 2
        return self.rows(slice(half)), self.rows(slice(half, None))


def as_projection(value: Tensor | Projection, name: str) -> Projection:
    """Raises now if the weights cannot be used."""
    if not isinstance(value, Projection):
        check_tensor(value, name)
        value = Projection(value)
    value.weight.matrices()
    return value
