import os

import pytest

from moe_cpu.threads.cores import default_threads
from tests.support import linux_only

pytestmark = linux_only
V2 = {"proc/self/cgroup": "0::/pods/app\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}
V1 = {
    "proc/self/cgroup": "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


def siblings(*cores):
    folder = "sys/devices/system/cpu"
    return {
        f"{folder}/cpu{cpu}/topology/thread_siblings_list": str(core)
        for core in cores
        for cpu in core
    }


@pytest.mark.parametrize(
    ("files", "affinity", "threads"),
    [
        ({}, range(6), 6),
        (V2, range(16), 16),
        (V2 | {"sys/fs/cgroup/pods/app/cpu.max": "765000 100000\n"}, range(16), 7),
        (V2 | {"sys/fs/cgroup/pods/app/cpu.max": "50000 100000\n"}, range(16), 1),
        (V2 | {"sys/fs/cgroup/pods/app/cpu.max": "800000 100000\n"}, range(2), 2),
        (V2 | {"sys/fs/cgroup/pods/cpu.max": "300000 100000\n"}, range(16), 3),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, range(16), 4),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, range(16), 16),
        (siblings((0, 2), (1, 3)), range(4), 2),
        (siblings((0, 2), (1, 3)), (0, 2), 1),
        (siblings((0, 1), (2, 3), (4,), (5,), (6,)), range(7), 5),  # two large cores, three small
    ],
)
def test_default_threads(tmp_path, monkeypatch, files, affinity, threads):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
    assert default_threads(tmp_path) == threads
