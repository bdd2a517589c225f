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
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_SOFT_PAUSE = 1


def _may_have_lost_threads() -> bool:
    """A forked process inherits OpenMP's list of threads, and would wait for them for ever."""
    stat = Path("/proc/self/stat")
    return not stat.exists() or bool(
        int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
    )


@functools.cache
def _entry_points(library: str, process: int) -> tuple[int, Callable[[], int]]:
    runtime = ctypes.PyDLL(library)
    needed = ("GOMP_parallel", "omp_get_max_threads", "omp_pause_resource_all")
    if _may_have_lost_threads() or not all(hasattr(runtime, name) for name in needed):
        return 0, lambda: 0

    # Our calls may be what starts the threads, and must not make torch hang in a forked child.
    def end_threads() -> None:
        if os.getpid() == process:
            runtime.omp_pause_resource_all(_SOFT_PAUSE)

    os.register_at_fork(before=end_threads)
    address = ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value
    return address or 0, runtime.omp_get_max_threads


def parallel_entry(threads: int) -> int:
    """The address of torch's GOMP_parallel if it can give this call `threads` threads, else 0."""
    torch = sys.modules.get("torch._C")
    # Any other calling thread would get a whole team of its own.
    if torch is None or threading.current_thread() is not threading.main_thread():
        return 0
    address, team_size = _entry_points(torch.__file__, os.getpid())
    return address if team_size() >= threads else 0
