"""Getting mapped weights into RAM, and keeping them there."""

import ctypes
import mmap
import os
import sys

import numpy as np
from numpy.typing import NDArray


def touch(packed: NDArray[np.uint8]) -> None:
    """Reads a byte of every page. NumPy lets go of the GIL meanwhile."""
    flat = packed.reshape(-1)
    flat[:: mmap.PAGESIZE].max(initial=flat[-1])


def lock(packed: NDArray[np.uint8]) -> None:
    """Pins contiguous bytes until they are unmapped. Raises OSError past the system's limit."""
    region = ctypes.c_void_p(packed.ctypes.data), ctypes.c_size_t(packed.nbytes)
    if sys.platform == "win32":
        if not ctypes.windll.kernel32.VirtualLock(*region):
            raise ctypes.WinError()
    elif ctypes.CDLL(None, use_errno=True).mlock(*region):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
