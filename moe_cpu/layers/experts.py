"""A layer's routed experts, run with anyone's routing."""

import copy
import functools
import math
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import Floats, Out, real_array, to_floats, to_ids, token_array
from moe_cpu.engine.builder import ACTIVATION_KINDS, PlanBuilder
from moe_cpu.engine.pool import Arguments, ExpertPool, default_pool
from moe_cpu.layers.frozen import Frozen
from moe_cpu.layers.norm import RmsNorm, check_norm
from moe_cpu.layers.projection import Projection, as_projection
from moe_cpu.layers.windows import Call, build_plan
from moe_cpu.weights.tensor import Tensor

MAX_TOP_K = 1 << 16
MAX_WINDOW_TOKENS = 2048
MAX_WINDOW_VALUES = 1 << 25  # inputs and activations: bounds the scratch memory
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
        no_up_limit = self.name == "situ" and self.up_limit == 0
        if self.name in _USES_LIMITS and not (no_up_limit or (self.up_limit or 0) > 0):
            raise ValueError(f"up_limit must be positive, not {self.up_limit}")


def routing_tables(
    tokens: tuple[int, ...], ids: ArrayLike, weights: ArrayLike, experts: int
) -> Arguments:
    """Checked copies of a caller's routing, for tokens of this shape."""
    ids, weights = real_array(ids, "ids"), real_array(weights, "weights")
    if ids.shape != weights.shape or ids.shape[:-1] != tokens or not ids.ndim:
        raise ValueError(
            f"ids and weights must both have shape ({''.join(f'{n}, ' for n in tokens)}k), "
            f"not {ids.shape} and {weights.shape}"
        )
    top_k = ids.shape[-1]
    if top_k > MAX_TOP_K:
        raise ValueError(f"a token has {top_k} slots; the limit is {MAX_TOP_K}")
    if top_k == 0:
        ids, weights = np.full((*tokens, 1), -1), np.zeros((*tokens, 1))
    return [to_ids(ids, experts), to_floats(weights, copy=True)]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Experts(Frozen):
    """The weighted sum of `down(activation(gate(x), up(x)))` over each token's experts.

    `gate` and `up` are (experts, width, hidden) and `down` is (experts, hidden, width); 2-D
    tensors are one expert. Without a gate, the activation applies to `up` alone. With
    `weights_input`, a routing weight multiplies the expert's input instead of its output.
    `output_norm` applies to each expert's output, before its weight.
    """

    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    weights_input: bool
    pool: ExpertPool
    output_norm: RmsNorm | None = None

    def __init__(
        self,
        gate: Tensor | Projection | None,
        up: Tensor | Projection,
        down: Tensor | Projection,
        *,
        activation: str | Activation = "swiglu",
        weights_input: bool = False,
        output_norm: RmsNorm | None = None,
        pool: ExpertPool | None = None,
    ) -> None:
        self._set(
            gate=None if gate is None else as_projection(gate, "gate"),
            up=as_projection(up, "up"),
            down=as_projection(down, "down"),
            activation=activation if isinstance(activation, Activation) else Activation(activation),
            weights_input=weights_input,
            output_norm=output_norm,
            pool=pool or default_pool(),
        )
        *inward, outward = [projection.weight.shape for projection in self.projections]
        transposed = (*outward[:-2], *outward[:-3:-1])
        if len(outward) not in (2, 3) or any(shape != transposed for shape in inward):
            raise ValueError(
                "gate and up must be (experts, width, hidden) and down (experts, hidden, width), "
                f"not {', '.join(f'{p.weight.name} {p.weight.shape}' for p in self.projections)}"
            )
        if weights_input and any(p.bias is not None for p in self.projections[:-1]):
            raise ValueError("weights_input cannot be combined with a gate or up bias")
        check_norm(output_norm, self.hidden, "output_norm")

    @property
    def projections(self) -> list[Projection]:
        return [p for p in (self.gate, self.up, self.down) if p is not None]

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.down.weight.shape[:-2])

    @functools.cached_property
    def hidden(self) -> int:
        """The size of a token, going in and coming out."""
        return self.down.weight.shape[-2]

    @functools.cached_property
    def width(self) -> int:
        """The size of an expert's activations."""
        return self.down.weight.shape[-1]

    @functools.cached_property
    def slot_values(self) -> int:
        """The values that a window keeps for each slot."""
        rotated = self.width if self.down.weight.rotation else 0
        return self.width + rotated + (self.hidden if self.output_norm else 0)

    @property
    def nbytes(self) -> int:
        return sum(projection.weight.nbytes for projection in self.projections)

    def __call__(
        self, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, *, out: Out = None
    ) -> Floats:
        """`x` is (..., hidden); `ids` and `weights` are (..., k). Id -1 skips a slot."""
        return self._call(x, ids, weights, out).run()

    def submit(
        self, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, *, out: Out = None
    ) -> Future[Floats]:
        """Starts the call on a copy of its inputs. The work needs no GIL."""
        return self._call(x, ids, weights, out).submit()

    def with_pool(self, pool: ExpertPool) -> Experts:
        """The same weights on another pool."""
        return copy.replace(self, pool=pool)

    def __repr__(self) -> str:
        types = "/".join(projection.weight.type for projection in self.projections)
        sizes = f"{self.count} of {self.hidden} x {self.width}"
        return f"Experts({sizes}, {types}, {self.activation.name})"

    @functools.cached_property
    def _plan(self) -> PlanBuilder:
        def add_steps(plan: PlanBuilder, x: int, ids: int, weights: int, out: int) -> None:
            plan.experts(x, [(self, ids, weights)], out)

        return build_plan(self.pool, 4, add_steps)

    def _call(self, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, out: Out) -> Call:
        x = token_array(x, self.hidden)
        tables = routing_tables(x.shape[:-1], ids, weights, self.count)
        top_k = tables[0].shape[-1]
        window = window_tokens(self.count, self.hidden, self.slot_values, top_k)
        return Call(self.pool, self._plan, window, (x,), tables, top_k).add_result(self.hidden, out)
