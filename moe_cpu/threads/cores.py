"""How many threads this process can keep busy."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from moe_cpu.threads import openmp


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def physical_cores(cpus: Iterable[int], root: Path) -> int:
    """Of these logical CPUs. SMT siblings count once, and efficiency cores count in full."""
    folder = root / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def cpu_quotas(root: Path) -> Iterator[float]:
    """The limits, in CPUs, of this process's cgroups and all their parents."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(_read(folder / file) for file in files).split()
            if len(fields) == 2 and fields[0].isdigit():
                yield int(fields[0]) / int(fields[1])


def process_cpus() -> set[int]:
    """The CPUs that this process was given, even if OpenMP has since bound the caller to one."""
    if sys.platform != "linux":
        return set(range(os.process_cpu_count() or 1))
    return openmp.cpus_before_binding(os.sched_getaffinity(0))


def default_threads(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the quota. Rounding up would be throttled."""
    if sys.platform == "linux":
        return max(1, int(min([physical_cores(process_cpus(), root), *cpu_quotas(root)])))
    else:
        import psutil

        return psutil.cpu_count(logical=False) or 1
