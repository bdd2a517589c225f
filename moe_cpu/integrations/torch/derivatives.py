"""The slopes of our activations, and routing weights that autograd can follow."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from moe_cpu.arrays import Floats
from moe_cpu.layers.experts import Activation
from moe_cpu.layers.routing import Router

type Curve = tuple[Any, Any]  # a function's values and its slopes, as arrays or as one number

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Any) -> Any:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # which cannot overflow


def _silu(x: Any, steepness: float = 1) -> Curve:
    gate = sigmoid(steepness * x)
    value = x * gate
    return value, gate + steepness * value * (1 - gate)


def _gelu(x: Any) -> Curve:
    gate = sigmoid(2 * _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    value = x * gate
    return value, gate + value * (1 - gate) * 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)


def _clip(x: Any, least: float | None, most: float | None) -> Curve:
    value = np.clip(x, least, most)
    return value, value == x


def _soft_clip(x: Any, limit: float) -> Curve:
    tanh = np.tanh(x / limit)
    return limit * tanh, 1 - tanh * tanh


def _chain(inner: Curve, outer: Callable[[Any], Curve]) -> Curve:
    value, slope = outer(inner[0])
    return value, slope * inner[1]


def activation_factors(how: Activation, gate: Floats, up: Floats) -> tuple[Curve, Curve]:
    """Every activation is a function of the gate times a function of up."""
    limit, up_limit = float(how.limit or 0), float(how.up_limit or 0)
    match how.name:
        case "swiglu":
            return _silu(gate), (up, 1)
        case "geglu":
            return _gelu(gate), (up, 1)
        case "reglu":
            return (np.maximum(gate, 0), gate > 0), (up, 1)
        case "relu2":
            return _chain(_clip(gate, 0, None), lambda x: (x * x, 2 * x)), (up, 1)
        case "swiglu_clamp_before":
            return _chain(_clip(gate, None, limit), _silu), _clip(up, -up_limit, up_limit)
        case "swiglu_clamp_after":
            of_gate = _chain(_silu(gate), lambda x: _clip(x, None, limit))
            return of_gate, _clip(up, -up_limit, up_limit)
        case "swiglu_oai":
            of_gate = _chain(_clip(gate, None, limit), lambda x: _silu(x, 1.702))
            return of_gate, _chain(_clip(up, -up_limit, up_limit), lambda x: (x + 1, 1))
        case "situ":
            (clipped, slope), share = _soft_clip(gate, limit), sigmoid(gate)
            of_gate = clipped * share, share * (slope + clipped * (1 - share))
            return of_gate, _soft_clip(up, up_limit) if up_limit > 0 else (up, 1)
    raise NotImplementedError(f"a gradient is not implemented for the activation {how.name}")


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
            weights = torch.nn.functional.softplus(chosen).clamp(min=1e-37).sqrt()
        case other:
            raise NotImplementedError(f"a gradient is not implemented for the gating {other}")
    if router.normalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=router.least_sum)
    return weights * router.scale
