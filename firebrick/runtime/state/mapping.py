"""Keeps a call safe from another program that writes into the mapped brick, as `cp` does."""

import fcntl
import signal
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from firebrick.runtime.format.storage import Mapped, stamp_of

T = TypeVar("T")

# Smaller weights are copied, since guarding their map would be a noticeable part of each call.
MAPPED_FROM = 4 << 20


class BeingWrittenError(Exception):
    """Someone has the file open for writing, so its map could change or shrink at any time."""


class Mapping:
    """The stores of one file that kernels read in place."""

    def __init__(self, storages: Sequence[Mapped]) -> None:
        self._storages, self._file = storages, storages[0].file
        self._verified_at: Any = None

    def verify(self) -> None:
        """Raises BrickError unless the file still holds the stores' bytes."""
        if (stamp := stamp_of(self._file)) != self._verified_at:
            for storage in self._storages:
                storage.verify()
            self._verified_at = stamp

    def leased(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` under a read lease: whoever opens the file to write waits for it."""
        # A lease belongs to one opening of the file, and ends when that is closed.
        try:
            opened = open(f"/proc/self/fd/{self._file.descriptor}", "rb", 0)  # noqa: SIM115
        except OSError:
            self.verify()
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
            self.verify()
            return function(*arguments)
