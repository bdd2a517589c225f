"""Layers in float64 NumPy, sharing no arithmetic with the kernels. Slow; for checking."""

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.arrays import Ids
from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.norm import RmsNorm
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


def _stored_values(tensor: Tensor) -> Doubles:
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


def _hadamard_matrix(size: int) -> Doubles:
    numbers = np.arange(size)
    signs = np.where(np.bitwise_count(numbers[:, None] & numbers) % 2, -1, 1)
    return np.asarray(signs / np.sqrt(size), np.float64)


def _hadamard(values: Doubles, block: int) -> Doubles:
    """The matrix of a block is the Kronecker product of two smaller ones."""
    rows = 1 << block.bit_length() // 2
    blocks = values.reshape(-1, rows, block // rows)
    product: Doubles = _hadamard_matrix(rows) @ blocks @ _hadamard_matrix(block // rows)
    return product.reshape(values.shape)


def dequantize(tensor: Tensor) -> Doubles:
    values, rotation = _stored_values(tensor), tensor.rotation
    if rotation is None:
        return values
    values = _hadamard(values, rotation.block)
    return values if rotation.signs is None else values * np.asarray(rotation.signs)


def normalize(norm: RmsNorm | None, x: Doubles) -> Doubles:
    if norm is None:
        return x
    weighted = x if norm.weight is None else x * np.asarray(norm.weight)
    squares = np.square(weighted if norm.weight_first else x)
    return np.asarray(weighted / np.sqrt(squares.mean(axis=-1, keepdims=True) + norm.epsilon))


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
        out = normalize(experts.output_norm, out)
        np.add.at(y, tokens, out * (1 if experts.weights_input else weight))
    return y


def router_logits(router: Router, router_input: ArrayLike) -> Doubles:
    values = normalize(router.input_norm, np.asarray(router_input, np.float64))
    return project(router.logits, values)


def route(
    router: Router, router_input: ArrayLike, token_ids: ArrayLike | None = None
) -> tuple[Ids, Doubles]:
    return select(router, router_logits(router, router_input), token_ids)


def _scores(router: Router, logits: Doubles) -> Doubles:
    return {
        "softmax": _softmax(logits),
        "sigmoid": _sigmoid(logits),
        "softmax_of_chosen": logits,
        "sqrt_softplus": np.sqrt(np.logaddexp(0, logits)),
    }[router.gating]


def _weigh(router: Router, logits: Doubles, ids: Ids) -> Doubles:
    weights = np.take_along_axis(_scores(router, logits), ids, axis=1)
    if router.gating == "softmax_of_chosen":
        weights = _softmax(np.where(ids < 0, -np.inf, weights))
    weights[ids < 0] = 0
    if router.normalize:
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), router.least_sum)
    return weights * router.scale


def select(
    router: Router, logits: Doubles, token_ids: ArrayLike | None = None
) -> tuple[Ids, Doubles]:
    tokens = np.zeros(len(logits), int) if token_ids is None else np.asarray(token_ids)
    is_text = tokens[:, None] >= 0
    bias = 0 if router.selection_bias is None else np.ravel(router.selection_bias)
    if router.media_bias is not None:
        bias = np.where(is_text, bias, np.ravel(router.media_bias))
    ranking = (logits if router.selects_on_logits else _scores(router, logits)) + bias
    if router.groups > 1:
        groups = ranking.reshape(len(ranking), router.groups, -1)
        order = np.argsort(-np.sort(groups)[..., -2:].sum(axis=-1), kind="stable")
        groups[np.arange(len(groups))[:, None], order[:, router.groups_used :]] = -np.inf
    ids = np.argsort(-ranking, kind="stable")[:, : router.top_k]
    if router.token_table is not None:
        if token_ids is None:
            raise ValueError("a router with a token table needs token_ids")
        ids = np.where(is_text, np.asarray(router.token_table)[tokens], ids)
    return ids, _weigh(router, logits, ids)


def run_layer(
    layer: MoeLayer,
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike,
    router_input: ArrayLike | None = None,
) -> Doubles:
    """The whole block with this routing. Only grouped experts need the router's input."""
    x, latent, grouped = np.asarray(x, np.float64), layer.latent, layer.grouped
    routed_x = normalize(latent.input_norm, project(latent.down, x)) if latent else x
    y = run_experts(layer.experts, routed_x, ids, weights)
    if grouped and layer.router:
        count = grouped.experts.count
        groups = np.asarray(ids)[:, :count] // (layer.experts.count // count)
        logits = router_logits(layer.router, x if router_input is None else router_input)
        shares = _weigh(layer.router, logits, groups)
        y += grouped.scale * run_experts(grouped.experts, y, groups, shares)
    if latent:
        y = project(latent.up, normalize(latent.output_norm, y))
    if layer.shared:
        gate = (
            _sigmoid(project(layer.shared_gate, x)) if layer.shared_gate else np.ones((len(x), 1))
        )
        y += run_experts(layer.shared, x, np.zeros((len(x), 1), int), gate)
    return y * layer.scale


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The norm of the difference over the norm of `expected`. Its square is the NMSE."""
    wanted = np.asarray(expected, np.float64)
    difference = np.linalg.norm(np.asarray(actual, np.float64) - wanted)
    return float(difference / np.linalg.norm(wanted)) if difference else 0.0
