"""The Hadamard rotation that is folded into some stored weights."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import Floats, float_constants
from moe_cpu.weights.hadamard import rotate_rows


@dataclass(frozen=True, eq=False)
class Rotation:
    """Stored weights multiply `H @ (signs * x)` in place of x.

    H is Sylvester's Hadamard matrix over sqrt(block), applied to each `block` values. `signs` has a
    1 or -1 for each value of x.
    """

    block: int
    signs: ArrayLike | None = None

    def __post_init__(self) -> None:
        block = operator.index(self.block)
        if block < 1 or block.bit_count() != 1:
            raise ValueError(f"a rotation's block must be a power of two, not {block}")
        vars(self).update(block=block)
        if self.signs is not None:
            signs = float_constants(self.signs, (np.size(self.signs),), "a rotation's signs")
            if (np.abs(signs) != 1).any():
                raise ValueError("a rotation's signs must be 1 or -1")
            vars(self).update(signs=signs)

    def check_width(self, width: int) -> None:
        if width % self.block:
            raise ValueError(f"a rotation's block of {self.block} does not divide rows of {width}")
        if self.signs is not None and np.size(self.signs) != width:
            raise ValueError(f"a rotation has {np.size(self.signs)} signs for rows of {width}")

    def unfold(self, stored: Floats) -> None:
        """Turns contiguous stored weights into those that multiply x itself."""
        rotate_rows(stored.reshape(-1, stored.shape[-1]), self.block)
        if self.signs is not None:
            stored *= np.asarray(self.signs)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rotation)
            and self.block == other.block
            and np.array_equal(np.asarray(self.signs), np.asarray(other.signs))
        )

    def __hash__(self) -> int:
        return self.block

    def __reduce__(self) -> tuple[Callable[..., Rotation], tuple[object, ...]]:
        return Rotation, (self.block, self.signs)
