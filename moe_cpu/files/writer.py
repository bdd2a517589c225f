"""Writes standard GGUF files, and refuses what could not be read back."""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from moe_cpu.errors import ModelError
from moe_cpu.files import header as limits
from moe_cpu.files.folding import Folding
from moe_cpu.files.header import VOCABULARY, VOCABULARY_SIZE, read_header
from moe_cpu.files.shards import MAX_SHARDS, SHARD_NAME
from moe_cpu.files.target import StrPath, check_target, whole_file
from moe_cpu.files.tensors import LAYOUT_OF_TYPE_42, UnusableTensor
from moe_cpu.files.values import encode, encode_text
from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.mapping import MappedFile, buffer_of
from moe_cpu.weights.tensor import Tensor

MAX_ALIGNMENT = 1 << 24
_SPLIT_KEYS = frozendict(
    {"split.no": np.uint16, "split.count": np.uint16, "split.tensors.count": np.int32}
)


class TensorStream(NamedTuple):
    """A tensor made while it is written: `parts` yields its rows in order."""

    type: str
    shape: tuple[int, ...]
    parts: Iterable[Tensor]


class _Entry(NamedTuple):
    type_id: int
    shape: tuple[int, ...]
    nbytes: int
    parts: Iterable[NDArray[np.uint8]]


def _packed_parts(name: str, stream: TensorStream, folding: Folding) -> Iterator[NDArray[np.uint8]]:
    for part in stream.parts:
        if part.type != stream.type:
            raise ValueError(f"a part of the tensor {name!r} is {part.type}, not {stream.type}")
        folding.check_written(name, stream.shape, part.rotation)
        yield part.packed


def _entry(name: str, tensor: Tensor | TensorStream, folding: Folding) -> _Entry:
    if not isinstance(tensor, Tensor | TensorStream):
        raise TypeError(
            f"the tensor {name!r} must be a Tensor, not {type(tensor).__name__}; "
            "moe_cpu.quantize makes one from floats"
        )
    shape = tuple(tensor.shape)
    try:
        if not isinstance(name, str) or len(name.encode()) > limits.MAX_NAME_BYTES:
            raise ValueError(f"a name is a string of at most {limits.MAX_NAME_BYTES} bytes")
        if not 1 <= len(shape) <= limits.MAX_DIMENSIONS or min(shape) < 1:
            raise ValueError(f"GGUF holds 1 to {limits.MAX_DIMENSIONS} dimensions, not {shape}")
        if isinstance(tensor, UnusableTensor):
            stored = tensor.packed if tensor.stored is None else tensor.stored
            return _Entry(tensor.type_id, shape, stored.nbytes, [stored])
        if tensor.type not in FORMATS:
            raise ValueError(f"{tensor.type!r} is not a type")
        format = FORMATS[tensor.type]
        parts: Iterable[NDArray[np.uint8]]
        if isinstance(tensor, Tensor):
            folding.check_written(name, shape, tensor.rotation)
            parts = [tensor.packed]
        else:
            parts = _packed_parts(name, tensor, folding)
        return _Entry(format.type_id, shape, format.nbytes(shape), parts)
    except ModelError:
        raise
    except ValueError as error:
        raise ValueError(f"the tensor {name!r} cannot be written: {error}") from None


def _alignment(keys: dict[str, Any]) -> int:
    value = keys.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or not 0 < value <= MAX_ALIGNMENT or value.bit_count() != 1:
        raise ValueError(f"general.alignment must be a power of two up to 2**24, not {value!r}")
    return int(value)


def _settle_split_keys(keys: dict[str, Any], path: Path, tensor_count: int) -> None:
    """They stay in a file that is named as that shard, and go from one that merges all shards."""
    number, count, total = values = [keys.get(key, 0) for key in _SPLIT_KEYS]
    if not all(isinstance(value, int | np.integer) for value in values) or count > MAX_SHARDS:
        raise ValueError(f"{', '.join(_SPLIT_KEYS)} cannot be {values}")
    if count <= 1:
        return
    name = SHARD_NAME.fullmatch(path.name)
    if name and (int(name[2]), int(name[3])) == (number + 1, count):
        keys.update({key: kind(keys.get(key, 0)) for key, kind in _SPLIT_KEYS.items()})
    elif total == tensor_count:
        for key in _SPLIT_KEYS:
            keys.pop(key, None)
    else:
        raise ValueError(
            f"split.no and split.count make this shard {number + 1} of {count}: end its name "
            f"with -{number + 1:05}-of-{count:05}.gguf, or leave out the split.* keys"
        )


