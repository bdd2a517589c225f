"""An open GGUF model."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.arrays import to_ids
from moe_cpu.engine import ExpertPool, default_pool
from moe_cpu.engine.streaming.expert_cache import ExpertCache
from moe_cpu.errors import ModelError
from moe_cpu.files.contents import Contents
from moe_cpu.files.tensors import UnusableTensor
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.models import preloading
from moe_cpu.models.architectures import ARCHITECTURES, Architecture
from moe_cpu.models.blocks import BlockReader
from moe_cpu.models.budget import MemorySetting, memory_limit
from moe_cpu.models.spellings import ALIASES, Dialect
from moe_cpu.models.streaming import ExpertStore, routed_tensors
from moe_cpu.weights.mapping import MappedFile
from moe_cpu.weights.tensor import Tensor


class _Layers(Mapping[int, MoeLayer]):
    """A layer is checked, and may raise ModelError, when it is first asked for."""

    def __init__(
        self, contents: Contents, architecture: Architecture | str | None, pool: ExpertPool | None
    ) -> None:
        self._contents, self._pool = contents, pool
        name = architecture if isinstance(architecture, str) else contents.architecture
        self.usual_name = ALIASES.get(name, name)
        known = ARCHITECTURES.get(self.usual_name)
        self._row = architecture if isinstance(architecture, Architecture) else known
        self._dialect = Dialect(contents.metadata, contents.architecture, name)
        self._indices = contents.moe_blocks()
        self._built: dict[int, MoeLayer] = {}
        self.closed = False

    def __getitem__(self, index: int) -> MoeLayer:
        return self._built.get(index) or self._built.setdefault(index, self._build(index))

    def __contains__(self, index: object) -> bool:
        return index in self._indices

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def _build(self, index: int) -> MoeLayer:
        return self.reader(index).layer(self._pool or default_pool())

    def refuse_companion(self) -> None:
        kind = self._contents.companion
        if kind and not (kind.has_layers and self._row and self._indices):
            cause = f"this is {kind.what}, and not a model whose layers can be run"
            raise ModelError(self._contents.paths[0], cause, kind.remedy)

    def reader(self, index: int) -> BlockReader:
        contents = self._contents
        if self.closed:
            raise ValueError("the model is closed")
        self.refuse_companion()
        if index not in self:
            raise KeyError(f"block {index!r} is not one of the MoE blocks, {self._indices}")
        if self._row is None:
            raise ModelError(
                contents.paths[0],
                f"the architecture {contents.architecture!r} is not known, and is not guessed at",
                "Name one with the same MoE block in --architecture or load(architecture=...), "
                "or describe it with moe_cpu.Architecture(...)",
            )
        return BlockReader(contents, self._row, self._dialect, index)

    def close(self) -> None:
        self.closed = True
        self._built.clear()


class Model:
    """A GGUF file or its shards, mapped read-only. `load` makes one.

    Without a `store`, the engine takes its experts for any other weights in memory.
    """

    def __init__(
        self,
        contents: Contents,
        architecture: Architecture | str | None,
        pool: ExpertPool | None,
        store: ExpertStore | None = None,
    ) -> None:
        if isinstance(architecture, str) and architecture not in (*ARCHITECTURES, *ALIASES):
            known = ", ".join(sorted((*ARCHITECTURES, *ALIASES)))
            raise ValueError(f"the architecture {architecture!r} is not one of {known}")
        if not isinstance(architecture, Architecture | str | None):
            raise TypeError(f"architecture is a name or an Architecture, not {architecture!r}")
        self._contents, self._loaded_as = contents, architecture
        self.paths: list[Path] = contents.paths
        self.path = self.paths[0]
        self.missing_shards: list[Path] = contents.missing_shards
        self.architecture = contents.architecture
        self.metadata: Mapping[str, Any] = contents.metadata
        self.tensors: Mapping[str, Tensor] = MappingProxyType(contents)
        self._layers = _Layers(contents, architecture, pool)
        self.layers: Mapping[int, MoeLayer] = self._layers
        # llama.cpp's name for it, which is the key into ARCHITECTURES.
        self.base_architecture = self._layers.usual_name
        # The bytes of the cache that the experts stream through. None if they are mapped.
        self.memory = store.size if store else None
        self._limit = store.limit if store else None
        self._cache: ExpertCache | None = None
        self._mappings: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()
        if store:
            self._attach(store)

    def block_reader(self, index: int) -> BlockReader:
        """An MoE block's tensors and keys under their usual names, however the file spells them."""
        return self._layers.reader(index)

    def require_layers(self) -> None:
        """Raises ModelError, saying what the file is, if it has no MoE layers."""
        self._layers.refuse_companion()
        if not self.layers:
            remedy = "Give a mixture-of-experts model, or use moe_cpu.matmul on its tensors"
            raise ModelError(self.path, "the model has no MoE layers", remedy)

    def moe_tensors(self, index: int) -> list[Tensor]:
        """The router, expert and shared-expert tensors of a block, whether or not it can run."""
        return list(self._contents.moe_tensors(index).values())

    def prefetch(
        self, layers: int | Iterable[int] | None = None, experts: ArrayLike | None = None
    ) -> None:
        """Reads layers, or some of their routed experts, into RAM. Releases the GIL.

        A streamed model stops where its cache is full. A terminal shows the progress.
        """
        if layers is None:
            layers = self.layers
        tensors: list[Tensor] = []
        streamed = []
        for index in layers if isinstance(layers, Iterable) else [layers]:
            routed = self.layers[index].experts
            ids = to_ids(np.arange(routed.count) if experts is None else experts, routed.count)
            chosen = np.unique(ids[ids >= 0]).astype(np.int64)
            cached = [t for t, _ in routed_tensors(self._contents, index)] if self.memory else []
            if cached:
                streamed.append((index, routed, chosen))
            if experts is None:
                tensors += [t for t in self._usable_moe_tensors(index) if t not in cached]
            elif not cached:
                tensors += [p.weight[id] for p in routed.projections for id in chosen]
        reads = preloading.into_page_cache(tensors)
        if self._cache and self.memory:
            reads += preloading.into_expert_cache(self._cache, self.memory, streamed)
        preloading.run_with_progress(reads)

    def close(self) -> None:
        """Later use raises. The files are unmapped once running jobs and held arrays let go."""
        self._layers.close()
        self._contents.metadata.release_file()
        for tensor in self.tensors.values():
            if isinstance(tensor, UnusableTensor):
                tensor.stored = None
            tensor.refuse(ModelError(self.path, "the model is closed", "Load it again"))
        for watch in self._contents.watches:
            watch.close()
        for mapping in self._mappings.values():
            mapping.attachment = None
        self._cache = None

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[object, ...]]:
        """A model pickles as its path. The copy maps the same files, and uses the default pool."""
        if self._layers.closed:
            raise ValueError("the model is closed")
        contents = self._contents
        return _reopen, (contents.location, contents.versions, self._loaded_as, self._limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, {self.architecture!r}, {len(self.layers)} MoE layers)"

    def _usable_moe_tensors(self, index: int) -> list[Tensor]:
        return [t for t in self.moe_tensors(index) if not isinstance(t, UnusableTensor)]

    def _attach(self, store: ExpertStore) -> None:
        self._cache = store.open_cache(lambda index: self.block_reader(index).router())
        for file in store.files:
            mapping = self._mappings[file] = self._contents.watches[file].checked_mapping()
            address = mapping.guard.address
            mapping.attachment = store.attach(self._cache, file, address, len(mapping))

    def _lock(self) -> None:
        wanted = [tensor for index in self.layers for tensor in self._usable_moe_tensors(index)]
        wanted = [t for t in wanted or self.tensors.values() if not isinstance(t, UnusableTensor)]
        try:
            preloading.run_with_progress(preloading.into_page_cache(wanted, lock=True))
        except OSError as error:
            self.close()
            megabytes = sum(tensor.nbytes for tensor in wanted) / 1e6
            raise ModelError(
                self.path,
                f"{megabytes:.0f} MB of weights could not be locked in RAM: {error.strerror}",
                "Raise the limit on locked memory (ulimit -l), or load without lock=True",
            ) from None


