"""The header of one GGUF file. Every count is checked before anything is read or allocated."""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from moe_cpu.errors import ModelError
from moe_cpu.files._scan import skip_strings

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_DIMENSIONS = 4
MAX_DIMENSION = 1 << 32
MAX_NAME_BYTES = 1 << 10
MAX_NESTING = 8
MAX_ARRAY_LENGTH = 1 << 26
MAX_ITEMS = 1 << 19  # strings and arrays within arrays, other than a tokenizer's strings
MAX_KEPT_BYTES = 1 << 24

DOWNLOAD_AGAIN = "Download the file again"
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy order
    type_id: int
    start: int  # in the file


@dataclass
class Header:
    """`metadata` leaves out the tokenizer, which can be most of a header."""

    path: Path
    data: mmap.mmap
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    alignment: int


def cut_off(path: Path, size: int, where: str) -> ModelError:
    return ModelError(
        path, f"the file is truncated: it ends after {size} bytes, {where}", "Finish the download"
    )


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.offset = path, data, 8
        self.items = self.kept_bytes = 0

    def damaged(self, cause: str) -> ModelError:
        return ModelError(self.path, f"the header is damaged: {cause}", DOWNLOAD_AGAIN)

    def within(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.damaged(f"{what} is {count}, past the limit of {limit}")
        return count

    def advance(self, size: int) -> int:
        start = self.offset
        if not 0 <= size <= len(self.data) - start:
            raise cut_off(self.path, len(self.data), "inside its header")
        self.offset += size
        return start

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(
            "<" + layout, self.data, self.advance(struct.calcsize("<" + layout))
        )

    def count(self, code: str, limit: int, what: str) -> int:
        return self.within(self.numbers(code)[0], limit, what)

    def text(self, limit: int, what: str) -> str:
        start = self.advance(self.count("Q", limit, f"the length of {what}"))
        return self.data[start : self.offset].decode(errors="replace")

    def values(self, kind: int, count: int, keep: bool, depth: int = 0) -> list[Any]:
        """`count` values, or nothing after skipping them."""
        if kind in _SCALAR_CODES:
            size = count * struct.calcsize("<" + _SCALAR_CODES[kind])
            if not keep:
                self.advance(size)
                return []
            self.kept_bytes = self.within(
                self.kept_bytes + size, MAX_KEPT_BYTES, "the metadata size"
            )
            return list(self.numbers(f"{count}{_SCALAR_CODES[kind]}"))
        if kind == _STRING and not keep:
            self.advance(skip_strings(self.data, self.offset, count) - self.offset)
            return []
        self.items = self.within(self.items + count, MAX_ITEMS, "the count of strings and arrays")
        if kind == _STRING:
            return [self.kept_text() for _ in range(count)]
        if kind == _ARRAY:
            self.within(depth + 1, MAX_NESTING, "the nesting of arrays")
            return [self.array(keep, depth + 1) for _ in range(count)]
        raise self.damaged(f"{kind} is not a metadata type")

    def kept_text(self) -> str:
        start = self.offset
        text = self.text(max(0, MAX_KEPT_BYTES - self.kept_bytes), "a string")
        self.kept_bytes += self.offset - start
        return text

    def array(self, keep: bool, depth: int) -> list[Any]:
        (kind,) = self.numbers("I")
        return self.values(
            kind, self.count("Q", MAX_ARRAY_LENGTH, "an array's length"), keep, depth
        )

    def metadata(self, count: int) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            key = self.text(MAX_NAME_BYTES, "a key")
            if key in found:
                raise self.damaged(f"the key {key} appears twice")
            (kind,) = self.numbers("I")
            start, keep = self.offset, not key.startswith("tokenizer.")
            values = self.values(kind, 1, keep)
            if keep:
                found[key] = values[0]
            elif key == "tokenizer.ggml.tokens" and kind == _ARRAY:
                found["tokenizer.vocab_size"] = struct.unpack_from("<IQ", self.data, start)[1]
        return found

    def tensor(self) -> TensorInfo:
        name = self.text(MAX_NAME_BYTES, "a tensor's name")
        dimensions = self.count("I", MAX_DIMENSIONS, f"the number of dimensions of {name}")
        *sizes, type_id, offset = self.numbers(f"{dimensions}QIQ")
        self.within(max(sizes, default=1), MAX_DIMENSION, f"a dimension of {name}")
        return TensorInfo(name, tuple(reversed(sizes)) or (1,), type_id, offset)


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(path, "this is a Git LFS pointer, not the model", "Run `git lfs pull`")
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        remedy = "Download the file itself: on Hugging Face the link has /resolve/, not /blob/"
        raise ModelError(path, "this is an HTML page, not a GGUF file", remedy)
    if not start:
        raise ModelError(path, "the file is empty, so it is not a GGUF file", DOWNLOAD_AGAIN)
    if not b"GGUF".startswith(start[:4]):
        remedy = "Give a .gguf file; `moe-cpu pack` makes one from a Hugging Face checkpoint"
        raise ModelError(path, f"this is not a GGUF file: it starts with {start[:4]!r}", remedy)
    if len(start) < 8:
        raise cut_off(path, len(start), "inside its header")
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise ModelError(path, "the data is big-endian", "Use the little-endian file of this model")
    version = int.from_bytes(start[4:8], "little")
    if version not in (2, 3):
        raise ModelError(path, f"GGUF version {version} is not 2 or 3", "Convert the model again")


def read_header(path: Path) -> Header:
    """Maps the file read-only."""
    try:
        if not path.is_file():
            cause = "this is not a regular file" if path.exists() else "no such file was found"
            raise ModelError(path, cause, "Check the path")
        with path.open("rb") as file:
            _check_start(path, file.read(256))
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        cause = f"the file cannot be mapped: {error.strerror}"
        raise ModelError(path, cause, "Check its permissions and its file system") from error

    cursor = _Cursor(path, data)
    tensor_count = cursor.count("Q", MAX_TENSORS, "the count of tensors")
    metadata = cursor.metadata(cursor.count("Q", MAX_KEYS, "the count of keys"))
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise cursor.damaged(f"general.alignment is {alignment!r}")
    for tensor in tensors:
        if tensor.start % alignment:
            raise cursor.damaged(
                f"{tensor.name} is not at a multiple of the alignment, {alignment}"
            )
    base = cursor.offset + -cursor.offset % alignment
    tensors = [tensor._replace(start=base + tensor.start) for tensor in tensors]
    return Header(path, data, metadata, tensors, alignment)
