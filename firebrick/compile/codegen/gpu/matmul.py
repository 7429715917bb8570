"""The matmul. A workgroup computes a tile, from slices of the operands in shared memory."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.matrices import Matrices, Operand
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import Reader
from firebrick.compile.codegen.quantized import QuantizedWeight
from firebrick.compile.codegen.values import Index, Value, fma, least, select
from firebrick.compile.ir.kernel import Kernel, Matmul, QuantizedMatmul
from firebrick.runtime.sizes import bound, bounds, ceil_div, limits, multiple_of

SIDE = math.isqrt(THREADS)
# The rows and columns of results that one thread computes. Larger cells reuse each load more, but
# make fewer workgroups.
CELLS = [(4, 4), (4, 2), (2, 4), (2, 2), (2, 1), (1, 2), (1, 1)]
WANTED_GROUPS = 128
# A call that has fewer of the bound's tiles takes the smallest cell, which loads 4 times as much.
FEWEST_GROUPS = WANTED_GROUPS // 4
SLICE_ELEMENTS = 4 * THREADS

Cell = tuple[int, int]
Element = Callable[[Index, Index, Index], Value]
"""Takes a matrix of the batch, a row or a column, and a step of K."""


class _Slice:
    """`slice_k` steps of K of one operand, for a tile's `length` rows or columns."""

    def __init__(
        self, shared: MemRef, operand: Operand, element: Element, length: int, slice_k: int
    ) -> None:
        self._shared, self._operand, self._element = shared, operand, element
        self._length, self._slice_k = length, slice_k
        self._stride = shared.size // slice_k

    def fill(self, thread: Value, matrix: Index, first: Index, start: Index) -> None:
        """Copies the slice into shared memory with coalesced reads, and zeros past K's end."""
        operand = self._operand
        sides, steps = math.prod(operand.side.shape), math.prod(operand.k.shape)
        has_part_tile = multiple_of(sides) % self._length
        has_part_slice = multiple_of(steps) % self._slice_k
        for place in (thread + at for at in range(0, self._length * self._slice_k, THREADS)):
            if operand.is_side_contiguous:
                k, side = unravel(place, (self._slice_k, self._length))
            else:
                side, k = unravel(place, (self._length, self._slice_k))
            own = least(first + side, sides - 1) if has_part_tile else first + side
            step = least(start + k, steps - 1) if has_part_slice else start + k
            value = self._element(matrix, own, step)
            if has_part_slice:
                value = select(start + k < steps, value, 0)  # type: ignore[arg-type]
            self._shared.store(k * self._stride + side, value)

    def read(self, k: Index, first: Index) -> list[Value]:
        places = range(0, self._length, SIDE)
        return [self._shared.load(k * self._stride + first + at) for at in places]


def matmul(launches: Launches, spec: Kernel, main_op: Matmul) -> None:
    kernel, memories = launches.begin()
    matrices = Matrices.of(spec, main_op)
    elements = [_plain(memories, each, matrices.dtype) for each in (matrices.left, matrices.right)]
    if isinstance(main_op, QuantizedMatmul):
        # Activations stay floats here, which is only closer to the exact result.
        weight, order = QuantizedWeight.of(memories, main_op), -1 if main_op.transposed else 1
        elements[1] = lambda _, column, k: weight.element(*(column, k)[::order])
    groups = math.prod(_tiles(matrices, cell := _cell(matrices)))
    if cell == CELLS[-1] or limits(groups)[0] >= FEWEST_GROUPS:
        return _multiply(kernel, memories, matrices, elements, cell)
    (count,) = kernel.unify(groups)
    for is_chosen, own in (count >= FEWEST_GROUPS, cell), (count < FEWEST_GROUPS, CELLS[-1]):
        for _ in kernel.when(is_chosen):
            _multiply(kernel, memories, matrices, elements, own)


def _plain(memories: MemRefs, operand: Operand, dtype: np.dtype) -> Element:
    reader = Reader(memories[operand.buffer], operand, dtype)
    return lambda *index: reader.load(operand.at(*index))


def _multiply(
    kernel: Workgroup, memories: MemRefs, matrices: Matrices, elements: list[Element], cell: Cell
) -> None:
    (_, rows, columns), (down, across), dtype = matrices.shape, cell, matrices.dtype
    height, width, count = down * SIDE, across * SIDE, down * across
    slice_k = min(
        SLICE_ELEMENTS // max(height, width), SIDE * ceil_div(bound(matrices.k_size), SIDE)
    )
    sides = zip((matrices.left, matrices.right), elements, (height, width), strict=True)
    # Each step of K is padded by one, to avoid bank conflicts.
    left, right = (
        _Slice(kernel.shared(dtype, slice_k * (length + 1)), operand, element, length, slice_k)
        for operand, element, length in sides
    )
    totals, zero = kernel.stack(dtype, count), kernel.constant(0, dtype)

    def multiply(thread: Value, own: MemRef) -> None:
        """Sums each slice apart before adding it to the totals, which limits rounding error."""
        row, column = unravel(thread, (SIDE, SIDE))
        with kernel.loop(0, slice_k, carry=[zero] * count) as (k, sums):
            pairs = itertools.product(left.read(k, row), right.read(k, column))
            sums.update(fma(a, b, old) for (a, b), old in zip(pairs, sums, strict=True))
        for place, value in enumerate(sums):
            own.store(place, own.load(place) + value)

    def finish(thread: Value, own: MemRef, matrix: Index, top: Index, edge: Index) -> None:
        # The loop reads a copy, since indexing `own` dynamically would force it out of registers.
        done, (y, x) = kernel.stack(dtype, count), unravel(thread, (SIDE, SIDE))
        for number in range(count):
            done.store(number, own.load(number))
        for place in kernel.each(0, count):
            i, j = unravel(place, (down, across))
            row, column = kernel.unify(top + y + i * SIDE, edge + x + j * SIDE)
            for _ in kernel.when((row < rows) & (column < columns)):
                index = matrices.index(matrix, row, column)
                Point(kernel, memories, index, -1, None, done.load(place)).run(matrices.epilogue)

    tiles = _tiles(matrices, cell)
    for tile in kernel.share(math.prod(tiles)):
        matrix, high, wide = unravel(tile, tiles)
        thread = kernel.thread
        for place in range(count):
            totals.store(place, zero)
        for start in kernel.each(0, matrices.k_size, slice_k):
            thread = kernel.thread
            left.fill(thread, matrix, high * height, start)
            right.fill(thread, matrix, wide * width, start)
            kernel.barrier()
            thread = kernel.thread
            multiply(thread, totals)
            kernel.barrier()
        thread = kernel.thread
        finish(thread, totals, matrix, high * height, wide * width)


def _tiles(matrices: Matrices, cell: Cell) -> tuple[int, ...]:
    batch, *sizes = matrices.shape
    return batch, *(ceil_div(size, n * SIDE) for size, n in zip(sizes, cell, strict=True))


def _cell(matrices: Matrices) -> Cell:
    """The largest of `CELLS` that keeps the GPU busy, with tiles that are over half full."""
    for cell in CELLS:
        pairs = zip(bounds(matrices.shape[1:]), cell, strict=True)
        groups = math.prod(bounds(_tiles(matrices, cell)))
        if groups >= WANTED_GROUPS and all(n == 1 or 2 * size > n * SIDE for size, n in pairs):
            return cell
    return CELLS[-1]
