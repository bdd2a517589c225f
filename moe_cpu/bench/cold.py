"""Times calls whose experts are not in RAM, beside the disk's own speed."""

import contextlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_cpu import synthetic
from moe_cpu.arrays import Floats, Ids
from moe_cpu.bench import ggml
from moe_cpu.bench.bandwidth import DirectReader, Range
from moe_cpu.engine import ExpertPool, residency
from moe_cpu.files.contents import Contents
from moe_cpu.models.model import Model
from moe_cpu.models.streaming import ExpertStore

ROOF, WARM, STREAMED = "direct reads", "warm", "streamed"
CACHE_BYTES = 256 << 20

type Window = tuple[Floats, Ids, Floats]


class Timing(NamedTuple):
    seconds: float
    bytes_ratio: float  # of those read from the disk to those needed


def bytes_from_disk() -> int:
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


class ColdRace:
    """Each timed call gets a newly opened model, whose layer was dropped from the page cache."""

    def __init__(self, path: Path, architecture: str | None, pool: ExpertPool) -> None:
        self._path, self._architecture, self._pool = path, architecture, pool
        self._contents = Contents(path)
        self._store = ExpertStore(self._contents, None, maps=True)
        for watch in self._contents.watches:
            os.fsync(watch.descriptor)  # pages that are not yet written cannot be dropped

    def run(
        self, layers: Sequence[int], shape: synthetic.Shape, tokens: int, rounds: int
    ) -> dict[str, Timing]:
        """Medians, by runner. The runners take turns, on the same experts."""
        rng, timings = np.random.default_rng(tokens), defaultdict(list)
        for _ in range(rounds):
            block, window = int(rng.choice(layers)), synthetic.random_routing(rng, tokens, shape)
            ranges = self._ranges(block, set(window[1].ravel().tolist()))
            for name, call in self._runners(block, window, ranges):
                if name != WARM:
                    self._page_out(block)
                before, start = bytes_from_disk(), time.perf_counter()
                call()
                seconds, read = time.perf_counter() - start, bytes_from_disk() - before
                timings[name].append((seconds, read / sum(size for _, _, size in ranges)))
        return {
            name: Timing(*map(statistics.median, zip(*values, strict=True)))
            for name, values in timings.items()
        }

    def _ranges(self, block: int, experts: set[int]) -> list[Range]:
        return [
            (tensor.file, tensor.offset + index * tensor.expert_bytes, tensor.expert_bytes)
            for tensor in self._store.tensors_of(block)
            for index in range(tensor.experts)
            if tensor.first_expert + index in experts
        ]

    def _page_out(self, block: int) -> None:
        for tensor in self._store.tensors_of(block):
            descriptor = self._contents.watches[tensor.file].descriptor
            residency.page_out(descriptor, tensor.offset, tensor.nbytes)

    def _open(self, store: Callable[[Contents], ExpertStore | None]) -> Model:
        contents = Contents(self._path)
        return Model(contents, self._architecture, self._pool, store(contents))

    def _runners(
        self, block: int, window: Window, ranges: list[Range]
    ) -> Iterator[tuple[str, Callable[[], object]]]:
        with DirectReader([(w.path, w.descriptor) for w in self._contents.watches]) as disk:
            yield ROOF, disk.prepare(ranges)
        limit = max(min(CACHE_BYTES, self._store.expert_bytes // 2), self._store.least_size)
        with self._open(partial(ExpertStore, limit=limit)) as model:
            experts = model.layers[block].experts
            experts(window[0], np.full_like(window[1], -1), window[2])  # builds the plan
            yield STREAMED, partial(experts, *window)
        with self._open(partial(ExpertStore, limit=None, maps=True)) as model:
            call = partial(model.layers[block].experts, *window)
            yield "mapped", call
            yield WARM, call
        with self._open(lambda _: None) as model:
            tensors = [projection.weight for projection in model.layers[block].experts.projections]
            if (
                ggml.is_installed()
                and len(tensors) == 3
                and all(ggml.has_type(t.type) and t.packed.flags.c_contiguous for t in tensors)
            ):
                peer = ggml.GgmlExperts(tensors, self._pool.threads, in_place=True)
                with contextlib.closing(peer):
                    yield "llama.cpp", partial(peer, *window)
