"""The cores and memory that this process may use. In a container, its cgroup allows less than the host has."""

import os
from collections.abc import Iterator
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

# The environment variables that were derived from this host's limits, and so do not apply to another host.
HOST_SPECIFIC_VARIABLES: set[str] = set()


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and every enclosing cgroup's quota allow, at least 1."""
    core_counts = [len(os.sched_getaffinity(0))]
    for directory in _iter_cgroup_directories("cpu"):
        # Version 2 has the quota and the period in one file. No quota is "max" there, and -1 in version 1.
        values = _read_values(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if values and values[0].isdigit():
            core_counts.append(int(values[0]) // int(values[1]))
    return max(1, min(core_counts))


def apply_cpu_quota() -> None:
    """Default OMP_NUM_THREADS to the CPU quota, if there is one. torch, LightGBM and Arrow read it at import.

    It affects the entire process and its children, so only the command line calls this.
    """
    core_count = get_core_count()
    if core_count < len(os.sched_getaffinity(0)) and "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(core_count)
        HOST_SPECIFIC_VARIABLES.add("OMP_NUM_THREADS")


def get_total_memory() -> int:
    """Return the bytes of physical memory, or the lowest limit of an enclosing cgroup."""
    import psutil  # Every command imports this module at start-up, and few need psutil.

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _iter_memory_limits())])


def get_available_memory() -> int:
    """Return the bytes that can still be allocated. The page cache counts as available."""
    import psutil

    available = [limit - used for limit, used in _iter_memory_limits()]
    return max(0, min([psutil.virtual_memory().available, *available]))


def _iter_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the unreclaimable usage, in bytes, of each enclosing cgroup that has a limit."""
    for directory in _iter_cgroup_directories("memory"):
        limit = _read_values(directory, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            values = _read_values(directory, "memory.stat")
            usage = dict(zip(values[::2], map(int, values[1::2]), strict=True))
            keys = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
            yield int(limit[0]), sum(usage.get(key, 0) for key in keys)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors. A container may mount only one of them, as the root."""
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            cgroup = Path(path.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in [cgroup, *cgroup.parents])


def _read_values(directory: Path, *file_names: str) -> list[str]:
    """Return the whitespace-separated values of those of `file_names` that exist."""
    paths = (directory / name for name in file_names)
    return [value for path in paths if os.path.exists(path) for value in path.read_text().split()]
