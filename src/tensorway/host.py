"""What this process may use of its host, with its cgroup's limits (v1 or v2) taken into account."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

# More threads than this gain little, since a copy is bound by memory.
_MAX_COPY_THREADS = 8


def cpu_allowance(root: Path = Path("/")) -> int:
    return max(min([len(os.sched_getaffinity(0)), *_cpu_quotas(root)]), 1)


def copy_threads() -> int:
    return min(cpu_allowance(), _MAX_COPY_THREADS)


def available_memory(root: Path = Path("/")) -> float:
    """Bytes that can be allocated without swapping or being killed; infinity if the host does not say."""
    available = 1024 * _fields(root / "proc/meminfo", width=3).get("MemAvailable:", math.inf)
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _fields(folder / "memory.stat", width=2)
            page_cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit[0]) - int(used[0]) + page_cache)
    return max(available, 0)


def free_space(folder: Path) -> float:
    status = os.statvfs(folder)
    # A tmpfs with no size limit reports no blocks at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else math.inf


def boot_id() -> bytes:
    return bytes.fromhex(Path("/proc/sys/kernel/random/boot_id").read_text().replace("-", ""))


@functools.cache
def _cpu_quotas(root: Path) -> list[int]:
    """Read once, since every connection asks."""
    limits = (
        _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        for folder in _cgroup_folders(root, "cpu")
    )
    return [int(limit[0]) // int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. In a container, only the top one may be visible."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(group.lstrip("/"))
            yield from (mount / part for part in (path, *path.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _fields(path: Path, *, width: int) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == width}
