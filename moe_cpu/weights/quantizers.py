"""Floats to packed tensors."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.arrays import Floats, real_array
from moe_cpu.arrays.float_mode import in_default_mode
from moe_cpu.kernels import _two_bit
from moe_cpu.threads.cores import default_threads
from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.tensor import Tensor

CHUNK_WEIGHTS = 1 << 19  # bounds the temporaries
type Packed = NDArray[np.uint8]


def _blocks(scales: Floats, codes: Packed) -> Packed:
    return np.concatenate([scales.astype(np.float16)[:, None].view(np.uint8), codes], axis=1)


def _q1_0(rows: Floats) -> Packed:
    blocks = rows.reshape(-1, 128)
    return _blocks(np.abs(blocks).mean(axis=1), np.packbits(blocks >= 0, axis=1, bitorder="little"))


def _least_squares(rows: Floats, block_weights: int) -> Packed:
    blocks = rows.reshape(-1, block_weights)
    scales = np.empty(len(blocks), np.float32)
    codes = np.empty((len(blocks), block_weights // 4), np.uint8)
    _two_bit.best_scales(blocks, scales)
    _two_bit.pack_codes(blocks, scales.astype(np.float16).astype(np.float32), codes)
    return _blocks(scales, codes)


_GGUF_WRITES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 TQ1_0 TQ2_0 MXFP4"
QUANTIZERS: dict[str, Callable[[Floats], Packed]] = {
    "Q1_0": _q1_0,
    "Q2_0": partial(_least_squares, block_weights=64),
    "PQ2_0": partial(_least_squares, block_weights=128),
    **{
        name: partial(gguf.quantize, qtype=gguf.GGMLQuantizationType[name])
        for name in _GGUF_WRITES.split()
    },
}


def check_type(type: str) -> None:
    if type not in QUANTIZERS:
        raise ValueError(f"cannot quantise to {type!r}; choose one of {', '.join(QUANTIZERS)}")


def quantize(array: ArrayLike, type: str) -> Tensor:
    """Packs finite floats along their last axis."""
    check_type(type)
    values = real_array(array, "array")
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"cannot quantise an array of shape {values.shape}")
    rows = values.reshape(-1, values.shape[-1])
    packed = np.empty((len(rows), FORMATS[type].row_bytes(rows.shape[1])), np.uint8)
    step = max(1, CHUNK_WEIGHTS // rows.shape[1])

    def pack_chunk(start: int) -> None:
        with np.errstate(all="ignore"):
            chunk = np.ascontiguousarray(rows[start : start + step], np.float32)
            if not np.isfinite(chunk).all():
                raise ValueError("cannot quantise NaN or infinite weights")
            target = packed[start : start + step]
            target[:] = QUANTIZERS[type](chunk).view(np.uint8).reshape(target.shape)
        # Below float16's largest value, no format's scale can overflow.
        peak = np.abs(chunk).max()
        if peak > 65504 and not np.isfinite(Tensor(target, type, chunk.shape).dequantize()).all():
            raise ValueError(f"weights as large as {peak:g} do not fit {type}")

    with ThreadPoolExecutor(default_threads()) as workers:
        list(workers.map(partial(in_default_mode, pack_chunk), range(0, len(rows), step)))
    return Tensor(packed, type, values.shape)
