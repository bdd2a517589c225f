"""Tells loader.c how to start this Python inside another program.

It loads libpython where there is one. Some builds, conda-forge's among them, have only an
executable with the interpreter linked in. On x86-64 Linux the loader can load a copy of that, once
the flag is cleared that marks it as an executable. Such code expects its thread-local variables
right below the thread pointer, where the host's own lie. So Python gets a thread that runs no code
of the host's, and the loader is preloaded, which keeps the C library's variables out of the way.
When a thread of the host's calls Python later, to set up streaming, the loader swaps those bytes.
"""

import os
import platform
import struct
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

_PT_LOAD, _PT_DYNAMIC, _PT_TLS = 1, 2, 7
_DT_FLAGS_1, _DF_1_PIE = 0x6FFFFFFB, 0x08000000


class _Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


def _libpython() -> Path | None:
    """The prefix comes first, since a Python that was moved still reports where it was built."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}"
    name += ".dylib" if sys.platform == "darwin" else ".so.1.0"
    folders = Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR"))
    return next((path for folder in folders if (path := folder / name).exists()), None)


def _image(executable: Path) -> str | None:
    """The numbers that loader.c needs to load an ELF file, if it is position-independent."""
    with executable.open("rb") as file:
        start, count = struct.unpack("<32xQ16xH6x", file.read(64))  # of the segments' table
        file.seek(start)
        segments = [_Segment(*row) for row in struct.iter_unpack("<II6Q", file.read(56 * count))]
        by_type = {segment.type: segment for segment in segments}
        if not {_PT_DYNAMIC, _PT_TLS} <= by_type.keys():
            return None
        dynamic, locals_ = by_type[_PT_DYNAMIC], by_type[_PT_TLS]
        file.seek(dynamic.offset)
        entries = list(struct.iter_unpack("<QQ", file.read(dynamic.file_size)))
    size = max(s.offset + s.file_size for s in segments if s.type == _PT_LOAD)
    locals_offset = locals_.memory_size + -locals_.memory_size % locals_.alignment
    for index, (tag, flags) in enumerate(entries):
        if tag == _DT_FLAGS_1 and flags & _DF_1_PIE:
            patch = dynamic.offset + 16 * index + 8, flags & ~_DF_1_PIE
            numbers = size, *patch, locals_.address, locals_.file_size, locals_offset
            return " ".join(map(str, numbers))
    return None


def python_variables() -> dict[str, str] | None:
    """None if this Python cannot be started inside another program."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    variables = {
        "MOE_CPU_EXEC_PYTHON": sys.executable,
        "MOE_CPU_EXEC_SOURCE": f"import sys; sys.path[:] = {folders!a}\n"
        f"from {__package__}.embedded import start",
    }
    if library := _libpython():
        return variables | {"MOE_CPU_EXEC_LIBRARY": str(library), "MOE_CPU_EXEC_IMAGE": ""}
    if (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"):
        return None
    executable = Path("/proc/self/exe").resolve()
    if image := _image(executable):
        return variables | {"MOE_CPU_EXEC_LIBRARY": str(executable), "MOE_CPU_EXEC_IMAGE": image}
    return None
