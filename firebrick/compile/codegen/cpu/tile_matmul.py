"""Matmuls and convolutions of bfloat16, in a CPU's tile registers.

A workgroup takes a block of rows and columns. It packs the right operand on its stack as whole
tiles, and then one strip of the left after another. K is cut into *chunks* of one tile's depth,
padded with zeros. The sums take the chunks in order, so the blocks have no effect on their bits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from firebrick.compile.codegen.amx import Tile, TileUnit
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.packing import panel_start
from firebrick.compile.codegen.cpu.tiling import vectors_across
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.iteration import share, unravel, vectors
from firebrick.compile.codegen.matrices import Matrices, Operand
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import Reader, as_pairs, interleaved
from firebrick.compile.codegen.values import Index, Masked, Value, least, select
from firebrick.compile.ir.expressions import FLOAT32, INT32, Load
from firebrick.compile.ir.kernel import Kernel, Matmul
from firebrick.runtime.sizes import bound, bounds, ceil_div, is_free, limits, maximum

FEWEST_MULTIPLIES = 1 << 16  # fewer do not repay configuring the registers
# Blocks as (rows, columns, chunks), which fill the stack. If K is one block, only one strip of sums
# is kept. Otherwise all of the block's are.
ONE_PASS_BLOCKS = (512, 256, 24), (512, 192, 32)
BLOCK = 256, 256, 12
# Smaller blocks pack each element more often, so they are halved only while threads lack work.
WANTED_BLOCKS, SHORTEST_SIDE = 16, 96


def suits_tiles(spec: Kernel, main_op: Matmul, unit: VectorUnit) -> Matrices | None:
    """The matmul, if it fills enough of a tile and its operands can be read as vectors."""
    if not unit.tiles:
        return None
    matrices, side = Matrices.of(spec, main_op), unit.tiles.side
    _, rows, columns = bounds(matrices.shape)
    is_large = (
        min(rows, columns, bound(_run(matrices))) >= side
        and rows * columns * bound(matrices.k_size) >= FEWEST_MULTIPLIES
    )

    def has_vectors(operand: Operand) -> bool:
        *outer, length = operand.side.shape
        is_even = not outer or (not is_free(length) and length % side == 0)
        return _runs_along_k(operand) or (operand.side.address.strides[-1] == 1 and is_even)

    operands = matrices.left, matrices.right
    return (
        matrices if matrices.is_bfloat16 and is_large and all(map(has_vectors, operands)) else None
    )


def _runs_along_k(operand: Operand) -> bool:
    return operand.k.address.strides[-1] == 1


def _run(matrices: Matrices) -> int:
    """The length of the pieces of K that no chunk may cross, since it is loaded as one vector."""
    walks = [each.k for each in (matrices.left, matrices.right) if _runs_along_k(each)]
    return min((walk.shape[-1] for walk in walks), key=bound, default=matrices.k_size)


def _chunks(matrices: Matrices, depth: int) -> int:
    run = _run(matrices)
    walks = matrices.left.k, matrices.right.k
    runs = next((math.prod(walk.shape[:-1]) for walk in walks if walk.shape[-1] == run), 1)
    return runs * ceil_div(run, depth)


def _block(matrices: Matrices, chunks: int, strip: int) -> tuple[int, int, int]:
    """A block's rows, columns and chunks. Each divides its axis about evenly."""
    *sides, most = next((each for each in ONE_PASS_BLOCKS if bound(chunks) <= each[2]), BLOCK)
    batch, *sizes = matrices.shape

    def even(size: int, most: int, step: int) -> int:
        return step * ceil_div(size, step * ceil_div(size, most))

    def count() -> int:
        """In the smallest call."""
        counts = (
            limits(batch)[0],
            *(ceil_div(limits(n)[0], m) for n, m in zip(sizes, sides, strict=True)),
        )
        return math.prod(counts)

    sides = [even(bound(size), side, strip) for size, side in zip(sizes, sides, strict=True)]
    while count() < WANTED_BLOCKS and max(sides) >= 2 * SHORTEST_SIDE:
        sides[sides.index(max(sides))] = strip * ceil_div(max(sides), 2 * strip)
    return sides[0], sides[1], even(bound(chunks), most, 1)


