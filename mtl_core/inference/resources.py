"""The CPU and memory limits of this process. In a container they are lower than the host's resources."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_BYTES_PER_THREAD = 2**27  # an image, the graph's activations, and a part of the room for the weights


def get_usable_cpu_count() -> int:
    """Return the number of threads to use, within the cgroup's limits.

    The first number in `OMP_NUM_THREADS` overrides the CPU count; a study sets it for each of its workers.
    """
    variable = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    requested = int(variable) if variable.isdecimal() and int(variable) else _count_available_cpus()
    return int(min(requested, read_thread_limit()))


def build_thread_environment(thread_count: int) -> dict[str, str]:
    """Return the environment variables from which torch and NumPy read their thread count on import."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(thread_count))


def read_thread_limit() -> float:
    """Return the thread count that the cgroup's CPU quota and memory limit allow, or infinity."""
    limits = [math.inf]
    for directory in _iter_cgroup_directories("cpu"):
        match _read_limits(directory / "cpu.max") or [
            *_read_limits(directory / "cpu.cfs_quota_us"),
            *_read_limits(directory / "cpu.cfs_period_us"),
        ]:
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    if (max_bytes := read_memory_limit()) < math.inf:
        limits.append(max(max_bytes // _BYTES_PER_THREAD, 1))
    return min(limits)


def read_memory_limit() -> float:
    """Return the cgroup's memory limit in bytes. No limit is infinity, or about 2**63 in cgroup v1."""
    limits = (
        limit
        for directory in _iter_cgroup_directories("memory")
        for file_name in ("memory.max", "memory.limit_in_bytes")
        for limit in _read_limits(directory / file_name)
    )
    return min(limits, default=math.inf)


def _count_available_cpus() -> int:
    """Count the CPUs in this process's affinity mask, which doesn't reflect a cgroup's quota."""
    if sys.version_info >= (3, 13):
        return os.process_cpu_count() or 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) and its ancestors. Docker mounts a container's as the root."""
    try:
        lines = os.fsdecode(_CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount_point = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_limits(file: Path) -> list[int]:
    """Return the file's positive integers. `max` and -1, which mean unlimited, are omitted."""
    with suppress(OSError):
        return [int(token) for token in file.read_bytes().split() if token.isdigit() and int(token)]
    return []
