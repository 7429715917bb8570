"""Winograd's transforms. A thread takes one channel of one tile, all in registers."""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.cpu.planes import product
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.teams import Condition, all_of, either, split
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.kernel import FromPlanes, Kernel, Matrix, ToPlanes
from firebrick.runtime.sizes import bound

Tile = Sequence[Sequence[Value]]


def to_planes(kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: ToPlanes) -> None:
    def pixels(axis: int, tile: Index) -> list[tuple[Index, Condition]]:
        """The window's positions, and whether each is inside. One that is not becomes 0."""
        start, step, side = main_op.starts[axis], main_op.steps[axis], main_op.sides[axis]
        found: list[tuple[Index, Condition]] = []
        for first in (start + n for n in range(len(main_op.matrices[axis][0]))):
            (at,) = kernel.unify(tile * step + first)
            stays = bound((spec.shape[1 + axis] - 1) * step + first - side) < 0
            inside = all_of(bound(-first) <= 0 or at >= 0, stays or at < side)
            found.append((either(inside, at, 0), inside))
        return found

    for item in kernel.spread(spec.size):
        index = split(item, spec.shape)

        def read(row: Index, column: Index, inside: Condition) -> Value:
            value = Point(kernel, memories, [*index, row, column], -1, None).value(main_op.image)  # noqa: B023
            return either(inside, value, 0)

        rows, columns = pixels(0, index[1]), pixels(1, index[2])
        window = [[read(y, x, all_of(a, b)) for x, b in columns] for y, a in rows]
        for i, row in enumerate(_transformed(main_op.matrices, window)):
            for j, value in enumerate(row):
                Point(kernel, memories, [*index, i, j], -1, None).store(main_op.planes, value)


def from_planes(kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: FromPlanes) -> None:
    shape, (down, across) = (spec.shape[0], *main_op.tiles, spec.shape[-1]), main_op.matrices
    for item in kernel.spread(math.prod(shape)):
        image, y, x, channel = split(item, shape)
        planes = [
            [
                Point(kernel, memories, [image, 0, 0, channel, y, x, i, j], -1, None).value(
                    main_op.planes
                )
                for j in range(len(across[0]))
            ]
            for i in range(len(down[0]))
        ]
        for i, values in enumerate(_transformed(main_op.matrices, planes)):
            for j, value in enumerate(values):
                pixel = kernel.unify(y * len(down) + i, x * len(across) + j)
                sides = zip(pixel, (i, j), main_op.sides, main_op.matrices, strict=True)
                tests = (at < side for at, n, side, matrix in sides if n and side % len(matrix))
                for _ in kernel.when(all_of(*tests)):
                    index = [image, *pixel, channel]
                    Point(kernel, memories, index, -1, None, value).run(spec.epilogue)


def _transformed(matrices: Sequence[Matrix], tile: Tile) -> Tile:
    down, across = matrices
    columns = zip(*(product(across, row) for row in tile), strict=True)
    return list(zip(*(product(down, column) for column in columns), strict=True))
