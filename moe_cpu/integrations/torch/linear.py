"""Linear layers and embeddings whose weights stay packed."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from moe_cpu.engine import ExpertPool
from moe_cpu.integrations.torch.frozen import REFUSAL, FrozenTensor
from moe_cpu.integrations.torch.matrix import Matrix, PackedMatrix, dequantize
from moe_cpu.integrations.torch.operands import Operand, check_dtype
from moe_cpu.layers.projection import Projection, as_projection
from moe_cpu.weights.tensor import Tensor


def matmul(
    tensor: Tensor | Projection, x: torch.Tensor, *, pool: ExpertPool | None = None
) -> torch.Tensor:
    """`moe_cpu.matmul` with a gradient for `x`. The result has the dtype and device of `x`."""
    check_dtype(x)
    return PackedMatrix([as_projection(tensor, "tensor")], pool=pool)(x)


class PackedModule(torch.nn.Module):
    """A module whose `weight` is no parameter: it is dequantised whenever it is read."""

    like_weight: torch.Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        torch.nn.Module.__init__(self)  # the layer that a subclass stands for would allocate
        self._shape = shape
        # Empty, and a buffer so that `module.to(dtype)` reaches it.
        self.register_buffer("like_weight", torch.empty(0, dtype=dtype, device="cpu"), False)

    def dequantize(self) -> torch.Tensor:
        """The weights as a new float32 tensor."""
        raise NotImplementedError

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = FrozenTensor(self.dequantize, self._shape, self.like_weight.dtype)
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(REFUSAL)
        super().__setattr__(name, value)

    def named_parameters(self, prefix: str = "", *rest: Any, **options: Any) -> Iterator[Any]:
        """With the weight, so that unfreezing this very module raises. A parent does not list it.

        peft's `modules_to_save` would otherwise train nothing, without a word.
        """
        yield f"{prefix}.weight" if prefix else "weight", self.weight
        yield from super().named_parameters(prefix, *rest, **options)

    def _float_weight(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.dequantize().to(self.like_weight), requires_grad=False)


class PackedLinear(PackedModule, torch.nn.Linear):  # type: ignore[override]
    """`x @ weight.T + bias` on our kernels. The bias is an ordinary parameter."""

    def __init__(
        self,
        weight: Tensor | Projection | Matrix,
        *,
        dtype: torch.dtype = torch.float32,
        pool: ExpertPool | None = None,
    ) -> None:
        bias = None
        if not isinstance(weight, Matrix):
            projection = as_projection(weight, "weight")
            weight = PackedMatrix([copy.replace(projection, bias=None)], pool=pool)
            if projection.bias is not None:
                values = np.reshape(projection.bias, weight.shape[0])
                bias = torch.nn.Parameter(torch.tensor(values, dtype=dtype), requires_grad=False)
        super().__init__(weight.shape, dtype)
        self.matrix = weight
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_dtype(input)
        y, bias = self.matrix(input), self._parameters["bias"]
        return y if bias is None else y + bias.to(y.dtype)

    def dequantize(self) -> torch.Tensor:
        return torch.from_numpy(self.matrix.dequantize())

    def unpacked(self) -> torch.nn.Linear:
        """An ordinary layer with a copy of these weights."""
        linear = torch.nn.Linear(self.in_features, self.out_features, device="meta")
        linear.weight, linear.bias = self._float_weight(), copy.deepcopy(self.bias)
        return linear


class _Table(Operand):
    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.projection = projection

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (self.projection,)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        weight, wanted = self.projection.weight, ids.numpy(force=True).ravel()
        if not wanted.size:
            return torch.empty(*ids.shape, weight.shape[1], dtype=torch.float32, device="cpu")
        if (outside := wanted[(wanted < 0) | (wanted >= weight.shape[0])]).size:
            raise IndexError(f"id {outside[0]} is not one of the embedding's {weight.shape[0]}")
        values = dequantize(Projection(weight[wanted], scale=self.projection.scale))
        return torch.from_numpy(values.reshape(*ids.shape, -1))


@torch.library.custom_op("moe_cpu::rows", mutates_args=())
def _rows(key: torch.Tensor, ids: torch.Tensor, width: int) -> torch.Tensor:
    return _Table.find(key).rows(ids)


@_rows.register_fake
def _(key: torch.Tensor, ids: torch.Tensor, width: int) -> torch.Tensor:
    return key.new_empty((*ids.shape, width), dtype=torch.float32)


class PackedEmbedding(PackedModule, torch.nn.Embedding):  # type: ignore[override]
    """Dequantises only the rows that are looked up."""

    def __init__(
        self,
        weight: Tensor | Projection,
        *,
        dtype: torch.dtype = torch.float32,
        padding_idx: int | None = None,
    ) -> None:
        projection = as_projection(weight, "weight")
        if len(projection.weight.shape) != 2 or projection.bias is not None:
            raise ValueError(f"an embedding is a 2-D tensor with no bias, not {projection.weight}")
        super().__init__(projection.weight.shape, dtype)
        self._table = _Table(projection)
        self.num_embeddings, self.embedding_dim = projection.weight.shape
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"ids must be int64 or int32, not {input.dtype}")
        if torch.compiler.is_compiling():
            rows: torch.Tensor = _rows(self._table.key, input, self.embedding_dim)
        else:
            rows = self._table.rows(input)
        return rows.to(input.device, self.like_weight.dtype)

    def dequantize(self) -> torch.Tensor:
        return torch.from_numpy(dequantize(self._table.projection))

    def unpacked(self) -> torch.nn.Embedding:
        """An ordinary embedding with a copy of these weights."""
        embedding = torch.nn.Embedding(
            self.num_embeddings, self.embedding_dim, self.padding_idx, device="meta"
        )
        embedding.weight = self._float_weight()
        return embedding
