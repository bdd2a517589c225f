"""A router: how a token's logits become expert ids and weights."""

import math
import numbers
from dataclasses import dataclass

from numpy.typing import ArrayLike

from moe_cpu.arrays import float_constants
from moe_cpu.engine.builder import GATINGS
from moe_cpu.layers.frozen import Frozen
from moe_cpu.layers.projection import Projection, as_projection

__all__ = ["GATINGS", "Router"]


@dataclass(frozen=True, eq=False)
class Router(Frozen):
    """Chooses the `top_k` best scores, or logits, and the lowest id among equals.

    `logits` may be given as a bare tensor. `selection_bias` and the groups decide only who is
    chosen, never a weight.
    """

    logits: Projection
    top_k: int
    gating: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    selection_bias: ArrayLike | None = None
    selects_on_logits: bool = False
    groups: int = 1
    groups_used: int = 1
    least_sum: float = 2.0**-14

    def __post_init__(self) -> None:
        self._set(logits=as_projection(self.logits, "logits"))
        weight = self.logits.weight
        if len(weight.shape) != 2:
            raise ValueError(f"{weight.name} must be (experts, hidden), not {weight.shape}")
        if self.gating not in GATINGS:
            raise ValueError(f"gating {self.gating!r} is not one of {', '.join(GATINGS)}")
        for name in ("top_k", "groups", "groups_used"):
            count = getattr(self, name)
            if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 0:
                raise ValueError(f"{name} must be a count, not {count!r}")
        if not math.isfinite(self.scale):
            raise ValueError(f"a router's scale must be finite, not {self.scale}")
        if not 0 <= self.least_sum < math.inf:
            raise ValueError(f"least_sum must be finite and not negative, not {self.least_sum}")
        if self.selection_bias is not None:
            bias = float_constants(self.selection_bias, weight.shape[:1], "the selection bias")
            self._set(selection_bias=bias)
        self._check_groups(weight.shape[0])

    def _check_groups(self, experts: int) -> None:
        eligible = experts
        if self.groups > 1:
            if experts % self.groups or experts < 2 * self.groups or self.groups_used > self.groups:
                raise ValueError(
                    f"{experts} experts cannot form {self.groups} equal groups of two or more, "
                    f"{self.groups_used} of them used"
                )
            eligible = experts // self.groups * self.groups_used
        if not 1 <= self.top_k <= eligible:
            raise ValueError(f"a token cannot use {self.top_k} of {eligible} eligible experts")
