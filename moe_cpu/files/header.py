"""The header of one GGUF file. Every count is checked before anything is read or allocated."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from moe_cpu.errors import ModelError
from moe_cpu.files._scan import skip_strings
from moe_cpu.files.signatures import DOWNLOAD_AGAIN, check_start, cut_off, not_a_file
from moe_cpu.files.values import NUMBER_CODES, decode_text, with_kind
from moe_cpu.weights.mapping import MappedFile, map_file

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_DIMENSIONS = 4
MAX_DIMENSION = 1 << 32
MAX_NAME_BYTES = 1 << 10
MAX_NESTING = 8
MAX_ARRAY_LENGTH = 1 << 26
MAX_ITEMS = 1 << 19  # strings and arrays within arrays, other than a tokenizer's strings
MAX_KEPT_BYTES = 1 << 24
MAX_TOKENIZER_TEXT = 1 << 28

VOCABULARY, VOCABULARY_SIZE = "tokenizer.ggml.tokens", "tokenizer.vocab_size"
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy order
    type_id: int
    start: int  # in the file


class _Unread(NamedTuple):
    """An array of the tokenizer that has not been decoded."""

    data: MappedFile | bytes
    place: slice

    def copy(self) -> bytes:
        """Empty if the file has lost these bytes, since reading them would kill the process."""
        lost = isinstance(self.data, MappedFile) and self.data.size() < self.place.stop
        return b"" if lost else self.data[self.place]


class Metadata(Mapping[str, Any]):
    """A file's keys. The tokenizer's arrays, most of a header, are decoded when first asked for."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self._path, self._values = path, values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _Unread):
            value = self._values[key] = _Cursor(self._path, value.copy(), 0).tokenizer_array()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __repr__(self) -> str:
        return repr({k: ... if isinstance(v, _Unread) else v for k, v in self._values.items()})

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def release_file(self) -> None:
        """Copies what is not decoded yet, so that the file can be unmapped."""
        for key, value in self._values.items():
            if isinstance(value, _Unread):
                self._values[key] = _Unread(value.copy(), slice(None))


@dataclass
class Header:
    path: Path
    data: MappedFile
    metadata: Metadata
    tensors: list[TensorInfo]
    alignment: int


class _Cursor:
    def __init__(self, path: Path, data: MappedFile | bytes, offset: int) -> None:
        self.path, self.data, self.offset = path, data, offset
        self.items = self.kept_bytes = 0
        self.key = ""  # whose value is being read

    def damaged(self, cause: str) -> ModelError:
        where = f", in the key {self.key}" if self.key else ""
        return ModelError(self.path, f"the header is damaged: {cause}{where}", DOWNLOAD_AGAIN)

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
        return decode_text(self.data[start : self.offset])

    def values(self, kind: int, count: int, keep: bool, depth: int = 0) -> list[Any]:
        """`count` values, or nothing after skipping them."""
        if kind in NUMBER_CODES:
            size = count * struct.calcsize("<" + NUMBER_CODES[kind])
            if not keep:
                self.advance(size)
                return []
            self.kept_bytes = self.within(
                self.kept_bytes + size, MAX_KEPT_BYTES, "the metadata size"
            )
            return list(self.numbers(f"{count}{NUMBER_CODES[kind]}"))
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

    def array(self, keep: bool, depth: int) -> Any:
        (kind,) = self.numbers("I")
        count = self.count("Q", MAX_ARRAY_LENGTH, "an array's length")
        return with_kind(self.values(kind, count, keep, depth), kind)

    def tokenizer_array(self) -> Any:
        """An array that `metadata` has checked and skipped."""
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            return with_kind([self.text(len(self.data), "a token") for _ in range(count)], kind)
        if kind in NUMBER_CODES:
            return with_kind(list(self.numbers(f"{count}{NUMBER_CODES[kind]}")), kind)
        return with_kind(self.values(kind, count, keep=True), kind)

    def metadata(self, count: int) -> Metadata:
        found: dict[str, Any] = {}
        for _ in range(count):
            key = self.text(MAX_NAME_BYTES, "a key")
            if key in found:
                raise self.damaged(f"the key {key} appears twice")
            (kind,) = self.numbers("I")
            self.key, start, of_tokenizer = key, self.offset, key.startswith("tokenizer.")
            if of_tokenizer and kind == _ARRAY:
                self.array(keep=False, depth=1)
                found[key] = _Unread(self.data, slice(start, self.offset))
            elif of_tokenizer and kind == _STRING:  # which may be a whole tokenizer.json
                found[key] = self.text(MAX_TOKENIZER_TEXT, "a string")
            else:
                (value,) = self.values(kind, 1, keep=True)
                found[key] = with_kind(value, kind) if kind in NUMBER_CODES else value
            self.key = ""
        if isinstance(tokens := found.get(VOCABULARY), _Unread):
            found[VOCABULARY_SIZE] = struct.unpack_from("<IQ", self.data, tokens.place.start)[1]
        return Metadata(self.path, found)

    def tensor(self) -> TensorInfo:
        name = self.text(MAX_NAME_BYTES, "a tensor's name")
        dimensions = self.count("I", MAX_DIMENSIONS, f"the number of dimensions of {name}")
        *sizes, type_id, offset = self.numbers(f"{dimensions}QIQ")
        self.within(max(sizes, default=1), MAX_DIMENSION, f"a dimension of {name}")
        return TensorInfo(name, tuple(reversed(sizes)) or (1,), type_id, offset)


def read_header(path: Path) -> Header:
    """Maps the file read-only."""
    try:
        if not path.is_file():
            raise not_a_file(path)
        with path.open("rb") as file:
            check_start(path, file.read(256))
            data = map_file(file)
    except OSError as error:
        cause = f"the file cannot be mapped: {error.strerror}"
        raise ModelError(path, cause, "Check its permissions and its file system") from error

    cursor = _Cursor(path, data, 8)
    tensor_count = cursor.count("Q", MAX_TENSORS, "the count of tensors")
    metadata = cursor.metadata(cursor.count("Q", MAX_KEYS, "the count of keys"))
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise cursor.damaged(f"general.alignment is {alignment!r}")
    for tensor in tensors:
        if tensor.start % alignment:
            raise cursor.damaged(
                f"{tensor.name} is not at a multiple of the alignment, {alignment}"
            )
    base = cursor.offset + -cursor.offset % alignment
    tensors = [tensor._replace(start=base + tensor.start) for tensor in tensors]
    return Header(path, data, metadata, tensors, alignment)
