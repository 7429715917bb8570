"""Adds a cache line to each row of a matmul's left operand, where the rows would share cache sets.

Widths such as 1024 and 3072 put a tile's rows in one set of L1, and a matmul then has to copy them.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from firebrick.compile.codegen.cpu.tiling import ALIASING_BYTES, CROWDED_BYTES, UNPACKED_ROWS
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads
from firebrick.compile.ir.kernel import Kernel, Matmul, Reduction, Statement, kernels
from firebrick.compile.ir.program import Program, statements_of
from firebrick.runtime.sizes import bound, is_free

SHORTEST_BYTES = 8 * CACHE_LINE  # of a row, so that it grows by an eighth at most


def pad_rows(program: Program) -> Program:
    """It comes after fusion, which takes buffers to be dense."""
    statements, users = statements_of(program.main), defaultdict(list)
    for statement in statements:
        for buffer in statement.buffers:
            users[buffer].append(statement)
    fixed = {*program.filled, *program.live_out}
    products = {b for x in kernels(statements) if isinstance(x.main_op, Matmul) for b in x.writes}
    pitches = {
        buffer: pitch
        for buffer, pitch in filter(None, (_aliasing(each, products) for each in statements))
        if not (buffer.place or buffer in fixed or buffer.size % pitch)
        and all(_stays_in_rows(each, buffer, pitch) for each in users[buffer])
    }
    padded = {b: Buffer(b.dtype, _spread(b.size, b, pitch)) for b, pitch in pitches.items()}

    def moved(node: Expression) -> Expression:
        if not isinstance(node, Load) or (pitch := pitches.get(node.buffer)) is None:
            return node
        distances = node.address.offset, *node.address.strides
        offset, *strides = (_spread(each, node.buffer, pitch) for each in distances)
        return Load(padded[node.buffer], Affine(offset, tuple(strides)))

    main = [
        each.rewritten(moved)
        if isinstance(each, Kernel) and pitches.keys() & each.buffers
        else each
        for each in statements
    ]
    return replace(program, main=main)


def _aliasing(statement: Statement, products: Collection[Buffer]) -> tuple[Buffer, int] | None:
    """A matmul's left operand and the distance between its rows, if they share cache sets."""
    if not isinstance(statement, Kernel) or not isinstance(statement.main_op, Matmul):
        return None
    left = Matrices.of(statement, statement.main_op).left
    rows = left.k if left.is_side_contiguous else left.side
    pitch = rows.address.strides[-1]
    if is_free(pitch) or bound(rows.size) <= UNPACKED_ROWS:
        return None
    # The gain is smaller then, and an elementwise kernel could no longer overwrite its input.
    is_transposed = left.is_side_contiguous and left.buffer in products
    size = pitch * left.buffer.dtype.itemsize
    is_crowded = not size % (CROWDED_BYTES if is_transposed else ALIASING_BYTES)
    return (left.buffer, pitch) if is_crowded and size >= SHORTEST_BYTES else None


def _stays_in_rows(statement: Statement, buffer: Buffer, pitch: int) -> bool:
    """Whether each axis of each access either steps by whole rows, or stays within one."""
    if not isinstance(statement, Kernel):
        return False
    whole: Shape = statement.shape + statement.extents

    def stays(load: Load) -> bool:
        offset, strides = load.address.offset, load.address.strides
        within = Affine(offset % pitch, tuple(n if n % pitch else 0 for n in strides))
        first, last = within.reach(whole[: len(strides)])
        distances = first, last, *within.strides
        is_fixed = not (load.indirect or is_free(*distances))
        return is_fixed and all(0 <= each < pitch for each in distances)

    own = (load for load in loads(*statement.expressions) if load.buffer is buffer)
    return isinstance(statement.main_op, Matmul | Reduction | None) and all(map(stays, own))


def _spread(distance: int, buffer: Buffer, pitch: int) -> int:
    return distance + distance // pitch * (CACHE_LINE // buffer.dtype.itemsize)
