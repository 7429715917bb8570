"""The software prefetches that a matmul issues while it multiplies a tile.

They are spread over the tile's K, since a core can have only a few in flight and a burst would
stall. Their addresses may lie outside the arrays.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from firebrick.compile.codegen.cpu.tiling import Tiling
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.evaluation import MemRefs, offset
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, select
from firebrick.compile.ir.expressions import loads
from firebrick.compile.ir.kernel import store_expressions
from firebrick.runtime.sizes import (
    bound,
)

PREFETCH_FROM_BYTES = 96 << 10  # smaller operands are likely to be in cache


@dataclass(frozen=True)
class Stream:
    """Prefetches `offsets` from an address, in one round for each `prefetch_k` steps of K.

    The address starts at `first`, and moves by `step` with each round.
    """

    memory: MemRef
    first: Index
    step: int
    offsets: Sequence[Index]
    rounds: Index | None = None  # how many to issue, if not all of the block's

    def prefetch(self, number: Index) -> None:
        for _ in self.memory.kernel.when(self.rounds is None or number < self.rounds):
            at = self.first + number * self.step
            for distance in self.offsets:
                self.memory.prefetch(at + distance)


@dataclass(frozen=True)
class Prefetcher:
    memories: MemRefs
    matrices: Matrices
    tiling: Tiling

    def next_block(self, matrix: Index, column: Index, stop: Index, tile: Index) -> list[Stream]:
        """Prefetches the right operand's next block. Each `tile` of this block takes a part."""
        tiling, right, k_size = self.tiling, self.matrices.right, self.matrices.k_size
        down, across = right.k.stride, right.side.stride
        line = CACHE_LINE // right.buffer.dtype.itemsize
        is_small = (
            bound(k_size * self.matrices.columns) * right.buffer.dtype.itemsize
            < PREFETCH_FROM_BYTES
        )
        if (
            is_small
            or not tiling.packs_right
            or down is None
            or across is None
            or not (right.is_k_contiguous or across == 1)
        ):
            return []
        first = right.at(matrix, column + tiling.block_columns)
        if isinstance(stop, Value):
            first = select(stop < k_size, right.at(matrix, column, stop), first)

        # One round's cache lines form `runs`, each of `length` lines that lie `gap` apart.
        gap, steps = right.pair_gap or down, tiling.prefetch_k * (2 if right.pair_gap else 1)
        if right.is_k_contiguous:
            length, gap, runs, run_gap = math.ceil(steps / line), line, tiling.block_columns, across
        else:
            length, runs, run_gap = steps, math.ceil(tiling.block_columns / line), line

        def place(number: Index) -> Index:
            return number % length * gap + number // length * run_gap

        tiles = tiling.block_tiles * tiling.block_columns // tiling.panel
        per_tile = 1 << (math.ceil(length * runs / tiles) - 1).bit_length()
        offsets = list(map(place, range(per_tile)))
        rounds: Index = math.ceil(tiling.block_k / tiling.prefetch_k)
        if isinstance(tile, Value):
            rounds = select(tile * per_tile < length * runs, rounds, 0)
        memory = self.memories[right.buffer]
        step = tiling.prefetch_k * down
        return [Stream(memory, first + place(tile * per_tile), step, offsets, rounds)]

    def next_rows(self, matrix: Index, row: Index, start: Index) -> list[Stream]:
        """Prefetches the left operand's rows for the next tile."""
        left, rows = self.matrices.left, self.tiling.tile_rows
        if left.buffer.byte_size < PREFETCH_FROM_BYTES or not left.is_k_contiguous:
            return []
        first = left.at(matrix, row + rows, start)
        offsets = [number * left.side.address.strides[-1] for number in range(rows)]
        step = self.tiling.prefetch_k * left.k.address.strides[0]
        return [Stream(self.memories[left.buffer], first, step, offsets)]

    def epilogue(self, matrix: Index, row: Index, column: Index, stop: Index) -> list[Stream]:
        """Prefetches what the epilogue will read and write, if this block of K is the last."""
        tiling, corner, streams = self.tiling, self.matrices.index(matrix, row, column), []
        rows = math.ceil(tiling.tile_rows / math.ceil(tiling.block_k / tiling.prefetch_k))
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
                streams.append(Stream(memory, first, rows * down, offsets, rounds))
        return streams
