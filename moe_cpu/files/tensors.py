"""Tensors as views of a model's mapped files."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_cpu.errors import ModelError
from moe_cpu.files.folding import Folding
from moe_cpu.files.foreign_types import FOREIGN_TYPES, SHARED_IDS, unsupported
from moe_cpu.files.header import Header, TensorInfo
from moe_cpu.files.signatures import DOWNLOAD_AGAIN, cut_off
from moe_cpu.kernels import supported_types
from moe_cpu.weights.formats import FORMATS, FORMATS_BY_ID, Format
from moe_cpu.weights.mapping import MappedFile, buffer_of, map_file
from moe_cpu.weights.tensor import Tensor

_TYPE_42 = FORMATS["Q2_0"].type_id
# Our writer names the layout of type 42 in this key, where the offsets would not tell it.
LAYOUT_OF_TYPE_42 = "moe_cpu.type_42"


class UnusableTensor(Tensor):
    """A file's tensor that can be listed, and raises `refusal` when it is used.

    `stored` is its bytes where only its type is at fault, so that it can still be copied.
    """

    refusal: ModelError

    def __init__(self, info: TensorInfo, type: str, nbytes: int, refusal: ModelError) -> None:
        self.name, self.shape, self.type_id = info.name, info.shape, info.type_id
        self.type, self.nbytes, self.refusal = type, nbytes, refusal
        self.stored: NDArray[np.uint8] | None = None

    @property
    def packed(self) -> NDArray[np.uint8]:
        raise ModelError(*self.refusal.args)


class _Stored(NamedTuple):
    header: Header
    info: TensorInfo
    room: int  # bytes up to the next tensor or the end of the file
    is_last: bool

    def slack(self, format: Format) -> int:
        """Unused bytes, if the tensor has this format. Negative if it cannot have it."""
        if self.info.shape[-1] % format.block_weights:
            return -1
        return self.room - format.nbytes(self.info.shape)


def _stored_tensors(header: Header) -> Iterator[_Stored]:
    size = len(header.data)
    starts = sorted({info.start for info in header.tensors})
    ends = dict(itertools.pairwise(starts))
    for info in header.tensors:
        end = min(ends.get(info.start, size), size)
        yield _Stored(header, info, end - info.start, end == size)


def _layout_of_type_42(metadata: Mapping[str, Any], tensors: list[_Stored]) -> Format | None:
    """llama.cpp and older Prism files give this id different blocks. None if both fit."""
    layouts = FORMATS["Q2_0"], FORMATS["PQ2_0"]
    # A writer pads to the alignment and no further, so the right layout fills each place.
    # A file's last tensor may be cut off or followed by anything, so it only breaks a tie.
    witnesses = [tensor for tensor in tensors if not tensor.is_last]
    for group in (witnesses, tensors):
        fitting = [f for f in layouts if all(0 <= t.slack(f) < t.header.alignment for t in group)]
        if len(fitting) == 1:
            return fitting[0]
    if any(tensor.slack(layouts[1]) < 0 for tensor in tensors):
        return layouts[0]  # Prism's blocks do not fit the widths, or the file is cut off anyway
    return layouts[0] if metadata.get(LAYOUT_OF_TYPE_42) == layouts[0].name else None


def _sizes_confirm(format: Format, tensors: list[_Stored]) -> bool:
    """Whether the tensors with this format's id fill their places. Forks' layouts do not."""
    with_id = [tensor for tensor in tensors if tensor.info.type_id == format.type_id]
    witnesses = [tensor for tensor in with_id if not tensor.is_last] or with_id
    return all(0 <= tensor.slack(format) < tensor.header.alignment for tensor in witnesses)


def _view(stored: _Stored, format: Format | None, folding: Folding) -> Tensor:
    path, (name, shape, type_id, start) = stored.header.path, stored.info
    known = format or FOREIGN_TYPES.get(type_id)
    type_name = known.name if known else f"type {type_id}"

    def refused(cause: str, remedy: str, nbytes: int = stored.room) -> UnusableTensor:
        refusal = ModelError(path, f"tensor {name} {cause}", remedy)
        return UnusableTensor(stored.info, type_name, nbytes, refusal)

    def of_unsupported_type(nbytes: int) -> Tensor:
        tensor = refused(*unsupported(type_id, format and format.name), nbytes)
        tensor.stored = np.frombuffer(stored.header.data, np.uint8, nbytes, start)
        return tensor

    if stored.room < 0:
        raise cut_off(path, len(stored.header.data), f"before tensor {name}")
    if format is None and type_id == _TYPE_42:
        return refused(
            "has type 42, and its layout is ambiguous: the offsets do not tell Q2_0 from PQ2_0",
            "Use a file that stores PQ2_0 as type 142",
        )
    if format is None:
        return of_unsupported_type(stored.room)
    if format.name not in supported_types():  # whose id another writer may use for other sizes
        return of_unsupported_type(stored.room - max(0, stored.slack(format)))
    if min(shape) == 0 or shape[-1] % format.block_weights:
        return refused(f"has shape {shape}, which is not whole {type_name} blocks", DOWNLOAD_AGAIN)
    if stored.slack(format) < 0:
        if stored.is_last:
            raise cut_off(path, len(stored.header.data), f"inside tensor {name}")
        cause = f"tensor {name} of shape {shape} is larger than its place and overlaps the next"
        raise ModelError(path, cause, DOWNLOAD_AGAIN)
    try:
        rotation = folding.rotation(name, shape)
    except ValueError as error:
        return refused(
            f"is Hadamard-folded in a way that is not implemented: {error}",
            "Use a file of this model without the rotation",
        )
    packed = np.frombuffer(stored.header.data, np.uint8, format.nbytes(shape), start)
    return Tensor(packed, format.name, shape, name, rotation)


def as_if_whole(header: Header) -> Header:
    """For a file that is cut off after its header: the same header over a whole file of zeros."""
    if not header.tensors:
        return header
    last = max(header.tensors, key=lambda info: info.start)
    format, size = FORMATS_BY_ID.get(last.type_id), last.start
    if format and last.shape[-1] % format.block_weights == 0:
        # An id may have a second, smaller layout, so a file may be whole though it is shorter.
        with contextlib.suppress(ModelError):
            map_tensors([header])
            return header
        size += format.nbytes(last.shape)
    if size <= len(header.data):
        return header
    try:
        with tempfile.TemporaryFile() as sparse:
            sparse.truncate(size)
            return replace(header, data=map_file(sparse))
    except OSError, OverflowError:
        return header


def stack(tensors: Sequence[Tensor], name: str) -> Tensor:
    """Tensors of one type and shape as one. A view, where they lie evenly spaced in one file."""
    first, arrays = tensors[0], [tensor.packed for tensor in tensors]
    for tensor in tensors:
        if (tensor.type, tensor.shape, tensor.rotation) != (
            first.type,
            first.shape,
            first.rotation,
        ):
            raise ValueError(f"{tensor} has another type, shape or rotation than {first}")
    file = buffer_of(arrays[0])
    steps = set(np.diff([array.ctypes.data for array in arrays]).tolist())
    in_one_file = isinstance(file, MappedFile) and all(buffer_of(a) is file for a in arrays)
    if in_one_file and len(steps) == 1 and min(steps) > 0:
        shape, strides = (len(arrays), *arrays[0].shape), (min(steps), *arrays[0].strides)
        packed = np.lib.stride_tricks.as_strided(arrays[0], shape, strides, writeable=False)
    else:
        packed = np.stack(arrays)
    return Tensor(packed, first.type, (len(tensors), *first.shape), name, first.rotation)


def map_tensors(headers: list[Header]) -> dict[str, Tensor]:
    """A tensor that cannot be used is listed all the same, and raises ModelError on use."""
    everything = [stored for header in headers for stored in _stored_tensors(header)]
    type_42 = [stored for stored in everything if stored.info.type_id == _TYPE_42]
    metadata = headers[0].metadata
    formats = {**FORMATS_BY_ID, _TYPE_42: _layout_of_type_42(metadata, type_42)}
    formats |= {id: None for id, f in SHARED_IDS.items() if not _sizes_confirm(f, everything)}
    folding = Folding(metadata)
    tensors = {}
    for stored in everything:
        name = stored.info.name
        if name in tensors:
            raise ModelError(stored.header.path, f"tensor {name} appears twice", DOWNLOAD_AGAIN)
        tensors[name] = _view(stored, formats.get(stored.info.type_id), folding)
    return tensors
