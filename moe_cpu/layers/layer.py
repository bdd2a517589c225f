"""A whole MoE block: router, routed experts, shared expert and any further parts, in one plan."""

import functools
import math
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.arrays import FLOAT32, INT32, INT64, Floats, Ids, Out, token_array
from moe_cpu.engine.builder import ABSENT, PlanBuilder
from moe_cpu.engine.pool import Arguments
from moe_cpu.errors import ModelError
from moe_cpu.layers.experts import Experts, routing_tables, window_tokens
from moe_cpu.layers.frozen import Frozen
from moe_cpu.layers.parts import GroupedExperts, Latent
from moe_cpu.layers.projection import Projection, as_projection
from moe_cpu.layers.routing import Router
from moe_cpu.layers.windows import Call, build_plan
from moe_cpu.weights.tensor import Tensor


class _Buffers(NamedTuple):
    """Of a plan. Those that a call brings are its arguments, in this order."""

    x: int
    router_input: int = ABSENT
    token_ids: int = ABSENT
    ids: int = ABSENT
    weights: int = ABSENT
    out: int = ABSENT


@dataclass(frozen=True, eq=False, init=False, repr=False)
class MoeLayer(Frozen):
    """`scale * (experts(x, *route(x)) + sigmoid(shared_gate @ x) * shared(x))`.

    `grouped` follows the routed experts, and `latent` surrounds both. The norms and the residual
    around the block are the caller's. Without a router, every call must bring its own routing.
    Where only the experts can be run, `refusal` is the error that says why; it may be given in the
    router's place.
    """

    experts: Experts
    router: Router | None
    shared: Experts | None
    shared_gate: Projection | None
    refusal: ModelError | None
    latent: Latent | None = None
    grouped: GroupedExperts | None = None
    scale: float = 1.0

    def __init__(
        self,
        experts: Experts,
        router: Router | ModelError | None,
        shared: Experts | None = None,
        shared_gate: Tensor | Projection | None = None,
        *,
        latent: Latent | None = None,
        grouped: GroupedExperts | None = None,
        scale: float = 1.0,
        refusal: ModelError | None = None,
    ) -> None:
        if isinstance(router, ModelError):
            router, refusal = None, router
        for name, value, kind in [
            ("experts", experts, Experts),
            ("router", router, Router),
            ("shared", shared, Experts),
            ("latent", latent, Latent),
            ("grouped", grouped, GroupedExperts),
        ]:
            if not isinstance(value, kind) and (value is not None or name == "experts"):
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        if shared_gate is not None and shared is None:
            raise ValueError("shared_gate weighs the shared expert, and there is no shared expert")
        if grouped and not router:
            raise ValueError("grouped experts take their weights from a router, and there is none")
        if not math.isfinite(scale):
            raise ValueError(f"a layer's scale must be finite, not {scale}")
        gate = None if shared_gate is None else as_projection(shared_gate, "shared_gate")
        self._set(experts=experts, router=router, shared=shared, shared_gate=gate, refusal=refusal)
        self._set(latent=latent, grouped=grouped, scale=scale)
        self._check_shapes()

    @functools.cached_property
    def hidden(self) -> int:
        """The size of a token. With latent projections, `experts.hidden` is another."""
        return self.latent.down.weight.shape[1] if self.latent else self.experts.hidden

    @functools.cached_property
    def needs(self) -> tuple[str, ...]:
        """The keywords that `layer(x)` and `route(x)` cannot do without."""
        return tuple(self.router.needs) if self.router else ()

    def __call__(
        self,
        x: ArrayLike,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        out: Out = None,
    ) -> Floats:
        """With `ids` and `weights`, they take the router's place.

        The router reads `router_input` in place of x. `token_ids` has each token's number in the
        vocabulary, or -1 for an embedding of other media; any layer takes it, and some need it.
        """
        call = self._call(x, ids, weights, router_input, token_ids)
        return call.add_result(self.hidden, out).run()

    def submit(
        self,
        x: ArrayLike,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        out: Out = None,
    ) -> Future[Floats]:
        """Starts the call on a copy of its inputs. The work needs no GIL."""
        call = self._call(x, ids, weights, router_input, token_ids)
        return call.add_result(self.hidden, out).submit()

    def route(
        self,
        x: ArrayLike,
        *,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
    ) -> tuple[Ids, Floats]:
        """Each token's expert ids and weights, best first, as (..., k) arrays."""
        top_k, window = self._top_k_and_window
        x = token_array(x, self.hidden)
        shape = (*x.shape[:-1], top_k)
        ids, weights = np.empty(shape, INT32), np.empty(shape, FLOAT32)
        tables: Arguments = [ids, weights]
        names: tuple[str, ...] = "x", "ids", "weights"
        if self.needs or router_input is not None or token_ids is not None:
            x = self._router_inputs(x, router_input)[-1]
            if tokens := self._token_tables(x, token_ids):
                tables, names = tokens + tables, ("x", "token_ids", "ids", "weights")
        Call(self.experts.pool, self._plan(names), window, (x,), tables, top_k).run()
        return ids.astype(INT64), weights

    def __repr__(self) -> str:
        parts = {
            f"top {self.router and self.router.top_k}": self.router,
            "shared expert": self.shared,
            f"latent from {self.hidden}": self.latent,
            "grouped experts": self.grouped,
            f"needs {' and '.join(self.needs)}": self.needs,
        }
        return f"MoeLayer({self.experts}{''.join(f', {text}' for text in parts if parts[text])})"

    def _check_shapes(self) -> None:
        experts, expected = self.experts, []
        if self.router:
            expected.append((self.router.logits.weight, (experts.count, self.hidden)))
        if self.shared:
            expected.append((self.shared.up.weight, (self.shared.width, self.hidden)))
        if self.shared_gate:
            expected.append((self.shared_gate.weight, (1, self.hidden)))
        if self.latent:
            expected.append((self.latent.down.weight, (experts.hidden, self.hidden)))
        for tensor, shape in expected:
            if tensor.shape not in (shape, (1, *shape)):
                raise ValueError(f"{tensor.name} must have shape {shape}, not {tensor.shape}")
        second = self.grouped.experts if self.grouped else experts
        if second.hidden != experts.hidden or experts.count % second.count:
            raise ValueError(f"{second} are not one for each equal group of {experts}")

    def _usable_router(self) -> Router:
        if self.refusal:
            raise ModelError(*self.refusal.args)
        if self.router is None:
            raise ValueError("this layer has no router; call it as layer(x, ids, weights)")
        return self.router

    @functools.cached_property
    def _values_kept(self) -> tuple[int, int, int]:
        """By a window: for each token, for each routed slot, and for the shared expert."""
        experts, shared, grouped = self.experts, self.shared, self.grouped
        return (
            self.hidden + (3 * experts.hidden if self.latent or grouped else 0),
            experts.slot_values + (grouped.experts.slot_values if grouped else 0),
            shared.slot_values if shared else 0,
        )

    def _window(self, top_k: int) -> int:
        token, slot, shared = self._values_kept
        return window_tokens(self.experts.count, token, slot + shared // top_k, top_k)

    @functools.cached_property
    def _top_k_and_window(self) -> tuple[int, int]:
        top_k = self._usable_router().top_k
        return top_k, self._window(top_k)

    @functools.cached_property
    def _call_on_x_alone(self) -> tuple[PlanBuilder, int, int]:
        top_k, window = self._top_k_and_window
        for keyword in self.needs:
            self._usable_router().refuse_without(keyword)
        return self._plan(("x", "out")), window, top_k

    def _router_inputs(self, x: NDArray[Any], given: ArrayLike | None) -> tuple[NDArray[Any], ...]:
        """x, and then the router's own input if there is one."""
        if given is None:
            self._usable_router().refuse_without("router_input")
            return (x,)
        array = token_array(given, self.hidden, "router_input")
        if array.shape != x.shape:
            raise ValueError(f"router_input must have the shape of x, {x.shape}, not {array.shape}")
        return x, array

    def _token_tables(self, x: NDArray[Any], token_ids: ArrayLike | None) -> Arguments:
        router = self._usable_router()
        if token_ids is None:
            router.refuse_without("token_ids")
            return []
        return [router.checked_token_ids(token_ids, x.shape[:-1])]

    def _call(
        self,
        x: ArrayLike,
        ids: ArrayLike | None,
        weights: ArrayLike | None,
        router_input: ArrayLike | None,
        token_ids: ArrayLike | None,
    ) -> Call:
        pool = self.experts.pool
        if ids is None and weights is None and router_input is None and token_ids is None:
            plan, window, top_k = self._call_on_x_alone
            return Call(pool, plan, window, (token_array(x, self.hidden),), [], top_k)
        if (ids is None) != (weights is None):
            raise TypeError("give both ids and weights, or neither")
        names: tuple[str, ...]
        if ids is None or weights is None or self.refusal:
            top_k, window = self._top_k_and_window
            x = token_array(x, self.hidden)
            inputs, tables = self._router_inputs(x, router_input), self._token_tables(x, token_ids)
            names = ("x", "token_ids", "out") if tables else ("x", "out")
        else:
            x = token_array(x, self.hidden)
            inputs = self._router_inputs(x, router_input) if self.grouped else (x,)
            tables = routing_tables(x.shape[:-1], ids, weights, self.experts.count)
            top_k, names = tables[0].shape[-1], ("x", "ids", "weights", "out")
            window = self._window(top_k)
        if len(inputs) > 1:
            names = "x", "router_input", *names[1:]
        return Call(pool, self._plan(names), window, inputs, tables, top_k)

    @functools.cached_property
    def _plans(self) -> dict[tuple[str, ...], PlanBuilder]:
        return {}

    def _plan(self, arguments: tuple[str, ...]) -> PlanBuilder:
        """For a call that brings these buffers. Without "out", the plan only routes."""
        plan = self._plans.get(arguments)
        if plan is None:
            plan = self._plans[arguments] = build_plan(
                self.experts.pool,
                len(arguments),
                lambda plan, *numbers: self._add_steps(
                    plan, _Buffers(**dict(zip(arguments, numbers, strict=True)))
                ),
            )
        return plan

    def _add_steps(self, plan: PlanBuilder, at: _Buffers) -> None:
        if at.out != ABSENT:
            self._add_block(plan, at)
            return
        router, logits = self._usable_router(), plan.new_buffer()
        plan.project(plan.normalized(at.x, self.hidden, router.input_norm), router.logits, logits)
        plan.route(logits, router, at.ids, at.weights, at.token_ids)

    def _add_projections(self, plan: PlanBuilder, at: _Buffers) -> tuple[int, int, int]:
        """The buffers of the logits, of the shared gate, and of the routed experts' input."""
        router = self.router if at.ids == ABSENT or self.grouped else None
        routed_on = at.x if at.router_input == ABSENT else at.router_input
        if router:
            routed_on = plan.normalized(routed_on, self.hidden, router.input_norm)
        wanted = [
            (routed_on, router.logits if router else None),
            (at.x, self.shared_gate),
            (at.x, self.latent.down if self.latent else None),
        ]
        logits, gate, latent = outs = [plan.new_buffer() if p else ABSENT for _, p in wanted]
        for source, projection in wanted:
            if projection:
                plan.prepare(source, projection)
        for (source, projection), out in zip(wanted, outs, strict=True):
            if projection:
                plan.project(source, projection, out)
        if not self.latent:
            return logits, gate, at.x
        return logits, gate, plan.normalized(latent, self.experts.hidden, self.latent.input_norm)

    def _add_block(self, plan: PlanBuilder, at: _Buffers) -> None:
        """Steps that can run together are neighbours: the projections, and the experts' inputs."""
        logits, shared_weights, routed_x = self._add_projections(plan, at)
        for source, experts in (routed_x, self.experts), (at.x, self.shared):
            for projection in experts.projections[:-1] if experts else ():
                plan.prepare(source, projection)
        if at.ids == ABSENT:
            at = at._replace(ids=plan.new_buffer(), weights=plan.new_buffer())
            plan.route(logits, self.router, at.ids, at.weights, at.token_ids)
        if self.shared_gate:
            plan.sigmoid(shared_weights)
        routed = [(self.experts, at.ids, at.weights)]
        shared = [(self.shared, ABSENT, shared_weights)] if self.shared else []
        addend = ABSENT
        if self.latent or self.grouped:  # which the shared expert bypasses
            total = plan.new_buffer()
            plan.experts(routed_x, routed, total)
            self._add_after_experts(plan, at, logits, total)
            if shared:
                addend = plan.new_buffer()
                plan.experts(at.x, shared, addend)
        else:
            plan.experts(at.x, routed + shared, at.out)
        if addend != ABSENT or self.scale != 1:
            plan.combine(at.out, addend, self.hidden, self.scale)

    def _add_after_experts(self, plan: PlanBuilder, at: _Buffers, logits: int, total: int) -> None:
        width = self.experts.hidden
        if self.grouped:
            first, total = total, plan.new_buffer() if self.latent else at.out
            ids, weights = plan.new_buffer(), plan.new_buffer()
            plan.route_to_groups(logits, self.router, at.ids, self.grouped, ids, weights)
            plan.experts(first, [(self.grouped.experts, ids, weights)], total, counted=False)
            plan.combine(total, first, width)
        if self.latent:
            normalized = plan.normalized(total, width, self.latent.output_norm)
            plan.project(normalized, self.latent.up, at.out)
