"""A process of its own for each contender, whose memory is read from outside."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


class Watched(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._status = Path(f"/proc/{self.call(os.getpid)}/status")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.submit(function, *arguments).result()

    def resident(self) -> int:
        """In bytes, mapped files included."""
        return self._bytes("VmRSS")

    def peak(self) -> int:
        """As the kernel has counted it, so no spike is missed."""
        return self._bytes("VmHWM")

    def _bytes(self, key: str) -> int:
        fields = dict(line.split(":", 1) for line in self._status.read_text().splitlines())
        return int(fields[key].split()[0]) * 1024


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with Watched() as process:
        return process.call(function, *arguments)
