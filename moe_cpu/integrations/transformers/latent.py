"""DeepSeek's `kv_b_proj`, which a GGUF holds as two tensors with a matrix for each head."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from moe_cpu.arrays import Floats
from moe_cpu.integrations.torch.gradients import CHUNK_WEIGHTS
from moe_cpu.integrations.torch.matrix import Matrix, dequantize
from moe_cpu.layers.projection import Projection


class KeysAndValues(Matrix):
    """`keys` is (heads, rank, key size) and `values` is (heads, value size, rank).

    The keys are stored transposed, with their blocks along the output, which our kernels cannot
    multiply by. So each call dequantises the weights, a few heads at a time.
    """

    def __init__(self, keys: Projection, values: Projection) -> None:
        self._keys, self._values = keys, values
        self._heads, rank, key_size = keys.weight.shape
        super().__init__((self._heads * (key_size + values.weight.shape[1]), rank))

    def __reduce__(self) -> tuple[Any, ...]:
        return KeysAndValues, (self._keys, self._values)

    def multiply(self, x: Floats) -> Floats:
        return torch.cat([torch.from_numpy(x) @ rows.T for rows in self._chunks()], -1).numpy()

    def multiply_transposed(self, y: Floats) -> Floats:
        rest = torch.from_numpy(y)
        total = rest.new_zeros((*y.shape[:-1], self.shape[1]))
        for rows in self._chunks():
            total += rest[..., : len(rows)] @ rows
            rest = rest[..., len(rows) :]
        return total.numpy()

    def dequantize(self) -> Floats:
        return torch.cat(list(self._chunks())).numpy()

    def _chunks(self) -> Iterator[torch.Tensor]:
        step = max(1, CHUNK_WEIGHTS * self._heads // (self.shape[0] * self.shape[1]))
        for start in range(0, self._heads, step):
            keys, values = (
                dequantize(Projection(part.weight[start : start + step], scale=part.scale))
                for part in (self._keys, self._values)
            )
            rows = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
            yield torch.from_numpy(rows.reshape(-1, self.shape[1]))
