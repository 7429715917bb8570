"""What a product asks the cache for while it multiplies a tile.

Requests are spread over the tile's depth, since a burst would stall on the few that a core can
have in flight. They may lie outside their arrays.
"""

import itertools
import math
from dataclasses import dataclass

from firebrick.compile.codegen.cpu.tiling import Tiling
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.evaluation import MemRefs, offset
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, select
from firebrick.compile.ir.expressions import loads
from firebrick.compile.ir.kernel import store_expressions

PREFETCH_FROM_BYTES = 96 << 10  # smaller operands are likely to be in cache


@dataclass(frozen=True)
class Stream:
    """Lines at `offsets` from an address, which moves by `step` with each stretch of depth."""

    memory: MemRef
    first: Index
    step: int
    offsets: list[int]
    stretches: Index | None = None  # how long it lasts, if not for the whole block

    def ask(self, stretch: Index) -> None:
        for _ in self.memory.kernel.when(self.stretches is None or stretch < self.stretches):
            at = self.first + stretch * self.step
            for distance in self.offsets:
                self.memory.prefetch(at + distance)


@dataclass(frozen=True)
class Prefetcher:
    memories: MemRefs
    matrices: Matrices
    tiling: Tiling

    def next_block(self, matrix: Index, column: Index, stop: Index, turn: Index) -> list[Stream]:
        """The share of a block's `turn`th tile in what is packed after it."""
        tiling, right, k_size = self.tiling, self.matrices.right, self.matrices.k_size
        down, across = right.k_size.stride, right.side.stride
        line = CACHE_LINE // right.buffer.dtype.itemsize
        is_small = (
            k_size * self.matrices.columns * right.buffer.dtype.itemsize < PREFETCH_FROM_BYTES
        )
        if (
            is_small
            or not tiling.packs_right
            or down is None
            or across is None
            or not (right.is_straight or across == 1)
        ):
            return []
        first = right.at(matrix, column + tiling.block_columns)
        if isinstance(stop, Value):
            first = select(stop < k_size, right.at(matrix, column, stop), first)

        # The lines under one stretch of the block, as runs of `length` that lie `gap` apart.
        gap, steps = right.pair_gap or down, tiling.stretch * (2 if right.pair_gap else 1)
        if right.is_straight:
            length, gap, runs, run_gap = math.ceil(steps / line), line, tiling.block_columns, across
        else:
            length, runs, run_gap = steps, math.ceil(tiling.block_columns / line), line

        def place(number: Index) -> Index:
            return number % length * gap + number // length * run_gap

        turns = tiling.block_tiles * tiling.block_columns // tiling.panel
        share = 1 << (math.ceil(length * runs / turns) - 1).bit_length()
        offsets = [int(place(number)) for number in range(share)]  # type: ignore[arg-type]
        stretches: Index = math.ceil(tiling.block_k / tiling.stretch)
        if isinstance(turn, Value):
            stretches = select(turn * share < length * runs, stretches, 0)
        memory = self.memories[right.buffer]
        step = tiling.stretch * down
        return [Stream(memory, first + place(turn * share), step, offsets, stretches)]

    def next_rows(self, matrix: Index, row: Index, start: Index) -> list[Stream]:
        left, rows = self.matrices.left, self.tiling.tile_rows
        if left.buffer.byte_size < PREFETCH_FROM_BYTES or not left.is_straight:
            return []
        first = left.at(matrix, row + rows, start)
        offsets = [number * left.side.address.strides[-1] for number in range(rows)]
        step = self.tiling.stretch * left.k_size.address.strides[0]
        return [Stream(self.memories[left.buffer], first, step, offsets)]

    def epilogue(self, matrix: Index, row: Index, column: Index, stop: Index) -> list[Stream]:
        """What they will read and write, if this block of depth is the last."""
        tiling, corner, streams = self.tiling, self.matrices.index(matrix, row, column), []
        rows = math.ceil(tiling.tile_rows / math.ceil(tiling.block_k / tiling.stretch))
        stretches: Index = math.ceil(tiling.tile_rows / rows)
        if isinstance(stop, Value):
            stretches = select(stop >= self.matrices.k_size, stretches, 0)
        for load in loads(*store_expressions(self.matrices.epilogue)):
            *_, down, across = load.address.strides
            is_large = load.buffer.byte_size >= PREFETCH_FROM_BYTES
            if is_large and load.indirect is None and down and across == 1:
                lines = range(0, tiling.panel, CACHE_LINE // load.buffer.dtype.itemsize)
                offsets = [r * down + at for r, at in itertools.product(range(rows), lines)]
                memory, first = self.memories[load.buffer], offset(load.address, corner)
                streams.append(Stream(memory, first, rows * down, offsets, stretches))
        return streams
