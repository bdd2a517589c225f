"""Streams the experts of a model that llama.cpp has mapped, if they do not fit. Linux only.

llama.cpp tells a backend nothing but addresses, so the files are found in /proc.
"""

import contextlib
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_cpu.engine.streaming.expert_cache import Attachment
from moe_cpu.engine.streaming.views import restore_readahead
from moe_cpu.files.contents import Contents
from moe_cpu.files.header import read_header
from moe_cpu.files.shards import MAX_SHARDS, Shards
from moe_cpu.integrations.llama_cpp.messages import say
from moe_cpu.models.budget import available_memory, memory_limit
from moe_cpu.models.model import Model
from moe_cpu.models.streaming import ExpertStore

_SHARED_FILE = re.compile(rb"^(\w+)-(\w+) r--s (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
_SPLIT_KEYS = ("split.count", "split.tensors.count")


class Mapping(NamedTuple):
    path: Path
    address: int
    size: int
    offset: int


class _Stream:
    """A model's cache, which the buffers of all its shards share."""

    def __init__(self, mapping: Mapping, mappings: list[Mapping]) -> None:
        contents = Contents(_shards_of(mapping, mappings))
        self.paths = contents.paths
        # llama.cpp unmaps the start and the end of a file if their tensors have gone to a GPU.
        by_path = {m.path: range(m.offset, m.offset + m.size) for m in (*mappings, mapping)}
        used = [by_path[path] for path in self.paths]
        self.store = ExpertStore(contents, memory_limit(None), used=used)
        if self.store.size is not None:
            model = Model(contents, None, None)
            self.cache = self.store.open_cache(lambda block: model.block_reader(block).router())
            sizes = self.store.expert_bytes / 1e9, self.store.size / 1e9
            say("streaming {:.3g} GB of experts through a cache of {:.3g} GB".format(*sizes))


_lock = threading.RLock()
_streams: weakref.WeakValueDictionary[tuple[Path, int], _Stream] = weakref.WeakValueDictionary()
_attached: dict[int, tuple[_Stream, Attachment | None]] = {}  # by ggml's buffer


def _is_gguf(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def _gguf_mappings() -> list[Mapping]:
    """Advice splits a mapping into several lines, which are joined again."""
    found: list[Mapping] = []
    for line in _SHARED_FILE.finditer(Path("/proc/self/maps").read_bytes()):
        start, end, offset = (int(field, 16) for field in line.groups()[:3])
        path, last = Path(os.fsdecode(line[4])), found[-1] if found else None
        if last and last == (path, start - last.size, last.size, offset - last.size):
            found[-1] = last._replace(size=end - last.address)
        else:
            found.append(Mapping(path, start, end - start, offset))
    return [mapping for mapping in found if _is_gguf(mapping.path)]


def _shards_of(mapping: Mapping, mappings: list[Mapping]) -> Shards:
    """By their keys, since /proc names the targets of links, such as Hugging Face's blobs."""
    given = read_header(mapping.path)
    if given.metadata.get("split.count", 0) in (0, 1):
        return Shards([given], [])
    nearest_last = sorted(mappings, key=lambda other: -abs(other.address - mapping.address))
    by_number = {
        header.metadata.get("split.no"): header
        for header in (*(read_header(other.path) for other in nearest_last), given)
        if all(header.metadata.get(key) == given.metadata.get(key) for key in _SPLIT_KEYS)
    }
    # A first shard that has only keys is not mapped. Without those, no router guesses ahead.
    return Shards([by_number[n] for n in range(MAX_SHARDS) if n in by_number], [])


def _is_locked(mapping: Mapping) -> bool:
    """As with --mlock, where the weights are in RAM already, and count as unavailable."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmLck:")[2].split()[0]) > mapping.size // 2


def attach(buffer: int, address: int) -> None:
    """For a buffer of weights, when its experts are first seen. `address` lies in it."""
    if sys.platform != "linux":
        return
    with _lock:
        mappings = _gguf_mappings()
        mapping = next((m for m in mappings if 0 <= address - m.address < m.size), None)
        if mapping is None or _is_locked(mapping):
            return
        try:
            stream = _streams.get(_identity(mapping.path)) or _Stream(mapping, mappings)
            _streams.update((_identity(path), stream) for path in stream.paths)
        except (ValueError, OSError) as error:
            say(f"experts are not streamed: {error}")
            return
        attachment = None
        if stream.store.size is not None:
            file = stream.paths.index(mapping.path)
            attachment = stream.store.attach(stream.cache, file, *mapping[1:])
        _attached[buffer] = stream, attachment


def _identity(path: Path) -> tuple[Path, int]:
    return path, path.stat().st_ino


def detach(buffer: int) -> None:
    """Before the buffer's weights are unmapped, since another model may get their addresses."""
    _attached.pop(buffer, None)


def _files_being_loaded() -> Iterator[Path]:
    """Unlike Python's, llama.cpp's descriptors would be inherited. It closes them after loading."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.get_inheritable(int(link.name)) and _is_gguf(link):
                yield link


def is_too_large_to_prefetch() -> bool:
    """Of the model that llama.cpp is about to map, and would otherwise read whole."""
    if sys.platform != "linux":
        return False
    size = sum(path.stat().st_size for path in _files_being_loaded())
    return size > min(available_memory(), memory_limit(None) or sys.maxsize)


def undo_random_advice() -> None:
    """llama.cpp gives that in place of its prefetch, and it would slow down all other weights."""
    loading = {path.resolve() for path in _files_being_loaded()}
    for mapping in _gguf_mappings():
        if mapping.path in loading:
            restore_readahead(mapping.address, mapping.size)
