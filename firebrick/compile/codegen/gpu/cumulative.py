"""Running totals. A team takes a row, a tile at a time, and scans each tile by shuffles.

Few long rows are cut into parts. A first kernel then finds the total of each part.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import reduce

from firebrick.compile.codegen.cpu.elementwise import running_type, split_axes
from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu.hardware import WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.teams import (
    MANY_THREADS,
    Condition,
    Team,
    all_of,
    begin_teams,
    either,
    lanes_of,
    split,
)
from firebrick.compile.codegen.gpu.vectors import VectorPoint, lanes_along, power_from, power_up_to
from firebrick.compile.codegen.gpu.workgroup import THREADS
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Carried, Index, Value, least, vector_of
from firebrick.compile.ir.kernel import Cumulative, Kernel, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, is_free, typical

RUN = 8  # a thread's consecutive elements, where they do not lie side by side
LAUNCH_TILES = 8  # a team gets through these in the time of a launch


def cumulative(launches: Launches, spec: Kernel, main_op: Cumulative) -> None:
    _Scan(spec, main_op).emit(launches)


class _Scan:
    def __init__(self, spec: Kernel, main_op: Cumulative) -> None:
        outer, inner, self._store = split_axes(spec, main_op)
        self._rows, self._length, self._function = outer.shape, inner.size, main_op.function
        self._running = running_type(main_op.function, self._store.value.dtype)
        self._is_across = self._store.target.address.strides[-2] == 1
        rows, length, self._lanes, self._run = outer.size, bound(inner.size), 1, RUN
        # In another order, a product could overflow before it meets its zero.
        is_serial = main_op.function == "mul" and self._running.kind == "f"
        if not self._is_across and not is_serial:
            roots = store_expressions([self._store])
            self._lanes, self._run = lanes_along(roots, outer.shape + inner.shape, -1, 4), 1
        steps, size = math.ceil(length / self._lanes / self._run), 1
        if not is_serial:
            size = power_from(MANY_THREADS / max(typical(rows), 1))
            size = min(size, WARP) if self._is_across else max(min(size, THREADS), WARP)
        self._size = min(size, power_from(steps))
        tiles, room = math.ceil(steps / self._size), MANY_THREADS / max(bound(rows), 1) / self._size
        is_cut = tiles > LAUNCH_TILES and room > 2 and not is_serial
        self._tile = self._size * self._run * self._lanes
        self._part = self._tile * max(math.ceil(tiles / (power_up_to(room) if is_cut else 1)), 1)

    def emit(self, launches: Launches) -> None:
        parts, rows = math.ceil(bound(self._length) / self._part), math.prod(self._rows)
        function, combine = self._function, FUNCTIONS[self._function]
        if parts > 1:
            totals = launches.scratch(self._running, parts * rows)
            for team, memories, part, row in self._teams(launches, parts - 1):
                empty = self._empty(team)
                with self._tiles(team, part, empty) as (start, total):
                    found = self._elements(team, memories, row, start)
                    total.update([reduce(combine, (x for *_, own in found for x in own), total[0])])
                whole = team.combine(function, total[0])
                for _ in team.leader():
                    memories[totals].store(part * rows + row, whole)
        for team, memories, part, row in self._teams(launches, parts):
            kernel, carry = team.kernel, self._empty(team)
            if parts > 1:
                stop = either(team.is_busy, part, 0)
                with kernel.loop(team.member, stop, team.size, [carry]) as (earlier, total):
                    total.update([combine(total[0], memories[totals].load(earlier * rows + row))])
                carry = team.combine(function, total[0])
            with self._tiles(team, part, carry) as (start, so_far):
                so_far.update([self._scan_tile(team, memories, row, start, so_far[0], combine)])

    def _teams(
        self, launches: Launches, parts: int
    ) -> Iterator[tuple[Team, MemRefs, Index, Index]]:
        """Starts a kernel with a team for each of the first `parts` of each row."""
        teams, memories = begin_teams(launches, self._size, self._is_across)
        blocks = ceil_div(rows := math.prod(self._rows), teams.count)
        for number in teams.kernel.share(parts * blocks):
            part, block = split(number, (parts, blocks)) if parts > 1 else (0, number)
            team, row = teams.with_item(block, rows)
            yield team, memories, part, row
            if is_free(blocks) and team.spans_warps:
                team.sync()

    def _tiles(
        self, team: Team, part: Index, carry: Value
    ) -> AbstractContextManager[tuple[Index, Carried]]:
        first = part * self._part
        stop = least(first + self._part, team.kernel.size(self._length))
        return team.kernel.loop(first, stop, self._tile, [carry])

    def _empty(self, team: Team) -> Value:
        return team.kernel.constant(identity(self._function, self._running), self._running)

    def _elements(
        self, team: Team, memories: MemRefs, row: Index, start: Index
    ) -> list[tuple[Condition, VectorPoint, list[Value]]]:
        """This thread's vectors in a tile: whether each is inside, where, and its elements."""
        kernel, empty, found = team.kernel, self._empty(team), []
        first = start + team.member * (self._run * self._lanes)
        places = [kernel.unify(first + n * self._lanes)[0] for n in range(self._run)]
        insides = [all_of(team.is_busy, at < self._length) for at in places]
        # They wait in registers, so that all the loads are in flight at once.
        waiting = kernel.stack(self._store.value.dtype, self._run * self._lanes)
        lanes = self._lanes if self._lanes > 1 else None
        waiting.store(0, kernel.constant(0, waiting.dtype, waiting.size))
        for step, (at, is_inside) in enumerate(zip(places, insides, strict=True)):
            index = [*split(row, self._rows), at]
            for _ in kernel.when(is_inside):
                point = VectorPoint(kernel, memories, index, -1, self._lanes)
                waiting.store(step * self._lanes, point.value(self._store.value).broadcast(lanes))
        for step, (at, is_inside) in enumerate(zip(places, insides, strict=True)):
            own = lanes_of(waiting.load(step * self._lanes, lanes).cast(self._running))
            point = VectorPoint(kernel, memories, [*split(row, self._rows), at], -1, self._lanes)
            found.append((is_inside, point, [either(is_inside, x, empty) for x in own]))
        return found

    def _scan_tile(
        self,
        team: Team,
        memories: MemRefs,
        row: Index,
        start: Index,
        carry: Value,
        combine: Callable[[Value, Value], Value],
    ) -> Value:
        """Stores a tile's running totals, which go on from `carry`, and returns the last."""
        found = self._elements(team, memories, row, start)
        elements = [x for *_, own in found for x in own]
        if team.size > 1:
            before, total = team.scan(self._function, reduce(combine, elements), self._empty(team))
            first, last = combine(carry, before), combine(carry, total)
        _, *totals = itertools.accumulate(
            elements, combine, initial=first if team.size > 1 else carry
        )
        for step, (is_inside, point, _) in enumerate(found):
            own = totals[step * self._lanes : (step + 1) * self._lanes]
            for _ in team.kernel.when(is_inside):
                value = vector_of(own) if self._lanes > 1 else own[0]
                point.store(self._store.target, value.cast(self._store.value.dtype))
        if team.spans_warps:
            team.sync()
        return last if team.size > 1 else totals[-1]
