"""Floats to packed tensors."""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.formats import FORMATS
from moe_cpu.tensor import Tensor
from moe_cpu.windows import real_array

CHUNK_WEIGHTS = 1 << 17  # keeps the temporaries in the cache
Floats = NDArray[np.float32]
Packed = NDArray[np.uint8]


def _blocks(scales: Floats, codes: Packed) -> Packed:
    return np.concatenate([scales.astype(np.float16)[:, None].view(np.uint8), codes], axis=1)


def _q1_0(rows: Floats) -> Packed:
    blocks = rows.reshape(-1, 128)
    return _blocks(np.abs(blocks).mean(axis=1), np.packbits(blocks >= 0, axis=1, bitorder="little"))


def _two_bit_levels(blocks: Floats, scales: Floats) -> Floats:
    levels = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)[:, None]
    return np.clip(np.rint(levels, out=levels), -1, 2, out=levels)


def _two_bit(rows: Floats, block_weights: int) -> Packed:
    """Levels -1, 0, 1 and 2 times the least-squares scale, which may have either sign.

    Each start alternates between the nearest levels and their best scale. Starting from the
    peak and from half of it reproduces weights that already lie on such levels.
    """
    blocks = rows.reshape(-1, block_weights)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)[:, 0]
    typical = 1.3 * np.abs(blocks).mean(axis=1)
    best_scales, best_gain = np.zeros_like(peak), np.zeros_like(peak)
    for scales, rounds in ((peak, 1), (peak / 2, 2), (typical, 3), (-typical, 3)):
        for _ in range(rounds):
            levels = _two_bit_levels(blocks, scales)
            overlap = np.einsum("ij,ij->i", blocks, levels)
            scales = overlap / np.maximum(np.einsum("ij,ij->i", levels, levels), 1)
        gain = overlap * scales  # the squared error falls by this much
        best_scales = np.where(gain > best_gain, scales, best_scales)
        best_gain = np.maximum(gain, best_gain)
    stored = best_scales.astype(np.float16).astype(np.float32)
    words = (_two_bit_levels(blocks, stored) + 1).astype(np.uint8).view(np.uint32)
    return _blocks(stored, (words * np.uint32(0x01041040) >> 24).astype(np.uint8))


_GGUF_WRITES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 TQ1_0 TQ2_0 MXFP4"
QUANTIZERS: dict[str, Callable[[Floats], Packed]] = {
    "Q1_0": _q1_0,
    "Q2_0": partial(_two_bit, block_weights=64),
    "PQ2_0": partial(_two_bit, block_weights=128),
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
    for start in range(0, len(rows), step):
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
    return Tensor(packed, type, values.shape)
