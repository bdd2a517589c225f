from pathlib import Path
from typing import Any
from weakref import WeakSet

from moe_cpu.weights.mapping import MappedFile

class FileWatch:
    path: Path
    descriptor: int
    tensors: WeakSet[Any]
    def __init__(self, path: Path, descriptor: int, mapping: MappedFile) -> None: ...
    def checked_mapping(self) -> MappedFile: ...
    def check_unchanged(self) -> None: ...
    def close(self) -> None: ...
