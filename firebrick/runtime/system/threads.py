"""Threads that move paged bytes, and native calls that no interrupt comes between."""

import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import starmap
from typing import Any

from firebrick.runtime.errors import NO_THREADS
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.platform import OS


def run_uninterrupted(calls: Iterable[DeferredCall]) -> None:
    """Make native calls with no bytecode between them, so that Ctrl-C waits for the last."""
    deque(starmap(operator.call, calls), maxlen=0)


class Helpers:
    """Threads that read, write and update paged bytes in the background.

    Their locks are not safe from an interrupt, so only shielded work may use them. Whoever starts a
    job waits for it, even if its own work fails.
    """

    def __init__(self, count: int) -> None:
        self._process = os.getpid()  # threads do not survive a fork
        self._pool = ThreadPoolExecutor(count, "firebrick", OS.commit_stack)
        # Start them all now: starting one can fail, which must not happen in mid-update.
        everyone = threading.Barrier(count + 1)
        try:
            for _ in range(count):
                OS.prepare_for_thread()
                self._pool.submit(everyone.wait)
        except (MemoryError, RuntimeError) as error:
            everyone.abort()
            self.close()
            raise MemoryError(NO_THREADS) from error
        everyone.wait()

    def start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._pool.submit(function, *arguments)

    def close(self) -> None:
        self._pool.shutdown(wait=self._process == os.getpid())
