"""Where a program's inputs and results lie on the GPU, and the copies that move them.

A GPU's plan keeps them apart from everything else in the arena, so kernels can be bound to any
other address in their stead. They are laid out anew so that one copy each way serves a whole step:

    outputs, largest first | flags | control block | sizes | key | inputs, largest last

That takes the room of the control block in front of the arena. An array that stays on the GPU is
bound where it lies. A plan that was made for a CPU reuses these bytes, so nothing of it is moved.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from firebrick.runtime import manifest
from firebrick.runtime.execution.layout import SCALED_KEY
from firebrick.runtime.manifest import Table, aligned, byte_size

# Moving this many bytes for nothing takes about as long as a copy of its own would.
BRIDGED_BYTES = 128 << 10


class Span(NamedTuple):
    start: int
    size: int


class Places:
    """`table` and `borrowed` describe the program's current call. Its bound calls follow them."""

    def __init__(
        self, spec: manifest.Program, schedule: manifest.Schedule, arena: int, control_bytes: int
    ) -> None:
        """`arena` is its address. The `control_bytes` in front of it are free."""
        self.table: Table = ()
        self.borrowed: dict[int, int] = {}  # by an array's offset, its address outside the arena
        self._arena, self.is_movable = arena, "host_size" in schedule
        inputs = _spans(schedule["inputs"], manifest.all_inputs(spec))
        outputs = _spans(schedule["outputs"], spec["outputs"])
        numbers = [Span(schedule.get("sizes", 0), 8 * len(spec.get("dims", ())))]
        numbers += [] if schedule["key"] is None else [Span(schedule["key"], SCALED_KEY.size)]
        flags = Span(schedule["flags"], len(spec["checks"]))
        self.control = Span(-control_bytes, control_bytes)
        self._homes: dict[int, int] = {}
        self._spans: list[Span] = []
        address, in_order = arena - control_bytes, [*reversed(outputs), flags, self.control]
        for span in [*in_order, *numbers, *inputs] if self.is_movable else ():
            if span.size and span.start not in self._homes:
                self._homes[span.start] = address
                bisect.insort(self._spans, span)
                address += aligned(span.size)

    def home(self, offset: int) -> int:
        """The address in the arena of the array that the manifest has at this offset."""
        return self._homes.get(offset, self._arena + offset)

    def array_at(self, address: int) -> int | None:
        """The offset of the movable array that the manifest has this address in, if any."""
        offset = address - self._arena
        number = bisect.bisect(self._spans, offset, key=lambda span: span.start) - 1
        start, size = self._spans[number] if number >= 0 else (0, 0)
        return start if start <= offset < start + size else None

    def moved(self, address: int) -> int:
        """Where the current call has what the manifest has at this address."""
        if (start := self.array_at(address)) is None:
            return address
        return self.borrowed.get(start, self._homes[start]) + address - self._arena - start


def _spans(offsets: Iterable[int], tensors: Iterable[manifest.Tensor]) -> list[Span]:
    """At the bound. Free arrays come last, since they may leave most of their room unused."""
    pairs = sorted(
        zip(offsets, tensors, strict=True), key=lambda x: ("sizes" in x[1], byte_size(x[1]))
    )
    return [Span(offset, byte_size(tensor)) for offset, tensor in pairs]


def bridged(spans: Iterable[Span]) -> list[Span]:
    """As few spans as cover these, with no long gap inside one."""
    joined: list[Span] = []
    for start, size in sorted(span for span in spans if span.size):
        if joined and start <= sum(joined[-1]) + BRIDGED_BYTES:
            first, before = joined.pop()
            start, size = first, max(before, start + size - first)
        joined.append(Span(start, size))
    return joined
