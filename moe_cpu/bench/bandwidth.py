"""How fast this machine reads its RAM and its disks."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from moe_cpu.bench.race import roof
from moe_cpu.engine import ExpertPool, residency
from moe_cpu.engine.streaming.expert_cache import READER_COUNT, SECTOR_BYTES
from moe_cpu.layers.experts import Experts
from moe_cpu.weights.tensor import Tensor

type Range = tuple[int, int, int]  # a file's number, an offset and a size

_HUGE_PAGE_BYTES = 2 << 20
_PROBE_BYTES = 64 << 20
_PROBE_READ_BYTES = 1 << 20


class DirectReader(contextlib.ExitStack):
    """Reads ranges of some files as the expert cache does, and computes nothing."""

    def __init__(self, files: Sequence[tuple[Path, int]]) -> None:
        super().__init__()
        self._files = [residency.open_uncached(*file, self) for file in files]
        self._threads = self.enter_context(ThreadPoolExecutor(READER_COUNT))
        everyone = threading.Barrier(READER_COUNT)
        list(self._threads.map(lambda _: everyone.wait(), range(READER_COUNT)))  # starts them

    def prepare(self, ranges: Sequence[Range]) -> Callable[[], object]:
        """What reads them all."""
        room = (max(size for _, _, size in ranges) // SECTOR_BYTES + 2) * SECTOR_BYTES
        memory = memoryview(residency.new_arena(READER_COUNT * room + _HUGE_PAGE_BYTES))

        def read(left: Iterator[Range], reader: int) -> None:
            for file, offset, size in left:
                start, descriptor = offset - offset % SECTOR_BYTES, self._files[file].descriptor
                size = -((start - offset - size) // SECTOR_BYTES) * SECTOR_BYTES
                if sys.platform != "win32" and descriptor is not None:
                    os.preadv(descriptor, [memory[reader * room :][:size]], start)

        return lambda: list(self._threads.map(partial(read, iter(ranges)), range(READER_COUNT)))


def _least_seconds(call: Callable[[], object], tries: int) -> float:
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def ram_bandwidth(threads: int) -> float:
    """Bytes per second, over more bytes than the threads' caches hold."""
    count, size = min(2 + threads, 32), 2048
    shape = (count, size, size)
    stacks = [Tensor(np.ones(shape, np.float32), "F32", shape) for _ in range(2)]
    with ExpertPool(threads) as pool:
        experts = Experts(None, *stacks, activation="relu2", pool=pool)
        read, ids = roof(experts), np.arange(count)[None]
        return experts.nbytes / _least_seconds(lambda: read(None, ids, None), 5)


def disk_bandwidth(path: Path) -> float | None:
    """Bytes per second of the disk that holds a file. None where that cannot be measured.

    If the file has too little in it, a nameless file beside it stands in.
    """
    if sys.platform == "win32":
        return None
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(path.open("rb")).fileno()
            size = os.lseek(descriptor, 0, os.SEEK_HOLE)  # a download may reserve its space
            if size < _PROBE_BYTES:
                stand_in = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                size = stand_in.write(np.random.default_rng(0).bytes(_PROBE_BYTES))
                stand_in.flush()
                descriptor = stand_in.fileno()
            os.fsync(descriptor)
            count = _PROBE_BYTES // _PROBE_READ_BYTES
            ranges = [(0, index * (size // count), _PROBE_READ_BYTES) for index in range(count)]
            disk = stack.enter_context(DirectReader([(path, descriptor)]))
            return _PROBE_BYTES / _least_seconds(disk.prepare(ranges), 3)
        except OSError:
            return None
