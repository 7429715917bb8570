"""What Linux and macOS have in common, and the little that macOS adds."""

import contextlib
import errno
import fcntl
import mmap
import os
import shlex
from collections.abc import Callable, Iterable
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from firebrick.runtime.system.platform.base import OperatingSystem


class Posix(OperatingSystem):
    def machine(self) -> str:
        return os.uname().machine.replace("arm64", "aarch64")

    def register_at_fork(self, **handlers: Callable[[], Any]) -> None:
        os.register_at_fork(**handlers)

    def command_line(self, words: Iterable[str]) -> str:
        return shlex.join(words)

    def map_zeros(self, size: int, flags: int = 0) -> mmap.mmap:
        try:
            return mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | flags)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise MemoryError(f"cannot allocate {size} bytes") from error

    def release_pages(self, pages: mmap.mmap, start: int, size: int) -> None:
        """Linux frees them at once. macOS only takes them first when memory runs short."""
        slack = start % mmap.PAGESIZE
        pages.madvise(mmap.MADV_DONTNEED, start - slack, size + slack)

    def open_to_read(self, path: str) -> BufferedReader:
        return open(path, "rb")

    def read_at(self, descriptor: int, offset: int, out: np.ndarray) -> int:
        return os.preadv(descriptor, [out.data], offset)

    def write_at(self, descriptor: int, offset: int, data: np.ndarray) -> int:
        return os.pwrite(descriptor, data.data, offset)

    def lock(self, path: Path) -> BufferedReader:
        file = path.open("rb")
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(file, fcntl.LOCK_SH)
        return file

    def remove_unless_locked(self, path: Path) -> None:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()

    def sync(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            self._flush(descriptor)
        finally:
            os.close(descriptor)

    def replace(self, source: Path, target: Path, aside: Path) -> None:
        source.replace(target)
        self.sync(target.parent)  # the new name is part of the folder's contents

    def _flush(self, descriptor: int) -> None:
        os.fsync(descriptor)


class MacOs(Posix):
    # Its reads and writes fail for 2 GiB or more, where Linux's move as much as they can.
    _MOST_BYTES = 1 << 30

    def read_at(self, descriptor: int, offset: int, out: np.ndarray) -> int:
        return super().read_at(descriptor, offset, out[: self._MOST_BYTES])

    def write_at(self, descriptor: int, offset: int, data: np.ndarray) -> int:
        return super().write_at(descriptor, offset, data[: self._MOST_BYTES])

    def _flush(self, descriptor: int) -> None:
        """Its fsync leaves the data in the drive's cache, where a power cut would lose it."""
        os.fsync(descriptor)
        with contextlib.suppress(OSError):  # network file systems refuse it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined, unused-ignore]
