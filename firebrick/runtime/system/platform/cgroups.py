"""The limits on memory and processor time that Linux's control groups set for a container."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")

# Each of these covers cgroups v2, and then v1.
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
_UNEVICTABLE = ("anon", "shmem"), ("total_rss", "total_shmem")  # counters in memory.stat
_CPU_QUOTAS = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # a quota and its period


def memory_quotas() -> Iterator[int]:
    """The bytes that are left under each limit, if the page cache were evicted."""
    for folder, limit in itertools.product(_groups("memory"), _MEMORY_LIMITS):
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit
            yield max(1, int((folder / limit).read_text()) - _unevictable(folder))


def core_quotas() -> Iterator[int]:
    """Each limit on processor time, rounded up to whole cores."""
    for folder, names in itertools.product(_groups("cpu"), _CPU_QUOTAS):
        with contextlib.suppress(OSError, ValueError):  # "max" means no quota, as -1 does
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and each one above it. A container may hide some."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own = Path(group.lstrip("/"))
            # Controllers that v1 mounts together have a folder under either name, or both.
            for mount in {controllers, controllers and controller}:
                yield from (ROOT / "sys/fs/cgroup" / mount / part for part in (own, *own.parents))


def _unevictable(group: Path) -> int:
    with contextlib.suppress(OSError):  # some sandboxes show a limit, but no usage
        usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return max(sum(int(usage.get(name, 0)) for name in names) for names in _UNEVICTABLE)
    return 0
