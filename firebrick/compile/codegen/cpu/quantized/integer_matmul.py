"""Multiplies a quantized weight by activations that it rounds to int8 as they arrive.

A workgroup rounds a block of rows, and takes it through its share of the columns. Tiles of rows
read the weight's words from the stack, where a block of them is expanded once. A few rows, as in
decoding, expand them in registers as they stream by. Both sum in one order, so a row's result does
not depend on the rows around it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.quantized.activations import Activations
from firebrick.compile.codegen.cpu.tiling import ceiling, either
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.iteration import vectors
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.quantized import QuantizedWeight
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least
from firebrick.compile.ir.expressions import FLOAT32
from firebrick.compile.ir.kernel import Kernel, QuantizedMatmul
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN, ZERO_UNIT
from firebrick.runtime.sizes import bound, ceil_div

FEWEST_TILED = 4  # rows; fewer are streamed
BLOCK_ROWS, BLOCK_COLUMNS = 72, 128
ROWS_BYTES = 256 << 10  # of rounded activations
EXPANDED_BYTES = 12 << 10  # which stay in L1
# A workgroup rounds its rows and expands its columns, so it needs enough of both to repay that.
LEAST_ROWS, LEAST_RESULTS = 32, 1 << 15
# Long runs stream faster, so n workgroups need n squared times this many bytes of weights.
STREAMED_BYTES = 24 << 10
MOST_GROUPS = 32
# The processor's own prefetchers read several long runs faster than one, or than ours would.
STREAMS = 4
LEADING_LINES = 12  # of each run, which are asked for before those prefetchers have started


class _Group(NamedTuple):
    """One group of the weight, for one vector of columns."""

    word: Callable[[int], Value]
    step: Callable[[], Value]
    zero: Callable[[], Value]


def integer_matmul(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: QuantizedMatmul, unit: VectorUnit
) -> None:
    _IntegerMatmul(kernel, memories, spec, main_op, unit).emit()


class _IntegerMatmul:
    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        spec: Kernel,
        main_op: QuantizedMatmul,
        unit: VectorUnit,
    ) -> None:
        self.kernel, self.memories, self.dot = kernel, memories, unit.integer_dot
        self.matrices = matrices = Matrices.of(spec, main_op)
        self.weight = weight = QuantizedWeight.of(memories, main_op)
        _, self.rows, self.columns = matrices.shape
        self.lanes, self.word = self.dot.lanes, self.dot.word(weight.bits)
        self.vectors = max(unit.tile_vectors, PANEL // self.lanes)
        self.width, self.words = self.vectors * self.lanes, GROUP // RUN * self.word.itemsize
        self.tile_rows = unit.tile_rows * unit.tile_vectors // self.vectors
        fitting = min(ROWS_BYTES // Activations.row_bytes(matrices.k_size, self.word), BLOCK_ROWS)
        self.has_tiles = fitting >= self.tile_rows and bound(self.rows) >= FEWEST_TILED
        self.block_rows = max(min(fitting, bound(self.rows)), 1)
        if self.has_tiles:
            tiles = min(fitting // self.tile_rows, ceil_div(bound(self.rows), self.tile_rows))
            self.block_rows = tiles * self.tile_rows
        self.zero = 1 / ZERO_UNIT if weight.bits == 4 else self.dot.offset(weight.bits)
        self.left = Activations(kernel, self.block_rows, matrices.k_size, self.word)
        self.sums = kernel.stack(FLOAT32, 2 * self.block_rows * BLOCK_COLUMNS)
        if self.has_tiles:
            most = max(EXPANDED_BYTES // (self.words * self.width * 4), 1)
            self.block_groups = ceiling(weight.group_count, ceiling(weight.group_count, most))
            count: Any = self.block_groups * self.width
            self.expanded = kernel.stack(self.word, count * GROUP)
            self.numbers = kernel.stack(FLOAT32, count * 2)

    def emit(self) -> None:
        kernel, left = self.kernel, self.matrices.left
        for (top, bottom), columns in self._own_part():
            self._warm_up(*columns)
            for start in kernel.each(top, bottom, self.block_rows):
                count = least(bottom - start, self.block_rows) if self.block_rows > 1 else 1
                for row in kernel.each(0, count):
                    source = self.memories[left.buffer], left.at(0, start + row)
                    self.left.fill(row, *source, self.weight.input_scale, self.zero)
                is_few = not self.has_tiles or kernel.size(count) < FEWEST_TILED
                for _ in kernel.when(is_few):
                    self._stream(start, count, *columns)
                for _ in kernel.when(self.has_tiles and kernel.size(count) >= FEWEST_TILED):
                    self._tiles(start, count, *columns)

    def _warm_up(self, start: Index, stop: Index) -> None:
        """Asks for what is read first, which would otherwise come from memory a line at a time."""
        kernel, weight = self.kernel, self.weight
        for k in kernel.each(0, self.matrices.k_size, CACHE_LINE // FLOAT32.itemsize):
            weight.input_scale.prefetch(k)
        for column in kernel.each(start, stop, _run_length(start, stop)):
            for at in 0, CACHE_LINE:
                weight.groups.prefetch(weight.steps_at(column // PANEL, 0) + at)
            for line in kernel.each(0, LEADING_LINES):
                weight.integers.prefetch(weight.line_at(column // PANEL, 0, line))

    def _own_part(self) -> Iterator[tuple[tuple[Index, Index], tuple[Index, Index]]]:
        """A branch for the workgroups that have work, with their rows and their columns."""
        kernel, rows, across = self.kernel, self.rows, ceiling(self.columns, self.width)

        def wanted(count: Any, most: int) -> Any:
            streams = math.isqrt(self.weight.integers.size // STREAMED_BYTES)
            return _power_of_two(greatest(count * self.columns // LEAST_RESULTS, streams), most)

        if kernel.is_alone or (groups := wanted(bound(rows), MOST_GROUPS)) == 1:
            yield (0, rows), (0, self.columns)
            return
        # Streaming a weight takes about as long as multiplying it by four rows.
        kernel.shared_work = (rows + 4) * self.columns * self.matrices.k_size // 8
        kernel.groups, busy = groups, wanted(kernel.size(rows), groups)
        down = least(_power_of_two(kernel.size(rows) // LEAST_ROWS, groups), busy)
        gap, parts = groups // busy, busy // down
        for _ in kernel.when(gap == 1 or (kernel.group() % gap).eq(0)):
            number, tiles = kernel.group() // gap, ceiling(kernel.size(rows), self.tile_rows)
            high, wide = number // parts, number % parts
            top, bottom = ((high + n) * tiles // down * self.tile_rows for n in (0, 1))
            first, last = ((wide + n) * across // parts * self.width for n in (0, 1))
            own = (0, rows) if down == 1 else (top, least(bottom, rows))
            yield own, (first, least(last, self.columns))

    def _tiles(self, top: Index, count: Index, start: Index, stop: Index) -> None:
        """A last tile that has too few rows multiplies stale ones, whose sums nothing reads."""
        kernel, groups = self.kernel, self.weight.group_count
        zeros = kernel.constant(0, FLOAT32, self.width)
        for first in kernel.each(start, stop, BLOCK_COLUMNS):
            last = least(first + BLOCK_COLUMNS, stop)
            for column in kernel.each(first, last, self.width):
                for row in kernel.each(0, count):
                    self.sums.store(self._sums_at(row, 0) + (column - first), zeros)
                for group in kernel.each(0, groups, self.block_groups):
                    block = group, least(group + self.block_groups, groups)
                    self._expand(column, *block)
                    for row in kernel.each(0, count, self.tile_rows):
                        self._tile(row, column, column - first, *block)
            for row in kernel.each(0, count):
                self._store(top + row, self._sums_at(row, groups), first, last)

    def _stored(self, column: Index, vector: int, group: Index) -> _Group:
        weight, lanes, (panel, inside) = self.weight, self.lanes, self._place(column, vector)
        steps, lines = weight.steps_at(panel, group) + inside, {}

        def word(number: int) -> Value:
            run, half = divmod(number, self.word.itemsize)
            nibble, line = divmod(run, weight.lines)
            if line not in lines:
                at = weight.line_at(panel, group, line) + inside * RUN
                lines[line] = self.dot.words(weight.integers.load(at, lanes * RUN), weight.bits)
            return lines[line][nibble * self.word.itemsize + half]

        return _Group(
            word,
            lambda: weight.groups.load(steps, lanes).cast(FLOAT32),
            lambda: weight.groups.load(steps + PANEL, lanes).cast(FLOAT32),
        )

    def _place(self, column: Index, vector: int) -> tuple[Index, int]:
        """A vector's panel, and its first column there. Those past the end repeat the last."""
        more, inside = divmod(vector * self.lanes, PANEL)
        panel, last = column // PANEL + more, (self.columns - 1) // PANEL
        return least(panel, last) if more and (last + 1) * PANEL % self.width else panel, inside

    def _expanded(self, vector: int, group: Index) -> _Group:
        words, count, numbers = self._expanded_at(vector, group)
        return _Group(
            lambda number: self.expanded.load(words[number], count),
            lambda: self.numbers.load(numbers, self.lanes),
            lambda: self.numbers.load(numbers + self.lanes, self.lanes),
        )

    def _expanded_at(self, vector: int, group: Index) -> tuple[list[Index], int, Index]:
        """Where a group's words lie on the stack, their length, and where its step lies."""
        count, number = self.lanes * RUN // self.word.itemsize, group * self.vectors + vector
        words = [(number * self.words + each) * count for each in range(self.words)]
        return words, count, number * 2 * self.lanes

    def _expand(self, column: Index, start: Index, stop: Index) -> None:
        for group in self.kernel.each(start, stop):
            for vector in range(self.vectors):
                stored = self._stored(column, vector, group)
                words, _, numbers = self._expanded_at(vector, group - start)
                for number in self._order():
                    self.expanded.store(words[number], stored.word(number))
                self.numbers.store(numbers, stored.step())
                if self.weight.bits == 4:
                    self.numbers.store(numbers + self.lanes, stored.zero())

    def _order(self) -> list[int]:
        """A group's words, with those together that come from one line."""
        return sorted(range(self.words), key=lambda n: n // self.word.itemsize % self.weight.lines)

    def _tile(self, top: Index, column: Index, at: Index, start: Index, stop: Index) -> None:
        rows, lanes = [top + row for row in range(self.tile_rows)], self.lanes
        for group in self.kernel.each(start, stop):
            self._prefetch_next_block(top // self.tile_rows, column, group, stop - start)
            weights = [self._expanded(vector, group - start) for vector in range(self.vectors)]
            for row, dots in zip(rows, self._dots(rows, group, weights), strict=True):
                for vector, (dot, weight) in enumerate(zip(dots, weights, strict=True)):
                    old, new = (self._sums_at(row, group + n) + at + vector * lanes for n in (0, 1))
                    total = self._added(self.sums.load(old, lanes), row, group, dot, weight)
                    self.sums.store(new, total.pinned())

    def _sums_at(self, row: Index, groups: Index) -> Index:
        """Where a row's sums lie after so many groups.

        They alternate between two places, or LLVM would take the integers' registers for them.
        """
        return ((groups & 1) * self.block_rows + row) * BLOCK_COLUMNS

    def _prefetch_next_block(self, tile: Index, column: Index, group: Index, ahead: Index) -> None:
        """Each of a block's first tiles asks for one line of each group."""
        weight, panels = self.weight, self.width // PANEL
        is_last = group + ahead >= weight.group_count
        for panel in range(panels):
            own = column // PANEL + panel + (either(is_last, panels - 1, 0) if panels > 1 else 0)
            weight.integers.prefetch(weight.line_at(own, group + ahead, tile % weight.lines))
        weight.groups.prefetch(weight.steps_at(column // PANEL, group + ahead))

    def _stream(self, top: Index, count: Index, start: Index, stop: Index) -> None:
        kernel, each = self.kernel, PANEL // self.lanes
        length = _run_length(start, stop)
        zeros = [kernel.constant(0, FLOAT32, self.lanes)] * (STREAMS * each)
        for column in kernel.each(start, start + length, PANEL):
            columns = [least(column + n * length, stop - 1) for n in range(STREAMS)]
            for own in columns:
                self.weight.scale.prefetch(own)
            for row in kernel.each(0, count):
                with kernel.loop(0, self.weight.group_count, carry=zeros) as (group, sums):
                    for n, own in enumerate(columns):
                        weights = [self._stored(own, vector, group) for vector in range(each)]
                        (dots,) = self._dots([row], group, weights)
                        for i, pair in enumerate(zip(dots, weights, strict=True), n * each):
                            sums[i] = self._added(sums[i], row, group, *pair).pinned()
                for i, total in enumerate(sums):
                    self.sums.store(i * self.lanes, total)
                for first in kernel.each(column, stop, length):
                    at = (first - column) // length * PANEL
                    self._store(top + row, at, first, least(first + PANEL, stop))

    def _dots(
        self, rows: Sequence[Index], group: Index, weights: Sequence[_Group]
    ) -> list[list[Value]]:
        """One group's products, in integers, for each row and each vector of columns."""
        totals: list[list[Any]] = [[None] * len(weights) for _ in rows]
        for number in self._order():
            words = [each.word(number) for each in weights]
            for row, own in zip(rows, totals, strict=True):
                a = self.left.word(row, group, number, self.lanes)
                for n, word in enumerate(words):
                    own[n] = self.dot.multiply_add(word, a, own[n]).pinned()
        return [list(map(self.dot.sums, own)) for own in totals]

    def _added(self, old: Value, row: Index, group: Index, dot: Value, weight: _Group) -> Value:
        value = dot.cast(FLOAT32) * self.left.step(row, group)
        if self.weight.bits == 4:
            value = fma(weight.zero(), self.left.total(row, group), value)
        elif self.zero:
            value = value + self.left.total(row, group)
        return fma(value, weight.step(), old)

    def _store(self, row: Index, sums: Index, first: Index, last: Index) -> None:
        kernel, matrices = self.kernel, self.matrices
        *outer, _ = matrices.index(0, row, 0)
        for column, lanes in vectors(kernel, first, last, self.columns, PANEL):
            total = self.sums.load(sums + (column - first), lanes)
            total = total * self.weight.scale.load(column, lanes)
            Point(kernel, self.memories, [*outer, column], -1, lanes, total).run(matrices.epilogue)


def _run_length(start: Index, stop: Index) -> Index:
    """The columns in each of the runs that are streamed together."""
    return greatest(ceiling(stop - start, STREAMS * PANEL), 1) * PANEL


def _power_of_two(count: Any, most: int) -> Any:
    """The largest from 1 to `most` that is no more than `count`."""
    found: Any = 1
    for exponent in range(1, most.bit_length()):
        found = either(count >= 1 << exponent, 1 << exponent, found)
    return found