def _keys(
    path: Path, architecture: str, metadata: Mapping[str, Any], entries: dict[str, _Entry]
) -> dict[str, Any]:
    keys = {"general.architecture": architecture, **metadata}
    if not isinstance(architecture, str) or keys["general.architecture"] != architecture:
        found = keys["general.architecture"]
        raise ValueError(
            f"general.architecture is {found!r}, and must be the string {architecture}"
        )
    for key in map(str, keys):
        if key.startswith("GGUF.") or len(key.encode(errors="replace")) > limits.MAX_NAME_BYTES:
            raise ValueError(f"the key {key!r} cannot be written: its name is reserved or too long")
    if VOCABULARY in keys:
        keys.pop(VOCABULARY_SIZE, None)  # which the reader adds
    alignment = _alignment(keys)
    if "general.alignment" in keys:
        keys["general.alignment"] = alignment  # as uint32, the only type that readers take
    _settle_split_keys(keys, path, len(entries))
    other = FORMATS["PQ2_0"]
    type_42 = [entry for entry in entries.values() if entry.type_id == FORMATS["Q2_0"].type_id]
    if type_42 and all(
        entry.shape[-1] % other.block_weights == 0
        and -other.nbytes(entry.shape) // alignment == -entry.nbytes // alignment
        for entry in type_42[:-1] or type_42
    ):
        keys[LAYOUT_OF_TYPE_42] = "Q2_0"
    return keys


def _header(keys: dict[str, Any], entries: dict[str, _Entry], alignment: int) -> bytes:
    parts = [b"GGUF", struct.pack("<IQQ", gguf.GGUF_VERSION, len(entries), len(keys))]
    parts += [encode(key, value) for key, value in keys.items()]
    offset = 0
    for name, (type_id, shape, nbytes, _) in entries.items():
        info = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        parts += [encode_text(name), info]
        offset += nbytes + -nbytes % alignment
    return b"".join(parts)


def _is_mapped_from(array: NDArray[np.uint8], file: os.stat_result) -> bool:
    match buffer_of(array):
        case MappedFile(status=status):
            return os.path.samestat(status, file)
        case np.memmap(filename=name) if name and os.path.exists(name):
            return os.path.samestat(os.stat(name), file)
    return False


def _refuse_loss(target: Path, names: set[str]) -> None:
    """A file may be rewritten from its own tensors, if it keeps every key and tensor."""
    try:
        old = read_header(target)
    except ModelError:
        lost = "its other contents"
    else:
        kept = names | {VOCABULARY_SIZE}
        wanted = [*old.metadata, *(tensor.name for tensor in old.tensors)]
        lost = ", ".join([name for name in wanted if name not in kept][:5])
    if lost:
        raise ValueError(
            f"writing {target} would overwrite an input, as the tensors are mapped from it, "
            f"and would lose {lost}; choose another name"
        )


def write_gguf(
    path: StrPath,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor | TensorStream],
    *,
    overwrite: bool = False,
    inputs: Iterable[StrPath] = (),
) -> None:
    """The file appears whole or not at all. `metadata` has full keys: llama.expert_count.

    Even with `overwrite`, none of the files in `inputs` is replaced.
    """
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    target = check_target(path, overwrite, inputs)
    replaced = target.stat() if target.exists() else None
    folding = Folding(metadata)
    entries = {name: _entry(name, tensor, folding) for name, tensor in tensors.items()}
    keys = _keys(Path(os.fsdecode(path)), architecture, metadata, entries)
    alignment = _alignment(keys)
    with whole_file(path, overwrite, inputs) as unfinished, unfinished.open("wb") as file:
        file.write(_header(keys, entries, alignment))
        file.write(bytes(-file.tell() % alignment))
        file.flush()
        try:
            read_header(unfinished)
        except ModelError as error:
            cause = error.cause.removeprefix("the header is damaged: ")
            raise ValueError(f"{target} could not be read back: {cause}") from None
        for name, entry in entries.items():
            start = file.tell()
            for part in entry.parts:
                if replaced and _is_mapped_from(part, replaced):
                    _refuse_loss(target, {*keys, *entries})
                    replaced = None
                for piece in [part] if part.flags.c_contiguous or part.ndim < 3 else part:
                    file.write(np.ascontiguousarray(piece).data)
            if (written := file.tell() - start) != entry.nbytes:
                raise ValueError(f"{written} bytes are not {name}, which takes {entry.nbytes}")
            file.write(bytes(-written % alignment))
