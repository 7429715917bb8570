"""Copies a matmul's right operand into panels, which a tile then reads in order.

A matmul packs a block at a time, on its stack. A `Repack` kernel packs a whole weight beforehand.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.tiling import (
    MAX_TILE_ROWS,
    UNPACKED_ROWS,
    WIDEST_PANEL,
    vectors_across,
)
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.iteration import share, vectors
from firebrick.compile.codegen.matrices import Matrices, Operand, Walk
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import Reader
from firebrick.compile.codegen.values import Index, Value, greatest, least
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import FLOAT32, INT32, Buffer, Load
from firebrick.compile.ir.kernel import Kernel, Matmul, Repack
from firebrick.runtime.sizes import is_free, limits

Range = tuple[Index, Index]

MOST_LANES = 16  # on any target


def repacked(spec: Kernel) -> tuple[Kernel, Kernel] | None:
    """A kernel that packs the matmul's right operand, and the matmul on its panels.

    None where that would not pay: few rows read a weight about as fast where it is. An operand
    that is computed from weights has to be kept anyway, and so is packed for fewer.
    """
    main_op = spec.main_op
    assert isinstance(main_op, Matmul)
    matrices, source = Matrices.of(spec, main_op), main_op.right
    walks = (right := matrices.right).batch, right.k, right.side
    batch, extents, (columns,) = (walk.shape for walk in walks)
    over, down, across = (walk.address.strides for walk in walks)
    fewest, most = limits(matrices.shape[1])
    if (
        right.buffer is not source.buffer
        or main_op.left.buffer is source.buffer
        or source.buffer.dtype != FLOAT32
        or (matrices.is_bfloat16 and not _has_whole_chunks(matrices))
        or is_free(*batch, *extents, columns, *over, *down, *across, right.start)
        or not (columns and matrices.k_size)
        or most <= (UNPACKED_ROWS if source.buffer.place else MAX_TILE_ROWS)
        or (fewest <= UNPACKED_ROWS and matrices.k_size % MOST_LANES)
    ):
        return None
    room = math.prod((*batch, *extents)) * math.ceil(columns / WIDEST_PANEL) * WIDEST_PANEL
    panels = Buffer(INT32 if matrices.is_bfloat16 else FLOAT32, room)
    load = Load(source.buffer, Affine(right.start, (*over, *across, *down)))
    copying = Repack(extents, load, panels, right.rounding)
    packing = Kernel((*batch, columns), (), copying, spec.location)
    unread = replace(source, buffer=replace(source.buffer, place=None))
    whole = Load(panels, Affine(0, (0,) * len(source.address.strides)))
    return packing, replace(spec, main_op=replace(main_op, right=unread, panels=whole))


def _has_whole_chunks(matrices: Matrices) -> bool:
    """Whether both operands run along K in whole vectors of pairs, on any target."""
    runs = (each.k.shape[-1] for each in (matrices.left, matrices.right))
    return bool(matrices.in_bf16_pairs()) and not any(run % (2 * MOST_LANES) for run in runs)


def panel_start(columns: int, k_size: int, panel: int, matrix: Index, column: Index) -> Index:
    """Where the panel that begins at `column` lies in the result of `repack`."""
    return (matrix * (math.ceil(columns / panel) * panel) + column) * k_size


def repack(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: Repack, unit: VectorUnit
) -> None:
    """panels[matrix][panel][k][column] = source[matrix][k][panel's first column + column]"""
    source, whole, rank = main_op.source, spec.shape + main_op.extents, len(spec.shape)
    axes = range(rank - 1), [rank - 1], range(rank, len(whole))
    over, across, down = (Walk.over(whole, each, source) for each in axes)
    right = Operand(source.buffer, source.address.offset, over, across, down, main_op.rounding)
    if unit.dot and main_op.panels.dtype == INT32:
        right = right.in_pairs() or right
    columns, k_size, lanes = right.side.size, right.k.size, unit.lanes(source.dtype)
    panel = lanes * vectors_across(columns, source.dtype, unit)
    reader, count = Reader(memories[source.buffer], right, source.dtype), math.ceil(columns / panel)
    for number in share(kernel, right.batch.size * count, spec.elements):
        target = replace(memories[main_op.panels], start=number * (panel * k_size))
        first = number % count * panel
        packer = Packer(kernel, reader, target, panel, lanes, k_size)
        packer.pack(number // count, (first, least(first + panel, columns)), (0, k_size))


@dataclass(frozen=True)
class Packer:
    """Panels lie `block_k` rows apart in `packed`."""

    kernel: Builder
    right: Reader
    packed: MemRef
    panel: int
    lanes: int
    block_k: Index

    def pack(self, matrix: Index, columns: Range, k_range: Range) -> None:
        """packed[panel][k][column] = right[first k + k][panel's first column + column]"""
        kernel, packed, right = self.kernel, self.packed, self.right.operand
        panel, lanes = self.panel, self.lanes
        (stride,), (count,), k_size = right.side.address.strides, right.side.shape, right.k.size

        def place(k: Index, column: Index) -> Index:
            inside = column - columns[0]
            return inside // panel * (panel * self.block_k) + inside % panel + (k - start) * panel

        start, stop = k_range
        if padding := -count % panel:
            # Zero the padding, since stale bytes past the last column could be slow to multiply.
            is_padded: Any = kernel.size(columns[1]) >= kernel.size(count)
            if is_free(count):
                is_padded = (kernel.size(padding) > 0) & is_padded
            for _ in kernel.when(is_padded):
                last_panel = place(start, count + padding - panel)
                for at in kernel.each(0, (stop - start) * panel, lanes):
                    packed.store(last_panel + at, kernel.constant(0, packed.dtype, lanes))
        if not right.is_k_contiguous or stride == 1:
            # Whole panels have a loop of their own, whose addresses need no division.
            whole = count - count % panel if stride == 1 and not is_free(count) else 0
            first, last = columns
            for k in kernel.each(start, stop):
                for column in kernel.each(0, least(last, whole) - first, panel) if whole else ():
                    source = right.at(matrix, first + column, k)
                    target = column * self.block_k + (k - start) * panel
                    for at in range(0, panel, lanes):
                        self._store(target + at, self.right.load(source + at, lanes))
                rest = greatest(first, whole) if whole else first
                others = vectors(kernel, rest, last, count, lanes, masks=stride == 1)
                for column, width in others if whole != count else ():
                    row = self.right.load(right.at(matrix, column, k), width, stride)
                    self._store(place(k, column), row)
            return
        # Free columns end in a whole vector that repeats the last, which spares the code of a tail.
        whole = count * lanes if is_free(count) else count
        for column, width in vectors(kernel, *columns, whole, lanes):
            final = count - 1 - column
            steps = [least(i, final) if is_free(count) else i for i in range(width or 1)]
            for k, height in vectors(kernel, start, stop, k_size, lanes, masks=True):
                source, (step,) = right.at(matrix, column, k), right.k.address.strides
                runs = [self.right.load(source + i * stride, height, step) for i in steps]
                for i, row in enumerate(transpose(runs, lanes)):
                    self._store(place(k, column) + i * panel, row)

    def _store(self, at: Index, words: Value) -> None:
        is_alike = words.dtype == self.packed.dtype
        self.packed.store(at, words if is_alike else words.bitcast(self.packed.dtype))