def tile_matmul(
    kernel: Builder, memories: MemRefs, matrices: Matrices, panels: Load | None, unit: VectorUnit
) -> None:
    tiles = unit.tiles
    assert tiles
    side, strip, (batch, rows, columns) = tiles.side, tiles.side * tiles.block, matrices.shape
    chunks = _chunks(matrices, 2 * side)
    height, width, depth = _block(matrices, chunks, strip)
    splits_k = bound(chunks) > depth
    sums = kernel.stack(FLOAT32, (height if splits_k else strip) * width)

    def on_stack(operand: Operand, length: int, *, is_left: bool) -> _Packed:
        reader, stack = Reader(memories[operand.buffer], operand, FLOAT32), length * depth * side
        return _Packed(reader, _run(matrices), tiles, kernel.stack(INT32, stack), depth, is_left)

    left = on_stack(matrices.left, strip, is_left=True)
    right = (
        _Repacked(memories[panels.buffer], matrices, unit)
        if panels
        else on_stack(matrices.right, width, is_left=False)
    )

    def multiply(corner: Index, column: Index, steps: Index, adds: Value | bool) -> None:
        places = range(0, strip, side)
        block = [[Tile(sums, corner + (i * width + j), width) for j in places] for i in places]
        tiles.multiply(
            lambda down, step: left.tile(down * side, step),
            lambda across, step: right.tile(column + across * side, step),
            steps,
            block,
            adds,
        )

    def finish(matrix: Index, row: Index, first: Index, last: Index, at: Index) -> None:
        *outer, _ = matrices.index(matrix, row, 0)
        for column, lanes in vectors(kernel, first, last, columns, strip, masks=True):
            total = sums.load(at + (column - first), lanes)
            Point(kernel, memories, [*outer, column], -1, lanes, total).run(matrices.epilogue)

    counts = batch, ceil_div(rows, height), ceil_div(columns, width)
    work = batch * rows * columns * (matrices.k_size // side + 4)
    for number in share(kernel, math.prod(counts), work):
        matrix, row_block, column_block = unravel(number, counts)
        top, first = row_block * height, column_block * width
        bottom, last = least(top + height, rows), least(first + width, columns)
        with tiles.configured(kernel):
            for start in kernel.each(0, maximum(chunks, 1), depth) if splits_k else [0]:
                steps = least(chunks - start, depth)
                right.pack(matrix, first, last - first, start, steps)
                for row in kernel.each(top, bottom, strip):
                    left.pack(matrix, row, strip, start, steps)
                    at = (row - top) * width if splits_k else 0
                    for column in kernel.each(0, last - first, strip):
                        multiply(at + column, column, steps, start > 0)
                    for _ in kernel.when(not splits_k or start + depth >= kernel.size(chunks)):
                        for n in kernel.each(0, least(bottom - row, strip)):
                            finish(matrix, row + n, first, last, at + n * width)


class _Repacked:
    """A right operand that `repack` has left in panels, whose rows of pairs are those of tiles."""

    def __init__(self, memory: MemRef, matrices: Matrices, unit: VectorUnit) -> None:
        self._memory, self._side = memory, unit.lanes(FLOAT32)
        self._panel = self._side * vectors_across(matrices.columns, FLOAT32, unit)
        self._sizes = matrices.columns, matrices.k_size // 2, self._panel

    def pack(self, matrix: Index, first: Index, length: Index, start: Index, steps: Index) -> None:
        self._block = matrix, first, start

    def tile(self, place: Index, step: Index) -> Tile:
        (matrix, first, start), panel = self._block, self._panel
        inside = (first + place) % panel
        at = panel_start(*self._sizes, matrix, first + place - inside) + inside
        return Tile(self._memory, at + (start + step) * (self._side * panel), panel)


@dataclass(frozen=True)
class _Packed:
    """Part of one operand on the stack: `depth` tiles along K for each tile of its side.

    A left tile has a row for each index of the side, and a right one for each pair along K.
    """

    reader: Reader
    run: int
    unit: TileUnit
    memory: MemRef
    depth: int
    is_left: bool

    def tile(self, place: Index, step: Index) -> Tile:
        side = self.unit.side
        return Tile(self.memory, place * (self.depth * side) + step * (side * side), side)

    def pack(self, matrix: Index, first: Index, length: Index, start: Index, steps: Index) -> None:
        """Takes `length` of the side from `first` on, in whole strips, and chunks from `start` on.

        The inner loop follows the operand's memory.
        """
        kernel, side, strip = self.memory.kernel, self.unit.side, self.unit.side * self.unit.block
        is_along = _runs_along_k(self.reader.operand)
        places = (0, (length + (strip - 1)) // strip * strip, side)
        for outer in kernel.each(*(places if is_along else (0, steps))):
            for inner in kernel.each(*((0, steps) if is_along else places)):
                place, step = (outer, inner) if is_along else (inner, outer)
                read = self._along if is_along else self._across
                words = list(read(matrix, first + place, *self._chunk(start + step)))
                tile = self.tile(place, step)
                for n, row in enumerate(
                    words if is_along == self.is_left else transpose(words, side)
                ):
                    self.memory.store(tile.start + n * side, row)

    def _chunk(self, number: Index) -> tuple[Index, Value | None]:
        """The chunk's first k, and its length unless all chunks are whole."""
        depth = 2 * self.unit.side
        if not is_free(self.run) and self.run % depth == 0:
            return number * depth, None
        is_one_run = self.run == self.reader.operand.k.size
        each = maximum(ceil_div(self.run, depth), 1)
        run, chunk = (0, number) if is_one_run else unravel(number, (0, each))
        (length,) = self.memory.kernel.unify(least(self.run - chunk * depth, depth))
        return run * self.run + chunk * depth, length

    def _along(self, matrix: Index, first: Index, k: Index, left: Value | None) -> Iterator[Value]:
        """Words along K, for each index of the side. Past its end, the last one is repeated."""
        operand, side = self.reader.operand, self.unit.side
        lanes = 2 * side if left is None else Masked(2 * side, left)
        for n in range(side):
            index = least(first + n, operand.side.size - 1) if self._is_ragged else first + n
            yield as_pairs(self.reader.raw(operand.at(matrix, index, k), lanes))

    def _across(self, matrix: Index, first: Index, k: Index, left: Value | None) -> Iterator[Value]:
        """Words along the side, for each pair along K. Past the end of either they are zeros."""
        operand, side, kernel = self.reader.operand, self.unit.side, self.memory.kernel
        (inside,) = kernel.unify(least(operand.side.size - first, side))
        start = operand.at(matrix, first)

        def row(n: int) -> Value:
            active = inside if left is None else select(left > n, inside, 0)
            lanes = Masked(side, active) if self._is_ragged or left is not None else side
            return self.reader.raw(start + operand.k.at(k + n), lanes)

        return (interleaved(row(n), row(n + 1)) for n in range(0, 2 * side, 2))

    @property
    def _is_ragged(self) -> bool:
        size = self.reader.operand.side.size
        return is_free(size) or size % (self.unit.side * self.unit.block) > 0
