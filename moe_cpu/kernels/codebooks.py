"""The gguf package's value tables and IQ grids, in the layout that the decoders look up."""

import numpy as np
from gguf import quants

# Where a grid entry holds each weight's level, by the number of its weights.
_LEVEL_BITS = {4: [8, 0, 12, 4], 8: [2, 6, 0, 4, 10, 14, 8, 12]}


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
