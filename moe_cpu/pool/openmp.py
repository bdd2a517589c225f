"""Finds PyTorch's OpenMP threads, so that a call can run on them.

They spin for milliseconds after each torch operation. Threads of our own would have to fight
them for the cores, and both sides would lose.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

_IMPORTING_PROCESS = os.getpid()


@functools.cache
def _entry_points(library: str) -> tuple[int, Callable[[], int]]:
    runtime = ctypes.PyDLL(library)
    if not hasattr(runtime, "GOMP_parallel"):
        return 0, lambda: 0
    return ctypes.cast(
        runtime.GOMP_parallel, ctypes.c_void_p
    ).value or 0, runtime.omp_get_max_threads


def parallel_entry(threads: int) -> int:
    """The address of torch's GOMP_parallel if it can give this call `threads` threads, else 0."""
    torch = sys.modules.get("torch._C")
    # Each calling thread would get a team of its own, and a team does not survive a fork.
    if (
        torch is None
        or threading.current_thread() is not threading.main_thread()
        or os.getpid() != _IMPORTING_PROCESS
    ):
        return 0
    address, team_size = _entry_points(torch.__file__)
    return address if team_size() >= threads else 0
