"""One weight matrix, or one for each expert, and its product with tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.engine import ExpertPool, default_pool
from moe_cpu.layers.windows import Floats, Job, real_array, token_array
from moe_cpu.weights.tensor import Tensor

MATMUL_WINDOW = 512


def flat_floats(values: ArrayLike | None, shape: tuple[int, ...], name: str) -> Floats | None:
    """Checks `shape`, apart from axes of length one."""
    if values is None:
        return None
    array = real_array(values, name)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array.astype(np.float32).ravel()


@dataclass(frozen=True, eq=False)
class Projection:
    """`scale * (weight @ x) + bias`. Each expert has one scale, and a bias for each row."""

    weight: Tensor
    bias: ArrayLike | None = None
    scale: ArrayLike | None = None

    def halves(self) -> tuple[Projection, Projection]:
        """The first and the second half of the rows, as views: gate and up of a fused tensor."""
        weight = self.weight
        if len(weight.shape) not in (2, 3) or weight.shape[-2] % 2:
            raise ValueError(f"the rows of {weight.name} {weight.shape} have no two halves")
        half = weight.shape[-2] // 2
        bias = flat_floats(self.bias, weight.shape[:-1], f"the bias of {weight.name}")
        first, second = (
            Projection(
                weight[..., rows],
                None if bias is None else bias.reshape(weight.shape[:-1])[..., rows],
                self.scale,
            )
            for rows in (slice(half), slice(half, None))
        )
        return first, second

    def _source(self) -> tuple[NDArray[np.uint8], str, int, Floats | None, Floats | None]:
        weight = self.weight
        return (
            weight._matrices(),
            weight.type,
            weight.shape[-1],
            flat_floats(self.bias, weight.shape[:-1], f"the bias of {weight.name}"),
            flat_floats(self.scale, weight.shape[:-2], f"the scale of {weight.name}"),
        )


def as_projection(value: Tensor | Projection, name: str) -> Projection:
    projection = value if isinstance(value, Projection) else Projection(value)
    if not isinstance(projection.weight, Tensor):
        raise TypeError(
            f"{name} must be a Tensor, not {type(projection.weight).__name__}; "
            "moe_cpu.quantize makes one from floats"
        )
    return projection


def matmul(
    tensor: Tensor | Projection,
    x: ArrayLike,
    *,
    out: Floats | None = None,
    pool: ExpertPool | None = None,
) -> Floats:
    """`x @ tensor.T`, for a tensor of shape (rows, width) and `x` of shape (..., width)."""
    projection = as_projection(tensor, "tensor")
    shape = projection.weight.shape
    if len(shape) != 2:
        raise ValueError(f"matmul needs a 2-D tensor, not one of shape {shape}")
    pool = pool or default_pool()
    plan = pool._new_plan()
    plan.set_projection(projection._source())
    return Job(pool, plan, MATMUL_WINDOW, token_array(x, shape[1]), shape[0], out).run()
