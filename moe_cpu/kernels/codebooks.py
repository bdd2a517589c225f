"""The formats' tables of levels and IQ grids, in the layout that the decoders look up."""

import numpy as np
from gguf import quants

# Where a grid entry holds each weight's level, by the number of its weights.
_LEVEL_BITS = {4: [8, 0, 12, 4], 8: [2, 6, 0, 4, 10, 14, 8, 12]}

# The levels of ik_llama.cpp's formats, which the gguf package lacks.
IQ2_K_LEVELS = (-31, -13, 1, 17)
IQ3_K_LEVELS = (-63, -40, -23, -10, 1, 13, 28, 47)
IQ5_K_LEVELS = (
    *(-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6),
    *(-1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121),
)
IQ6_K_LEVELS = tuple(
    round(-127 + 6.2568 * i - 0.11218 * i**2 + 0.0011972 * i**3) for i in range(64)
)
# IQ2_KL has 32 of the 64 pairs of IQ3_K's levels: the second indices that go with each first one.
_PARTNERS = ("25", "0357", "12456", "0457", "23456", "12345", "02467", "25")
IQ2_KL_PAIRS = tuple(
    (IQ3_K_LEVELS[first], IQ3_K_LEVELS[int(second)])
    for first, seconds in enumerate(_PARTNERS)
    for second in seconds
)
TRELLIS_MULTIPLIER = 0xCBAC1FED


def by_bit_pair(levels: tuple[int, ...], lift: int) -> list[int]:
    """Two tables of 16, for a level's two low bits at the bottom of an index and at its top.

    From the lowest bit up, the first index is those two, a third and a flag that adds `lift`.
    The second is the flag, the third bit and the two.
    """
    fields = [(i & 7, i >> 3) for i in range(16)]
    fields += [(i >> 2 | (i & 2) << 1, i & 1) for i in range(16)]
    return [levels[index % len(levels)] + lift * flag for index, flag in fields]


def bfloat16_bytes(numbers: list[float]) -> list[int]:
    """The low byte of each number, then the top byte of each."""
    return list(np.array(numbers, "<f4").view(np.uint8).reshape(-1, 4)[:, 2:].T.ravel())


def values(type_name: str) -> tuple[int, ...]:
    """The value of each 4-bit code."""
    return tuple(getattr(quants, type_name).kvalues)


def signed_codes(type_name: str, levels: int) -> list[int]:
    """Unsigned codes by index: one of `levels` magnitudes, and a bit above that negates it."""
    magnitudes = np.resize(getattr(quants, type_name).grid_map, levels)
    return list(magnitudes.max() + np.concatenate([magnitudes, -magnitudes]))


def by_sign_bit(codes: list[int]) -> list[int]:
    """Four tables of eight such codes. Table k has the sign at bit k, and the level beside it."""
    return [
        codes[(index >> 2 if k < 2 else index & 3) + 4 * (index >> k & 1)]
        for k in range(4)
        for index in range(16)
    ]


def grid(type_name: str) -> list[int]:
    """Sixteen bits per entry."""
    quant = getattr(quants, type_name)
    quant.init_grid()
    levels = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape))
    return list((levels << _LEVEL_BITS[levels.shape[1]]).sum(axis=1))
