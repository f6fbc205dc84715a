"""Limits on cores and memory, read from trees laid out as Linux lays out its own."""

from types import SimpleNamespace

import jax
import pytest

from specjax.hardware import usable_cores
from specjax.models import free_bytes, total_bytes
from specjax.runtime import cgroups

V2 = "30 25 0:26 / {}/fs rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 {root} {{0}}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {root} {{0}}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 25 0:29 {root} {{0}}/memory rw - cgroup cgroup rw,memory\n"
    "34 25 0:30 / {{0}}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "5:memory:/job/step\n4:cpuset:/other\n3:cpu,cpuacct:/job/step\n0::/\n"
UNLIMITED = 2**63 - 4096
HOST = (32, 1000, 900)

CASES = {
    "no cgroups": ("", "", {}, HOST),
    "docker": (
        "0::/\n",
        V2,
        {"fs/cpu.max": "150000 100000", "fs/memory.max": 500, "fs/memory.current": 100},
        (2, 500, 400),
    ),
    "no limits": ("0::/a\n", V2, {"fs/a/cpu.max": "max 100000", "fs/a/memory.max": "max"}, HOST),
    "more than the host has": (
        "0::/\n",
        V2,
        {"fs/cpu.max": "6400000 100000", "fs/memory.max": 5000},
        HOST,
    ),
    "a parent is tighter, and a sibling does not count": (
        "0::/job/a:b\n",
        V2,
        {
            "fs/job/a:b/cpu.max": "800000 100000",
            "fs/job/a:b/memory.max": 300,
            "fs/job/a:b/memory.current": 10,
            "fs/job/cpu.max": "200000 50000",
            "fs/job/memory.max": 600,
            "fs/job/memory.current": 550,
            "fs/job/c/cpu.max": "1000 100000",
            "fs/job/c/memory.max": 1,
        },
        (4, 300, 50),
    ),
    "the file cache gives way, but shared memory does not": (
        "0::/a\n",
        V2,
        {
            "fs/a/memory.max": "max",
            "fs/a/memory.high": 500,
            "fs/a/memory.current": 450,
            "fs/a/memory.stat": "file 400\nshmem 300\nactive_file 30\ninactive_file 70",
        },
        (32, 500, 150),
    ),
    "over the limit": (
        "0::/\n",
        V2,
        {"fs/cpu.max": "1000 100000", "fs/memory.high": 50, "fs/memory.current": 60},
        (1, 50, 0),
    ),
    "outside the namespace": (
        "0::/../a\n",
        V2,
        {"a/memory.max": 1, "fs/memory.max": 500},
        (32, 500, 500),
    ),
    "nonsense": ("0::/\n?", V2 + "?", {"fs/cpu.max": "5 0", "fs/memory.max": "-"}, HOST),
    "slurm, version 1": (
        V1_GROUPS,
        V1.format(root="/"),
        {
            "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/step/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/job/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "memory/job/step/memory.limit_in_bytes": UNLIMITED,
            "memory/job/memory.limit_in_bytes": 400,
            "memory/job/memory.usage_in_bytes": 300,
            "memory/job/memory.stat": "inactive_file 0\ntotal_inactive_file 50",
        },
        (3, 400, 150),
    ),
    "only a part is mounted, under a parent with a limit": (
        V1_GROUPS,
        V1.format(root="/job"),
        {
            "cpu,cpuacct/step/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/step/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": "hierarchical_memory_limit 700",
        },
        (2, 700, 700),
    ),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(groups, mounts, files, expected, tmp_path, monkeypatch):
    root = tmp_path / "a folder"
    process = {"cgroup": groups, "mountinfo": mounts.format(str(root).replace(" ", r"\040"))}
    for name, text in (files | process if groups else {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", root)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000, available=900))
    device = jax.devices()[0]
    assert (usable_cores(), total_bytes(device), free_bytes(device)) == expected
