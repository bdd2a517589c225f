"""An open GGUF model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from moe_cpu.engine import ExpertPool, default_pool, residency
from moe_cpu.errors import ModelError
from moe_cpu.files.contents import Contents
from moe_cpu.files.tensors import UnusableTensor
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.models.architectures import ARCHITECTURES, Architecture
from moe_cpu.models.blocks import BlockReader
from moe_cpu.weights.tensor import Tensor


class _Layers(Mapping[int, MoeLayer]):
    """A layer is checked, and may raise ModelError, when it is first asked for."""

    def __init__(
        self, contents: Contents, row: Architecture | None, pool: ExpertPool | None
    ) -> None:
        self._contents, self._row, self._pool = contents, row, pool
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
        contents = self._contents
        if self.closed:
            raise ValueError("the model is closed")
        if index not in self:
            raise KeyError(f"block {index!r} is not one of the MoE blocks, {self._indices}")
        if self._row is None:
            raise ModelError(
                contents.paths[0],
                f"the architecture {contents.architecture!r} is not known, and is not guessed at",
                "Describe it with load(path, architecture=moe_cpu.Architecture(...))",
            )
        return BlockReader(contents, self._row, index).layer(self._pool or default_pool())

    def close(self) -> None:
        self.closed = True
        while self._built:
            self._built.popitem()[1]._close()


class Model:
    """A GGUF file or its shards, mapped read-only. `load` makes one."""

    def __init__(
        self, contents: Contents, row: Architecture | None, pool: ExpertPool | None
    ) -> None:
        self._contents, self._row = contents, row
        self.paths: list[Path] = contents.paths
        self.path = self.paths[0]
        self.missing_shards: list[Path] = contents.missing_shards
        self.architecture = contents.architecture
        self.metadata: Mapping[str, Any] = contents.metadata
        self.tensors: Mapping[str, Tensor] = MappingProxyType(contents)
        self._layers = _Layers(contents, row, pool)
        self.layers: Mapping[int, MoeLayer] = self._layers

    def moe_tensors(self, index: int) -> list[Tensor]:
        """The router, expert and shared-expert tensors of a block, whether or not it can run."""
        return list(self._contents.moe_tensors(index).values())

    def prefetch(
        self, layers: int | Iterable[int] | None = None, experts: ArrayLike | None = None
    ) -> None:
        """Reads layers, or some of their routed experts, into RAM. Releases the GIL."""
        if layers is None:
            layers = self.layers
        for index in layers if isinstance(layers, Iterable) else [layers]:
            routed = self.layers[index].experts
            ids = routed._checked_ids(
                np.arange(routed.count) if experts is None else np.ravel(experts)
            )
            for tensor in self.moe_tensors(index):
                if len(tensor.shape) == 3:
                    for expert in np.unique(ids[ids >= 0]):
                        residency.touch(tensor.packed[expert])
                elif experts is None:
                    residency.touch(tensor.packed)

    def close(self) -> None:
        """Later use raises. The files are unmapped once running jobs and held arrays let go."""
        self._layers.close()
        self._contents.metadata.release_file()
        for tensor in self.tensors.values():
            if isinstance(tensor, UnusableTensor):
                tensor.stored = None
            tensor._refuse(ModelError(self.path, "the model is closed", "Load it again"))

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[object, ...]]:
        """A model pickles as its path. The copy maps the same files, and uses the default pool."""
        if self._layers.closed:
            raise ValueError("the model is closed")
        return _reopen, (self._contents.location, self._contents.versions, self._row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, {self.architecture!r}, {len(self.layers)} MoE layers)"

    def _lock(self) -> None:
        wanted = [tensor for index in self.layers for tensor in self.moe_tensors(index)]
        wanted = [t for t in wanted or self.tensors.values() if not isinstance(t, UnusableTensor)]
        try:
            for tensor in wanted:
                residency.lock(tensor.packed)
        except OSError as error:
            self.close()
            megabytes = sum(tensor.nbytes for tensor in wanted) / 1e6
            raise ModelError(
                self.path,
                f"{megabytes:.0f} MB of weights could not be locked in RAM: {error.strerror}",
                "Raise the limit on locked memory (ulimit -l), or load without lock=True",
            ) from None


def _reopen(path: Path, versions: dict[str, tuple[int, int]], row: Architecture | None) -> Model:
    contents = Contents(path)
    if not versions.items() <= contents.versions.items():
        raise ModelError(path, "the file has changed since the model was pickled", "Load it again")
    return Model(contents, row, None)


def load(
    path: str | os.PathLike[str],
    *,
    pool: ExpertPool | None = None,
    architecture: Architecture | str | None = None,
    lock: bool = False,
) -> Model:
    """Maps a GGUF file, any shard of one, or the one model in a folder. Copies no weights.

    `architecture` is a row, or a known name, to use instead of the file's. `lock` pins the MoE
    tensors in RAM, or all the tensors of a dense model.
    """
    if isinstance(architecture, str):
        if architecture not in ARCHITECTURES:
            raise ValueError(f"{architecture!r} is not one of {', '.join(ARCHITECTURES)}")
        architecture = ARCHITECTURES[architecture]
    contents = Contents(path)
    model = Model(contents, architecture or ARCHITECTURES.get(contents.architecture), pool)
    if lock:
        model._lock()
    return model
