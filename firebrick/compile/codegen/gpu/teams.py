"""Teams of threads that work on one thing, such as a row, and the arithmetic on their indices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, WARP
from firebrick.compile.codegen.gpu.launches import Bindings, Launches
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.codegen.values import Index, Value, select, vector_of
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import INT64
from firebrick.runtime.sizes import bound, is_free, limits, multiple_of

# A kernel with fewer threads than the first is bound by one thread's latency. The second hides the
# latency of memory.
FEW_THREADS, MANY_THREADS = 128 * MULTIPROCESSORS, 1024 * MULTIPROCESSORS
UNROLLED_COST = 512  # the instructions that are worth writing out for one thread
# A larger workgroup would leave each thread too few registers, and a smaller one too few warps.
LARGEST_TEAM, FEWEST_THREADS = 512, 128
SECTOR = 8  # neighbouring words that a GPU reads at once
UINT32 = np.dtype(np.uint32)

Condition = Value | bool


@dataclass(frozen=True)
class Team:
    """`size` threads that lie `gap` apart. Both are powers of two, and teams tile the workgroup.

    A team that is not busy touches no memory, but goes through every `sync` and `combine`.
    """

    kernel: Workgroup
    size: int
    gap: int = 1
    is_busy: Condition = True

    @property
    def member(self) -> Index:
        return self.kernel.thread // self.gap % self.size if self.size > 1 else 0

    @property
    def spans_warps(self) -> bool:
        return self.size > 1 and self.size * self.gap > WARP

    @property
    def count(self) -> int:
        """How many such teams a workgroup has."""
        return self.kernel.threads // self.size

    @property
    def number(self) -> Index:
        """Which of those this is. Either `gap` is 1, or each team spans the workgroup."""
        thread = self.kernel.thread
        return 0 if self.count == 1 else thread // self.size if self.gap == 1 else thread % self.gap

    def with_item(self, block: Index, items: int) -> tuple["Team", Index]:
        """This team in one block of the items, and its item. An idle one has the first."""
        item = self.number + block * self.count
        if not multiple_of(items) % self.count:
            return self, item
        is_inside = self.kernel.unify(item)[0] < items
        return self.only_if(is_inside), select(is_inside, item, 0)

    def only_if(self, condition: Condition) -> "Team":
        return replace(self, is_busy=all_of(self.is_busy, condition))

    def leader(self) -> Iterator[None]:
        """A branch that one thread of a busy team takes."""
        is_first = self.size == 1 or self.kernel.unify(self.member)[0].eq(0)
        return self.kernel.when(all_of(self.is_busy, is_first))

    def limit(self, count: int) -> Index:
        """Where a loop over `count` items stops, which is at once if the team is not busy."""
        return either(self.is_busy, count, 0)

    def sync(self) -> None:
        """Makes the members' stores visible to each other."""
        if self.spans_warps:
            self.kernel.barrier()
        elif self.size > 1:
            self.kernel.warp_barrier()

    def combine(self, function: str, value: Value) -> Value:
        """Gives every member the combination of all their values, lane by lane, in a fixed order.

        If the team spans warps, a `sync` must come before this same code runs again.
        """
        kernel, combine, span = self.kernel, FUNCTIONS[function], self.size * self.gap
        for by in (1 << bit for bit in range(WARP.bit_length() - 1)):
            if self.gap <= by < span:
                others = [kernel.shuffle(x, "bfly", by) for x in lanes_of(value)]
                value = combine(value, vector_of(others) if value.lanes else others[0])
        if not self.spans_warps:
            return value
        return tree(combine, self._of_each_warp(value, 0))

    def scan(self, function: str, value: Value, empty: Value) -> tuple[Value, Value]:
        """The combination of the earlier members' scalars, and of all. Sync as for `combine`."""
        kernel, combine, gap = self.kernel, FUNCTIONS[function], self.gap
        here = min(self.size, max(WARP // gap, 1))  # the members in one warp
        rank, before = replace(self, size=here).member, empty
        if isinstance(rank, Value):
            for by in (1 << bit for bit in range(here.bit_length() - 1)):
                earlier = kernel.shuffle(value, "up", by * gap)
                value = select(rank >= by, combine(earlier, value), value)
            before = select(rank > 0, kernel.shuffle(value, "up", gap), empty)
        if not self.spans_warps:
            last = kernel.lane + (here - 1 - rank) * gap
            return before, kernel.shuffle(value, "idx", last) if here > 1 else value
        total = start = empty
        for number, each in enumerate(self._of_each_warp(value, here - 1)):
            start = either(self.member >= number * here, total, start)
            total = combine(total, each)
        return combine(start, before), total

    def _of_each_warp(self, value: Value, member: int) -> list[Value]:
        """The values that the team's warps have in this one of their members."""
        kernel, span = self.kernel, self.size * self.gap
        lanes, slots, apart = value.lanes or 1, min(self.gap, WARP), max(self.gap // WARP, 1)
        exchange = aligned(kernel.shared(value.dtype, kernel.threads // WARP * slots * lanes))
        for _ in kernel.when(slots == WARP or (kernel.lane // slots).eq(member)):
            exchange.store((kernel.warp * slots + kernel.lane % slots) * lanes, value)
        kernel.barrier()
        warps = span // WARP // apart
        first = kernel.warp - kernel.warp // apart % warps * apart
        places = ((first + n * apart) * slots + kernel.lane % slots for n in range(warps))
        return [exchange.load(at * lanes, value.lanes) for at in places]


def begin_teams(launches: Launches, size: int, is_across: bool = False) -> tuple[Team, Bindings]:
    """Starts a kernel with teams of up to `size`, whose threads interleave if `is_across`."""
    if not is_across:
        kernel, memories = launches.begin(size if size > WARP else FEWEST_THREADS)
        return Team(kernel, size), memories
    size = min(size, LARGEST_TEAM // SECTOR)
    kernel, memories = launches.begin(max(size * SECTOR, FEWEST_THREADS))
    return Team(kernel, size, kernel.threads // size), memories


def tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:]))


def lanes_of(value: Value) -> list[Value]:
    return [value.lane(lane) for lane in range(value.lanes or 1)]


def all_of(*conditions: Condition) -> Condition:
    found: Condition = True
    for each in conditions:
        if each is False:
            return False
        if each is not True:
            found = each if found is True else found & each  # type: ignore[operator]
    return found


def either(condition: Condition, yes: Any, no: Any) -> Any:
    """`select`, for a condition that may be known already."""
    if isinstance(condition, Value):
        return select(condition, yes, no)
    return yes if condition else no


def is_below(kernel: Workgroup, number: Index, most: int, count: int) -> Condition:
    """Whether `number`, which is always below `most`, is below `count`."""
    return most <= limits(count)[0] or kernel.unify(number)[0] < count


def split(flat: Index, shape: Shape) -> list[Index]:
    """The index of an element that lies inside `shape`. It divides in 32 bits if they suffice."""
    if len(shape) < 2 or bound(math.prod(shape)) >= 2**31:
        return unravel(flat, shape)
    if not isinstance(flat, Value):
        return [0] * len(shape) if not flat and is_free(*shape) else unravel(flat, shape)
    index = unravel(flat.cast(UINT32), shape)
    return [each.cast(INT64) if isinstance(each, Value) else each for each in index]


def batch(first: Index, step: int, count: int, stop: Index | None) -> list[tuple[Index, Condition]]:
    """`count` numbers from `first` on, and whether each is below `stop`, as `first` must be.

    One that is not is replaced by `first`. So their loads need no branch, and overlap.
    """
    found: list[tuple[Index, Condition]] = [(first, True)]
    for number in (first + n * step for n in range(1, count)):
        is_inside = stop is None or number < stop
        if isinstance(is_inside, Value):
            found.append((select(is_inside, number, first), is_inside))
        elif is_inside:
            found.append((number, True))
    return found
