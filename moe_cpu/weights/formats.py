"""The ggml tensor types: names, ids and block sizes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import gguf


class Format(NamedTuple):
    name: str
    type_id: int
    block_weights: int
    block_bytes: int

    def row_bytes(self, width: int) -> int:
        if width % self.block_weights:
            raise ValueError(
                f"{self.name} rows must be a multiple of {self.block_weights} wide, not {width}"
            )
        return width // self.block_weights * self.block_bytes

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape[:-1]) * self.row_bytes(shape[-1])


FORMATS = {
    format.name: format
    for format in (
        *(Format(kind.name, kind.value, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()),
        Format("Q2_0", 42, 64, 18),
        Format("F8_E4M3", 43, 1, 1),
        Format("PQ2_0", 142, 128, 34),
    )
}
FORMATS_BY_ID = {format.type_id: format for format in FORMATS.values()}
