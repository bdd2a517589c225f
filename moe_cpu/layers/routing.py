"""A router: how a token's logits become expert ids and weights."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from moe_cpu.engine._native import Plan
from moe_cpu.layers.projection import Projection, flat_floats

# In the order of GGUF's expert_gating_func, which counts from 1.
GATINGS = ("softmax", "sigmoid", "softmax_of_chosen", "sqrt_softplus")


@dataclass(frozen=True, eq=False)
class Router:
    """Chooses the `top_k` best scores, or logits, and the lowest id among equals.

    `selection_bias` and the groups decide only who is chosen, never a weight.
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
        weight = self.logits.weight
        if len(weight.shape) != 2:
            raise ValueError(f"{weight.name} must be (experts, hidden), not {weight.shape}")
        if self.gating not in GATINGS:
            raise ValueError(f"gating {self.gating!r} is not one of {', '.join(GATINGS)}")
        eligible = experts = weight.shape[0]
        if self.groups > 1:
            if experts % self.groups or experts < 2 * self.groups or self.groups_used > self.groups:
                raise ValueError(
                    f"{experts} experts cannot form {self.groups} equal groups of two or more, "
                    f"{self.groups_used} of them used"
                )
            eligible = experts // self.groups * self.groups_used
        if not 1 <= self.top_k <= eligible:
            raise ValueError(f"a token cannot use {self.top_k} of {eligible} eligible experts")

    def _bind(self, plan: Plan) -> None:
        plan.set_projection(self.logits._source())
        plan.set_selection(
            self.top_k,
            GATINGS.index(self.gating) + 1,
            self.selects_on_logits,
            flat_floats(self.selection_bias, self.logits.weight.shape[:1], "the selection bias"),
            self.groups,
            self.groups_used if self.groups > 1 else 1,
            self.normalize,
            self.least_sum,
            self.scale,
        )
