"""A layer, or its routed experts, as a torch module."""

from concurrent.futures import Future
from typing import Any

import torch

from moe_cpu.integrations.torch import gradients
from moe_cpu.integrations.torch.derivatives import routing_weights
from moe_cpu.integrations.torch.matrix import PackedMatrix
from moe_cpu.integrations.torch.operands import (
    Operand,
    can_run_directly,
    check_dtype,
    floats,
    like,
    needs_gradient,
)
from moe_cpu.layers.experts import Experts
from moe_cpu.layers.layer import MoeLayer

type Pair = tuple[torch.Tensor, torch.Tensor]
type MaybeTensor = torch.Tensor | None


class _Block(Operand):
    """A layer or its experts. What a compiled graph needs to know of them is worked out here."""

    def __init__(self, layer: MoeLayer | Experts) -> None:
        super().__init__()
        self.layer, self.router = layer, getattr(layer, "router", None)
        self.no_gradient: str | None = None
        self.logits: PackedMatrix | None = None
        try:
            gradients.check_differentiable(layer)
        except NotImplementedError as error:
            self.no_gradient = str(error)
        if isinstance(layer, MoeLayer) and self.router and not self.no_gradient:
            self.logits = PackedMatrix([self.router.logits], pool=layer.experts.pool)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Block, (self.layer,)

    def keywords(self, router_input: MaybeTensor, token_ids: MaybeTensor) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if router_input is not None:
            keywords["router_input"] = floats(router_input)
        if token_ids is not None:
            keywords["token_ids"] = token_ids.numpy(force=True)
        if keywords and not isinstance(self.layer, MoeLayer):
            raise TypeError(f"routed experts have no router to take {' and '.join(keywords)}")
        return keywords

    def arguments(self, x: torch.Tensor, ids: MaybeTensor, weights: MaybeTensor) -> tuple[Any, ...]:
        if ids is not None and weights is not None:
            return floats(x), ids.numpy(force=True), floats(weights)
        if isinstance(self.layer, MoeLayer) and ids is None and weights is None:
            return (floats(x),)
        raise TypeError("routed experts need both ids and weights")

    def run(
        self,
        x: torch.Tensor,
        ids: MaybeTensor,
        weights: MaybeTensor,
        router_input: MaybeTensor,
        token_ids: MaybeTensor,
    ) -> torch.Tensor:
        keywords = self.keywords(router_input, token_ids)
        return like(x, self.layer(*self.arguments(x, ids, weights), **keywords))

    def route(self, x: torch.Tensor, router_input: MaybeTensor, token_ids: MaybeTensor) -> Pair:
        if not isinstance(self.layer, MoeLayer):
            raise TypeError("routed experts have no router: they need both ids and weights")
        ids, weights = self.layer.route(floats(x), **self.keywords(router_input, token_ids))
        return torch.from_numpy(ids).to(x.device), torch.from_numpy(weights).to(x.device)


@torch.library.custom_op("moe_cpu::run", mutates_args=())
def _run(
    key: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor | None,
    weights: torch.Tensor | None,
    router_input: torch.Tensor | None,
    token_ids: torch.Tensor | None,
) -> torch.Tensor:
    return _Block.find(key).run(x, ids, weights, router_input, token_ids)


@_run.register_fake
def _(key: torch.Tensor, x: torch.Tensor, *routing: MaybeTensor) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("moe_cpu::route", mutates_args=())
def _route(
    key: torch.Tensor,
    x: torch.Tensor,
    top_k: int,
    router_input: torch.Tensor | None,
    token_ids: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _Block.find(key).route(x, router_input, token_ids)


@_route.register_fake
def _(key: torch.Tensor, x: torch.Tensor, top_k: int, *routing: MaybeTensor) -> Pair:
    shape = (*x.shape[:-1], top_k)
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("moe_cpu::run_backward", mutates_args=())
def _run_backward(
    key: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    layer: Any = _Block.find(key).layer
    backward = (
        gradients.layer_backward if isinstance(layer, MoeLayer) else gradients.experts_backward
    )

    arrays: Any = floats(x), ids.numpy(force=True).astype(int), floats(weights), floats(grad)
    rows = (array.reshape(x.shape[:-1].numel(), array.shape[-1]) for array in arrays)
    of_x, of_weights = backward(layer, *rows)
    return like(x, of_x.reshape(x.shape)), like(weights, of_weights.reshape(weights.shape))


@_run_backward.register_fake
def _(
    key: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, grad: torch.Tensor
) -> Pair:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])  # with a gradient, the routing is always given


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[MaybeTensor, ...]:
    of_x, of_weights = _run_backward(*ctx.saved_tensors, grad)
    return None, of_x, None, of_weights, None, None


