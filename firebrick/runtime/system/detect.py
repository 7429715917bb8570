"""What this machine can run, and how much memory it has to spare."""

import bisect
import contextlib
import ctypes
import itertools
import math
import mmap
import os
import platform
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from firebrick.runtime.errors import NO_THREADS, BrickError
from firebrick.runtime.manifest import CPU, CUDA, Module
from firebrick.runtime.system import cuda

MAX_THREADS = 64
_M_ARENA_MAX = -8  # from malloc.h
_USUAL_STACK, _ROOM_TO_START = 8 << 20, 2 << 20
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
# For cgroups v2 and v1: the files that limit memory, and the counts of what cannot be evicted.
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
_PINNED = ("anon", "shmem"), ("total_rss", "total_shmem")
# The files that together hold a quota and its period.
_CPU_QUOTAS = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def available_memory(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and each one above it. A container may show only the top."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own = Path(group.lstrip("/"))
            # Controllers that v1 mounts together have a folder under either name, or both.
            for mount in {controllers, controllers and controller}:
                yield from (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents))


def _cgroup_room(root: Path) -> Iterator[int]:
    for folder, limit in itertools.product(_cgroups(root, "memory"), _MEMORY_LIMITS):
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit
            yield max(1, int((folder / limit).read_text()) - _pinned(folder))


def _pinned(group: Path) -> int:
    """Some sandboxes show a limit, but no usage."""
    with contextlib.suppress(OSError):
        usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return max(sum(int(usage.get(name, 0)) for name in names) for names in _PINNED)
    return 0


def _cgroup_cores(root: Path) -> Iterator[int]:
    for folder, names in itertools.product(_cgroups(root, "cpu"), _CPU_QUOTAS):
        with contextlib.suppress(OSError, ValueError):  # "max" means no quota, as -1 does
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def folder_on_disk() -> str:
    """For large temporary files: the temporary folder, unless it is kept in memory."""
    folders = ["/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~")]
    with contextlib.suppress(FileNotFoundError):  # it finds none if the disk is full
        folders.insert(0, tempfile.gettempdir())
    usable = [folder for folder in folders if os.access(folder, os.W_OK | os.X_OK)] or folders
    return min(usable, key=_is_in_memory)


def _is_in_memory(folder: str) -> bool:
    kinds = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    mounts = [mount for mount in map(str, (path, *path.parents)) if mount in kinds]
    return bool(mounts) and kinds[mounts[0]] in _IN_MEMORY


def allocatable(most: int) -> int:
    """The largest allocation up to `most` that succeeds now. No page of it is touched."""
    most = min(most, sys.maxsize)
    if most <= 0 or _can_allocate(most):
        return max(0, most)
    return bisect.bisect_left(range(1, most + 1), True, key=lambda size: not _can_allocate(size))


def _can_allocate(size: int) -> bool:
    with contextlib.suppress(OSError), mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE):
        return True
    return False


def spare_address_space() -> None:
    """Call it before starting threads.

    glibc reserves 64 MB for each new thread's heap if it can, and does without if it cannot. Under
    `ulimit -v`, more room would so leave less for the model. Threads then share one heap instead.
    """
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_limited and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def prepare_for_thread() -> None:
    """Raises MemoryError if a thread could get its stack, but then fail to start, unnoticed."""
    spare_address_space()
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    needed = (_USUAL_STACK if stack == resource.RLIM_INFINITY else stack) + _ROOM_TO_START
    if not _can_allocate(needed):
        raise MemoryError(NO_THREADS)


def usable_cores(root: Path = Path("/")) -> int:
    """Threads beyond a container's CPU quota would spend it early, and then all be stopped."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *_cgroup_cores(root)])


def default_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


def missing_features(module: Module, gpu: int = 0) -> list[str]:
    """What the module needs and this machine lacks, in numpy's names for CPU features."""
    if module["device"] == CUDA:
        if gpu >= cuda.count():
            return [f"an NVIDIA GPU{f' number {gpu}' * bool(gpu)} and its driver's {cuda.LIBRARY}"]
        found, wanted = cuda.capability(gpu), int(module["features"][0].removeprefix("sm_"))
        return [f"compute capability {wanted / 10}, not {found / 10}"] * (found < wanted)
    if platform.machine().replace("arm64", "aarch64") != module["machine"]:
        return [f"an {module['machine']} processor"]
    return [feature for feature in module["features"] if not __cpu_features__.get(feature)]


def best_module(modules: list[Module], device: str = CPU, gpu: int = 0) -> Module:
    """The device's runnable module that uses the most features. Another could die with SIGILL."""

    def lacks(module: Module) -> list[str]:
        is_other = module["device"] != device
        return [f'device="{module["device"]}"'] if is_other else missing_features(module, gpu)

    if not (runnable := [module for module in modules if not lacks(module)]):
        needs = "; ".join(f"{each['target']} needs {', '.join(lacks(each))}" for each in modules)
        raise BrickError(
            f"This machine can run none of the brick's targets on {device}: {needs}. To compile it "
            f"anew, and keep its state: firebrick build OLD -o NEW --target {device}"
        )
    return max(runnable, key=lambda module: (len(module["features"]), module["features"]))


def runnable_devices(modules: list[Module]) -> list[str]:
    """The CPU first."""
    return sorted({module["device"] for module in modules if not missing_features(module)})


def default_device(modules: list[Module]) -> str:
    return next(iter(runnable_devices(modules)), modules[0]["device"])
