"""Finds the weights that are NaN or infinite, in every format, as fast as they can be read.

A product with a token reads each float and each scale once, and a NaN or an infinity among them
reaches its row's result. So only the few rows with an odd result need to be decoded.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_cpu.engine import ExpertPool
from moe_cpu.layers.matmul import matmul
from moe_cpu.weights.tensor import Tensor

CHUNK_BYTES = 1 << 25
CHUNK_ROWS = 1 << 20
# Far above the product of any sound row, and below that of a scale whose weights overflow.
SUSPICIOUS = 1e25


class Findings(NamedTuple):
    """For each row of a tensor, in the shape of the tensor without its last axis."""

    not_finite: NDArray[np.bool]
    zero: NDArray[np.bool]


def scan(
    tensor: Tensor, pool: ExpertPool, progress: Callable[[int], object] = lambda nbytes: None
) -> Findings:
    width, count = tensor.shape[-1], math.prod(tensor.shape[:-1])
    packed = tensor.packed.reshape(count, -1)
    # Two tokens, so that a block's terms cannot cancel in both.
    x = np.random.default_rng(0).uniform(0.5, 1, (2, width)).astype(np.float32)
    step = max(1, min(CHUNK_BYTES // packed.shape[1], CHUNK_ROWS))
    not_finite, zero = np.zeros(count, bool), np.zeros(count, bool)
    for start in range(0, count, step):
        rows = packed[start : start + step]
        sizes = np.abs(matmul(Tensor(rows, tensor.type, (len(rows), width)), x, pool=pool))
        zero[start : start + step] = ~sizes.any(axis=0)
        suspects = np.flatnonzero(~(sizes < SUSPICIOUS).all(axis=0))
        if suspects.size:
            values = Tensor(rows[suspects], tensor.type, (suspects.size, width)).dequantize()
            not_finite[start + suspects] = ~np.isfinite(values).all(axis=1)
        progress(rows.nbytes)
    return Findings(not_finite.reshape(tensor.shape[:-1]), zero.reshape(tensor.shape[:-1]))
