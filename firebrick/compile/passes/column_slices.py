"""Computes each slice of a matmul's columns apart, where other kernels read nothing but slices.

Those kernels can then be epilogues. The matmuls run side by side, so the chain loses a launch.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Buffer, Expression, Load, Position, loads
from firebrick.compile.ir.kernel import Kernel, Matmul, Statement
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes.dce import remove_dead_code
from firebrick.compile.passes.fusion import MAX_DISTANCE, fuse
from firebrick.runtime.sizes import is_free

MOST_SLICES = 3
LARGEST_BYTES = 1 << 20  # of the result; beside a larger matmul, a launch costs little
ALIGNED_COLUMNS = 8  # a slice that starts elsewhere could not be read in vectors

Slice = tuple[int, int]
"""The first column, and how many."""


def split_column_slices(program: Program) -> Program:
    statements, kept = statements_of(program.main), set(program.live_out)
    users: dict[Buffer, list[int]] = defaultdict(list)
    for at, statement in enumerate(statements):
        for buffer in statement.buffers:
            users[buffer].append(at)
    pieces: dict[int, list[Kernel]] = {}
    for at, kernel in enumerate(statements):
        if not isinstance(kernel, Kernel) or not (whole := _result(kernel)) or whole in kept:
            continue
        first, *later = users[whole]
        if first != at or not later or later[0] > at + MAX_DISTANCE:
            continue
        if slices := _slices(kernel, whole, [statements[time] for time in later]):
            parts = {each: Buffer(whole.dtype, kernel.shape[1] * each[1]) for each in slices}
            pieces[at] = [_narrowed(kernel, *pair) for pair in parts.items()]
            for time, each in zip(later, slices, strict=True):
                statements[time] = _reading(statements[time], whole, parts[each])
    main = [each for at, x in enumerate(statements) for each in pieces.get(at, [x])]
    return remove_dead_code(replace(program, main=fuse(main))) if pieces else program


def _result(kernel: Kernel) -> Buffer | None:
    """The one small matrix that a plain matmul fills, row by row."""
    if type(kernel.main_op) is not Matmul or len(kernel.epilogue) != 1:
        return None
    target = kernel.epilogue[0].target
    is_dense = target.address.normalised(kernel.shape) == Affine.dense(kernel.shape)
    is_matrix = kernel.shape[:-2] == (1,) and not is_free(kernel.shape[-1]) and not target.indirect
    is_own = not target.buffer.place and target.buffer.size == kernel.size
    is_small = target.buffer.byte_size <= LARGEST_BYTES
    return target.buffer if is_dense and is_matrix and is_own and is_small else None


def _slices(matmul: Kernel, whole: Buffer, readers: Sequence[Statement]) -> list[Slice] | None:
    """Each reader's one slice, if they are few and do not overlap."""
    (_, rows, columns), found = matmul.shape, []
    for reader in readers:
        if not isinstance(reader, Kernel) or reader.main_op or whole in reader.writes:
            return None
        *outer, width = reader.shape or (1,)
        expected = Affine.dense((*outer, columns)).strides
        own = [each for each in loads(*reader.expressions) if each.buffer is whole]
        start = own[0].address.offset
        if is_free(start, width) or reader.size != rows * width or start + width > columns:
            return None
        address = Affine(start, expected)
        if any(x.indirect or x.address.normalised(reader.shape) != address for x in own):
            return None
        found.append((start, width))
    distinct = sorted(set(found))
    are_apart = all(sum(a) <= b[0] for a, b in itertools.pairwise(distinct))
    are_aligned = all(start % ALIGNED_COLUMNS == 0 and 1 < n < columns for start, n in distinct)
    return found if are_apart and are_aligned and len(distinct) <= MOST_SLICES else None


def _narrowed(matmul: Kernel, columns: Slice, part: Buffer) -> Kernel:
    (start, width), whole = columns, matmul.epilogue[0].target.buffer
    shape = (*matmul.shape[:-1], width)

    def change(node: Expression) -> Expression:
        if isinstance(node, Load) and node.buffer is whole:
            return Load(part, Affine.dense(shape))
        if isinstance(node, Load | Position):
            return replace(node, address=node.address.sliced(len(shape) - 1, start))
        return node

    return replace(matmul.rewritten(change), shape=shape)


def _reading(reader: Statement, whole: Buffer, part: Buffer) -> Kernel:
    assert isinstance(reader, Kernel)
    load = Load(part, Affine.dense(reader.shape))
    return reader.rewritten(lambda x: load if isinstance(x, Load) and x.buffer is whole else x)
