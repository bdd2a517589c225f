"""The RMS norms inside a layer."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import float_constants
from moe_cpu.layers.frozen import Frozen


@dataclass(frozen=True, eq=False)
class RmsNorm(Frozen):
    """`x / sqrt(mean(x**2) + epsilon) * weight`. With `weight_first`, the norm of `x * weight`."""

    weight: ArrayLike | None = None
    epsilon: float = 1e-6
    weight_first: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.epsilon < math.inf:
            raise ValueError(f"a norm's epsilon must be positive and finite, not {self.epsilon}")
        if self.weight is not None:
            weight = float_constants(self.weight, (np.size(self.weight),), "a norm's weight")
            if np.isinf(weight).any():
                raise ValueError("a norm's weight is infinite")
            self._set(weight=weight)


def check_norm(norm: RmsNorm | None, width: int, name: str) -> None:
    if not isinstance(norm, RmsNorm | None):
        raise TypeError(f"{name} must be an RmsNorm, not {type(norm).__name__}")
    if norm and norm.weight is not None and np.size(norm.weight) != width:
        raise ValueError(f"{name} must have {width} weights, not {np.size(norm.weight)}")
