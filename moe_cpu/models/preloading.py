"""Reads weights before they are needed, with a progress bar on a terminal."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from tqdm import tqdm

from moe_cpu.engine import residency
from moe_cpu.engine.streaming.expert_cache import SECTOR_BYTES, ExpertCache
from moe_cpu.layers.experts import Experts
from moe_cpu.weights.faults import Reading
from moe_cpu.weights.tensor import Tensor

_FILLED_SHARE = 0.95  # of a cache, since entries of several sizes leave gaps


class Read(NamedTuple):
    nbytes: int
    run: Callable[[], None]


def _touch(tensor: Tensor) -> None:
    with Reading(tensor.watch):
        residency.touch(tensor.packed)


def _lock(tensor: Tensor) -> None:
    residency.lock(tensor.packed)


def into_page_cache(tensors: Iterable[Tensor], lock: bool = False) -> list[Read]:
    return [Read(tensor.nbytes, partial(_lock if lock else _touch, tensor)) for tensor in tensors]


def into_expert_cache(
    cache: ExpertCache, size: int, wanted: Iterable[tuple[int, Experts, NDArray[np.int64]]]
) -> Iterator[Read]:
    """`wanted` has blocks, with their experts and some ids. Stops where the cache is full."""
    room = int(size * _FILLED_SHARE)
    for block, experts, ids in wanted:
        expert_bytes = experts.nbytes // experts.count
        padded = expert_bytes + 2 * SECTOR_BYTES * len(experts.projections)
        taken = ids[: room // padded]
        room -= len(taken) * padded
        yield Read(len(taken) * expert_bytes, partial(cache.load, block, taken))


def run_with_progress(reads: list[Read]) -> None:
    total = sum(read.nbytes for read in reads)
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False}
    with tqdm(desc="reading weights", total=total, disable=None, delay=0.5, **options) as bar:
        for read in reads:
            read.run()
            bar.update(read.nbytes)
