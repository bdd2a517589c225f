"""The gguf package's value tables and IQ grids, in the layout that the decoders look up."""

import numpy as np
from gguf import quants


def values(type_name: str) -> tuple[int, ...]:
    """The value of each 4-bit code."""
    return tuple(getattr(quants, type_name).kvalues)


def signed_codes(type_name: str, levels: int) -> list[int]:
    """Unsigned codes by index: one of `levels` magnitudes, and a bit above that negates it."""
    magnitudes = np.resize(getattr(quants, type_name).grid_map, levels)
    return list(magnitudes.max() + np.resize([magnitudes, -magnitudes], 16))


def grid(type_name: str) -> list[int]:
    """A word per entry, holding each weight's level in a nibble.

    Weights 0-3 take the low nibbles and 4-7 the high ones, from the top byte down. Entries of
    eight weights have only three levels, and hold them one bit up.
    """
    quant = getattr(quants, type_name)
    quant.init_grid()
    levels = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape))
    weight = np.arange(levels.shape[1])
    levels <<= len(weight) == 8
    return list((levels << (8 * (3 - weight % 4) + 4 * (weight // 4))).sum(axis=1))
