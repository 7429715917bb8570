"""Makes this Linux process look like macOS or Windows, by hiding what those lack.

It shows that nothing needs Linux's calls. Only a real system, or Wine, shows that its own calls
behave as the stand-ins here do.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

# Patterns of names, after the standard library's documentation.
NOT_ON_MACOS = {
    "os": "sched_[gs]et.*|sched_param|SCHED_(BATCH|IDLE)|posix_fa.*|O_(TMPFILE|DIRECT|NOATIME)"
    "|fdatasync|memfd_create|copy_file_range|splice|pipe2|eventfd|.*xattr",
    "mmap": "MADV_(HUGEPAGE|NOHUGEPAGE|REMOVE|DONTFORK|DONTDUMP)|MAP_(POPULATE|DENYWRITE)",
    "fcntl": "F_([GS]ETSIG|[GS]ETLEASE|NOTIFY|[GS]ETPIPE_SZ)",
}
NOT_ON_WINDOWS = {
    "os": NOT_ON_MACOS["os"] + "|(sched|SCHED)_.*|p(read|write)v?|readv|writev|sendfile|fork"
    "|register_at_fork|uname|f?chown|fchmod|f?statvfs|get(e?[ug]id|loadavg)|sysconf|lockf|nice"
    "|mkfifo|killpg|O_(CLOEXEC|NONBLOCK|DIRECTORY|NOFOLLOW)",
    "mmap": "(MADV|MAP|PROT)_.*",
    "signal": "SIG(?!INT$|TERM$|ABRT$|FPE$|ILL$|SEGV$|_)[A-Z0-9]+|pthread_.*|alarm|setitimer",
}
MODULES_NOT_ON_WINDOWS = ("fcntl", "resource", "termios", "pwd", "grp")

_preadv, _pwrite = os.preadv, os.pwrite


def disguise(platform):
    """Call it before importing firebrick."""
    # These choose their own native code as they are imported.
    import asyncio  # noqa: F401

    import humanfriendly  # noqa: F401
    import iree.runtime  # noqa: F401
    import psutil  # noqa: F401
    import tqdm  # noqa: F401

    assert "firebrick" not in sys.modules
    {"darwin": _as_macos, "win32": _as_windows}[platform]()
    tempfile._O_TMPFILE_WORKS = shutil._USE_CP_SENDFILE = False
    sys.platform = platform
    sys.addaudithook(_without_linux_files)


def _without_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/self/", "/sys/fs/")):
        raise AssertionError(f"{arguments[0]} exists only on Linux")


def _hide(patterns):
    for name, pattern in patterns.items():
        module = sys.modules[name]
        for attribute in filter(re.compile(pattern).fullmatch, dir(module)):
            delattr(module, attribute)


def _as_macos():
    class Map(mmap.mmap):
        def madvise(self, *_):
            """MADV_DONTNEED neither frees nor zeros there."""

    _hide(NOT_ON_MACOS)
    mmap.mmap, fcntl.F_FULLFSYNC = Map, 51


def _as_windows():
    class Map(mmap.mmap):
        madvise = None

        def __new__(cls, descriptor, length, *, access=mmap.ACCESS_DEFAULT):
            return super().__new__(cls, descriptor, length, access=access)

    def replace(source, target, plain=os.replace):
        if _is_open(target):
            raise PermissionError(errno.EACCES, "Access is denied", source)
        plain(source, target)

    machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    _hide(NOT_ON_WINDOWS)
    sys.modules |= dict.fromkeys(MODULES_NOT_ON_WINDOWS)
    sys.modules["msvcrt"] = SimpleNamespace(
        open_osfhandle=lambda handle, _: handle, get_osfhandle=int
    )
    mmap.mmap, os.replace, os.O_NOINHERIT, signal.SIGBREAK = Map, replace, 0, 21
    sysconfig.get_platform = lambda: f"win-{machine}"
    kernel = _Kernel32()
    ctypes.WinDLL, ctypes.get_last_error = lambda *_, **__: kernel, lambda: kernel.error
    ctypes.WinError = lambda code: OSError(code, os.strerror(code))


def _is_open(path):
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if descriptor.samefile(path):
                return True
    return False


class _Kernel32:
    """A handle is a descriptor. Each function is a `partial`, so that it takes attributes."""

    error = 0
    _stack = ctypes.create_string_buffer(1 << 20)

    def __getattr__(self, name):
        return partial(getattr(type(self), f"_{name}"), self)

    def _CreateFileW(self, name, access, sharing, security, disposition, flags, template):
        try:
            if not sharing and _is_open(name):
                raise PermissionError(errno.EACCES, "Sharing violation")
            descriptor = os.open(name, os.O_RDONLY)
        except OSError as error:
            self.error = error.errno
            return ctypes.c_void_p(-1).value
        if flags & 0x04000000:  # FILE_FLAG_DELETE_ON_CLOSE
            os.unlink(name)
        return descriptor

    def _ReadFile(self, handle, address, size, count, position):
        buffer = (ctypes.c_char * size).from_address(address)
        count._obj.value = _preadv(handle, [buffer], position._obj.offset)
        self.error = 38  # ERROR_HANDLE_EOF
        return count._obj.value > 0

    def _WriteFile(self, handle, address, size, count, position):
        count._obj.value = _pwrite(handle, ctypes.string_at(address, size), position._obj.offset)
        return True

    def _VirtualUnlock(self, address, size):
        return False

    def _GetCurrentThreadStackLimits(self, low, high):
        low._obj.value = ctypes.addressof(self._stack)
        high._obj.value = low._obj.value + len(self._stack)
