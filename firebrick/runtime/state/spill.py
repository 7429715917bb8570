"""The temporary file that the page rung keeps state in. Even a killed process leaves none."""

import os
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from humanfriendly import format_size

from firebrick.runtime.errors import InputError, SpillError
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.system.files import PathLike, read_into
from firebrick.runtime.system.platform import OS

_BLOCK = 4096
_files: "weakref.WeakSet[_File]" = weakref.WeakSet()


class _File:
    def __init__(self, folder: str) -> None:
        self.folder, self.end, self.is_frozen = folder, 0, False
        self.free: dict[int, list[int]] = defaultdict(list)  # the starts of unused runs, by size
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close)
        _files.add(self)


def _freeze() -> None:
    """After a fork two processes have the file, so neither may write to it again."""
    for file in _files:
        file.is_frozen = True


OS.register_at_fork(before=_freeze)


class Spilled(Storage):
    """A range of the spill file. Its disk space is reserved in advance, so writes find room."""

    def __init__(self, file: _File, start: int, size: int) -> None:
        super().__init__(size)
        self._file, self._start = file, start
        weakref.finalize(self, file.free[size].append, start)

    @property
    def is_writable(self) -> bool:  # type: ignore[override]
        return not self._file.is_frozen

    def read(self, start: int, out: np.ndarray) -> None:
        with _explained(self._file.folder, "read"):
            read_into(self._file.descriptor, self._start + start, out)

    def write(self, start: int, data: np.ndarray) -> None:
        with _explained(self._file.folder, "be written"):
            while data.size:
                count = OS.write_at(self._file.descriptor, self._start + start, data)
                start, data = start + count, data[count:]


class Spill:
    """Allocates storages in a spill file, which exists for as long as one of them does."""

    def __init__(self, folder: PathLike | None) -> None:
        if folder is not None and not os.path.isdir(folder):
            raise InputError(f"spill_dir is {os.fspath(folder)!r}, which is not a folder.")
        self._folder = None if folder is None else os.path.abspath(folder)
        self._file: weakref.ref[_File] | None = None
        self._lock = threading.Lock()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def zeros(self, size: int) -> Storage:
        storage, is_reused = self._allocate(size)
        if is_reused:
            storage.clear()
        return storage

    def room(self, size: int) -> Spilled:
        """A storage with undefined contents, for a caller who writes all of it."""
        return self._allocate(size)[0]

    def _allocate(self, size: int) -> tuple[Spilled, bool]:
        """Returns the storage, and whether it is a reused range that may not be zeros."""
        with self._lock:
            file = self._file and self._file()
            folder = file.folder if file else self._folder or OS.folder_on_disk()
            with _explained(folder, f"grow by {format_size(size)}"):
                if not file or file.is_frozen:
                    file = _File(folder)
                    self._file = weakref.ref(file)
                if not file.free[size]:
                    length = max(1, -(-size // _BLOCK)) * _BLOCK
                    _reserve(file, length)
                    return Spilled(file, file.end - length, size), False
                return Spilled(file, file.free[size].pop(), size), True


def _reserve(file: _File, length: int) -> None:
    try:
        OS.reserve(file.descriptor, file.end, length)
    except OSError:
        os.ftruncate(file.descriptor, file.end)  # give back the part that was reserved
        raise
    file.end += length


@contextmanager
def _explained(folder: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpillError(
            error.errno,
            f"The spill file in {folder} cannot {action}: {error.strerror}. "
            "Free some disk space there, or choose another spill_dir or TMPDIR.",
        ) from error
