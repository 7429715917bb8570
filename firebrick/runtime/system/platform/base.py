"""What the runtime needs from an operating system.

A method with a body here is an optimisation or a safeguard that only some systems offer, and that
body is the safe way to do without it.
"""

import contextlib
import mmap
import os
import signal
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_ZEROS_AT_A_TIME = 1 << 20


class BeingWrittenError(Exception):
    """Someone has the file open for writing, so its map could change or shrink at any time."""


class OperatingSystem(ABC):
    cuda_library = "libcuda.so.1"
    """NVIDIA's driver. A container often has it under no other name."""

    stop_signals: Sequence[int] = (signal.SIGINT, signal.SIGTERM)
    """The signals that ask a command to stop."""

    commits_stack_lazily = False
    """Whether a thread has to call `commit_stack` before it runs a kernel."""

    huge_page = 0
    """The size of the pages that `use_huge_pages` asks for, if the system has them."""

    def alias_library(self, library: str, alias: str) -> None:
        """From now on, native code that loads `alias` gets `library`."""
        return

    # Processors and threads

    @abstractmethod
    def machine(self) -> str:
        """This process's instruction set as bricks name it, such as "x86_64" or "aarch64"."""

    def offers(self, feature: str) -> bool:
        """Whether this process may use a feature of the processor that numpy does not detect."""
        return False

    def cores(self) -> Collection[int]:
        """The numbers of the cores that this process may run on."""
        return range(os.cpu_count() or 1)

    def core_quotas(self) -> Iterable[int]:
        """The limits that a container sets on processor time, in cores."""
        return ()

    def deferring_to_workers(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, and meanwhile keep this thread from preempting IREE's pool."""
        return function(*arguments)

    def is_private_file_map(self, address: int) -> bool:
        """Whether the address is known to lie in a file's map, whose writes nothing else sees."""
        return False

    def limit_thread_heaps(self) -> None:
        """Keep the threads that start from now on from reserving scarce address space."""
        return

    def trim_heap(self) -> None:
        """Give the system back the memory that the C allocator holds free."""
        return

    def prepare_for_thread(self) -> None:
        """Call it before starting a thread. It raises MemoryError if there is no room for one."""
        return

    def commit_stack(self) -> None:
        """Make this thread's stack ready for a kernel's frame, which can be 512 KiB."""
        return

    @abstractmethod
    def register_at_fork(self, **handlers: Callable[[], Any]) -> None:
        """`os.register_at_fork`, which does nothing on a system that cannot fork."""

    @abstractmethod
    def command_line(self, words: Iterable[str]) -> str:
        """A command, quoted for this system's shell."""

    # Memory

    @abstractmethod
    def map_zeros(self, size: int) -> mmap.mmap:
        """Private pages that take no memory until they are written. Raises MemoryError."""

    def allocate(self, size: int) -> tuple[mmap.mmap, int]:
        """`map_zeros` for kernels. Returns the map, and the offset of the `size` bytes in it."""
        return self.map_zeros(size), 0

    def reserve_addresses(self, size: int) -> tuple[mmap.mmap, int]:
        """As `allocate`, for a map of which most may stay untouched. Its pages are small ones."""
        return self.map_zeros(size), 0

    def use_huge_pages(self, pages: mmap.mmap, start: int, size: int, *, wanted: bool) -> None:
        """Ask for huge pages in part of a map from `reserve_addresses`, or for small ones again."""
        return

    @abstractmethod
    def release_pages(self, pages: mmap.mmap, start: int, size: int) -> None:
        """Let the system take back the pages that hold these bytes.

        A read-only map of a file reads them again when needed. In any other map their contents
        are undefined afterwards: only Linux makes them zeros.
        """

    def memory_quotas(self) -> Iterable[int]:
        """The bytes that are left under each limit that a container sets."""
        return ()

    # Files

    def folder_on_disk(self) -> str:
        """A folder for large temporary files, on a disk and not in memory."""
        with contextlib.suppress(FileNotFoundError):  # it finds none if the disk is full
            return tempfile.gettempdir()
        return os.path.expanduser("~")

    @abstractmethod
    def open_to_read(self, path: str) -> BufferedReader:
        """Open a file in such a way that `replace` can still put another in its place."""

    @abstractmethod
    def read_at(self, descriptor: int, offset: int, out: np.ndarray) -> int:
        """Read up to `out.size` bytes, and return how many. Threads may share the descriptor."""

    @abstractmethod
    def write_at(self, descriptor: int, offset: int, data: np.ndarray) -> int:
        """Write up to `data.size` bytes, and return how many. Threads may share the descriptor."""

    def reserve(self, descriptor: int, end: int, size: int) -> None:
        """Add zeros at a file's `end` that take room on the disk now, and not when overwritten."""
        zeros, stop = np.zeros(min(size, _ZEROS_AT_A_TIME), np.uint8), end + size
        while end < stop:
            end += self.write_at(descriptor, end, zeros[: stop - end])

    def delaying_writers(self, descriptor: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, and make whoever opens the file to write wait until it returns.

        Raises BeingWrittenError if the file is open for writing already. Few files can be guarded
        like this, so the caller must still check afterwards that the file has not changed.
        """
        return function(*arguments)

    @abstractmethod
    def lock(self, path: Path) -> BufferedReader:
        """Mark a file as in use, until the result is closed or this process ends."""

    @abstractmethod
    def remove_unless_locked(self, path: Path) -> None:
        """Delete a file, or raise OSError if any process holds a `lock` on it."""

    @abstractmethod
    def sync(self, path: Path) -> None:
        """Wait until a file's contents are on the disk."""

    @abstractmethod
    def replace(self, source: Path, target: Path, aside: Path) -> None:
        """Rename `source` to `target`. Whoever has the old file open goes on reading that one.

        `aside` is an unused name in the same folder, for a system that must move the old file.
        """
