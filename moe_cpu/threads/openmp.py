"""Finds PyTorch's OpenMP threads, so that a call can run on them.

They spin for milliseconds after each torch operation. Threads of our own would have to fight
them for the cores, and both sides would lose.
"""

import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_SOFT_PAUSE = 1
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def _places(runtime: ctypes.CDLL) -> list[set[int]]:
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def cpus_before_binding(mask: set[int]) -> set[int]:
    """Undoes what an OpenMP runtime did to the calling thread's affinity `mask`, on Linux."""
    if not any(variable in os.environ for variable in _BINDING_VARIABLES):
        return mask
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    cpus, everything = set(mask), set(range(os.cpu_count() or 1))
    for path in set(re.findall(r" (/.*/lib[gi]?omp5?(?:-\w+)?\.so[.\d]*)$", maps, re.MULTILINE)):
        runtime = ctypes.CDLL(path)
        places = _places(runtime)
        if mask in places:  # a runtime counts the CPUs before it binds
            had_all = runtime.omp_get_num_procs() >= len(everything)
            cpus.update(*[everything] if had_all else places)
    return cpus


def _may_have_lost_threads() -> bool:
    """A forked process inherits OpenMP's list of threads, and would wait for them for ever."""
    stat = Path("/proc/self/stat")
    return not stat.exists() or bool(
        int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
    )


@functools.cache
def _entry_points(library: str, process: int) -> tuple[int, Callable[[], int]]:
    # As for torch's own calls, a runtime that was preloaded comes before the one that it links.
    runtime = ctypes.PyDLL(None if hasattr(ctypes.PyDLL(None), "GOMP_parallel") else library)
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
    if torch is None or threads == 1 or sys.platform != "linux":
        return 0
    # Any other calling thread would get a whole team of its own.
    if threading.current_thread() is not threading.main_thread():
        return 0
    address, team_size = _entry_points(torch.__file__, os.getpid())
    return address if team_size() >= threads else 0
