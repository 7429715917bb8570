"""Copies a block of a matmul's right operand into panels, which a tile then reads in order."""

from dataclasses import dataclass
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.tiling import Tiling
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.iteration import vectors
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import Reader
from firebrick.compile.codegen.values import Index, greatest, least
from firebrick.runtime.sizes import is_free

Range = tuple[Index, Index]


@dataclass(frozen=True)
class Packer:
    """Panels lie `block_k` rows apart in `packed`."""

    kernel: Builder
    right: Reader
    packed: MemRef
    tiling: Tiling
    block_k: Index

    def pack(self, matrix: Index, columns: Range, k_range: Range) -> None:
        """packed[panel][k][column] = right[first k + k][panel's first column + column]"""
        kernel, packed, right = self.kernel, self.packed, self.right.operand
        panel, lanes = self.tiling.panel, self.tiling.lanes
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
                        packed.store(target + at, self.right.load(source + at, lanes))
                rest = greatest(first, whole) if whole else first
                others = vectors(kernel, rest, last, count, lanes, masks=stride == 1)
                for column, width in others if whole != count else ():
                    row = self.right.load(right.at(matrix, column, k), width, stride)
                    packed.store(place(k, column), row)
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
                    packed.store(place(k, column) + i * panel, row)
