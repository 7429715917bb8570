"""The software prefetches that a matmul issues while it multiplies a tile.

They are spread over the tile's K, since a core can have only a few in flight and a burst would
stall. Their addresses may lie outside the arrays.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from firebrick.compile.codegen.cpu.tiling import Blocks, Form, Tiling, ceiling, either
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.evaluation import MemRefs, offset
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import Buffer, loads
from firebrick.compile.ir.kernel import store_expressions
from firebrick.runtime.sizes import always, bound, bounds

PREFETCH_FROM_BYTES = 96 << 10  # smaller operands are likely to be in cache
# An epilogue's operands, such as a saved activation, were last used longer ago.
EPILOGUE_FROM_BYTES = 32 << 10
ALL_ROUNDS = 1 << 30


@dataclass(frozen=True)
class Stream:
    """Prefetches `offsets` from an address, in one round for each `prefetch_k` steps of K.

    The address starts at `first`, and moves by `step` with each round.
    """

    memory: MemRef
    first: Index
    step: Index
    offsets: Callable[[], Iterable[Index]]
    rounds: Index = ALL_ROUNDS  # how many to issue

    def prefetch(self, number: Index) -> None:
        for _ in self.memory.kernel.when(self.rounds == ALL_ROUNDS or number < self.rounds):
            at = self.first + number * self.step
            for distance in self.offsets():
                self.memory.prefetch(at + distance)


Span = tuple[MemRef, int]
"""The start of a memory, and a number of elements from there."""


class Prefetcher:
    """Makes a matmul's streams. Whatever needs a division is computed here, outside the loops."""

    def __init__(
        self, memories: MemRefs, matrices: Matrices, tiling: Tiling, blocks: Blocks
    ) -> None:
        self.memories, self.matrices, self.tiling, self.blocks = memories, matrices, tiling, blocks
        right, columns = matrices.right, blocks.panels * tiling.panel
        down, across = right.k.address.strides[-1], right.side.address.strides[-1]
        self._right_bytes = matrices.k_size * matrices.columns * right.buffer.dtype.itemsize
        if tiling.form is Form.DOTS:
            # The block's tiles take turns along K, so that memory is busy during all of them.
            self._step = ceiling(tiling.lanes * down, blocks.tiles)
            return
        # One round's cache lines form runs, each of `_length` lines that lie `_gap` apart.
        line = CACHE_LINE // right.buffer.dtype.itemsize
        steps, self._step = (
            tiling.prefetch_k * (2 if right.pair_gap else 1),
            tiling.prefetch_k * down,
        )
        if right.is_k_contiguous:
            self._length, self._gap, self._run_gap = math.ceil(steps / line), line, across
        else:
            self._length, self._gap, self._run_gap = steps, right.pair_gap or down, line
        self._lines = self._length * (columns if right.is_k_contiguous else ceiling(columns, line))
        self._per_tile = ceiling(self._lines, blocks.tiles * blocks.panels)

    def next_columns(self, matrix: Index, column: Index, stop: Index, tile: Index) -> list[Stream]:
        """For dot products: prefetches the next block's columns, in a round for each vector."""
        tiling, right = self.tiling, self.matrices.right
        if bound(self._right_bytes) < PREFETCH_FROM_BYTES:
            return []
        turn = self.blocks.k // tiling.lanes * self._step
        first = self._following(matrix, column, stop) + tile * turn
        offsets = [number * right.side.address.strides[0] for number in range(tiling.vectors)]
        return [Stream(self.memories[right.buffer], first, self._step, offsets.copy)]

    def next_block(self, matrix: Index, column: Index, stop: Index, tile: Index) -> list[Stream]:
        """Prefetches the right operand's next block. Each `tile` of this block takes a part."""
        right, per_tile = self.matrices.right, self._per_tile
        if (
            bound(self._right_bytes) < PREFETCH_FROM_BYTES
            or self.tiling.form is not Form.PACKED
            or self.matrices.quantized
            or right.k.stride is None
            or not (right.is_k_contiguous or right.side.stride == 1)
        ):
            return []
        memory, first = self.memories[right.buffer], self._following(matrix, column, stop)
        rounds = self._if_large(memory, self._right_bytes, ALL_ROUNDS)

        def place(number: Index) -> Index:
            return number % self._length * self._gap + number // self._length * self._run_gap

        if isinstance(per_tile, Value):
            own = tile * per_tile, least((tile + 1) * per_tile, self._lines)
            rounds = either(own[0] < own[1], rounds, 0)
            each = memory.kernel.each
            return [Stream(memory, first, self._step, lambda: map(place, each(*own)), rounds)]
        per_tile = 1 << (per_tile - 1).bit_length()
        offsets = list(map(place, range(per_tile)))
        rounds = either(tile * per_tile < self._lines, rounds, 0)
        return [Stream(memory, first + place(tile * per_tile), self._step, offsets.copy, rounds)]

    def next_panel(
        self, panels: MemRef, first: Index, stop: Index, tile: Index, steps: int
    ) -> list[Stream]:
        """Prefetches a repacked panel's successor, in a round for each `steps` of K.

        `first` is where the panel starts. Each `tile` of this block takes a part.
        """
        tiling, k_size, tiles = self.tiling, self.matrices.k_size, self.blocks.tiles
        ahead = self.blocks.panels * tiling.panel * k_size
        if isinstance(stop, Value):
            ahead = select(stop < k_size, stop * tiling.panel, ahead)
        line = CACHE_LINE // panels.dtype.itemsize
        lines = math.ceil(steps * tiling.panel / line)
        if steps == 1:
            gap = ceiling(min(line, tiling.panel), tiles)
            first += ahead + tile * (self.blocks.k * lines * gap)
            return [Stream(panels, first, lines * gap, [n * gap for n in range(lines)].copy)]
        count = ceiling(lines, tiles)
        first += ahead + tile * (ceiling(self.blocks.k, steps) * count * line)
        rounds = either(tile * count < lines, ALL_ROUNDS, 0)
        offsets = range(0, count * line, line) if isinstance(count, int) else None
        each = partial(panels.kernel.each, 0, count * line, line)
        return [Stream(panels, first, count * line, lambda: offsets or each(), rounds)]

    def next_rows(self, matrix: Index, row: Index, start: Index) -> list[Stream]:
        """Prefetches the left operand's rows for the next tile."""
        left, rows = self.matrices.left, self.tiling.tile_rows
        if left.buffer.byte_size < PREFETCH_FROM_BYTES or not left.is_k_contiguous:
            return []
        memory, first = self.memories[left.buffer], left.at(matrix, row + rows, start)
        offsets = [number * left.side.address.strides[-1] for number in range(rows)]
        step = self.tiling.prefetch_k * left.k.address.strides[0]
        rounds = self._if_large(memory, _bytes(left.buffer), ALL_ROUNDS)
        return [Stream(memory, first, step, offsets.copy, rounds)]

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
            is_large = load.buffer.byte_size >= EPILOGUE_FROM_BYTES
            if is_large and load.indirect is None and down and across == 1:
                lines = range(0, tiling.panel, CACHE_LINE // load.buffer.dtype.itemsize)
                offsets = [r * down + at for r, at in itertools.product(range(rows), lines)]
                memory, first = self.memories[load.buffer], offset(load.address, corner)
                issued = self._if_large(memory, _bytes(load.buffer), rounds, EPILOGUE_FROM_BYTES)
                streams.append(Stream(memory, first, rows * down, offsets.copy, issued))
        return streams

    def spans(self, spans: Sequence[Span], row: Index, panel: Index) -> list[Stream]:
        """Prefetches what other stages will need, at an even pace over the matmul's tiles."""
        tiling, streams = self.tiling, []
        _, rows, columns = bounds(self.matrices.shape)
        panels = math.ceil(columns / tiling.panel)
        rounds = math.ceil(bound(self.matrices.k_size) / tiling.prefetch_k)
        for memory, length in spans:
            per_row = math.ceil(bound(length) / rows)
            per_tile = math.ceil(per_row * tiling.tile_rows / panels)
            step = math.ceil(per_tile / rounds)
            lines = [*range(0, step, CACHE_LINE // memory.dtype.itemsize)]
            streams.append(Stream(memory, row * per_row + panel * per_tile, step, lines.copy))
        return streams

    @staticmethod
    def _if_large(
        memory: MemRef, size: int, rounds: Index, fewest: int = PREFETCH_FROM_BYTES
    ) -> Index:
        """No rounds in a call in which an operand has too few bytes."""
        if always(size, operator.ge, fewest):
            return rounds
        return either(memory.kernel.size(size) >= fewest, rounds, 0)

    def _following(self, matrix: Index, column: Index, stop: Index) -> Index:
        """The address that has the place of `column` in the right operand's next block."""
        right = self.matrices.right
        first = right.at(matrix, column + self.blocks.panels * self.tiling.panel)
        if isinstance(stop, Value):
            first = select(stop < self.matrices.k_size, right.at(matrix, column, stop), first)
        return first


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize
