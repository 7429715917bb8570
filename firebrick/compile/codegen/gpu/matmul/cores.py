"""Multiplies the slices in shared memory, on the CUDA cores or on the tensor cores.

Each warp has its own part of the tile. Where there are more warps than parts, they divide each
slice's steps of K too, and every such *way* makes a whole tile of sums.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from firebrick.compile.codegen.gpu.hardware import BANKS, VECTOR_BYTES
from firebrick.compile.codegen.gpu.matmul.results import SharedSums
from firebrick.compile.codegen.gpu.matmul.slices import Slices
from firebrick.compile.codegen.gpu.matmul.tiling import LANES, SUMS_PADDING, Tiling
from firebrick.compile.codegen.gpu.tensor_cores import COLUMNS, ROWS, load_matrices, mma, to_tf32
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.values import Index, Value, fma, vector_of
from firebrick.compile.ir.expressions import FLOAT32


class Cores(ABC):
    def __init__(self, kernel: Workgroup, tiling: Tiling, left: Slices, right: Slices) -> None:
        self._kernel, self._arithmetic, self._slices = kernel, tiling.arithmetic, (left, right)
        self._shape = height, width = tiling.warp_tile
        self._width = tiling.width
        warps = tiling.ways, tiling.height // height, tiling.width // width
        self._way, down, across = unravel(kernel.warp, warps)
        self._corner, self._steps = (down * height, across * width), tiling.slice_k // tiling.ways

    @property
    def sums_padding(self) -> int:
        return SUMS_PADDING

    @abstractmethod
    def multiply(self, stage: Index, sums: Sequence[Value]) -> Sequence[Value]:
        """Adds the products of one stage's slices to this thread's sums."""

    @abstractmethod
    def store(self, sums: Sequence[Value], tile: SharedSums) -> None: ...


class CudaCores(Cores):
    """A thread's cell has up to 8 by 8 sums. It reads vectors, whichever way each slice lies."""

    def multiply(self, stage: Index, sums: Sequence[Value]) -> Sequence[Value]:
        step, (height, width) = self._arithmetic.step, (len(self._own(axis)[1]) for axis in (0, 1))
        products = list(itertools.product(range(step), range(height), range(width)))
        if all(each.is_along_k for each in self._slices):
            # Column by column, so that only the rows' vectors have to stay in registers.
            products.sort(key=lambda each: each[2])
        with self._kernel.loop(0, self._steps, step, carry=sums) as (k, carried):
            left, right = (
                self._reader(axis, stage, self._way * self._steps + k) for axis in (0, 1)
            )
            for n, row, column in products:
                place = row * width + column
                carried[place] = fma(left(row, n), right(column, n), carried[place])
        return carried

    def store(self, sums: Sequence[Value], tile: SharedSums) -> None:
        (top, rows), (edge, columns), run = self._own(0), self._own(1), self._run(1)
        own = tile.view(self._way, top, edge)
        places = itertools.product(rows, columns[::run])
        for place, neighbours in zip(places, _in_runs(sums, run), strict=True):
            own.store(tile.place(*place), vector_of(neighbours))

    @property
    def sums_padding(self) -> int:
        """If it can, it makes each row of lanes start at the bank where the one before it ends."""
        paddings, words = (SUMS_PADDING, SUMS_PADDING // 2, 0), LANES[1] * self._run(1)
        return min(paddings, key=lambda x: (self._run(0) * (self._width + x) - words) % BANKS != 0)

    def _run(self, axis: int) -> int:
        """How many of a thread's rows or columns are neighbours."""
        if self._slices[axis].is_along_k:
            return 1  # neighbouring lanes then read neighbouring lines, in different banks
        return min(self._shape[axis] // LANES[axis], self._arithmetic.step)

    def _own(self, axis: int) -> tuple[Index, list[int]]:
        """This thread's first row or column, and how far each of its own lies from that."""
        # A warp reads vectors at twice the rate if each lane shares its own with a neighbour.
        half, column, odd = unravel(self._kernel.lane, (2, LANES[1], 2))
        run, lane = self._run(axis), column if axis else half * 2 + odd
        starts = range(0, self._shape[axis], run * LANES[axis])
        return self._corner[axis] + lane * run, [at + n for at in starts for n in range(run)]

    def _reader(self, axis: int, stage: Index, k: Index) -> Callable[[int, int], Value]:
        """Gives this thread's nth row or column at a step from `k`, loaded at its first use."""
        slices, run, (first, sides) = self._slices[axis], self._run(axis), self._own(axis)
        load = cache(slices.view(stage, first, k).load)

        def element(number: int, step: int) -> Value:
            if slices.is_along_k:
                return load(slices.place(sides[number], 0), self._arithmetic.step).lane(step)
            return load(slices.place(sides[number - number % run], step), run).lane(number % run)

        return element


class TensorCores(Cores):
    def multiply(self, stage: Index, sums: Sequence[Value]) -> Sequence[Value]:
        kernel, dtype = self._kernel, self._arithmetic.operands
        for k in range(0, self._steps, self._arithmetic.step):
            left, right = (list(self._fragments(axis, stage, k)) for axis in (0, 1))
            halves = [half for words in right for half in (words[:2], words[2:])]
            pairs = zip(itertools.product(left, halves), _in_runs(sums, 4), strict=True)
            sums = [x for (a, b), old in pairs for x in mma(kernel, dtype, a, b, old)]
        return sums

    def store(self, sums: Sequence[Value], tile: SharedSums) -> None:
        (top, edge), (height, width), lane = self._corner, self._shape, self._kernel.lane
        own = tile.view(self._way, top + lane // 4, edge + lane % 4 * 2)
        places = itertools.product(range(0, height, ROWS), range(0, width, COLUMNS), (0, ROWS // 2))
        for (row, column, lower), pair in zip(places, _in_runs(sums, 2), strict=True):
            own.store(tile.place(row + lower, column), vector_of(pair))

    def _fragments(self, axis: int, stage: Index, k: int) -> Iterator[list[Value]]:
        """Four words for each 16 rows or columns, in the order in which `mma` takes them."""
        kernel, slices, dtype = self._kernel, self._slices[axis], self._arithmetic.operands
        lane, half_k = kernel.lane, VECTOR_BYTES // dtype.itemsize
        first, start = self._corner[axis], self._way * self._steps

        def corner(matrix: Index) -> tuple[Index, Index]:
            side, step = (matrix // 2, matrix % 2) if axis else (matrix % 2, matrix // 2)
            return side * 8, step * half_k

        (side, step), line = corner(lane // 8), lane % 8
        is_by_words = dtype == FLOAT32 and not slices.is_along_k  # ldmatrix transposes only 16 bits
        if is_by_words:
            own = slices.view(stage, first + lane // 4, start + lane % 4)
        elif slices.is_along_k:
            own = slices.view(stage, first + side + line, start + step)
        else:
            own = slices.view(stage, first + side, start + step + line)
        for at in (slices.place(each, k) for each in range(0, self._shape[axis], ROWS)):
            if is_by_words:
                words = [own.load(at + slices.place(*corner(matrix))) for matrix in range(4)]
            else:
                words = load_matrices(kernel, own, at, 4, transposed=not slices.is_along_k)
            yield [to_tf32(kernel, x.bitcast(dtype)) for x in words] if dtype == FLOAT32 else words


def _in_runs(values: Sequence[Value], length: int) -> list[Sequence[Value]]:
    return [values[at : at + length] for at in range(0, len(values), length)]
