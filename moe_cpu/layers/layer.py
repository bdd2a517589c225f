"""A whole MoE block: router, routed experts and shared expert, in one pool job."""

from concurrent.futures import Future

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.engine._native import Plan
from moe_cpu.errors import ModelError
from moe_cpu.layers.experts import Experts, window_tokens
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import Router
from moe_cpu.layers.windows import Floats, Ids, Job, token_array


class MoeLayer:
    """`experts(x, *route(x)) + sigmoid(shared_gate @ x) * shared(x)`, without norm or residual.

    Where only the experts can be run, `router` is the error that says why.
    """

    def __init__(
        self,
        experts: Experts,
        router: Router | ModelError,
        shared: Experts | None = None,
        shared_gate: Projection | None = None,
    ) -> None:
        self.experts, self.shared, self.shared_gate = experts, shared, shared_gate
        self.hidden = experts.hidden
        self.router = router if isinstance(router, Router) else None
        self.refusal = router if isinstance(router, ModelError) else None
        self._plan: Plan | None = None
        if self.router is None:
            return
        self._check_shapes(self.router)
        self._top_k = self.router.top_k
        width = experts.width + (shared.width // self._top_k if shared else 0)
        self._window = window_tokens(experts.count, self.hidden, width, self._top_k)
        self._plan = experts.pool._new_plan()
        self.router._bind(self._plan)
        experts._bind(self._plan, shared=False)
        if shared:
            shared._bind(self._plan, shared=True)
        if shared_gate:
            self._plan.set_shared_gate(shared_gate._source())

    def __call__(self, x: ArrayLike, *, out: Floats | None = None) -> Floats:
        return self._job(x, self.hidden, out)[0].run()

    def submit(self, x: ArrayLike, *, out: Floats | None = None) -> Future[Floats]:
        """Starts the call on a copy of `x`. The work needs no GIL."""
        return self._job(x, self.hidden, out)[0].submit()

    def route(self, x: ArrayLike) -> tuple[Ids, Floats]:
        """Each token's expert ids and weights, best first, as (..., k) arrays."""
        job, ids, weights = self._job(x, 0, None)
        job.run()
        return ids, weights

    def __repr__(self) -> str:
        top_k = f", top {self.router.top_k}" if self.router else ""
        return f"MoeLayer({self.experts}{top_k}{', shared expert' if self.shared else ''})"

    def _check_shapes(self, router: Router) -> None:
        expected = [(router.logits.weight, (self.experts.count, self.hidden))]
        if self.shared:
            expected.append((self.shared.up.weight, (self.shared.width, self.hidden)))
        if self.shared_gate:
            expected.append((self.shared_gate.weight, (1, self.hidden)))
        for tensor, shape in expected:
            if tensor.shape not in (shape, (1, *shape)):
                raise ValueError(f"{tensor.name} must have shape {shape}, not {tensor.shape}")

    def _job(self, x: ArrayLike, columns: int, out: Floats | None) -> tuple[Job, Ids, Floats]:
        plan = self._plan
        if plan is None:
            raise (
                ModelError(*self.refusal.args)
                if self.refusal
                else ValueError("the model is closed")
            )
        x = token_array(x, self.hidden)
        shape = (*x.shape[:-1], self._top_k)
        ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
        job = Job(self.experts.pool, plan, self._window, x, columns, out, ids, weights)
        return job, ids, weights

    def _close(self) -> None:
        """Lets go of the weights. Running jobs hold them until they end."""
        self._plan = self.experts._plan = None
        if self.shared:
            self.shared._plan = None
