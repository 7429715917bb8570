"""Linux: containers, huge pages, leases, scheduling policies and `ulimit -v`."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import resource
import signal
import tempfile
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from firebrick.runtime.errors import NO_THREADS
from firebrick.runtime.system.platform import aliases, cgroups
from firebrick.runtime.system.platform.base import BeingWrittenError
from firebrick.runtime.system.platform.posix import Posix

T = TypeVar("T")

_HUGE_PAGE = 2 << 20
_MAP_NORESERVE, _MADV_COLLAPSE = 0x4000, 25  # from sys/mman.h
_M_ARENA_MAX = -8  # from malloc.h
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14  # from elf.h and Arm's asm/hwcap.h
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XTILEDATA = 158, 0x1023, 18  # on x86-64
_USUAL_STACK, _ROOM_TO_START = 8 << 20, 2 << 20
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}


class Linux(Posix):
    huge_page = _HUGE_PAGE

    def alias_library(self, library: str, alias: str) -> None:
        aliases.load_alias(library, alias)

    def offers(self, feature: str) -> bool:
        if self.machine() == "aarch64":
            return feature == "ASIMDBF16" and bool(_auxiliary_value(_AT_HWCAP2) & _HWCAP2_BF16)
        if feature == "AVX_VNNI":
            return "avx_vnni" in _processor_flags()
        return feature in ("AMX_TILE", "AMX_BF16") and _may_use_amx()

    def cores(self) -> Collection[int]:
        return os.sched_getaffinity(0)

    def core_quotas(self) -> Iterable[int]:
        return cgroups.core_quotas()

    def deferring_to_workers(self, function: Callable[..., T], *arguments: Any) -> T:
        """IREE's caller, once woken, spins until the worker that woke it has finished doing so.

        With no idle core it takes that worker's, and spins for a whole time slice. A thread under
        SCHED_BATCH does not preempt others as it wakes.
        """
        if not _may_set_policy() or os.sched_getscheduler(0) != os.SCHED_OTHER:
            return function(*arguments)
        priority = os.sched_param(0)
        try:
            os.sched_setscheduler(0, os.SCHED_BATCH, priority)
            return function(*arguments)
        finally:
            os.sched_setscheduler(0, os.SCHED_OTHER, priority)

    def is_private_file_map(self, address: int) -> bool:
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, access, _, _, inode, *_ = line.split()
                start, stop = (int(end, 16) for end in span.split(b"-"))
                if start <= address < stop:
                    return access.endswith(b"p") and inode != b"0"
        return False

    def limit_thread_heaps(self) -> None:
        """glibc reserves 64 MB for each new thread's heap, whenever that much is left.

        Under `ulimit -v`, a higher limit could so leave less for the model. There we make all
        threads share one heap.
        """
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        if is_limited and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

    def trim_heap(self) -> None:
        """glibc keeps what is freed, once a block that is in use lies beyond it."""
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def prepare_for_thread(self) -> None:
        """A thread that gets its stack and nothing more dies as it starts, and nobody is told."""
        self.limit_thread_heaps()
        limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
        stack = _USUAL_STACK if limit == resource.RLIM_INFINITY else limit
        try:
            self.map_zeros(stack + _ROOM_TO_START).close()
        except (MemoryError, OSError):
            raise MemoryError(NO_THREADS) from None

    def allocate(self, size: int) -> tuple[mmap.mmap, int]:
        """In huge pages: with small ones, a matmul's long strides miss the TLB on every row."""
        if size < _HUGE_PAGE:
            return self.map_zeros(size), 0
        pages, start = _aligned(self.map_zeros(size + _HUGE_PAGE))
        with contextlib.suppress(OSError):  # Linux may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)
        return pages, start

    def reserve_addresses(self, size: int) -> tuple[mmap.mmap, int]:
        """Without MAP_NORESERVE, Linux refuses a map that is larger than the machine's memory."""
        pages, start = _aligned(self.map_zeros(size + _HUGE_PAGE, _MAP_NORESERVE))
        self.use_huge_pages(pages, 0, len(pages), wanted=False)
        return pages, start

    def use_huge_pages(self, pages: mmap.mmap, start: int, size: int, *, wanted: bool) -> None:
        """Small pages that are there already are merged at once from Linux 6.1, and else later."""
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE, start, size)
            if wanted:
                pages.madvise(_MADV_COLLAPSE, start, size)

    def memory_quotas(self) -> Iterable[int]:
        return cgroups.memory_quotas()

    def folder_on_disk(self) -> str:
        """Many distributions keep /tmp in memory."""
        folders = ["/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~")]
        with contextlib.suppress(FileNotFoundError):  # it finds none if the disk is full
            folders.insert(0, tempfile.gettempdir())
        usable = [folder for folder in folders if os.access(folder, os.W_OK | os.X_OK)] or folders
        return min(usable, key=_is_in_memory)

    def reserve(self, descriptor: int, end: int, size: int) -> None:
        os.posix_fallocate(descriptor, end, size)

    def delaying_writers(self, descriptor: int, function: Callable[..., T], *arguments: Any) -> T:
        # A read lease belongs to one opening of the file, and ends when that is closed.
        try:
            opened = open(f"/proc/self/fd/{descriptor}", "rb", 0)  # noqa: SIM115
        except OSError:
            return function(*arguments)
        with opened:
            try:
                # A waiting writer sends a signal. SIGIO would end the process; this one is ignored.
                fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                raise BeingWrittenError from None
            except OSError:
                pass  # only the file's owner gets a lease, and not on every file system
            return function(*arguments)


def _aligned(pages: mmap.mmap) -> tuple[mmap.mmap, int]:
    """The map, and the offset of its first huge page."""
    return pages, -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE


def _auxiliary_value(kind: int) -> int:
    read = ctypes.CDLL(None).getauxval
    read.restype = ctypes.c_ulong
    return read(ctypes.c_ulong(kind))


def _processor_flags() -> list[str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line.split() for line in lines if line.startswith("flags")), [])
    return []


@cache
def _may_use_amx() -> bool:
    """Asks for the tile registers, without which their first use would end the process.

    The permission covers every thread, present or future, and survives a fork. Linux refuses it
    before 5.16, and while any thread has a signal stack that is too small for the registers.
    """
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XTILEDATA))
    return "amx_bf16" in _processor_flags() and ctypes.CDLL(None).syscall(*request) == 0


@cache
def _may_set_policy() -> bool:
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, os.sched_getscheduler(0), os.sched_getparam(0))
        return True
    return False


def _is_in_memory(folder: str) -> bool:
    kinds = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    mounts = [mount for mount in map(str, (path, *path.parents)) if mount in kinds]
    return bool(mounts) and kinds[mounts[0]] in _IN_MEMORY
