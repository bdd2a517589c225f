"""The limits that Linux's control groups put on this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Of this process's cgroups and all their parents, in either version of the hierarchy."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def cpu_quotas(root: Path) -> Iterator[float]:
    """In CPUs."""
    for folder in cgroup_folders("cpu", root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        fields = " ".join(read_or_empty(folder / file) for file in files).split()
        if len(fields) == 2 and fields[0].isdigit():
            yield int(fields[0]) / int(fields[1])


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and how much of it is taken by memory that no file backs."""
    for folder in cgroup_folders("memory", root):
        usage = dict(map(str.split, read_or_empty(folder / "memory.stat").splitlines()))
        taken = sum(int(usage.get(key, 0)) for key in ("anon", "shmem", "total_rss"))
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (text := read_or_empty(folder / file).strip()).isdigit():
                yield int(text), taken
