"""Limits are read from cgroup trees in a temporary directory, laid out as the kernel documents them."""

import os
from types import SimpleNamespace

import psutil
import pytest

from ctr_models.common import resources

GIB = 1 << 30
V1_MEMBERSHIP = "4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n1:name=systemd:/\n0::/\n"


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """A function that writes the cgroup files of a host with 16 cores and 64 GiB, of which 40 are available."""
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=40 * GIB))

    def write_files(membership, contents):
        if membership:
            (tmp_path / "membership").write_text(membership)
        for name, content in contents.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "contents", "expected"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/\n", {"cpu.max": "250000 100000"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/job\n", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/pod/job\n", {"other/cpu.max": "300000 100000"}, 16),
        (V1_MEMBERSHIP, {"cpu/pod/job/cpu.cfs_quota_us": -1, "cpu/pod/job/cpu.cfs_period_us": 100000}, 16),
        # Without a cgroup namespace, a container sees the host's path, and its own cgroup at the root.
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
    ],
)
def test_core_count_is_the_lowest_quota(write_cgroups, membership, contents, expected):
    write_cgroups(membership, contents)
    assert resources.get_core_count() == expected


@pytest.mark.parametrize(
    ("membership", "contents", "total_gib", "available_gib"),
    [
        (None, {}, 64, 40),
        ("0::/\n", {"memory.max": "max"}, 64, 40),
        ("0::/\n", {"memory.max": 8 * GIB, "memory.stat": f"anon {2 * GIB}\nfile {5 * GIB}\nshmem {GIB}"}, 8, 5),
        (
            "0::/pod/job\n",
            {
                "pod/memory.max": 16 * GIB,
                "pod/memory.stat": f"anon {14 * GIB}",
                "pod/job/memory.max": 8 * GIB,
                "pod/job/memory.stat": f"anon {GIB}",
            },
            8,
            2,
        ),
        (V1_MEMBERSHIP, {"memory/pod/job/memory.limit_in_bytes": 9223372036854771712}, 64, 40),
        (
            V1_MEMBERSHIP,
            {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_cache {GIB}\ntotal_rss {GIB}"},
            4,
            3,
        ),
    ],
)
def test_memory_respects_every_enclosing_limit(write_cgroups, membership, contents, total_gib, available_gib):
    write_cgroups(membership, contents)
    assert (resources.get_total_memory() / GIB, resources.get_available_memory() / GIB) == (total_gib, available_gib)


@pytest.mark.parametrize(
    ("quota", "user_value", "expected"), [("max", None, None), (200000, None, "2"), (200000, "5", "5")]
)
def test_cpu_quota_is_the_default_thread_count(write_cgroups, monkeypatch, quota, user_value, expected):
    write_cgroups("0::/\n", {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": user_value} if user_value else {})
    monkeypatch.setattr(resources, "HOST_SPECIFIC_VARIABLES", set())
    resources.apply_cpu_quota()
    assert os.environ.get("OMP_NUM_THREADS") == expected
    assert ("OMP_NUM_THREADS" in resources.HOST_SPECIFIC_VARIABLES) == (expected != user_value)
