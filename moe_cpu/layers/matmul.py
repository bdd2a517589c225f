"""Tokens times weight matrices."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import FLOAT32, Floats, Out, token_array
from moe_cpu.engine.builder import PlanBuilder
from moe_cpu.engine.pool import ExpertPool, default_pool
from moe_cpu.layers.projection import Projection, as_projection, check_tensor
from moe_cpu.layers.windows import Call
from moe_cpu.weights.tensor import Tensor

WINDOW_TOKENS = 512
MAX_MATRICES = 8
_plans: WeakKeyDictionary[Tensor | Projection, dict[str, PlanBuilder]] = WeakKeyDictionary()


def _plan(projections: Sequence[Projection], pool: ExpertPool) -> PlanBuilder:
    width = projections[0].weight.shape[-1]
    for projection in projections:
        shape = projection.weight.shape
        if len(shape) != 2:
            raise ValueError(f"matmul needs a 2-D tensor, not one of shape {shape}")
        if shape[1] != width:
            raise ValueError(f"{projection.weight.name} is {shape[1]} wide, and not {width}")
    plan = PlanBuilder(pool.isa, 1 + len(projections))
    if len(projections) > 1:  # all are prepared first, so that the products can run together
        for projection in projections:
            plan.prepare(0, projection)
    for out, projection in enumerate(projections, 1):
        plan.project(0, projection, out)
    return plan


class Matmul:
    """Multiplies one input by up to eight matrices in one call, such as a layer's Q, K and V."""

    def __init__(self, *tensors: Tensor | Projection, pool: ExpertPool | None = None) -> None:
        if not 1 <= len(tensors) <= MAX_MATRICES:
            raise ValueError(f"Matmul takes 1 to {MAX_MATRICES} tensors, not {len(tensors)}")
        self._projections = tuple(as_projection(tensor, "tensor") for tensor in tensors)
        self._pool = pool or default_pool()
        self._plan = _plan(self._projections, self._pool)
        self._rows = [projection.weight.shape[0] for projection in self._projections]
        self._width = self._projections[0].weight.shape[1]

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self._projections

    @property
    def pool(self) -> ExpertPool:
        return self._pool

    def __call__(self, x: ArrayLike) -> tuple[Floats, ...]:
        """`x @ tensor.T` for each tensor."""
        x = token_array(x, self._width)
        leading = x.shape[:-1]
        results = [np.empty((*leading, rows), FLOAT32) for rows in self._rows]
        Call(self._pool, self._plan, WINDOW_TOKENS, (x,), results).run()
        return tuple(results)

    def __reduce__(self) -> tuple[Callable[..., Matmul], tuple[Projection, ...]]:
        return partial(Matmul, pool=self._pool), self._projections

    def __repr__(self) -> str:
        return f"Matmul({', '.join(repr(projection.weight) for projection in self._projections)})"


def matmul(
    tensor: Tensor | Projection, x: ArrayLike, *, out: Out = None, pool: ExpertPool | None = None
) -> Floats:
    """`x @ tensor.T`, for a tensor of shape (rows, width) and `x` of shape (..., width)."""
    pool = pool or default_pool()
    weight = tensor.weight if isinstance(tensor, Projection) else tensor
    check_tensor(weight, "tensor")
    plans = _plans.get(tensor) or _plans.setdefault(tensor, {})
    plan = plans.get(pool.isa)
    if plan is None or weight.refusal:
        plan = plans[pool.isa] = _plan((as_projection(tensor, "tensor"),), pool)
    rows, width = weight.shape
    return Call(pool, plan, WINDOW_TOKENS, (token_array(x, width),), []).add_result(rows, out).run()
