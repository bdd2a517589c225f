"""Writes standard GGUF files, on top of the gguf package's writer."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.tensor import Tensor


class TensorStream(NamedTuple):
    """A tensor made while it is written: `parts` yields its rows in order."""

    type: str
    shape: tuple[int, ...]
    parts: Iterable[Tensor]


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """Counts are unsigned, as llama.cpp requires."""
    kind = gguf.GGUFValueType.get_type(value)
    if kind == gguf.GGUFValueType.INT32 and value >= 0:
        kind = gguf.GGUFValueType.UINT32
    writer.add_key_value(key, value, kind)


def _write(
    path: Path, architecture: str, metadata: Mapping[str, Any], streams: dict[str, TensorStream]
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        _add_key(writer, key, value)
    for name, stream in streams.items():
        format = FORMATS[stream.type]
        # With int8 the writer takes the shape as given, and need not know the type.
        type_id: Any = format.type_id
        writer.add_tensor_info(
            name, stream.shape, np.dtype(np.int8), format.nbytes(stream.shape), type_id
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for name, stream in streams.items():
            written = sum(file.write(np.ascontiguousarray(p.packed).data) for p in stream.parts)
            if written != FORMATS[stream.type].nbytes(stream.shape):
                raise ValueError(f"{written} bytes are not {name}, {stream.type} of {stream.shape}")
            writer.write_padding(file, written)
        file.flush()
        os.fsync(file.fileno())


def check_target(path: str | os.PathLike[str], overwrite: bool) -> None:
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent} to write into")
    if not overwrite and os.path.lexists(target):
        raise FileExistsError(f"{target} exists; choose another name, or ask to overwrite it")


@contextlib.contextmanager
def whole_file(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path to write, which becomes `target` only if the block ends well."""
    check_target(target, overwrite)
    with tempfile.TemporaryDirectory(prefix=".moe-cpu-", dir=target.parent) as folder:
        unfinished = Path(folder, "unfinished")
        yield unfinished
        check_target(target, overwrite)
        unfinished.replace(target)


def write_gguf(
    path: str | os.PathLike[str],
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor | TensorStream],
    *,
    overwrite: bool = False,
) -> None:
    """The file appears whole or not at all. `metadata` has full keys: llama.expert_count."""
    streams = {
        name: TensorStream(t.type, t.shape, [t]) if isinstance(t, Tensor) else t
        for name, t in tensors.items()
    }
    with whole_file(Path(path), overwrite) as unfinished:
        _write(unfinished, architecture, metadata, streams)
