"""How much memory there is, and how much of it a model's experts get."""

import numbers
import os
import re
import sys
from pathlib import Path

lazy import psutil

from moe_cpu.threads.cgroups import memory_limits, read_or_empty

type MemorySetting = int | str | None

VARIABLE = "MOE_CPU_MEMORY"
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_SHARE_OF_SPARE = 0.8  # the rest is for the KV cache and other programs
_LEAST_DEFAULT = 256 << 20


def physical_memory() -> int:
    if sys.platform == "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return psutil.virtual_memory().total


def container_memory(root: Path = Path("/")) -> int | None:
    """The lowest limit among this process's cgroups and their parents, if there is one."""
    return min((limit for limit, _ in memory_limits(root)), default=None)


def available_memory(root: Path = Path("/")) -> int:
    """What is free or only caches files, here and within the container's limit."""
    if sys.platform == "linux":
        found = re.search(r"MemAvailable: *(\d+)", read_or_empty(root / "proc/meminfo"))
        in_machine = 1024 * int(found[1]) if found else physical_memory()
        return max(0, min([in_machine, *(limit - taken for limit, taken in memory_limits(root))]))
    else:
        return psutil.virtual_memory().available


def memory_limit(setting: MemorySetting) -> int | None:
    """In bytes: the keyword's, else the variable's, else None."""
    source = "memory" if setting is not None else VARIABLE
    if setting is None and not (setting := os.environ.get(VARIABLE, "").strip()):
        return None
    size = 0
    if isinstance(setting, numbers.Real) and 0 < setting < 2**63:
        size = int(setting)
    elif isinstance(setting, str) and (match := _SIZE.fullmatch(setting.strip())):
        power = " kmgt".index((match[2] or " ").lower())
        size = int(min(float(match[1]) * (1024 if match[3] else 1000) ** power, 2**63))
    if size < 1:
        raise ValueError(f"{source} is {setting!r}; use a size such as '24GB' or '500MiB'")
    return size


def cache_size(limit: int | None, expert_bytes: int, other_bytes: int) -> int | None:
    """For a model's routed experts, or None if they are to be mapped.

    The cache cannot be reclaimed as a mapping can, so no limit raises it past what is available.
    """
    if sys.platform == "win32" or not expert_bytes:
        return None
    spare = available_memory() - other_bytes
    if limit is not None and limit < expert_bytes:
        return min(limit, max(spare, _LEAST_DEFAULT))
    size = max(int(spare * _SHARE_OF_SPARE), _LEAST_DEFAULT)
    return None if expert_bytes <= max(spare, size) else size
