"""The default thread count, on machines described by files of our own."""

import os
import sys

import pytest

from forerun._machine import usable_cores, usable_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="describes Linux machines")
CPUS = "sys/devices/system/cpu"
PAIRS = {f"{CPUS}/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}
V2 = {"proc/self/cgroup": "0::/outer/inner"}


def describe(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (range(8), {}, 8),
        (range(8), PAIRS, 4),
        ([0, 4, 1], PAIRS, 2),
        (range(12), PAIRS | {"sys/devices/cpu_atom/cpus": "8-10,11"}, 4),
        ([8, 9], {"sys/devices/cpu_atom/cpus": "8-11"}, 2),
        (
            range(4),
            {f"{CPUS}/cpu{i}/cpu_capacity": c for i, c in enumerate(["400", "400", "870", "1024"])},
            2,
        ),
        (range(8), V2 | {"sys/fs/cgroup/outer/inner/cpu.max": "max 100000"}, 8),
        (range(8), V2 | {"sys/fs/cgroup/outer/cpu.max": "250000 100000"}, 2),
        (range(8), V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            range(8),
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, allowed, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert usable_cores(describe(tmp_path, files)) == cores


def test_a_memory_limit(tmp_path):
    assert (
        usable_memory(describe(tmp_path, V2 | {"sys/fs/cgroup/outer/memory.max": "4096"})) == 4096
    )
