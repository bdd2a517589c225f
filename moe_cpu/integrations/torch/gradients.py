"""Backward passes through packed weights, on CPU float32 tensors.

Nothing is kept from the forward pass. Our kernels compute gate and up again, and each product with
a transposed matrix dequantises a few rows at a time into torch's BLAS.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from moe_cpu.integrations.parts import refuse_unknown_parts
from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.matmul import Matmul
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import Router

type Pair = tuple[torch.Tensor, torch.Tensor]
type Curve = tuple[torch.Tensor, torch.Tensor | float]  # a function's values, and its slopes

CHUNK_WEIGHTS = 1 << 21  # the most that are held in floats at once


def _silu(x: torch.Tensor, steepness: float = 1) -> Curve:
    sigmoid = torch.sigmoid(x if steepness == 1 else steepness * x)
    value = x * sigmoid
    return value, torch.addcmul(sigmoid, value, 1 - sigmoid, value=steepness)


def _gelu(x: torch.Tensor) -> Curve:
    slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")
    return functional.gelu(x, approximate="tanh"), slope


def _clip(x: torch.Tensor, least: float | None, most: float | None) -> Curve:
    value = x.clamp(least, most)
    return value, value == x


def _soft_clip(x: torch.Tensor, limit: float) -> Curve:
    tanh = torch.tanh(x / limit)
    return limit * tanh, 1 - tanh * tanh


def _chain(inner: Curve, outer: Callable[[torch.Tensor], Curve]) -> Curve:
    value, slope = outer(inner[0])
    return value, slope * inner[1]


def _factors(how: Activation, gate: torch.Tensor, up: torch.Tensor) -> tuple[Curve, Curve]:
    """Every activation is a function of the gate times a function of up."""
    limit, up_limit = how.limit or 0, how.up_limit or 0
    match how.name:
        case "swiglu":
            return _silu(gate), (up, 1)
        case "geglu":
            return _gelu(gate), (up, 1)
        case "reglu":
            return (gate.relu(), gate > 0), (up, 1)
        case "relu2":
            return (gate.relu().square(), 2 * gate.relu()), (up, 1)
        case "swiglu_clamp_before":
            return _chain(_clip(gate, None, limit), _silu), _clip(up, -up_limit, up_limit)
        case "swiglu_clamp_after":
            of_gate = _chain(_silu(gate), lambda x: _clip(x, None, limit))
            return of_gate, _clip(up, -up_limit, up_limit)
        case "swiglu_oai":
            of_gate = _chain(_clip(gate, None, limit), lambda x: _silu(x, 1.702))
            return of_gate, _chain(_clip(up, -up_limit, up_limit), lambda x: (x + 1, 1))
        case "situ":
            (clipped, slope), sigmoid = _soft_clip(gate, limit), gate.sigmoid()
            of_gate = clipped * sigmoid, sigmoid * (slope + clipped * (1 - sigmoid))
            return of_gate, _soft_clip(up, up_limit) if up_limit > 0 else (up, 1)
    raise NotImplementedError(f"a gradient is not implemented for the activation {how.name}")


def check_differentiable(layer: MoeLayer | Experts | Projection) -> None:
    refuse_unknown_parts(layer, "a gradient")


def times_weight(
    rows: torch.Tensor, projection: Projection, total: torch.Tensor | None = None
) -> torch.Tensor:
    """`rows @ (scale * weight)`, added to `total` in place if there is one."""
    weight = projection.weight
    scale = 1.0 if projection.scale is None else float(np.ravel(projection.scale)[0])
    step = max(1, CHUNK_WEIGHTS // weight.shape[1])
    kept = float(total is not None)
    total = rows.new_empty(len(rows), weight.shape[1]) if total is None else total
    for start in range(0, weight.shape[0], step):
        chunk = slice(start, start + step)
        values = torch.from_numpy(weight[chunk].dequantize())
        total.addmm_(rows[:, chunk], values, beta=kept, alpha=scale)
        kept = 1
    return total


def _of_expert(projection: Projection, expert: int) -> Projection:
    weight, bias, scale = projection.weight, projection.bias, projection.scale
    return Projection(
        weight[expert] if len(weight.shape) == 3 else weight,
        None if bias is None else np.reshape(bias, (-1, weight.shape[-2]))[expert],
        None if scale is None else np.ravel(scale)[expert],
    )


def _expert_backward(
    experts: Experts, expert: int, x: torch.Tensor, weights: torch.Tensor, grad: torch.Tensor
) -> Pair:
    """One expert on its own tokens. `weights` is a column."""
    *entries, down = (_of_expert(projection, expert) for projection in experts.projections)
    inputs = x * weights if experts.weights_input else x
    gate, *up = map(torch.from_numpy, Matmul(*entries, pool=experts.pool)(inputs.numpy()))
    (of_gate, gate_slope), (of_up, up_slope) = _factors(
        experts.activation, gate, up[0] if up else torch.ones_like(gate)
    )
    grad_hidden = times_weight(grad, down)
    if not experts.weights_input:
        # A weight's gradient is grad . output, which needs no product with `down` of its own.
        grad_weights = (grad_hidden * of_gate * of_up).sum(-1)
        if down.bias is not None:
            grad_weights += grad @ torch.tensor(down.bias, dtype=grad.dtype, device="cpu")
        grad_hidden *= weights
    grad_x = times_weight(grad_hidden * of_up * gate_slope, entries[0])
    if up:
        times_weight(grad_hidden * of_gate * up_slope, entries[1], grad_x)
    if experts.weights_input:
        return grad_x * weights, (grad_x * x).sum(-1)
    return grad_x, grad_weights


def experts_backward(
    experts: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, grad: torch.Tensor
) -> Pair:
    """The gradients of `x`, which is (tokens, hidden), and of `weights`, which is (tokens, k)."""
    grad_x, grad_weights = x.new_zeros(x.shape), weights.new_zeros(weights.shape)
    sorted_ids, order = ids.flatten().sort(stable=True)
    used, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, slots in zip(used.tolist(), order.split(counts.tolist()), strict=True):
        if expert < 0:
            continue
        tokens = slots // ids.shape[1]
        of_x, of_weights = _expert_backward(
            experts,
            expert,
            x.index_select(0, tokens),
            weights.take(slots)[:, None],
            grad.index_select(0, tokens),
        )
        grad_x.index_add_(0, tokens, of_x)
        grad_weights.put_(slots, of_weights)
    return grad_x, grad_weights


def layer_backward(
    layer: MoeLayer, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, grad: torch.Tensor
) -> Pair:
    """As `experts_backward`, with the shared expert. The routing counts as an input."""
    grad_x, grad_weights = experts_backward(layer.experts, x, ids, weights, grad)
    if layer.shared is None or not len(x):
        return grad_x, grad_weights
    share = x.new_ones(len(x), 1)
    gate = layer.shared_gate and _of_expert(layer.shared_gate, 0)
    if gate:
        share = torch.from_numpy(Matmul(gate, pool=layer.shared.pool)(x.numpy())[0]).sigmoid()
    of_x, of_share = _expert_backward(layer.shared, 0, x, share, grad)
    if gate:
        times_weight(of_share[:, None] * share * (1 - share), gate, of_x)
    return grad_x + of_x, grad_weights


def routing_weights(router: Router, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The weights of the experts that `router` chose, as a function that autograd can follow."""
    chosen = logits.gather(-1, ids)
    match router.gating:
        case "softmax":
            weights = logits.softmax(-1).gather(-1, ids)
        case "softmax_of_chosen":
            weights = chosen.softmax(-1)
        case "sigmoid":
            weights = chosen.sigmoid()
        case "sqrt_softplus":
            weights = functional.softplus(chosen).clamp(min=1e-37).sqrt()
        case other:
            raise NotImplementedError(f"a gradient is not implemented for the gating {other}")
    if router.normalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=router.least_sum)
    return weights * router.scale
