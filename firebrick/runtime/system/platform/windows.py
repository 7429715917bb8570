"""Windows: sharing modes in place of locks and leases, no fork, and stacks that grow by pages."""

import contextlib
import ctypes
import mmap
import msvcrt
import os
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterable
from ctypes import POINTER, byref, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from firebrick.runtime.system.platform.base import OperatingSystem

assert sys.platform == "win32"  # mypy skips the rest on other systems

_GENERIC_READ, _OPEN_EXISTING, _DELETE_ON_CLOSE = 0x80000000, 3, 0x04000000
_SHARE_READ, _SHARE_WRITE, _SHARE_DELETE = 1, 2, 4
_INVALID_HANDLE, _ERROR_HANDLE_EOF = c_void_p(-1).value, 38
_MOST_BYTES = 1 << 30  # of one read or write, whose size has 32 bits
# The stack's last pages are left for Windows to report an overflow with.
_MOST_STACK, _STACK_MARGIN = 4 << 20, 128 << 10


class _Overlapped(ctypes.Structure):
    """OVERLAPPED, which also gives a synchronous read or write its offset."""

    _fields_ = (("internal", c_size_t * 2), ("offset", c_uint64), ("event", c_void_p))


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_kernel32, name)
    function.restype, function.argtypes = result, arguments
    return function


_create_file = _function(
    "CreateFileW", c_void_p, c_wchar_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, c_void_p
)
_TRANSFER = c_void_p, c_void_p, c_uint32, POINTER(c_uint32), POINTER(_Overlapped)
_read_file = _function("ReadFile", ctypes.c_int, *_TRANSFER)
_write_file = _function("WriteFile", ctypes.c_int, *_TRANSFER)
_virtual_unlock = _function("VirtualUnlock", ctypes.c_int, c_void_p, c_size_t)
_stack_limits = _function("GetCurrentThreadStackLimits", None, *[POINTER(c_size_t)] * 2)


class _Thread(threading.local):
    has_committed_stack = False


_thread = _Thread()


class Windows(OperatingSystem):
    cuda_library = "nvcuda.dll"
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    commits_stack_lazily = True

    def machine(self) -> str:
        """`platform.machine` would name the processor, even where that emulates this process's."""
        name = sysconfig.get_platform().removeprefix("win-")
        return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)

    def cores(self) -> Collection[int]:
        return psutil.Process().cpu_affinity()

    def commit_stack(self) -> None:
        """A stack grows only when the one guard page below it is touched.

        Code that is compiled for Windows touches a large frame's pages in order. Kernels are ELF
        and do not, so they would jump the guard page and crash. IREE commits its workers' stacks.
        """
        if not _thread.has_committed_stack:
            low, high = c_size_t(), c_size_t()
            _stack_limits(byref(low), byref(high))
            lowest = max(low.value + _STACK_MARGIN, high.value - _MOST_STACK)
            for address in range(high.value - 1, lowest, -mmap.PAGESIZE):
                ctypes.string_at(address, 1)
            _thread.has_committed_stack = True

    def register_at_fork(self, **handlers: Callable[[], Any]) -> None:
        return

    def command_line(self, words: Iterable[str]) -> str:
        return subprocess.list2cmdline(words)

    def map_zeros(self, size: int) -> mmap.mmap:
        try:
            return mmap.mmap(-1, max(size, 1))
        except OSError as error:  # Python gives a full paging file EINVAL, and not ENOMEM
            raise MemoryError(f"cannot allocate {size} bytes") from error

    def release_pages(self, pages: mmap.mmap, start: int, size: int) -> None:
        """Unlocking pages that are not locked takes them out of the working set."""
        _virtual_unlock(np.frombuffer(pages, np.uint8).ctypes.data + start, size)

    def open_to_read(self, path: str) -> BufferedReader:
        """It shuts out writers until it is closed, since a file's times need not show a write."""
        return _open(path, _SHARE_READ | _SHARE_DELETE)

    def read_at(self, descriptor: int, offset: int, out: np.ndarray) -> int:
        return _transfer(_read_file, descriptor, offset, out)

    def write_at(self, descriptor: int, offset: int, data: np.ndarray) -> int:
        return _transfer(_write_file, descriptor, offset, data)

    def lock(self, path: Path) -> BufferedReader:
        return _open(path, _SHARE_READ | _SHARE_WRITE | _SHARE_DELETE)

    def remove_unless_locked(self, path: Path) -> None:
        """Sharing nothing fails while anyone else has the file open."""
        _open(path, 0, _DELETE_ON_CLOSE).close()

    def sync(self, path: Path) -> None:
        with path.open("r+b") as file:  # only a writer may flush
            os.fsync(file.fileno())

    def replace(self, source: Path, target: Path, aside: Path) -> None:
        """A file that is open cannot be replaced in one step, but it can be renamed.

        A kill between the two renames leaves the old file at `aside`, and the new at `source`.
        """
        try:
            source.replace(target)
            return
        except PermissionError:
            if not target.exists():
                raise
        try:
            target.rename(aside)
            source.replace(target)
        finally:
            with contextlib.suppress(OSError):
                if source.exists():
                    aside.rename(target)
                else:
                    # Unlike unlink, this works on a mapped file. It goes with its last reader.
                    aside.chmod(0o600)
                    _open(aside, _SHARE_READ | _SHARE_DELETE, _DELETE_ON_CLOSE).close()


def _open(path: str | Path, sharing: int, flags: int = 0) -> BufferedReader:
    """`sharing` is what others may do meanwhile. Python's own `open` never lets them rename."""
    name = os.fsdecode(path)
    if "\0" in name:  # Windows would take it for the end of the name
        raise ValueError("embedded null character")
    handle = _create_file(name, _GENERIC_READ, sharing, None, _OPEN_EXISTING, flags, None)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")


def _transfer(function: Any, descriptor: int, offset: int, data: np.ndarray) -> int:
    if not data.flags.c_contiguous:
        raise BufferError("the array is not contiguous")
    handle, size = msvcrt.get_osfhandle(descriptor), min(data.nbytes, _MOST_BYTES)
    count, position = c_uint32(), _Overlapped(offset=offset)
    is_done = function(handle, data.ctypes.data, size, byref(count), byref(position))
    if not is_done and (code := ctypes.get_last_error()) != _ERROR_HANDLE_EOF:
        raise ctypes.WinError(code)
    return count.value
