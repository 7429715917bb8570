"""Where a program's inputs and results lie on the GPU in a call.

A GPU's plan keeps them apart from everything else in the arena, so kernels can be bound to any
other address in their stead. They are packed at the call's sizes, so that one copy each way serves
a whole step:

    free outputs | other outputs | flags | control block | sizes | key | other inputs | free inputs

That takes the room of the control block in front of the arena. An array that stays on the GPU is
bound where it lies. A plan that was made for a CPU reuses these bytes, so nothing of it is moved.
"""

import bisect
import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from firebrick.runtime import manifest
from firebrick.runtime.execution.layout import SCALED_KEY
from firebrick.runtime.manifest import Table, aligned, byte_size

# Moving this many bytes for nothing takes about as long as a copy of its own would.
BRIDGED_BYTES = 128 << 10
# A free array's room grows by this much at a time, so that calls of like sizes rebind nothing.
_ROOM_STEP = 16 << 10

Addresses = dict[int, int]
"""By the offset that the manifest gives an array, where it lies."""


class Span(NamedTuple):
    start: int
    size: int


class Places:
    """`table` and `addresses` describe the program's current call. Its bound calls follow them."""

    def __init__(
        self, spec: manifest.Program, schedule: manifest.Schedule, arena: int, control_bytes: int
    ) -> None:
        """`arena` is its address. The `control_bytes` in front of it are free."""
        self.table: Table = ()
        self.addresses: Addresses = {}
        self.is_movable, self.control = "host_size" in schedule, Span(-control_bytes, control_bytes)
        self._spec, self._schedule, self._arena = spec, schedule, arena
        inputs, outputs = self.spans(manifest.table_at(spec, "max"))
        self._bounds = sorted(_longest([*inputs, *outputs, self.control]).items())
        self._control_at = arena - control_bytes + sum(map(aligned, _longest(outputs).values()))

    def spans(
        self, table: Table, but_inputs: Container[int] = (), but_outputs: Container[int] = ()
    ) -> tuple[list[Span], list[Span]]:
        """Where the manifest has what the host fills, and what it reads. Free arrays come last."""
        spec, schedule = self._spec, self._schedule

        def of(
            offsets: Iterable[int], tensors: Iterable[manifest.Tensor], but: Container[int]
        ) -> list[Span]:
            pairs = [x for n, x in enumerate(zip(offsets, tensors, strict=True)) if n not in but]
            pairs.sort(key=lambda pair: "sizes" in pair[1])
            return [Span(offset, byte_size(tensor, table)) for offset, tensor in pairs]

        inputs = [Span(schedule.get("sizes", 0), 8 * len(table))]
        inputs += [] if schedule["key"] is None else [Span(schedule["key"], SCALED_KEY.size)]
        inputs += of(schedule["inputs"], manifest.all_inputs(spec), but_inputs)
        flags = Span(schedule["flags"], len(spec["checks"]))
        return inputs, [flags, *of(schedule["outputs"], spec["outputs"], but_outputs)]

    def homes(self, table: Table) -> Addresses:
        """Where everything lies in the arena, in a call of these sizes."""
        homes = {offset: self._arena + offset for offset, _ in self._bounds}
        if not self.is_movable:
            return homes
        bounds, (inputs, outputs) = dict(self._bounds), self.spans(table)

        def room(offset: int, size: int) -> int:
            return aligned(min(size + -size % _ROOM_STEP, bounds[offset]))

        first = end = self._control_at
        for offset, size in _longest([self.control, *inputs]).items():
            homes[offset], end = end, end + room(offset, size)
        for offset, size in _longest(outputs).items():
            homes[offset] = first = first - room(offset, size)
        return homes

    def array_at(self, address: int) -> tuple[int, int] | None:
        """The movable array that the manifest has this address in, and the offset in that."""
        offset = address - self._arena
        number = bisect.bisect(self._bounds, (offset, math.inf)) - 1
        start, size = self._bounds[number] if number >= 0 and self.is_movable else (0, 0)
        return (start, offset - start) if start <= offset < start + size else None

    def moved(self, address: int) -> int:
        """Where the current call has what the manifest has at this address."""
        place = self.array_at(address)
        return self.addresses[place[0]] + place[1] if place else address


def _longest(spans: Iterable[Span]) -> dict[int, int]:
    """The size at each offset that has any bytes. A result may be returned twice."""
    sizes: dict[int, int] = {}
    for offset, size in spans:
        if size:
            sizes[offset] = max(size, sizes.get(offset, 0))
    return sizes


def bridged(spans: Iterable[Span]) -> list[Span]:
    """As few spans as cover these, with no long gap inside one."""
    joined: list[Span] = []
    for start, size in sorted(spans):
        if joined and start <= sum(joined[-1]) + BRIDGED_BYTES:
            first, before = joined.pop()
            start, size = first, max(before, start + size - first)
        joined.append(Span(start, size))
    return joined
