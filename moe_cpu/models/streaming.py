"""Describes a model's routed experts to the engine, which maps them or streams them."""

import contextlib
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence

from moe_cpu.engine import residency
from moe_cpu.engine.builder import PlanBuilder
from moe_cpu.engine.settings import switch
from moe_cpu.engine.streaming.expert_cache import SECTOR_BYTES, Attachment, ExpertCache
from moe_cpu.engine.streaming.layout import LayerLayout, RouterPlan, SourceFile, TensorLayout
from moe_cpu.files.contents import Contents
from moe_cpu.files.tensors import UnusableTensor
from moe_cpu.kernels import available_isas
from moe_cpu.layers.routing import Router
from moe_cpu.models import roles
from moe_cpu.models.budget import cache_size
from moe_cpu.weights.tensor import Tensor

# The cache holds this many of the largest entry, so that any two find room.
_LEAST_ENTRIES = 4
_MOST_EXPERTS = 1 << 20  # in a tensor. Each has an entry, so a larger one is left to its mapping
_cache_sizes: weakref.WeakKeyDictionary[ExpertCache, int] = weakref.WeakKeyDictionary()


def _promised_bytes() -> int:
    """What the open caches have yet to fill, and the system still counts as available."""
    return sum(size - cache.resident_bytes for cache, size in list(_cache_sizes.items()))


def routed_tensors(contents: Contents, block: int) -> Iterator[tuple[Tensor, int]]:
    """The weights of a block's routed experts, each with the id of its first expert."""
    for name, tensor in contents.moe_tensors(block).items():
        if isinstance(tensor, UnusableTensor):
            continue
        if len(tensor.shape) == 3 and "_exps." in name and tensor.shape[0] <= _MOST_EXPERTS:
            yield tensor, 0
        match = roles.OF_ONE_EXPERT.fullmatch(name)
        if match and len(tensor.shape) == 2 and int(match[2]) < len(contents):
            yield tensor, int(match[2])


def _router_plan(router: Router) -> RouterPlan:
    """On a mapping of its own, since the cache may outlive the model's."""
    router = pickle.loads(pickle.dumps(router))
    plan, (x, ids, weights) = PlanBuilder(available_isas()[0], 3), range(3)
    logits = plan.new_buffer()
    plan.project(x, router.logits, logits)
    plan.route(logits, router, ids, weights)
    return RouterPlan(plan, router.logits.weight.shape[1], router.top_k, router)


class ExpertStore:
    """A model's routed experts. `size` is the bytes of their cache, or None if they are mapped.

    `limit` bounds the RAM that they take. With `maps`, they are mapped even if they do not fit.
    `used` gives the part of each file that a host keeps on the CPU, where that is not all of it.
    """

    def __init__(
        self,
        contents: Contents,
        limit: int | None,
        maps: bool = False,
        used: Sequence[range] | None = None,
    ) -> None:
        self._contents, self.limit, self._used = contents, limit, used
        layers = (LayerLayout(block, self.tensors_of(block)) for block in contents.moe_blocks())
        self._layers = [layer for layer in layers if layer.tensors]
        self._tensors = [tensor for layer in self._layers for tensor in layer.tensors]
        self.files = {tensor.file for tensor in self._tensors}  # the shards that hold experts
        self.expert_bytes = sum(tensor.nbytes for tensor in self._tensors)
        sizes = map(len, used) if used else (tensor.nbytes for tensor in contents.values())
        other_bytes = sum(sizes) - self.expert_bytes + _promised_bytes()
        self.size = None if maps else cache_size(limit, self.expert_bytes, other_bytes)
        if limit is not None and limit < self.expert_bytes:
            self._check_limit(limit)
        if self.size is not None:
            self.size = max(self.size, self.least_size)

    @property
    def least_size(self) -> int:
        return _LEAST_ENTRIES * (max(t.expert_bytes for t in self._tensors) + 2 * SECTOR_BYTES)

    def open_cache(self, router_of: Callable[[int], Router]) -> ExpertCache:
        """`router_of` gives a block's router. Where it raises ValueError, nothing is guessed."""
        contents = self._contents
        if self.size is None:
            return ExpertCache([SourceFile(path) for path in contents.paths], self._layers, None)
        layers = self._layers.copy()
        for position, layer in enumerate(layers if switch("guess", None, True) else ()):
            with contextlib.suppress(ValueError):
                layers[position] = layer._replace(router=_router_plan(router_of(layer.block)))
        with contextlib.ExitStack() as closing:
            files = [
                residency.open_uncached(watch.path, watch.descriptor, closing)
                for watch in contents.watches
            ]
            for file in self.files:
                self._page_out(file, 0, sys.maxsize, None)
            cache = ExpertCache(files, layers, residency.new_arena(self.size))
        _cache_sizes[cache] = self.size
        return cache

    def attach(
        self, cache: ExpertCache, file: int, address: int, size: int, offset: int = 0
    ) -> Attachment:
        """For a mapping of `size` bytes from `offset`. Streamed experts leave the page cache."""
        if self.size is not None:
            self._page_out(file, offset, offset + size, address - offset)
        return Attachment(cache, file, address, size, offset)

    def _page_out(self, file: int, start: int, end: int, base: int | None) -> None:
        descriptor = self._contents.watches[file].descriptor
        for tensor in self._tensors:
            first, last = max(start, tensor.offset), min(end, tensor.offset + tensor.nbytes)
            if tensor.file == file and first < last:
                residency.page_out(descriptor, first, last - first, base and base + first)

    def tensors_of(self, block: int) -> list[TensorLayout]:
        return list(self._layouts(block))

    def _layouts(self, block: int) -> Iterator[TensorLayout]:
        for tensor, first in routed_tensors(self._contents, block):
            if tensor.watch is not None:
                experts = tensor.shape[0] if len(tensor.shape) == 3 else 1
                file = self._contents.watches.index(tensor.watch)
                offset = tensor.watch.checked_mapping().offset_of(tensor.packed)
                if not self._used or offset in self._used[file]:
                    yield TensorLayout(file, offset, tensor.nbytes // experts, experts, first)

    def _check_limit(self, limit: int) -> None:
        if sys.platform == "win32":
            raise ValueError("a limit on memory needs streaming, which Windows does not have")
        if limit < self.least_size:
            raise ValueError(
                f"a memory limit of {limit} bytes is too low for this model's experts, "
                f"which need {self.least_size / 1e6 + 0.1:.1f}MB"
            )
