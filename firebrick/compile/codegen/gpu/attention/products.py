"""The two products of tiles that attention needs, by FMA or on the tensor cores.

Each warp owns some of a tile's rows, so only shuffles are needed to reduce along a row.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from firebrick.compile.codegen.gpu.attention.tiling import STEP, WEIGHT_PADDING, Tiling
from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.teams import lanes_of
from firebrick.compile.codegen.gpu.tensor_cores import COLUMNS, ROWS, load_matrices, mma, to_tf32
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, fma, vector_of
from firebrick.compile.ir.expressions import FLOAT32, INT32

Fragment = list[list[Value]]
"""A thread's part of a tile, by rows."""

LOOP_PRODUCTS = 128  # a loop's body is unrolled up to this many, so that its loads overlap


@dataclass(frozen=True)
class Tile:
    """A matrix in shared memory."""

    memory: MemRef
    rows: int
    width: int
    stride: int

    def at(self, row: Index, column: Index = 0) -> MemRef:
        start = self.memory.start + row * self.stride + column
        return aligned(replace(self.memory, start=start))


@dataclass(frozen=True)
class Places:
    """A fragment's columns are `first` plus each of `offsets`, in runs of `run` neighbours."""

    first: Value
    offsets: list[int]
    run: int


class Products(ABC):
    rows: list[Value]  # of the tile, for each row of a fragment
    _peer: Value  # this lane's number among those that have the same rows
    _peer_bits: tuple[int, ...]  # the bits in which those lanes differ

    def __init__(self, kernel: Workgroup, tiling: Tiling) -> None:
        self.kernel, self.tiling = kernel, tiling
        kernel.resident = 1  # left to itself, ptxas spills to make room for more workgroups
        self._top = kernel.warp * tiling.warp_rows

    @property
    @abstractmethod
    def score_places(self) -> Places: ...

    @abstractmethod
    def sum_places(self, width: int) -> Places: ...

    @abstractmethod
    def dots(self, own: Tile, passing: Tile, scores: Fragment) -> Fragment:
        """scores + own @ passing.T"""

    @abstractmethod
    def weighted(self, weights: Fragment, passing: Tile, sums: Fragment) -> Fragment:
        """sums + weights @ passing, where the weights lie as scores do."""

    def zeros(self, places: Places) -> Fragment:
        zero = self.kernel.constant(0, self.tiling.dtype)
        return [[zero] * len(places.offsets) for _ in self.rows]

    def along_row(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Combines the values of the lanes that share a row, and gives each of them the result."""
        for bit in self._peer_bits:
            value = combine(value, self.kernel.shuffle(value, "bfly", bit))
        return value

    def _places(self, width: int, run: int) -> Places:
        starts = range(0, width, run << len(self._peer_bits))
        return Places(self._peer * run, [at + n for at in starts for n in range(run)], run)


def products_for(kernel: Workgroup, tiling: Tiling) -> Products:
    return (_TensorCores if tiling.mma else _Fma)(kernel, tiling)


class _Fma(Products):
    """A warp's lanes are 4 down by 8 across, in Z order.

    Lanes that are 1 or 2 apart then read the same 16 bytes, which shared memory serves at once.
    """

    _peer_bits = 1, 4, 8

    def __init__(self, kernel: Workgroup, tiling: Tiling) -> None:
        super().__init__(kernel, tiling)
        lane, stride = kernel.lane, tiling.columns + WEIGHT_PADDING
        self._peer, first = lane & 1 | lane >> 1 & 6, self._top + (lane >> 1 & 1 | lane >> 3 & 2)
        self.rows = [first + n for n in range(0, tiling.warp_rows, 4)]
        self._lanes = VECTOR_BYTES // tiling.dtype.itemsize
        memory = kernel.shared(tiling.dtype, tiling.rows * stride)
        self._weights = Tile(memory, tiling.rows, tiling.columns, stride)

    @property
    def score_places(self) -> Places:
        return self._places(self.tiling.columns, 1)

    def sum_places(self, width: int) -> Places:
        return self._places(width, 2 if width % (8 * self._lanes) else self._lanes)

    def dots(self, own: Tile, passing: Tile, scores: Fragment) -> Fragment:
        def right(step: Index) -> Fragment:
            first, rows = passing.at(self._peer, step), self.score_places.offsets
            columns = [self._read(first, row * passing.stride, self._lanes) for row in rows]
            return list(map(list, zip(*columns, strict=True)))

        return self._multiply(own, right, scores)

    def weighted(self, weights: Fragment, passing: Tile, sums: Fragment) -> Fragment:
        """A lane needs whole rows of the weights, so they pass through shared memory."""
        places = self.sum_places(passing.width)

        def right(step: Index) -> Fragment:
            first, starts = passing.at(step, places.first), places.offsets[:: places.run]
            return [
                flat([self._read(first, n * passing.stride + at, places.run) for at in starts])
                for n in range(self._lanes)
            ]

        self.kernel.warp_barrier()
        for row, values in zip(self.rows, weights, strict=True):
            for at, value in zip(self.score_places.offsets, values, strict=True):
                self._weights.at(row, self._peer).store(at, value)
        self.kernel.warp_barrier()
        return self._multiply(self._weights, right, sums)

    def _multiply(self, left: Tile, right: Callable[[Index], Fragment], sums: Fragment) -> Fragment:
        """`right` reads a vector's worth of steps, from the one that it is given."""
        lanes, span = self._lanes, STEP
        while span > lanes and span * len(flat(sums)) > LOOP_PRODUCTS:
            span //= 2
        with self.kernel.loop(0, left.width, span, carry=flat(sums)) as (first, carried):
            sums = in_rows(carried, len(self.rows))
            for step in (first + n for n in range(0, span, lanes)):
                lefts = [self._read(left.at(row, step), 0, lanes) for row in self.rows]
                for n, rights in enumerate(right(step)):
                    sums = [
                        [fma(a[n], b, total) for b, total in zip(rights, row, strict=True)]
                        for a, row in zip(lefts, sums, strict=True)
                    ]
            carried.update(flat(sums))
        return in_rows(carried, len(self.rows))

    def _read(self, memory: MemRef, at: int, lanes: int) -> list[Value]:
        return lanes_of(memory.load(at, lanes).cast(self.tiling.dtype))


class _TensorCores(Products):
    """Scores lie in the layout of mma's sums, two of which make a left operand."""

    _peer_bits = 1, 2

    def __init__(self, kernel: Workgroup, tiling: Tiling) -> None:
        super().__init__(kernel, tiling)
        assert tiling.mma
        self._dtype, self._peer = tiling.mma, kernel.lane % 4
        self.rows = [self._top + kernel.lane // 4 + n for n in range(0, tiling.warp_rows, 8)]

    @property
    def score_places(self) -> Places:
        return self._places(self.tiling.columns, 2)

    def sum_places(self, width: int) -> Places:
        return self._places(width, 2)

    def dots(self, own: Tile, passing: Tile, scores: Fragment) -> Fragment:
        lane, piece = self.kernel.lane, VECTOR_BYTES // self._dtype.itemsize
        lefts = own.at(self._top + lane % 16, lane // 16 * piece)
        rights = passing.at(lane % 8 + lane // 16 * 8, lane // 8 % 2 * piece)
        for step in range(0, own.width, 2 * piece):
            starts = range(step, passing.rows * passing.stride, 2 * COLUMNS * passing.stride)
            tops = range(0, self.tiling.warp_rows, ROWS)
            left = [self._words(lefts, top * own.stride + step) for top in tops]
            scores = self._multiply(left, flat([self._words(rights, at) for at in starts]), scores)
        return scores

    def weighted(self, weights: Fragment, passing: Tile, sums: Fragment) -> Fragment:
        kernel, lane, stride = self.kernel, self.kernel.lane, passing.stride
        blocks = _in_twos(weights)
        if self._dtype == FLOAT32:
            # A lane has columns 2t and 2t + 1. They serve as steps t and t + 4, on both sides.
            first, word = passing.at(self._peer * 2, lane // 4), partial(to_tf32, kernel)
            for step in range(0, passing.rows, 8):
                left = [[word(x[step // 4 + n]) for n in (0, 1) for x in two] for two in blocks]
                places = itertools.product(range(0, passing.width, COLUMNS), (step, step + 1))
                right = [word(first.load(row * stride + column)) for column, row in places]
                sums = self._multiply(left, right, sums)
            return sums

        def pair(row: Sequence[Value], at: int) -> Value:
            return vector_of(row[at : at + 2]).narrowed(self._dtype).reinterpreted(INT32).lane(0)

        first = passing.at(lane % 16, lane // 16 * COLUMNS)
        for step in range(0, passing.rows, 16):
            left = [[pair(x, step // 4 + n) for n in (0, 2) for x in two] for two in blocks]
            starts = range(step * stride, step * stride + passing.width, 2 * COLUMNS)
            right = flat([load_matrices(kernel, first, at, 4, transposed=True) for at in starts])
            sums = self._multiply(left, right, sums)
        return sums

    def _words(self, memory: MemRef, at: int) -> list[Value]:
        words = load_matrices(self.kernel, memory, at, 4)
        is_tf32 = self._dtype == FLOAT32
        return [to_tf32(self.kernel, x.bitcast(FLOAT32)) for x in words] if is_tf32 else words

    def _multiply(self, left: Fragment, right: Sequence[Value], sums: Fragment) -> Fragment:
        """One step. `left` has four words for each block of rows, and `right` two for columns."""
        new: Fragment = []
        for words, rows in zip(left, _in_twos(sums), strict=True):
            columns = zip(*map(_in_twos, (right, *rows)), strict=True)
            blocks = [mma(self.kernel, self._dtype, words, b, [*x, *y]) for b, x, y in columns]
            new += flat([x[:2] for x in blocks]), flat([x[2:] for x in blocks])
        return new


def _in_twos(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[at : at + 2] for at in range(0, len(items), 2)]


def flat(fragment: Fragment) -> list[Value]:
    return [value for row in fragment for value in row]


def in_rows(values: Sequence[Value], rows: int) -> Fragment:
    length = len(values) // rows
    return [list(values[at : at + length]) for at in range(0, len(values), length)]
