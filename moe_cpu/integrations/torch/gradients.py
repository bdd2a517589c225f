"""Backward passes through packed weights, on float32 arrays.

Nothing is kept from the forward pass. Our kernels compute gate and up again. For a product with a
transposed matrix, they dequantise some of its rows into columns, and multiply by those floats.
"""

import functools
import queue
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from moe_cpu.arrays import Floats, Ids
from moe_cpu.engine import ExpertPool
from moe_cpu.integrations.parts import refuse_unknown_parts
from moe_cpu.integrations.torch.derivatives import activation_factors, sigmoid
from moe_cpu.kernels.tables import dequantize
from moe_cpu.layers.experts import Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.matmul import Matmul, matmul
from moe_cpu.layers.projection import Projection
from moe_cpu.weights.tensor import Tensor

type Pair = tuple[Floats, Floats]

CHUNK_WEIGHTS = 1 << 20  # the most that one product holds in floats
MAX_EXPERTS_AT_ONCE = 8  # more threads would wait for the GIL
# They decide which experts are chosen, or which tensor the logits come from.
_ONLY_FOR_ROUTING = ("Router.separate_input", "Router.token_table", "Router.media_bias")
_LINE = 16  # floats in a cache line


def check_differentiable(layer: MoeLayer | Experts | Projection) -> None:
    refuse_unknown_parts(layer, "a gradient", _ONLY_FOR_ROUTING)


def transposed_floats(weight: Tensor) -> Tensor:
    rows, width = weight.shape
    if weight.rotation:  # which is undone along whole rows
        return Tensor(np.ascontiguousarray(weight.dequantize().T), "F32", (width, rows))
    # An odd number of whole lines apart, the columns do not evict each other from the cache.
    stride = _LINE * (-(-rows // _LINE) | 1)
    memory = np.empty(width * stride + _LINE, np.float32)
    columns = memory[-memory.ctypes.data // 4 % _LINE :][: width * stride].reshape(width, stride)
    dequantize(weight.matrices(), weight.type, width, columns, stride)
    return Tensor(columns[:, :rows], "F32", (width, rows))


def times_weight(y: Floats, projection: Projection, pool: ExpertPool | None) -> Floats:
    """`y @ (scale * weight)`."""
    weight, total = projection.weight, None
    step = max(1, CHUNK_WEIGHTS // weight.shape[1])
    for start in range(0, weight.shape[0], step):
        rows = weight if step >= weight.shape[0] else weight[start : start + step]
        chunk = Projection(transposed_floats(rows), scale=projection.scale)
        product = matmul(chunk, y[..., start : start + step], pool=pool)
        total = product if total is None else np.add(total, product, out=total)
    assert total is not None
    return total


def _of_expert(projection: Projection, expert: int) -> Projection:
    weight, bias, scale = projection.weight, projection.bias, projection.scale
    return Projection(
        weight[expert] if len(weight.shape) == 3 else weight,
        None if bias is None else np.reshape(bias, (-1, weight.shape[-2]))[expert],
        None if scale is None else np.ravel(scale)[expert],
    )


@np.errstate(all="ignore")  # a NaN or an infinity passes through, as in torch
def _expert_backward(
    experts: Experts, expert: int, x: Floats, weights: Floats, grad: Floats, pool: ExpertPool
) -> Pair:
    """One expert on its own tokens. `weights` is a column."""
    *entries, down = (_of_expert(projection, expert) for projection in experts.projections)
    gate, *up = Matmul(*entries, pool=pool)(x * weights if experts.weights_input else x)
    (of_gate, gate_slope), (of_up, up_slope) = activation_factors(
        experts.activation, gate, up[0] if up else np.ones_like(gate)
    )
    grad_hidden = times_weight(grad, down, pool)
    if not experts.weights_input:
        # A weight's gradient is grad . output, which needs no product with `down` of its own.
        grad_weights = (grad_hidden * of_gate * of_up).sum(-1)
        if down.bias is not None:
            grad_weights += (grad * down.bias).sum(-1)
        grad_hidden *= weights
    grad_x = times_weight(grad_hidden * of_up * gate_slope, entries[0], pool)
    if up:
        grad_x += times_weight(grad_hidden * of_gate * up_slope, entries[1], pool)
    if experts.weights_input:
        return grad_x * weights, (grad_x * x).sum(-1)
    return grad_x, grad_weights


@functools.cache
def _small_pools(threads: int, isa: str) -> list[ExpertPool]:
    count = min(threads, MAX_EXPERTS_AT_ONCE)
    return [ExpertPool(threads // count, isa, borrow_threads=False) for _ in range(count)]


def experts_backward(experts: Experts, x: Floats, ids: Ids, weights: Floats, grad: Floats) -> Pair:
    """The gradients of `x`, which is (tokens, hidden), and of `weights`, which is (tokens, k).

    Each thread takes whole experts, so that their floats stay in the cache of one core.
    """
    grad_x, grad_weights = np.zeros(x.shape, np.float32), np.zeros(weights.shape, np.float32)
    idle = queue.SimpleQueue[ExpertPool]()
    for pool in _small_pools(experts.pool.threads, experts.pool.isa):
        idle.put(pool)

    def backward(expert: int) -> tuple[Any, ...]:
        tokens, slots = np.nonzero(ids == expert)
        pool = idle.get()
        try:
            inputs = x[tokens], weights[tokens, slots, None], grad[tokens]
            return tokens, slots, *_expert_backward(experts, expert, *inputs, pool)
        finally:
            idle.put(pool)

    with ThreadPoolExecutor(count := idle.qsize()) as threads:
        used = np.unique(ids[ids >= 0]).tolist()
        for tokens, slots, of_x, of_weights in threads.map(backward, used, buffersize=4 * count):
            grad_weights[tokens, slots] = of_weights
            if np.diff(tokens).all():
                grad_x[tokens] += of_x
            else:  # a token has this expert twice
                np.add.at(grad_x, tokens, of_x)
    return grad_x, grad_weights


def layer_backward(layer: MoeLayer, x: Floats, ids: Ids, weights: Floats, grad: Floats) -> Pair:
    """As `experts_backward`, with the shared expert. The routing counts as an input."""
    grad_x, grad_weights = experts_backward(layer.experts, x, ids, weights, grad)
    if layer.shared is None or not len(x):
        return grad_x, grad_weights
    pool, gate = layer.experts.pool, layer.shared_gate and _of_expert(layer.shared_gate, 0)
    share = sigmoid(matmul(gate, x, pool=pool)) if gate else np.ones((len(x), 1), np.float32)
    of_x, of_share = _expert_backward(layer.shared, 0, x, share, grad, pool)
    if gate:
        of_x += times_weight(of_share[:, None] * share * (1 - share), gate, pool)
    return grad_x + of_x, grad_weights