def _reopen(
    path: Path,
    versions: dict[str, tuple[int, int]],
    architecture: Architecture | str | None,
    limit: int | None,
) -> Model:
    contents = Contents(path)
    if not versions.items() <= contents.versions.items():
        raise ModelError(path, "the file has changed since the model was pickled", "Load it again")
    return Model(contents, architecture, None, ExpertStore(contents, limit))


def load(
    path: str | os.PathLike[str],
    *,
    pool: ExpertPool | None = None,
    architecture: Architecture | str | None = None,
    lock: bool = False,
    memory: MemorySetting = None,
) -> Model:
    """Maps a GGUF file, any shard of one, or the one model in a folder. Copies no weights.

    `architecture` is a row, or a known name, to use instead of the file's. `lock` pins the MoE
    tensors in RAM, or all the tensors of a dense model. `memory`, such as "24GB", bounds the RAM
    that the routed experts take. Experts that exceed it, or do not fit, are streamed from disk.
    """
    if lock and memory is not None:
        raise ValueError("lock=True keeps all the experts in RAM, so it takes no memory limit")
    limit, contents = None if lock else memory_limit(memory), Contents(path)
    model = Model(contents, architecture, pool, ExpertStore(contents, limit, maps=lock))
    if lock:
        model._lock()
    return model
