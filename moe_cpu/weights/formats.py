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
    row_header_bytes: int = 0  # a float16 or float32 scale before each row's blocks

    def row_bytes(self, width: int) -> int:
        if width % self.block_weights:
            raise ValueError(
                f"{self.name} rows must be a multiple of {self.block_weights} wide, not {width}"
            )
        return self.row_header_bytes + width // self.block_weights * self.block_bytes

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape[:-1]) * self.row_bytes(shape[-1])


# The types that only ik_llama.cpp writes.
IK_FORMATS = (
    Format("Q6_0", 133, 32, 26),
    Format("IQ2_K", 137, 256, 76),
    Format("IQ3_K", 138, 256, 110),
    Format("IQ4_K", 139, 256, 144),
    Format("IQ5_K", 140, 256, 176),
    Format("IQ6_K", 141, 256, 212),
    Format("IQ4_KS", 144, 256, 136, 4),
    Format("IQ2_KS", 145, 256, 70, 2),
    Format("IQ4_KSS", 146, 256, 128, 4),
    Format("IQ5_KS", 152, 256, 168, 4),
    Format("IQ2_KT", 153, 256, 68, 4),
    Format("IQ3_KT", 154, 256, 100, 4),
    Format("IQ4_KT", 155, 256, 128, 4),
    Format("IQ3_KS", 156, 256, 102, 2),
    Format("IQ2_KL", 157, 256, 86, 2),
    Format("IQ1_KT", 158, 256, 56, 4),
)
FORMATS = {
    format.name: format
    for format in (
        *(Format(kind.name, kind.value, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()),
        Format("Q2_0", 42, 64, 18),
        Format("F8_E4M3", 43, 1, 1),
        Format("PQ2_0", 142, 128, 34),
        *IK_FORMATS,
    )
}
FORMATS_BY_ID = {format.type_id: format for format in FORMATS.values()}
