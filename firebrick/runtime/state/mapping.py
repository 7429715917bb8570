"""Keeps a call safe from another program that writes into the mapped brick, as `cp` does."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from firebrick.runtime.format.storage import Mapped, stamp_of
from firebrick.runtime.system.platform import OS

T = TypeVar("T")

# Smaller weights are copied, since guarding their map would be a noticeable part of each call.
MAPPED_FROM = 4 << 20


class Mapping:
    """The storages of one file that kernels read in place."""

    def __init__(self, storages: Sequence[Mapped]) -> None:
        self._storages, self._file = storages, storages[0].file
        self._verified_at: Any = None

    def verify(self) -> None:
        """Raise BrickError unless the file still holds the storages' bytes."""
        if (stamp := stamp_of(self._file)) != self._verified_at:
            for storage in self._storages:
                storage.verify()
            self._verified_at = stamp

    def leased(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` on verified bytes, and keep writers waiting where the system can."""
        return OS.delaying_writers(self._file.descriptor, self._call_verified, function, arguments)

    def _call_verified(self, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        self.verify()
        return function(*arguments)
