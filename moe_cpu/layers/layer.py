"""A whole MoE block: router, routed experts and shared expert, in one plan."""

import functools
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import FLOAT32, INT32, INT64, Floats, Ids, Out, token_array
from moe_cpu.engine.builder import ABSENT, PlanBuilder
from moe_cpu.errors import ModelError
from moe_cpu.layers.experts import Experts, routing_tables, window_tokens
from moe_cpu.layers.frozen import Frozen
from moe_cpu.layers.projection import Projection, as_projection
from moe_cpu.layers.routing import Router
from moe_cpu.layers.windows import Call, build_plan
from moe_cpu.weights.tensor import Tensor


@dataclass(frozen=True, eq=False, init=False, repr=False)
class MoeLayer(Frozen):
    """`experts(x, *route(x)) + sigmoid(shared_gate @ x) * shared(x)`, without norm or residual.

    Without a router, every call must bring its own routing. Where only the experts can be run,
    `refusal` is the error that says why; it may be given in the router's place.
    """

    experts: Experts
    router: Router | None
    shared: Experts | None
    shared_gate: Projection | None
    refusal: ModelError | None

    def __init__(
        self,
        experts: Experts,
        router: Router | ModelError | None,
        shared: Experts | None = None,
        shared_gate: Tensor | Projection | None = None,
        *,
        refusal: ModelError | None = None,
    ) -> None:
        if isinstance(router, ModelError):
            router, refusal = None, router
        for name, value, kind in [
            ("experts", experts, Experts),
            ("router", router, Router),
            ("shared", shared, Experts),
        ]:
            if not isinstance(value, kind) and (value is not None or name == "experts"):
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        if shared_gate is not None and shared is None:
            raise ValueError("shared_gate weighs the shared expert, and there is no shared expert")
        gate = None if shared_gate is None else as_projection(shared_gate, "shared_gate")
        self._set(experts=experts, router=router, shared=shared, shared_gate=gate, refusal=refusal)
        self._check_shapes()

    @functools.cached_property
    def hidden(self) -> int:
        return self.experts.hidden

    def __call__(
        self,
        x: ArrayLike,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        out: Out = None,
    ) -> Floats:
        """With `ids` and `weights`, they take the router's place."""
        return self._call(x, ids, weights).add_result(self.hidden, out).run()

    def submit(
        self,
        x: ArrayLike,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        out: Out = None,
    ) -> Future[Floats]:
        """Starts the call on a copy of its inputs. The work needs no GIL."""
        return self._call(x, ids, weights).add_result(self.hidden, out).submit()

    def route(self, x: ArrayLike) -> tuple[Ids, Floats]:
        """Each token's expert ids and weights, best first, as (..., k) arrays."""
        top_k, window = self._top_k_and_window
        x = token_array(x, self.hidden)
        shape = (*x.shape[:-1], top_k)
        ids, weights = np.empty(shape, INT32), np.empty(shape, FLOAT32)
        Call(self.experts.pool, self._routing_plan, window, (x,), [ids, weights], top_k).run()
        return ids.astype(INT64), weights

    def __repr__(self) -> str:
        top_k = f", top {self.router.top_k}" if self.router else ""
        return f"MoeLayer({self.experts}{top_k}{', shared expert' if self.shared else ''})"

    def _check_shapes(self) -> None:
        expected = []
        if self.router:
            expected.append((self.router.logits.weight, (self.experts.count, self.hidden)))
        if self.shared:
            expected.append((self.shared.up.weight, (self.shared.width, self.hidden)))
        if self.shared_gate:
            expected.append((self.shared_gate.weight, (1, self.hidden)))
        for tensor, shape in expected:
            if tensor.shape not in (shape, (1, *shape)):
                raise ValueError(f"{tensor.name} must have shape {shape}, not {tensor.shape}")

    def _usable_router(self) -> Router:
        if self.refusal:
            raise ModelError(*self.refusal.args)
        if self.router is None:
            raise ValueError("this layer has no router; call it as layer(x, ids, weights)")
        return self.router

    def _window(self, top_k: int) -> int:
        experts = self.experts
        width = experts.width + (self.shared.width // top_k if self.shared else 0)
        return window_tokens(experts.count, experts.hidden, width, top_k)

    @functools.cached_property
    def _top_k_and_window(self) -> tuple[int, int]:
        top_k = self._usable_router().top_k
        return top_k, self._window(top_k)

    def _call(self, x: ArrayLike, ids: ArrayLike | None, weights: ArrayLike | None) -> Call:
        if (ids is None) != (weights is None):
            raise TypeError("give both ids and weights, or neither")
        if ids is None or weights is None or self.refusal:
            top_k, window = self._top_k_and_window
            x = token_array(x, self.hidden)
            return Call(self.experts.pool, self._whole_plan, window, (x,), [], top_k)
        x = token_array(x, self.hidden)
        tables = routing_tables(x.shape[:-1], ids, weights, self.experts.count)
        top_k, plan = tables[0].shape[-1], self._plan_for_given_routing
        return Call(self.experts.pool, plan, self._window(top_k), (x,), tables, top_k)

    def _add_block(
        self, plan: PlanBuilder, x: int, ids: int, weights: int, out: int, routes: bool = False
    ) -> None:
        """Steps that can run together are neighbours: the projections, and the experts' inputs."""
        logits, shared_weights = plan.new_buffer(), ABSENT
        router = self.router if routes else None
        if self.shared_gate:
            plan.prepare(x, self.shared_gate)
        if router:
            plan.project(x, router.logits, logits)
        if self.shared_gate:
            shared_weights = plan.new_buffer()
            plan.project(x, self.shared_gate, shared_weights)
        sets = [(self.experts, ids, weights)]
        if self.shared:
            sets.append((self.shared, ABSENT, shared_weights))
        for experts, _, _ in sets:
            for projection in experts.projections[:-1]:
                plan.prepare(x, projection)
        if router:
            plan.route(logits, router, ids, weights)
        if self.shared_gate:
            plan.sigmoid(shared_weights)
        plan.experts(x, sets, out)

    @functools.cached_property
    def _whole_plan(self) -> PlanBuilder:
        def add_steps(plan: PlanBuilder, x: int, out: int) -> None:
            self._add_block(plan, x, plan.new_buffer(), plan.new_buffer(), out, routes=True)

        return build_plan(self.experts.pool, 2, add_steps)

    @functools.cached_property
    def _plan_for_given_routing(self) -> PlanBuilder:
        return build_plan(self.experts.pool, 4, self._add_block)

    @functools.cached_property
    def _routing_plan(self) -> PlanBuilder:
        def add_steps(plan: PlanBuilder, x: int, ids: int, weights: int) -> None:
            router, logits = self._usable_router(), plan.new_buffer()
            plan.project(x, router.logits, logits)
            plan.route(logits, router, ids, weights)

        return build_plan(self.experts.pool, 3, add_steps)
