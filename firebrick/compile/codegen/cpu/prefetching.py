"""The software prefetches that a matmul issues while it multiplies a tile.

They are spread over the tile's K, since a core can have only a few in flight and a burst would
stall. Their addresses may lie outside the arrays.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from firebrick.compile.codegen.cpu.tiling import Blocks, Form, Tiling, ceiling
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.evaluation import MemRefs, offset
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import loads
from firebrick.compile.ir.kernel import store_expressions
from firebrick.runtime.sizes import bound

PREFETCH_FROM_BYTES = 96 << 10  # smaller operands are likely to be in cache


@dataclass(frozen=True)
class Stream:
    """Prefetches `offsets` from an address, in one round for each `prefetch_k` steps of K.

    The address starts at `first`, and moves by `step` with each round.
    """

    memory: MemRef
    first: Index
    step: Index
    offsets: Callable[[], Iterable[Index]]
    rounds: Index | None = None  # how many to issue, if not all of the block's

    def prefetch(self, number: Index) -> None:
        for _ in self.memory.kernel.when(self.rounds is None or number < self.rounds):
            at = self.first + number * self.step
            for distance in self.offsets():
                self.memory.prefetch(at + distance)


@dataclass(frozen=True)
class Prefetcher:
    memories: MemRefs
    matrices: Matrices
    tiling: Tiling
    blocks: Blocks

    def next_columns(
        self, matrix: Index, column: Index, stop: Index, tile: Index
    ) -> Callable[[Index], None]:
        """For dot products: takes a vector's number, and prefetches for the next block.

        The block's tiles take turns along K, so that memory is busy during all of them.
        """
        tiling, right, memory = self.tiling, self.matrices.right, self._right_memory
        (down,), (across,) = right.k.address.strides, right.side.address.strides
        if memory is None:
            return lambda _: None
        step = ceiling(tiling.lanes * down, self.blocks.tiles)
        first = self._following(matrix, column, stop)
        first = first + tile * (self.blocks.k * down) // self.blocks.tiles
        offsets = [number * across for number in range(tiling.vectors)]
        return Stream(memory, first, step, offsets.copy).prefetch

    @property
    def _right_memory(self) -> MemRef | None:
        """None if it is too small to be worth prefetching."""
        buffer, size = self.matrices.right.buffer, self.matrices.k_size * self.matrices.columns
        is_small = bound(size) * buffer.dtype.itemsize < PREFETCH_FROM_BYTES
        return None if is_small else self.memories[buffer]

    def _following(self, matrix: Index, column: Index, stop: Index) -> Index:
        """The address that has the place of `column` in the right operand's next block."""
        right = self.matrices.right
        first = right.at(matrix, column + self.blocks.panels * self.tiling.panel)
        if isinstance(stop, Value):
            first = select(stop < self.matrices.k_size, right.at(matrix, column, stop), first)
        return first

    def next_block(self, matrix: Index, column: Index, stop: Index, tile: Index) -> list[Stream]:
        """Prefetches the right operand's next block. Each `tile` of this block takes a part."""
        tiling, blocks, right = self.tiling, self.blocks, self.matrices.right
        down, across, memory = right.k.stride, right.side.stride, self._right_memory
        line, columns = CACHE_LINE // right.buffer.dtype.itemsize, blocks.panels * tiling.panel
        if (
            memory is None
            or tiling.form is not Form.PACKED
            or down is None
            or across is None
            or not (right.is_k_contiguous or across == 1)
        ):
            return []
        first, step = self._following(matrix, column, stop), tiling.prefetch_k * down

        # One round's cache lines form `runs`, each of `length` lines that lie `gap` apart.
        gap, steps = right.pair_gap or down, tiling.prefetch_k * (2 if right.pair_gap else 1)
        if right.is_k_contiguous:
            length, gap, runs, run_gap = math.ceil(steps / line), line, columns, across
        else:
            length, runs, run_gap = steps, ceiling(columns, line), line

        def place(number: Index) -> Index:
            return number % length * gap + number // length * run_gap

        lines = length * runs
        per_tile = ceiling(lines, blocks.tiles * blocks.panels)
        if isinstance(per_tile, Value):
            own = tile * per_tile, least((tile + 1) * per_tile, lines)
            return [Stream(memory, first, step, lambda: map(place, memory.kernel.each(*own)))]
        per_tile = 1 << (per_tile - 1).bit_length()
        offsets, rounds = list(map(place, range(per_tile))), ceiling(blocks.k, tiling.prefetch_k)
        if isinstance(tile, Value):
            rounds = select(tile * per_tile < lines, rounds, 0)
        return [Stream(memory, first + place(tile * per_tile), step, offsets.copy, rounds)]

    def next_rows(self, matrix: Index, row: Index, start: Index) -> list[Stream]:
        """Prefetches the left operand's rows for the next tile."""
        left, rows = self.matrices.left, self.tiling.tile_rows
        if left.buffer.byte_size < PREFETCH_FROM_BYTES or not left.is_k_contiguous:
            return []
        first = left.at(matrix, row + rows, start)
        offsets = [number * left.side.address.strides[-1] for number in range(rows)]
        step = self.tiling.prefetch_k * left.k.address.strides[0]
        return [Stream(self.memories[left.buffer], first, step, offsets.copy)]

    def epilogue(self, matrix: Index, row: Index, column: Index, stop: Index) -> list[Stream]:
        """Prefetches what the epilogue will read and write, if this block of K is the last."""
        tiling, corner, streams = self.tiling, self.matrices.index(matrix, row, column), []
        # A free K may end before a whole block's rounds have been issued.
        block_k = tiling.most_k // 2 if isinstance(self.blocks.k, Value) else self.blocks.k
        rows = math.ceil(tiling.tile_rows / math.ceil(block_k / tiling.prefetch_k))
        rounds: Index = math.ceil(tiling.tile_rows / rows)
        if isinstance(stop, Value):
            rounds = select(stop >= self.matrices.k_size, rounds, 0)
        for load in loads(*store_expressions(self.matrices.epilogue)):
            *_, down, across = load.address.strides
            is_large = load.buffer.byte_size >= PREFETCH_FROM_BYTES
            if is_large and load.indirect is None and down and across == 1:
                lines = range(0, tiling.panel, CACHE_LINE // load.buffer.dtype.itemsize)
                offsets = [r * down + at for r, at in itertools.product(range(rows), lines)]
                memory, first = self.memories[load.buffer], offset(load.address, corner)
                streams.append(Stream(memory, first, rows * down, offsets.copy, rounds))
        return streams