_run.register_autograd(_backward, setup_context=_remember)


class MoeModule(torch.nn.Module):
    """`module(x)` and `module(x, ids, weights)` compute what the layer or the experts do.

    The result has the dtype and device of `x`; the work is done on the CPU in float32. Contiguous
    CPU float32 is not copied. `x` and `weights` get gradients, and the module has no parameters.
    """

    def __init__(self, layer: MoeLayer | Experts) -> None:
        super().__init__()
        if not isinstance(layer, MoeLayer | Experts):
            raise TypeError(f"expected a MoeLayer or Experts, not {type(layer).__name__}")
        self._block = _Block(layer)

    @property
    def layer(self) -> MoeLayer | Experts:
        return self._block.layer

    def forward(
        self,
        x: torch.Tensor,
        ids: MaybeTensor = None,
        weights: MaybeTensor = None,
        *,
        router_input: MaybeTensor = None,
        token_ids: MaybeTensor = None,
    ) -> torch.Tensor:
        check_dtype(x)
        block = self._block
        if needs_gradient(x, weights, router_input):
            self._check_differentiable()
            if ids is None and weights is None:
                ids, weights = self.route(x, router_input=router_input, token_ids=token_ids)
        elif can_run_directly(x):
            return block.run(x, ids, weights, router_input, token_ids)
        return block.keep_for_backward(_run(block.key, x, ids, weights, router_input, token_ids))

    def route(
        self, x: torch.Tensor, *, router_input: MaybeTensor = None, token_ids: MaybeTensor = None
    ) -> Pair:
        """Each token's expert ids and float32 weights, best first. The weights have a gradient."""
        check_dtype(x)
        block, source = self._block, x if router_input is None else router_input
        if block.router is None or can_run_directly(source):
            return block.route(x, router_input, token_ids)
        detached = None if router_input is None else router_input.detach()
        ids, weights = _route(block.key, x.detach(), block.router.top_k, detached, token_ids)
        if not needs_gradient(source):
            return ids, weights
        self._check_differentiable()
        assert block.logits is not None
        followed = routing_weights(block.router, block.logits(source.float()), ids)
        return ids, weights + (followed - followed.detach())  # our router's bits, autograd's slope

    def submit(
        self,
        x: torch.Tensor,
        ids: MaybeTensor = None,
        weights: MaybeTensor = None,
        *,
        router_input: MaybeTensor = None,
        token_ids: MaybeTensor = None,
    ) -> Future[torch.Tensor]:
        """Starts `module(...)` on a copy of its inputs. The work needs no GIL."""
        check_dtype(x)
        if needs_gradient(x, weights, router_input):
            raise RuntimeError("submit computes no gradients: call the module, or use no_grad()")
        keywords = self._block.keywords(router_input, token_ids)
        started = self.layer.submit(*self._block.arguments(x, ids, weights), **keywords)
        return _TensorFuture(started, x.new_empty(0))

    def extra_repr(self) -> str:
        return repr(self.layer)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """peft loads without `strict`, so it would drop the experts' part of an adapter."""
        for key in state:
            if key.startswith(prefix) and "lora_" in key:
                raise NotImplementedError(f"packed experts take no adapter, and {key} is one")
        super()._load_from_state_dict(state, prefix, *rest)

    def _check_differentiable(self) -> None:
        if self._block.no_gradient:
            raise NotImplementedError(self._block.no_gradient)


class _TensorFuture(Future[torch.Tensor]):
    """Follows a layer's future, and gives its result the dtype and device of `example`."""

    def __init__(self, started: Future[Any], example: torch.Tensor) -> None:
        super().__init__()
        self._started, self._example = started, example
        started.add_done_callback(self._follow)

    def cancel(self) -> bool:
        return self._started.cancel()

    def running(self) -> bool:
        return self._started.running()

    def _follow(self, started: Future[Any]) -> None:
        if started.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
            return
        try:
            self.set_result(like(self._example, started.result()))
        except Exception as error:
            self.set_exception(error)
