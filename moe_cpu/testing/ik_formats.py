"""The formats of ik_llama.cpp in float64 NumPy, as the reference for their decoders.

Each function takes blocks as rows of bytes. It returns their weights, without the row's scale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.kernels import codebooks
from moe_cpu.weights.formats import FORMATS

type Bytes = NDArray[np.uint8]
type Integers = NDArray[np.int32]
type Doubles = NDArray[np.float64]

_IQ4_LEVELS = codebooks.values("IQ4_NL")
# By the bits of an index: the levels, and what a span's flag adds to them.
_LEVELS = frozendict(
    {
        2: (codebooks.IQ2_K_LEVELS, 5),
        3: (codebooks.IQ3_K_LEVELS, 4),
        4: (_IQ4_LEVELS, 4),
        5: (codebooks.IQ5_K_LEVELS, 2),
        6: (codebooks.IQ6_K_LEVELS, 1),
    }
)


def _fields(packed: Bytes, width: int, run: int = 1) -> Integers:
    """Fields of `width` bits: the lowest of each of `run` bytes, then their next, and so on."""
    runs = packed.reshape(len(packed), -1, 1, run)
    fields = runs >> np.arange(0, 8, width, dtype=np.uint8)[:, None] & (1 << width) - 1
    return fields.reshape(len(packed), -1).astype(np.int32)


def _numbers(packed: Bytes, dtype: str) -> NDArray[Any]:
    return np.ascontiguousarray(packed).view(dtype)


def _block_scales(blocks: Bytes) -> Doubles:
    return _numbers(blocks[:, :2], "<f2").astype(np.float64)


def _per_weight(by_span: NDArray[Any]) -> Doubles:
    return np.repeat(by_span.astype(np.float64), 256 // by_span.shape[1], axis=1)


def _take(levels: Sequence[int | Sequence[int]], indices: Integers) -> Doubles:
    return np.array(levels, np.float64)[indices].reshape(len(indices), -1)


def _indices(packed: Bytes, bits: int) -> Integers:
    """Of an IQK block, from the bytes after its factors."""
    if bits < 4:
        low, high, low_bits = _fields(packed[:, :64], 2, 32), packed[:, 64:], 2
    else:
        low, high, low_bits = _fields(packed[:, :128], 4, 32 - 16 * (bits == 4)), packed[:, 128:], 4
    return low if bits == low_bits else low | _fields(high, bits - low_bits, 32) << low_bits


def _iqk(packed: Bytes, bits: int, factors: NDArray[Any], flags: Integers) -> Doubles:
    levels, lift = _LEVELS[bits]
    return _per_weight(factors) * (
        _take(levels, _indices(packed, bits)) + lift * _per_weight(flags)
    )


def _k(blocks: Bytes, bits: int, factors: NDArray[Any]) -> Doubles:
    weights = _iqk(blocks[:, -32 * bits :], bits, factors, _fields(blocks[:, 2:4], 1))
    return weights * _block_scales(blocks)


def _iq3_k(blocks: Bytes) -> Doubles:
    signs = 1 - 2 * _fields(blocks[:, 4:6], 1)
    return _k(blocks, 3, signs * (2 * _fields(blocks[:, 6:14], 4) + 1))


def _six_bit_factors(blocks: Bytes) -> Integers:
    return (_fields(blocks[:, 8:16], 4) | _fields(blocks[:, 4:8], 2) << 4) - 32


def _iq2_ks(blocks: Bytes) -> Doubles:
    factors = (_fields(blocks[:, 2:6], 4) | _fields(blocks[:, 1:2], 1) << 4) - 16
    return _iqk(blocks[:, 6:], 2, factors, _fields(blocks[:, :1], 1))


def _iq3_ks(blocks: Bytes) -> Doubles:
    factors = (_fields(blocks[:, 2:6], 4, 4) | _fields(blocks[:, :1], 1) << 4) - 16
    return _iqk(blocks[:, 6:], 3, factors, _fields(blocks[:, 1:2], 1))


def _iq4_or_iq5_ks(blocks: Bytes) -> Doubles:
    heads = _fields(blocks[:, :8], 8)
    return _iqk(blocks[:, 8:], blocks.shape[1] // 32, (heads & 254) - 127, heads & 1)


def _iq4_kss(blocks: Bytes) -> Doubles:
    heads = np.packbits(blocks[:, ::2] & 1, axis=1, bitorder="little")
    gray = np.ascontiguousarray(blocks).view("<u2") & 0xFFFE
    return _iq4_or_iq5_ks(np.hstack([heads, (gray ^ gray >> 1).view(np.uint8)]))


def _iq2_kl(blocks: Bytes) -> Doubles:
    factors = (_fields(blocks[:, 2:6], 4, 4) | _fields(blocks[:, :2], 2) << 4) - 32
    indices = _fields(blocks[:, 6:70], 4, 16) | _fields(blocks[:, 70:], 1, 16) << 4
    return _per_weight(factors) * _take(codebooks.IQ2_KL_PAIRS, indices)


def _q6_0(blocks: Bytes) -> Doubles:
    high = _fields(blocks[:, 2:10], 2, 8).reshape(-1, 2, 2, 8).swapaxes(1, 2).reshape(-1, 32)
    levels = (_fields(blocks[:, 10:], 4, 16) | high << 4) - 32
    return levels * _block_scales(blocks)


def _trellis(seeds: NDArray[Any]) -> Doubles:
    steps = [pow(codebooks.TRELLIS_MULTIPLIER, k + 1, 2**32) for k in range(256 // seeds.shape[1])]
    states = (seeds.astype(np.uint32)[..., None] + 4096) * np.array(steps, np.uint32)
    levels: Doubles = (states.view(np.uint8).reshape(-1, 256, 4) & 63).sum(axis=2) - 126.0
    return levels


def _iq1_kt(blocks: Bytes) -> Doubles:
    top = _fields(blocks[:, :8], 1).reshape(-1, 8, 8)[..., 4:].reshape(-1, 32)
    seeds = blocks[:, 8:40] | _fields(blocks[:, 40:], 4, 16) << 8 | top << 12
    return _per_weight(_take(_IQ4_LEVELS, _fields(blocks[:, :8], 8) & 15)) * _trellis(seeds)


def _iq2_kt(blocks: Bytes) -> Doubles:
    factors = _take(_IQ4_LEVELS, _fields(blocks[:, :4], 4, 4))
    return _per_weight(factors) * _trellis(_numbers(blocks[:, 4:], "<u2"))


def _iq3_kt(blocks: Bytes) -> Doubles:
    magnitudes = np.abs(_trellis(_numbers(blocks[:, 4:68], "<u2")))
    signs = 1 - 2 * _fields(blocks[:, 68:], 1, 32)
    return _per_weight(_fields(blocks[:, :4], 4, 4)) * magnitudes * signs


def _iq4_kt(blocks: Bytes) -> Doubles:
    heads = np.ascontiguousarray(blocks[:, :32]).view("<i4")[..., None]
    top = (heads >> np.arange(8, 32, 3) & 7 | (heads & 1) << 3).reshape(-1, 64)
    seeds = blocks[:, 32:96] | _fields(blocks[:, 96:], 4, 32) << 8 | top << 12
    return _per_weight((heads[..., 0] >> 1 & 127) - 64) * _trellis(seeds)


_DECODERS: frozendict[str, Callable[[Bytes], Doubles]] = frozendict(
    Q6_0=_q6_0,
    IQ2_K=lambda blocks: _k(blocks, 2, _fields(blocks[:, 4:12], 4) - 8),
    IQ3_K=_iq3_k,
    IQ4_K=lambda blocks: _k(blocks, 4, _six_bit_factors(blocks)),
    IQ5_K=lambda blocks: _k(blocks, 5, _six_bit_factors(blocks)),
    IQ6_K=lambda blocks: _k(blocks, 6, _numbers(blocks[:, 4:20], "i1")),
    IQ2_KS=_iq2_ks,
    IQ3_KS=_iq3_ks,
    IQ4_KS=_iq4_or_iq5_ks,
    IQ5_KS=_iq4_or_iq5_ks,
    IQ4_KSS=_iq4_kss,
    IQ2_KL=_iq2_kl,
    IQ1_KT=_iq1_kt,
    IQ2_KT=_iq2_kt,
    IQ3_KT=_iq3_kt,
    IQ4_KT=_iq4_kt,
)


def dequantize(packed: Bytes, type_name: str) -> Doubles:
    """The weights of rows whose bytes lie along the last axis."""
    format = FORMATS[type_name]
    header, rows = format.row_header_bytes, packed.reshape(-1, packed.shape[-1])
    blocks = rows[:, header:].reshape(-1, format.block_bytes)
    weights = _DECODERS[type_name](blocks).reshape(len(rows), -1)
    if header:
        weights *= _numbers(rows[:, :header], f"<f{header}")
    return weights.reshape(*packed.shape[:-1], -1)
