from collections.abc import Buffer

import numpy as np
from numpy.typing import NDArray

from moe_cpu.engine.streaming.layout import LayerLayout, SourceFile

READER_COUNT: int
SECTOR_BYTES: int

class ExpertCache:
    resident_bytes: int
    def __init__(
        self, files: list[SourceFile], layers: list[LayerLayout], arena: Buffer | None
    ) -> None: ...
    def load(self, index: int, experts: NDArray[np.int64]) -> None: ...

class Attachment:
    cache: ExpertCache
    def __init__(
        self, cache: ExpertCache, file: int, address: int, size: int, offset: int
    ) -> None: ...
