"""A layer's routed experts, run with anyone's routing."""

import functools
import math
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.engine import ExpertPool, default_pool
from moe_cpu.engine._native import ACTIVATION_KINDS, Plan, first_bad_id
from moe_cpu.layers.projection import Projection, as_projection
from moe_cpu.layers.windows import Floats, Ids, Job, real_array, token_array
from moe_cpu.weights.tensor import Tensor

MAX_TOP_K = 1 << 16
MAX_WINDOW_TOKENS = 2048
MAX_WINDOW_VALUES = 1 << 25  # inputs and hidden activations: bounds the scratch memory
TOKENS_PER_EXPERT = 128  # past this, a longer window saves no unpacking
_USES_LIMITS = ("swiglu_clamp_before", "swiglu_clamp_after", "swiglu_oai", "situ")


@functools.lru_cache
def window_tokens(count: int, hidden: int, width: int, top_k: int) -> int:
    useful = min(TOKENS_PER_EXPERT * count // top_k, MAX_WINDOW_TOKENS)
    affordable = MAX_WINDOW_VALUES // (hidden + top_k * (width + 16))
    return max(1, min(max(useful, TOKENS_PER_EXPERT), affordable))


@dataclass(frozen=True)
class Activation:
    """How gate and up combine; docs/api.md has the formulas. `up_limit` defaults to `limit`."""

    name: str = "swiglu"
    limit: float | None = None
    up_limit: float | None = None

    def __post_init__(self) -> None:
        if self.name not in ACTIVATION_KINDS:
            raise ValueError(
                f"activation {self.name!r} is not one of {', '.join(ACTIVATION_KINDS)}"
            )
        if self.name == "swiglu_oai" and self.limit is None:
            object.__setattr__(self, "limit", 7.0)
        if self.up_limit is None:
            object.__setattr__(self, "up_limit", self.limit)
        if self.name not in _USES_LIMITS and self.up_limit is not None:
            raise ValueError(f"activation {self.name!r} takes no limit")
        if self.name in _USES_LIMITS and not 0 < (self.limit or 0) < math.inf:
            raise ValueError(f"activation {self.name!r} needs a positive limit, not {self.limit}")


class Experts:
    """The weighted sum of `down(activation(gate(x), up(x)))` over each token's experts.

    `gate` and `up` are (experts, width, hidden) and `down` is (experts, hidden, width); 2-D
    tensors are one expert. Without a gate, the activation applies to `up` alone. With
    `weights_input`, a routing weight multiplies the expert's input instead of its output.
    """

    def __init__(
        self,
        gate: Tensor | Projection | None,
        up: Tensor | Projection,
        down: Tensor | Projection,
        *,
        activation: str | Activation = "swiglu",
        weights_input: bool = False,
        pool: ExpertPool | None = None,
    ) -> None:
        self.gate = None if gate is None else as_projection(gate, "gate")
        self.up = as_projection(up, "up")
        self.down = as_projection(down, "down")
        self.activation = (
            activation if isinstance(activation, Activation) else Activation(activation)
        )
        self.weights_input = weights_input
        self.projections = [p for p in (self.gate, self.up, self.down) if p is not None]
        shapes = [projection.weight.shape for projection in self.projections]
        *leading, self.width, self.hidden = (1, *shapes[0])[-max(2, len(shapes[0])) :]
        expected = [shapes[0]] * (len(shapes) - 1) + [(*leading, self.hidden, self.width)]
        if len(shapes[0]) not in (2, 3) or shapes != expected:
            raise ValueError(
                "gate and up must be (experts, width, hidden) and down (experts, hidden, width), "
                f"not {', '.join(f'{p.weight.name} {p.weight.shape}' for p in self.projections)}"
            )
        if weights_input and any(p.bias is not None for p in self.projections[:-1]):
            raise ValueError("weights_input cannot be combined with a gate or up bias")
        self.count = math.prod(leading)
        self.nbytes = sum(projection.weight.nbytes for projection in self.projections)
        self.pool = pool or default_pool()
        plan = self.pool._new_plan()
        self._bind(plan, shared=False)
        self._plan: Plan | None = plan

    def __call__(
        self, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, *, out: Floats | None = None
    ) -> Floats:
        """`x` is (..., hidden); `ids` and `weights` are (..., k). Id -1 skips a slot."""
        return self._job(x, ids, weights, out).run()

    def submit(
        self, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, *, out: Floats | None = None
    ) -> Future[Floats]:
        """Starts the call on a copy of its inputs. The work needs no GIL."""
        return self._job(x, ids, weights, out).submit()

    def with_pool(self, pool: ExpertPool) -> Experts:
        """The same weights on another pool."""
        return Experts(
            self.gate,
            self.up,
            self.down,
            activation=self.activation,
            weights_input=self.weights_input,
            pool=pool,
        )

    def __repr__(self) -> str:
        types = "/".join(projection.weight.type for projection in self.projections)
        sizes = f"{self.count} of {self.hidden} x {self.width}"
        return f"Experts({sizes}, {types}, {self.activation.name})"

    def _bind(self, plan: Plan, shared: bool) -> None:
        how = self.activation
        plan.set_experts(
            shared,
            self.gate._source() if self.gate else None,
            self.up._source(),
            self.down._source(),
            (ACTIVATION_KINDS[how.name], how.limit or 0, how.up_limit or 0),
            self.weights_input,
        )

    def _job(self, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, out: Floats | None) -> Job:
        plan = self._plan
        if plan is None:
            raise ValueError("the model of these experts is closed")
        x = token_array(x, self.hidden)
        ids, weights = self._slots(x.shape[:-1], ids, weights)
        return Job(
            self.pool,
            plan,
            window_tokens(self.count, self.hidden, self.width, ids.shape[-1]),
            x,
            self.hidden,
            out,
            ids,
            weights,
        )

    def _slots(
        self, tokens: tuple[int, ...], ids: ArrayLike, weights: ArrayLike
    ) -> tuple[Ids, Floats]:
        """Checked copies."""
        given, weights = real_array(ids, "ids"), real_array(weights, "weights")
        if given.shape != weights.shape or given.shape[:-1] != tokens or not given.ndim:
            raise ValueError(
                f"ids and weights must both have shape ({''.join(f'{n}, ' for n in tokens)}k), "
                f"not {given.shape} and {weights.shape}"
            )
        top_k = given.shape[-1]
        if top_k > MAX_TOP_K:
            raise ValueError(f"a token has {top_k} slots; the limit is {MAX_TOP_K}")
        if top_k == 0:
            return self._slots(tokens, np.full((*tokens, 1), -1), np.zeros((*tokens, 1)))
        return self._checked_ids(given), weights.astype(np.float32, "C")

    def _checked_ids(self, given: NDArray[Any]) -> Ids:
        exact = given
        if given.dtype.kind != "i":  # fractions, NaN and huge values must not become valid ids
            wide = given.astype(np.float64)
            exact = np.where((wide == np.floor(wide)) & (abs(wide) < 2**31), wide, -2)
        checked = exact.astype(np.int64, "C")
        bad = first_bad_id(checked, self.count)
        if bad >= 0:
            raise ValueError(
                f"expert id {given.flat[bad]} is out of range: "
                f"use 0 to {self.count - 1}, or -1 to skip a slot"
            )
        return checked
