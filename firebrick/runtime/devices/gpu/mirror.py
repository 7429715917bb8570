"""Python cannot reach a GPU's arena, so inputs and results have a copy in pinned memory."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from firebrick.runtime.devices.gpu.driver import DOWNLOAD, UPLOAD, Copy, Driver, Pinned
from firebrick.runtime.devices.gpu.places import Addresses, Span
from firebrick.runtime.manifest import Table, aligned
from firebrick.runtime.system.iree import DeferredCall


class Transfers(NamedTuple):
    """How the calls of one shape pass through a mirror."""

    table: Table
    homes: Addresses
    uploading: Callable[[], list[DeferredCall]]
    downloading: Callable[[], list[DeferredCall]]
    control: Sequence[np.ndarray]  # the control block on its way up, and on its way down


class Mirror:
    """Spans of the GPU's addresses, back to back: those that go up, then those that come down."""

    def __init__(self, up: Sequence[Span], down: Sequence[Span]) -> None:
        sizes = (aligned(span.size) for span in (*up, *down))
        *starts, self.size = itertools.accumulate(sizes, initial=0)
        self._up, self._down = (
            list(zip(spans, own, strict=False))
            for spans, own in ((up, starts), (down, starts[len(up) :]))
        )

    def view(self, memory: Pinned, address: int, size: int, is_input: bool) -> np.ndarray:
        pairs = self._up if is_input else self._down
        span, start = pairs[bisect.bisect(pairs, address, key=lambda pair: pair[0].start) - 1]
        return memory.data[start + address - span.start :][:size]

    def uploading(self, driver: Driver, memory: Pinned) -> Callable[[], list[DeferredCall]]:
        copies = [Copy(UPLOAD, x.start, memory.address + at, x.size) for x, at in self._up]
        return driver.copier(copies)

    def downloading(self, driver: Driver, memory: Pinned) -> Callable[[], list[DeferredCall]]:
        return driver.copier([Copy(DOWNLOAD, memory.address + at, *x) for x, at in self._down])
