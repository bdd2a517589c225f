"""How many threads this process can keep busy."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from moe_cpu.threads import openmp
from moe_cpu.threads.cgroups import cpu_quotas, read_or_empty


def physical_cores(cpus: Iterable[int], root: Path) -> int:
    """Of these logical CPUs. SMT siblings count once, and efficiency cores count in full."""
    folder = root / "sys/devices/system/cpu"
    siblings = "cpu{}/topology/thread_siblings_list"
    return len({read_or_empty(folder / siblings.format(cpu)) or cpu for cpu in cpus})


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
