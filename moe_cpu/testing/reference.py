"""Layers in float64 NumPy, sharing no arithmetic with the kernels. Slow; for checking."""

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.arrays import Ids
from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import Router
from moe_cpu.testing import ik_formats
from moe_cpu.weights.formats import FORMATS, IK_FORMATS
from moe_cpu.weights.tensor import Tensor

Doubles = NDArray[np.float64]
# Formats that gguf cannot dequantise: a float16 scale, then codes of these values.
_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2), "PQ2_0": (-1, 0, 1, 2)}


def _f8_e4m3_by_byte() -> Doubles:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = (mantissa / 8 + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes])


def dequantize(tensor: Tensor) -> Doubles:
    packed = np.ascontiguousarray(tensor.packed)
    if FORMATS[tensor.type] in IK_FORMATS:
        return ik_formats.dequantize(packed, tensor.type)
    if tensor.type == "F8_E4M3":
        return _f8_e4m3_by_byte()[packed]
    if tensor.type not in _LEVELS:
        return gguf.dequantize(packed, gguf.GGMLQuantizationType[tensor.type]).astype(np.float64)
    levels = np.array(_LEVELS[tensor.type], np.float64)
    shifts = np.arange(0, 8, len(levels) // 2)
    levels_by_byte = levels[np.arange(256)[:, None] >> shifts & len(levels) - 1]
    blocks = packed.reshape(-1, FORMATS[tensor.type].block_bytes)
    values: Doubles = levels_by_byte.take(blocks[:, 2:], axis=0).reshape(len(blocks), -1)
    values *= blocks[:, :2].view(np.float16)
    return values.reshape(tensor.shape)


def project(projection: Projection, x: Doubles, expert: int = 0) -> Doubles:
    weight = projection.weight
    matrix = np.atleast_2d(dequantize(weight[expert] if len(weight.shape) == 3 else weight))
    y: Doubles = x @ matrix.T
    if projection.scale is not None:
        y *= np.ravel(projection.scale)[expert]
    if projection.bias is not None:
        y += np.reshape(projection.bias, (-1, len(matrix)))[expert]
    return y


def _sigmoid(x: Doubles) -> Doubles:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: Doubles) -> Doubles:
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


def activate(how: Activation, gate: Doubles, up: Doubles) -> Doubles:
    limit, up_limit = how.limit or np.inf, how.up_limit or 0
    clamped, clipped = np.minimum(gate, limit), np.clip(up, -up_limit, up_limit)
    match how.name:
        case "swiglu_clamp_before":
            return clamped * _sigmoid(clamped) * clipped
        case "swiglu_clamp_after":
            return np.minimum(gate * _sigmoid(gate), limit) * clipped
        case "swiglu_oai":
            return clamped * _sigmoid(1.702 * clamped) * (clipped + 1)
        case "geglu":
            gate = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
        case "reglu":
            gate = np.maximum(gate, 0)
        case "relu2":
            gate = np.maximum(gate, 0) ** 2
        case "situ":
            gate = limit * np.tanh(gate / limit) * _sigmoid(gate)
            up = up_limit * np.tanh(up / up_limit) if up_limit > 0 else up
        case _:
            gate = gate * _sigmoid(gate)
    return gate * up


def run_experts(experts: Experts, x: ArrayLike, ids: ArrayLike, weights: ArrayLike) -> Doubles:
    """`x` is (tokens, hidden)."""
    x, ids, weights = np.asarray(x, np.float64), np.asarray(ids), np.asarray(weights, np.float64)
    y = np.zeros_like(x)
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        weight = weights[tokens, slots, None]
        inputs = x[tokens] * (weight if experts.weights_input else 1)
        up = project(experts.up, inputs, expert)
        pair = (project(experts.gate, inputs, expert), up) if experts.gate else (up, up * 0 + 1)
        out = project(experts.down, activate(experts.activation, *pair), expert)
        np.add.at(y, tokens, out * (1 if experts.weights_input else weight))
    return y


def route(router: Router, x: ArrayLike) -> tuple[Ids, Doubles]:
    return select(router, project(router.logits, np.asarray(x, np.float64)))


def select(router: Router, logits: Doubles) -> tuple[Ids, Doubles]:
    scores = {
        "softmax": _softmax(logits),
        "sigmoid": _sigmoid(logits),
        "softmax_of_chosen": logits,
        "sqrt_softplus": np.sqrt(np.logaddexp(0, logits)),
    }[router.gating]
    ranking = (logits if router.selects_on_logits else scores).copy()
    if router.selection_bias is not None:
        ranking += np.ravel(router.selection_bias)
    if router.groups > 1:
        groups = ranking.reshape(len(ranking), router.groups, -1)
        order = np.argsort(-np.sort(groups)[..., -2:].sum(axis=-1), kind="stable")
        groups[np.arange(len(groups))[:, None], order[:, router.groups_used :]] = -np.inf
    ids = np.argsort(-ranking, kind="stable")[:, : router.top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    if router.gating == "softmax_of_chosen":
        weights = _softmax(weights)
    if router.normalize:
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), router.least_sum)
    return ids, weights * router.scale


def run_layer(layer: MoeLayer, x: ArrayLike, ids: ArrayLike, weights: ArrayLike) -> Doubles:
    """The routed experts with this routing, plus the shared expert."""
    x = np.asarray(x, np.float64)
    y = run_experts(layer.experts, x, ids, weights)
    if layer.shared:
        gate = (
            _sigmoid(project(layer.shared_gate, x)) if layer.shared_gate else np.ones((len(x), 1))
        )
        y += run_experts(layer.shared, x, np.zeros((len(x), 1), int), gate)
    return y


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The norm of the difference over the norm of `expected`. Its square is the NMSE."""
    wanted = np.asarray(expected, np.float64)
    difference = np.linalg.norm(np.asarray(actual, np.float64) - wanted)
    return float(difference / np.linalg.norm(wanted)) if difference else 0.0
