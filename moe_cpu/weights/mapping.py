"""Read-only mappings of files, and which of them an array lies in."""

import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.errors import ModelError
from moe_cpu.weights.faults import FaultGuard
from moe_cpu.weights.watch import FileWatch

type Stamp = tuple[int, int]  # a file's size, and the time of its last change


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file."""

    status: os.stat_result  # when it was mapped
    absolute_path: Path
    watch: FileWatch
    guard: FaultGuard
    attachment: object = None  # ties these addresses to the model's cache of experts

    @property
    def stamp(self) -> Stamp:
        return self.status.st_size, self.status.st_mtime_ns

    def size(self) -> int:
        """Of the file as it is now."""
        return os.fstat(self.watch.descriptor).st_size if self.watch.descriptor >= 0 else 0

    def offset_of(self, array: NDArray[Any]) -> int:
        return int(array.ctypes.data - self.guard.address)


_reopened: weakref.WeakValueDictionary[tuple[Path, Stamp], MappedFile] = (
    weakref.WeakValueDictionary()
)


def map_file(file: IO[bytes]) -> MappedFile:
    options: dict[str, Any] = {} if sys.platform == "win32" else {"trackfd": False}
    data = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ, **options)
    path = Path(str(file.name))
    data.status, data.absolute_path = os.fstat(file.fileno()), path.absolute()
    data.guard = FaultGuard(data)
    data.watch = FileWatch(path, file.fileno(), data)
    return data


def map_again(path: Path, stamp: Stamp) -> MappedFile:
    """For what was pickled by path. Tensors of one file share a mapping."""
    data = _reopened.get((path, stamp))
    if data is None:
        try:
            with path.open("rb") as file:
                data = map_file(file)
        except (OSError, ValueError) as error:
            cause = f"the file of a pickled tensor cannot be mapped: {error}"
            raise ModelError(path, cause, "Put it back at this path") from error
        if data.stamp != stamp:
            cause = "the file has changed since a tensor of it was pickled"
            raise ModelError(path, cause, "Load the model again")
        _reopened[path, stamp] = data
    return data


def buffer_of(array: object) -> object:
    """What owns the memory that `array` is a view of: a MappedFile, for a file's tensor."""
    while not isinstance(array, np.memmap):
        base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        if base is None:
            break
        array = base
    return array
