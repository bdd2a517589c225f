"""Metadata values: Python objects that remember how a file stores them, and their encoding."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import GGUFValueType as Kind

# For struct and NumPy alike.
NUMBER_CODES = frozendict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# NumPy's default types count as Python's numbers, since llama.cpp wants 32 bits.
_KINDS_BY_DTYPE = frozendict(
    {np.dtype(code): kind for kind, code in NUMBER_CODES.items() if code not in "qd"}
)
_SCALAR_INTEGERS = (Kind.UINT32, Kind.INT32, Kind.UINT64, Kind.INT64)
_ARRAY_INTEGERS = (Kind.INT32, Kind.UINT32, Kind.INT64, Kind.UINT64)


class StoredInt(int):
    kind: int


class StoredFloat(float):
    kind: int


class StoredList(list[Any]):
    kind: int  # of the items


class StoredText(str):
    """A string that is not valid UTF-8, with replacement characters."""

    raw: bytes


def decode_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        text = StoredText(raw.decode(errors="replace"))
        text.raw = raw
        return text


def with_kind(value: Any, kind: int) -> Any:
    """A value equal to this number or list, which `encode` stores as `kind`."""
    if isinstance(value, list):
        stored: Any = StoredList(value)
    elif _kind_of([value], _SCALAR_INTEGERS) == kind:
        return value
    else:
        stored = StoredInt(value) if isinstance(value, int) else StoredFloat(value)
    stored.kind = kind
    return stored


def _kind_of(items: Sequence[Any], integers: Sequence[Kind]) -> int:
    """The one type that holds all of `items`."""
    types = set(map(type, items))

    def all_are(*classes: type) -> bool:
        return all(issubclass(found, classes) for found in types)

    if all_are(str, bytes):
        return Kind.STRING
    if all_are(list, tuple, np.ndarray):
        return Kind.ARRAY
    if all_are(bool, np.bool):
        return Kind.BOOL
    if all_are(StoredInt, StoredFloat) and len({item.kind for item in items}) == 1:
        return int(items[0].kind)
    if len(types) == 1 and all_are(np.number) and items[0].dtype in _KINDS_BY_DTYPE:
        return _KINDS_BY_DTYPE[items[0].dtype]
    if all_are(int, np.integer):
        for kind in integers:
            limits = np.iinfo(NUMBER_CODES[kind])
            if limits.min <= min(items) and max(items) <= limits.max:
                return kind
        raise ValueError("no integer type of 64 bits holds it")
    if all_are(int, float, np.integer, np.floating):
        limits32 = np.finfo(np.float32)
        least, most = float(limits32.smallest_subnormal), float(limits32.max)
        beyond = any(
            0 < size < least or most < size < np.inf for size in map(abs, map(float, items))
        )
        return Kind.FLOAT64 if beyond else Kind.FLOAT32
    raise ValueError(f"GGUF has no type for {' with '.join(sorted(t.__name__ for t in types))}")


def encode_text(text: str | bytes) -> bytes:
    raw = text if isinstance(text, bytes) else getattr(text, "raw", None) or text.encode()
    return struct.pack("<Q", len(raw)) + raw


def _encode_items(items: Sequence[Any], kind: int) -> bytes:
    if kind == Kind.STRING:
        return b"".join(map(encode_text, items))
    if kind == Kind.ARRAY:
        return b"".join(map(_encode_array, items))
    return struct.pack(f"<{len(items)}{NUMBER_CODES[kind]}", *items)


def _encode_array(array: Any) -> bytes:
    items = list(array)
    if isinstance(array, StoredList):
        kind = array.kind
    elif isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype in _KINDS_BY_DTYPE:
        kind = _KINDS_BY_DTYPE[array.dtype]
    else:
        kind = _kind_of(items, _ARRAY_INTEGERS)
    return struct.pack("<IQ", kind, len(items)) + _encode_items(items, kind)


def encode(key: str, value: Any) -> bytes:
    """One entry of a header. A plain count is unsigned and 32 bits wide, as llama.cpp requires."""
    try:
        if not isinstance(key, str):
            raise TypeError("a key must be a string")
        kind = _kind_of([value], _SCALAR_INTEGERS)
        return encode_text(key) + struct.pack("<I", kind) + _encode_items([value], kind)
    except (
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as e:
        raise ValueError(f"the key {key!r} cannot be written: {e}") from None
