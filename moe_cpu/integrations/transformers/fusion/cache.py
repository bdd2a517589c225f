"""Appending to transformers' default cache in place. It would copy itself for every token."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from moe_cpu.arrays import Floats
from moe_cpu.integrations.torch.operands import floats

_LEAST_SPARE_TOKENS = 64


class _Storage(NamedTuple):
    """Keys and values with room to spare, and the views of them that the cache was last given."""

    keys: Floats
    values: Floats
    given_keys: torch.Tensor
    given_values: torch.Tensor


# By layer of a cache. A copy of a layer is no key here, so two never append to one array.
_STORAGE: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()


def extend(layer: Any, shape: tuple[int, ...]) -> tuple[Floats, Floats, int]:
    """Lengthens a DynamicLayer by (batch, heads, tokens, size), for the caller to fill.

    Returns its arrays of keys and of values, and the position of the first new token.
    """
    start = layer.get_seq_length()
    end, storage = start + shape[2], _STORAGE.get(layer)
    # Cropping, reordering and transformers' own update all leave the layer with other tensors.
    if (
        storage
        and storage.given_keys is layer.keys
        and storage.given_values is layer.values
        and end <= storage.keys.shape[2]
        and len(storage.keys) == shape[0]
    ):
        keys, values = storage.keys, storage.values
    else:
        if start and layer.keys.shape != (*shape[:2], start, shape[3]):
            raise ValueError(f"a cache of shape {tuple(layer.keys.shape)} cannot take {shape}")
        room = (*shape[:2], end + max(end // 4, _LEAST_SPARE_TOKENS), shape[3])
        keys, values = np.zeros(room, np.float32), np.zeros(room, np.float32)
        if start:
            keys[:, :, :start], values[:, :, :start] = floats(layer.keys), floats(layer.values)
    given = torch.from_numpy(keys[:, :, :end]), torch.from_numpy(values[:, :, :end])
    if not layer.is_initialized:
        layer.lazy_initialization(*given)
    layer.keys, layer.values = given
    _STORAGE[layer] = _Storage(keys, values, *given)
    return keys, values, start
