"""Takes a tile's sums to memory, through the epilogue.

They pass through shared memory, so that stores are coalesced vectors and the epilogue is a loop.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.gpu.matmul.indices import cast, coordinates
from firebrick.compile.codegen.gpu.matmul.tiling import Tiling
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.vectors import VectorPoint, lanes_along
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.expressions import INT64
from firebrick.runtime.sizes import multiple_of

Writer = Callable[[Index, Index, Index, Value], None]
"""Takes a matrix of the batch, a row, a column, and the sums from that column on."""


class SharedSums:
    """A tile of sums for each way."""

    def __init__(self, kernel: Workgroup, tiling: Tiling, padding: int) -> None:
        self._kernel, self._tiling, self._pitch = kernel, tiling, tiling.width + padding
        size = tiling.ways * tiling.height * self._pitch
        self._shared = aligned(kernel.shared(tiling.arithmetic.sums, size))

    def place(self, row: Index, column: Index) -> Index:
        return row * self._pitch + column

    def view(self, way: Index, row: Index, column: Index) -> MemRef:
        return replace(self._shared, start=self.place(way * self._tiling.height + row, column))

    def vectors(
        self, matrices: Matrices, top: Value, edge: Value, lanes: int
    ) -> Iterator[tuple[Index, Index, Value]]:
        """Loops over this thread's rows of the result, with their column and the ways' total."""
        kernel, tiling, (_, rows, columns) = self._kernel, self._tiling, matrices.shape
        lanes = min(lanes, max(tiling.height * tiling.width // kernel.threads, 1))
        in_row = tiling.width // lanes
        own = kernel.thread % in_row * lanes
        column, first = edge + own.cast(edge.dtype), (kernel.thread // in_row).cast(top.dtype)
        height = least(rows - top, tiling.height)
        for _ in kernel.when(not multiple_of(columns) % tiling.width or column < columns):
            for row in kernel.each(first, height, kernel.threads // in_row):
                sums = self.view(0, cast(row, INT64), own)
                places = (self.place(way * tiling.height, 0) for way in range(tiling.ways))
                ways = (sums.load(at, lanes if lanes > 1 else None) for at in places)
                yield top + row, column, reduce(add, ways)


def column_lanes(matrices: Matrices) -> int:
    """The widest vector that a row of sums divides into."""
    return math.gcd(VECTOR_BYTES // matrices.dtype.itemsize, multiple_of(matrices.columns))


def epilogue_lanes(matrices: Matrices) -> int:
    """Where vectors would not be aligned, scalars at least stay coalesced."""
    target, shape = matrices.epilogue[0].target, (*matrices.batch, *matrices.rows, matrices.columns)
    return lanes_along([target], shape, len(shape) - 1, column_lanes(matrices))


def epilogue(kernel: Workgroup, memories: MemRefs, matrices: Matrices) -> Writer:
    def write(matrix: Index, row: Index, column: Index, sums: Value) -> None:
        index = *coordinates(matrix, matrices.batch), *coordinates(row, matrices.rows), column
        wide = [cast(each, INT64) for each in index]
        VectorPoint(kernel, memories, wide, -1, sums.lanes or 1, sums).run(matrices.epilogue)

    return write
