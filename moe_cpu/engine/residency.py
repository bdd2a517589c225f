"""Getting weights into RAM, keeping them there, and keeping them out of the page cache."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moe_cpu.engine.streaming.expert_cache import SECTOR_BYTES
from moe_cpu.engine.streaming.layout import SourceFile
from moe_cpu.engine.streaming.views import page_in, unmap_pages

if sys.platform != "win32":
    import fcntl

_MADV_WIPEONFORK = 18
_TOUCHED_AT_A_TIME = 64 << 20
_CLEARED_IN_ADVANCE = 512 << 20


def touch(packed: NDArray[np.uint8]) -> None:
    """Reads a byte of every page, without the GIL. The disk is asked for many pages at once."""
    flat = packed.reshape(-1)
    for start in range(0, flat.size, _TOUCHED_AT_A_TIME):
        part = flat[start : start + _TOUCHED_AT_A_TIME]
        page_in(part)
        part[:: mmap.PAGESIZE].max(initial=part[-1])


def lock(packed: NDArray[np.uint8]) -> None:
    """Pins contiguous bytes until they are unmapped. Raises OSError past the system's limit."""
    region = ctypes.c_void_p(packed.ctypes.data), ctypes.c_size_t(packed.nbytes)
    if sys.platform == "win32":
        if not ctypes.windll.kernel32.VirtualLock(*region):
            raise ctypes.WinError()
    elif ctypes.CDLL(None, use_errno=True).mlock(*region):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def page_out(descriptor: int, offset: int, size: int, address: int | None = None) -> None:
    """Drops a file's bytes from the page cache, and from the mapping that shows them at `address`.

    Pages that another process has mapped stay.
    """
    if address is not None:
        unmap_pages(address, size)
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def new_arena(size: int) -> mmap.mmap:
    """Memory for direct reads, which are over twice as fast into huge pages.

    Its start is cleared at once, so that the first calls do not wait for that.
    """
    arena = mmap.mmap(-1, size // SECTOR_BYTES * SECTOR_BYTES, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # After a fork, the pages that a read is filling would otherwise be shared with the child.
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                arena.madvise(advice)
    np.frombuffer(arena, np.uint8)[: _CLEARED_IN_ADVANCE : mmap.PAGESIZE] = 0
    return arena


def open_uncached(path: Path, descriptor: int, closing: contextlib.ExitStack) -> SourceFile:
    """The open file again, for reads that bypass the page cache if its file system has them."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
            closing.callback(os.close, direct)
            os.preadv(direct, [mmap.mmap(-1, SECTOR_BYTES)], SECTOR_BYTES)
            return SourceFile(path, direct, True)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    elif sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return SourceFile(path, descriptor, False)
