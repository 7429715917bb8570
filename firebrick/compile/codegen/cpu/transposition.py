"""Elementwise kernels whose loads and stores have different fastest axes, in square tiles."""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost, offset
from firebrick.compile.codegen.iteration import Axes, groups_for, shared_indices, vectors
from firebrick.compile.codegen.values import Value, least
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Buffer, Expression, Load, addresses, loads, rewrite
from firebrick.compile.ir.kernel import Kernel, Store, reindex_stores, store_expressions
from firebrick.runtime.sizes import (
    bound,
    ceil_div,
    is_free,
)

SHORTEST_SIDE = 8
FEWEST_ELEMENTS = 1 << 12  # fewer stay in L1, and would not repay the longer code


def transpose(rows: Sequence[Value], side: int) -> list[Value]:
    """Transposes at most `side` vectors of at most `side` lanes. Missing rows count as zeros.

    It swaps ever larger blocks between pairs of rows. Each shuffle is about one instruction.
    """
    count, zero = rows[0].lanes or 1, rows[0].kernel.constant(0, rows[0].dtype, side)
    if count < side:
        picks = [min(lane, count - 1) for lane in range(side)]
        rows = [row.broadcast(count).shuffle(row.broadcast(count), picks) for row in rows]
    square, block = [*rows, *[zero] * (side - len(rows))], 1
    while block < side:
        low = [i if not i & block else side + i - block for i in range(side)]
        high = [i + block if not i & block else side + i for i in range(side)]
        for top in (i for i in range(side) if not i & block):
            a, b = square[top], square[top + block]
            square[top], square[top + block] = a.shuffle(b, low), a.shuffle(b, high)
        block *= 2
    return square[:count]


def crossing(spec: Kernel) -> Axes | None:
    """The loop order for a kernel that transposes, or None if it does not or is too small.

    The last two axes are the fastest of some load, and the fastest of the stores.
    """
    target = spec.epilogue[0].target
    if bound(spec.size) < FEWEST_ELEMENTS:
        return None
    touched = addresses(*store_expressions(spec.epilogue))
    axes = Axes.merged(spec.shape, target.address.slowest_first(), touched)
    *others, (width, across) = zip(axes.shape, axes.sources, strict=True)
    if bound(width) < SHORTEST_SIDE or target.address.select_axes([across]).strides != (1,):
        return None
    for height, down in others:
        if bound(height) >= SHORTEST_SIDE and _transposed_loads(spec.epilogue, down, across):
            others.remove((height, down))
            return Axes(*zip(*others, (height, down), (width, across), strict=True))
    return None


def _transposed_loads(stores: Sequence[Store], down: int | None, across: int | None) -> list[Load]:
    def is_transposed(load: Load) -> bool:
        steps = load.address.select_axes([down, across]).strides
        return (
            steps[0] == 1
            and bound(abs(steps[1])) > 1
            and load.dtype.kind == "f"
            and not load.indirect
        )

    return list(filter(is_transposed, loads(*(store.value for store in stores))))


def transposing(
    kernel: Builder, memories: MemRefs, spec: Kernel, axes: Axes, unit: VectorUnit
) -> None:
    """Transposes each tile of the crossing loads onto the stack, where the epilogue reads it."""
    *outer, height, width = axes.shape
    # The index gains a first axis that holds the tile's corner. Stack addresses subtract it.
    stores = reindex_stores(spec.epilogue, lambda a: a.select_axes([None, *axes.sources]))
    transposed = _transposed_loads(stores, -2, -1)
    side = min(unit.lanes(load.dtype) for load in transposed)
    within = Affine(0, (-1, *[0] * len(outer), side, 1))
    squares: dict[Expression, Load] = {
        x: Load(Buffer(x.dtype, side**2), within) for x in transposed
    }
    stack = {x.buffer: kernel.stack(x.dtype, side**2) for x in squares.values()}
    values = rewrite((store.value for store in stores), lambda node: squares.get(node, node))
    stores = tuple(map(Store, (store.target for store in stores), values))
    strips, work = (*outer, ceil_div(height, side)), spec.size * (2 + cost(*values))
    # Strips that are too few for the workgroups are cut into pieces.
    pieces = 1 if is_free(width) else math.ceil(groups_for(work) / bound(math.prod(strips))) or 1
    piece = side * math.ceil(width / side / pieces) if pieces > 1 else width
    pieces = math.ceil(width / piece) if pieces > 1 else 1
    for *index, strip, number in shared_indices(kernel, (*strips, pieces), work):
        first, start = strip * side, number * piece if pieces > 1 else 0
        for top, rows in vectors(kernel, first, least(first + side, height), height, side):
            for left, lanes in vectors(kernel, start, least(start + piece, width), width, side):
                for load in transposed:
                    corner = offset(load.address, [0, *index, top, left])
                    starts = (corner + i * load.address.strides[-1] for i in range(lanes or 1))
                    columns = [memories[load.buffer].load(start, rows) for start in starts]
                    for i, values_of_row in enumerate(transpose(columns, side)):
                        stack[squares[load].buffer].store(i * side, values_of_row)
                for row in kernel.each(top, top + (rows or 1)):
                    at = [top * side + left, *index, row, left]
                    Point(kernel, {**memories, **stack}, at, -1, lanes).run(stores)
