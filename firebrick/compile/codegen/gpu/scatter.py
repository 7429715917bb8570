"""Scatters, without atomics: one thread makes all the stores to a target, in a fixed order.

Where many could collide, their offsets are sorted first, and the first store of each run of equal
offsets takes in the rest. So that a long run is shared among threads, a kernel before it combines
the part of the run that lies in each further block of the sorted list.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from firebrick.compile.codegen.cpu.elementwise import in_order, split_axes
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.elementwise import elementwise
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.sort import Pairs, count_up_to, position_type, sort_rows
from firebrick.compile.codegen.gpu.teams import FEW_THREADS, Team, split
from firebrick.compile.codegen.gpu.vectors import (
    VectorPoint,
    gathers_along,
    lanes_along,
    power_from,
)
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.sorting import Pair
from firebrick.compile.codegen.values import Index, Value, greatest, least, select
from firebrick.compile.ir.affine import inverse, reordered
from firebrick.compile.ir.expressions import BOOL, INT64, Constant, apply
from firebrick.compile.ir.kernel import Kernel, Scatter, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, typical

FEW_STORES = 8  # one thread makes these in turn in less time than a sort takes
SHORTEST_BLOCK = 64
IN_FLIGHT = 8
NEAR_BITS = 3  # most runs are shorter than 2 to this power, and their ends are found at once


def collisions(spec: Kernel) -> int:
    """The most stores of a scatter that could have one target."""
    strides = spec.epilogue[0].target.address.strides
    return bound(math.prod(n for n, stride in zip(spec.shape, strides, strict=True) if not stride))


def scatter(launches: Launches, spec: Kernel, main_op: Scatter) -> None:
    (store,), function = spec.epilogue, main_op.function
    if collisions(spec) <= 1 or (not function and isinstance(store.value, Constant)):
        value = apply(function, store.target, store.value) if function else store.value
        return elementwise(launches, Kernel(spec.shape, (replace(store, value=value),)))
    by_sorting = _SortedScatter(spec, main_op)
    if collisions(spec) > FEW_STORES and typical(by_sorting.rows) < FEW_THREADS:
        return by_sorting.emit(launches)
    kernel, memories = launches.begin()
    free, run = in_order(kernel, memories, spec, main_op)
    for item in kernel.spread(free.size):
        run(split(item, free.shape), None)


def scatter_in(team: Team, memories: MemRefs, spec: Kernel, main_op: Scatter) -> None:
    """A stage that one team runs. Each thread makes in order the stores that could collide."""
    free, run = in_order(team.kernel, memories, spec, main_op)
    for item in team.kernel.each(team.member, team.limit(free.size), team.size):
        run(split(item, free.shape), None)


class _SortedScatter:
    """Along the axes that never collide, a row has offsets of its own, and columns share theirs."""

    def __init__(self, spec: Kernel, main_op: Scatter) -> None:
        free, serial, self._store = split_axes(spec, main_op)
        target, axes = self._store.target, range(len(free.shape))
        rows = [axis for axis in axes if gathers_along(target, axis)]
        columns = [axis for axis in axes if axis not in rows]
        self._rows, self._columns = (reordered(free.shape, each) for each in (rows, columns))
        self._order, self._serial = inverse(rows + columns), serial.shape
        self.rows, self._length, self._function = (
            math.prod(self._rows),
            serial.size,
            main_op.function,
        )
        self._axis, self._lanes = axes[-1], 1
        self._is_wide = self._axis in columns and target.address.strides[self._axis] == 1
        if self._is_wide:
            roots, most = store_expressions([self._store]), bound(spec.size) / FEW_THREADS
            self._lanes = lanes_along(roots, free.shape + serial.shape, self._axis, min(most, 4))
        self._vectors = math.prod(self._columns) // self._lanes
        self._block = max(power_from(math.sqrt(bound(self._length))), SHORTEST_BLOCK)

    def emit(self, launches: Launches) -> None:
        count, dtype = self.rows * self._length, self._store.value.dtype
        dtypes = position_type(self._store.target.buffer.size), position_type(self._length)
        self._pairs = Pairs(*(launches.scratch(each, count) for each in dtypes))
        sort_rows(launches, self.rows, self._length, self._unsorted, self._pairs)
        if not self._function:
            return self._overwrite(*launches.begin())
        # In another order, a product could overflow before it meets its zero.
        is_serial = self._function == "mul" and dtype.kind == "f"
        self._blocks, self._partial = ceil_div(self._length, self._block), None
        if bound(self._blocks) > 4 and not is_serial:
            size = self.rows * self._blocks * self._vectors * self._lanes
            self._partial = launches.scratch(dtype, size)
            self._combine_blocks(*launches.begin())
        self._combine_runs(*launches.begin())

    def _unsorted(self, kernel: Workgroup, memories: MemRefs, row: Index, at: Value) -> Pair:
        point = Point(kernel, memories, self._index(row, 0, at), -1, None)
        return point.value(self._store.target.indirect or Constant(0, INT64)), at

    def _overwrite(self, kernel: Workgroup, memories: MemRefs) -> None:
        """The last store of each run is the one that stays."""
        keys = memories[self._pairs.keys]
        for row, number, vector in self._items(kernel, self._length):
            at, is_last = row * self._length + number, number + 1 >= self._length
            for _ in kernel.when(
                is_last | keys.load(select(is_last, at, at + 1)).ne(keys.load(at))
            ):
                self._point(kernel, memories, row, number, vector).run([self._store])

    def _combine_blocks(self, kernel: Workgroup, memories: MemRefs) -> None:
        """For each block, the combination of the stores that belong to an earlier block's run."""
        dtype, lanes = self._store.value.dtype, self._lanes if self._lanes > 1 else None
        for row, block, vector in self._items(kernel, self._blocks):
            first = block * self._block
            for _ in kernel.when((block > 0) & ~self._starts_run(memories, row, first)):
                stop = least(self._end_of_run(memories, row, first), first + self._block)
                empty = kernel.constant(identity(self._function or "", dtype), dtype, lanes)
                total = self._folded(empty, first, stop, self._terms(kernel, memories, row, vector))
                self._partials(memories).store(self._place(row, block, vector), total)

    def _combine_runs(self, kernel: Workgroup, memories: MemRefs) -> None:
        target, lanes = self._store.target, self._lanes if self._lanes > 1 else None
        for row, first, vector in self._items(kernel, self._length):
            for _ in kernel.when(self._starts_run(memories, row, first)):
                point = self._point(kernel, memories, row, first, vector)
                total, end = point.value(target), self._end_of_run(memories, row, first)
                following = first // self._block + 1
                stop = least(end, following * self._block) if self._partial else end
                total = self._folded(total, first, stop, self._terms(kernel, memories, row, vector))
                if self._partial:
                    partials, last = self._partials(memories), (end - 1) // self._block
                    total = self._folded(
                        total,
                        following,
                        last + 1,
                        lambda block: partials.load(self._place(row, block, vector), lanes),  # noqa: B023
                    )
                point.store(target, total)

    def _items(self, kernel: Workgroup, count: int) -> Iterator[tuple[Index, Value, Index]]:
        """A thread for each row, each of `count` numbers, and each vector of the columns."""
        for item in kernel.spread(self.rows * count * self._vectors):
            if self._is_wide:
                row, number, vector = split(item, (self.rows, count, self._vectors))
            else:
                row, vector, number = split(item, (self.rows, self._vectors, count))
            yield row, kernel.unify(number)[0], vector

    def _index(self, row: Index, vector: Index, position: Index) -> list[Index]:
        free = split(row, self._rows) + split(vector * self._lanes, self._columns)
        return [free[axis] for axis in self._order] + split(position, self._serial)

    def _point(
        self, kernel: Workgroup, memories: MemRefs, row: Index, number: Index, vector: Index
    ) -> VectorPoint:
        """At the store that has this number in the sorted row."""
        key, position = self._pairs.load(memories, row * self._length + number)
        index = self._index(row, vector, position.cast(INT64))
        point = VectorPoint(kernel, memories, index, self._axis, self._lanes)
        if indirect := self._store.target.indirect:
            point.assume(indirect, key.cast(INT64))
        return point

    def _terms(
        self, kernel: Workgroup, memories: MemRefs, row: Index, vector: Index
    ) -> Callable[[Index], Value]:
        return lambda at: self._point(kernel, memories, row, at, vector).value(self._store.value)

    def _folded(
        self, start: Value, first: Index, stop: Index, term: Callable[[Index], Value]
    ) -> Value:
        """Whole batches have their loads in flight at once. The rest go one by one."""
        kernel, combine = start.kernel, FUNCTIONS[self._function or ""]
        middle = first + (stop - first) // IN_FLIGHT * IN_FLIGHT
        for low, high, count in (first, middle, IN_FLIGHT), (middle, stop, 1):
            with kernel.loop(low, high, count, [start]) as (at, total):
                for each in [term(at + n) for n in range(count)]:
                    total.update([combine(total[0], each)])
            (start,) = total
        return start

    def _starts_run(self, memories: MemRefs, row: Index, number: Value) -> Value:
        keys, start = memories[self._pairs.keys], row * self._length
        before = keys.load(start + greatest(number - 1, 0))
        return number.eq(0) | before.ne(keys.load(start + number))

    def _end_of_run(self, memories: MemRefs, row: Index, number: Value) -> Value:
        keys, at = memories[self._pairs.keys], row * self._length + number
        key, rest, near = keys.load(at), self._length - 1 - number, 1 << NEAR_BITS
        is_long = (rest >= near) & keys.load(at + least(rest, near)).eq(key)
        bits = select(is_long, bound(self._length).bit_length(), NEAR_BITS)
        span = at + 1, rest, key.kernel.constant(True, BOOL)
        return number + 1 + count_up_to(keys, [span], key, bits)[0]

    def _partials(self, memories: MemRefs) -> MemRef:
        assert self._partial
        return aligned(memories[self._partial])

    def _place(self, row: Index, block: Index, vector: Index) -> Index:
        return ((row * self._blocks + block) * self._vectors + vector) * self._lanes
