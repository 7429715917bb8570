"""Chooses the sizes at which a call with free sizes is compared, within limits on their cost."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from firebrick.runtime import sizes
from firebrick.runtime.errors import ShapeError
from firebrick.runtime.execution.shapes import InputShapes
from firebrick.runtime.manifest import FreeDim, Table
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.states import has_room_for, scratch_at

# A call is cheap within this much planned scratch and this many operations in its matmuls and
# attention, or within twice the example's.
MOST_BYTES, MOST_OPERATIONS = 32 << 20, 10**10
# A size just over one vector of 16 runs both a kernel's main loop and its tail.
_PAST_A_VECTOR = 18
_MOST_NEIGHBOURS = 8


class SizePlan:
    """Tables of sizes for one call. `allowance` multiplies the limits on their cost."""

    def __init__(self, entry_point: EntryPoint, allowance: int = 1) -> None:
        self._arguments, self._program = entry_point.call.arguments, entry_point.program
        self._inputs, self._dims = InputShapes(self._program), self._arguments.dims
        self._longest = entry_point.longest
        self.smallest = tuple(dim["min"] for dim in self._dims)
        self.example = tuple(dim["example"] for dim in self._dims)
        self.bound = tuple(dim["max"] for dim in self._dims)
        self._scratch, operations = self._cost(self.example)
        self._most_bytes = max(allowance * MOST_BYTES, 2 * self._scratch)
        self._most_operations = max(allowance * MOST_OPERATIONS, 2 * operations)

    def is_cheap(self, table: Table) -> bool:
        scratch, operations = self._cost(table)
        is_within = scratch <= self._most_bytes and operations <= self._most_operations
        return is_within and self._has_room(table)

    def odd(self, share: float = 0.0) -> Table:
        """Cheap odd sizes, about `share` of the way to the bound, or else a little way."""
        targets = tuple(
            low + max(min(int(1.5 * math.sqrt(high - low)), 64), int(share * (high - low)))
            for low, high in zip(self.smallest, self.bound, strict=True)
        )
        while not self.is_cheap(table := self._odd_near(targets)) and targets != self.smallest:
            targets = _halfway(targets, self.smallest)
        return table

    def small_odd(self) -> Table:
        """Odd sizes that keep a stored batch small. Only the widest range passes a vector."""
        widest = max(self._dims, key=lambda dim: dim["max"] - dim["min"])
        table = self._odd_near(
            [dim["min"] + (_PAST_A_VECTOR if dim is widest else 2) for dim in self._dims]
        )
        return table if self.is_cheap(table) else self.odd()

    def least_of_each(self) -> list[Table]:
        """Each dimension at its smallest, with the others odd."""
        odd = self.odd()
        return [_with(odd, slot, low) for slot, low in enumerate(self.smallest)]

    def largest(self) -> list[Table]:
        """The bound if it is cheap. Otherwise each dimension at its own, with the others small.

        A dimension stops short of its bound only where the memory would not hold the check.
        """
        if self.is_cheap(self.bound):
            return [self.bound]
        small = self._odd_near([low + 1 for low in self.smallest])
        found = []
        for slot, high in enumerate(self.bound):
            table = _with(small, slot, high)
            table = table if self.is_cheap(table) else _with(self.smallest, slot, high)
            found.append(_first(self._has_room, table, self.smallest))
        return found

    def neighbours(self, table: Table) -> list[Table]:
        """Sizes to try if eager refuses `table`: the nearest first, then nearer to the example."""
        steps = [
            value + (goal > value) - (goal < value)
            for value, goal in zip(table, self.example, strict=True)
        ]
        slots = sorted(range(len(table)), key=lambda slot: table[slot] == self.bound[slot])
        found = [*(_with(table, slot, steps[slot]) for slot in slots), tuple(steps)]
        found += list(_approach(table, self.example))
        found = [each for each in dict.fromkeys(found) if each not in (table, self.example)]
        return list(filter(self._has_room, found[:_MOST_NEIGHBOURS]))

    def _odd_near(self, targets: Sequence[int]) -> Table:
        """A different odd size for each dimension, and a prime where one is near."""
        taken: list[int] = []
        for dim, target in zip(self._dims, targets, strict=True):
            taken.append(_odd_near(dim, target, taken))
        return tuple(taken)

    def _has_room(self, table: Table) -> bool:
        scratch, _ = self._cost(table)
        fits = scratch <= self._scratch or has_room_for(scratch)
        return fits and max(table) <= self._longest

    def _cost(self, table: Table) -> tuple[int, int]:
        """Bytes of scratch, and operations."""
        with contextlib.suppress(ShapeError):  # the comparison reports a brick with other ranges
            own = self._inputs.table(shapes_at(self._arguments.shapes, table))
            operations = sizes.decode(self._program.get("operations", 0))
            return scratch_at(self._program, own), sizes.evaluate(operations, own)
        return 0, 0


def shapes_at(shapes: Sequence[Sequence[int]], table: Table) -> list[tuple[int, ...]]:
    return [tuple(sizes.evaluate(size, table) for size in shape) for shape in shapes]


def _odd_near(dim: FreeDim, target: int, taken: Sequence[int]) -> int:
    """A range with nothing between its ends gives its larger end."""
    target = min(target, dim["max"])
    near = range(max(dim["min"] + 1, target - 16), min(dim["max"], target + 16))

    def rank(size: int) -> tuple[bool | int, ...]:
        is_composite = any(size % factor == 0 for factor in (3, 5, 7) if factor < size)
        is_known = size in taken, size == dim["example"]
        return size % 2 == 0, *is_known, is_composite, abs(size - target)

    return min(near, key=rank, default=dim["max"])


def _with(table: Table, slot: int, value: int) -> Table:
    return *table[:slot], value, *table[slot + 1 :]


def _halfway(table: Table, goal: Table) -> Table:
    return tuple(end + int((value - end) / 2) for value, end in zip(table, goal, strict=True))


def _approach(table: Table, goal: Table) -> Iterator[Table]:
    while table != goal:
        table = _halfway(table, goal)
        yield table


def _first(holds: Callable[[Table], bool], table: Table, goal: Table) -> Table:
    """The first table on the way from `table` to `goal` for which it holds, or else `goal`."""
    return next(filter(holds, (table, *_approach(table, goal))), goal)
