"""Takes a vocabulary's logits a piece of rows at a time, from their matmul to its gradients.

The loss and its backward pass run in one loop, so nothing is computed twice. That is possible
whenever a row's gradient depends on no other row's logits, whatever the loss is made of.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import (
    INT64,
    Buffer,
    Constant,
    Expression,
    Load,
    NotLinearError,
    Position,
    Result,
    apply,
)
from firebrick.compile.ir.kernel import Kernel, Loop, Matmul, Reduction, Statement, Store, kernels
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes.row_groups import Member, by_rows, crossed_buffers, gather, remainder
from firebrick.runtime.sizes import bound, bounds, ceil_div, is_free, maximum, minimum

PIECE_BYTES = 2 << 20
FEWEST_PIECES = 3
# Each piece reads the whole weight and its gradient, which this many rows repay. A narrow model
# takes fewer, or its pieces would outweigh its weights.
PIECE_ROWS = range(16, 257)
# A GPU's piece is not for a cache, and each of its kernels has to fill the whole chip.
GPU_BYTES_FACTOR, GPU_ROWS_FACTOR = 64, 4
WIDENING = 4  # a matmul that widens its rows by more is taken for a vocabulary's


def chunk_losses(program: Program) -> Program:
    """It has to come before fusion, as it takes a matmul or a sum to have one store."""
    statements, kept = statements_of(program.main), set(program.live_out)
    for statement in list(statements):
        if (
            isinstance(statement, Kernel)
            and (pieces := _pieces(statement, program.on_gpu))
            and statement in statements
        ):
            statements = _chunked(statements, statement, pieces, kept) or statements
    return replace(program, main=statements)


def _pieces(kernel: Kernel, on_gpu: bool) -> int:
    """How many pieces to take the kernel's result in, or 0 if it does not look like logits."""
    if not isinstance(main_op := kernel.main_op, Matmul) or kernel.shape[:-2] != (1,):
        return 0
    rows, columns, k_size = bounds([*kernel.shape[1:], math.prod(main_op.extents)])
    # A quantized weight has fewer bytes to read again, and no gradient.
    repaying = k_size // WIDENING // (2 if main_op.right.buffer.dtype.itemsize == 1 else 1)
    more_bytes, more_rows = (GPU_BYTES_FACTOR, GPU_ROWS_FACTOR) if on_gpu else (1, 1)
    piece = max(
        more_bytes * PIECE_BYTES // (columns * main_op.left.dtype.itemsize),
        more_rows * min(max(repaying, PIECE_ROWS[0]), PIECE_ROWS[-1]),
    )
    is_worthwhile = columns > WIDENING * k_size and rows >= FEWEST_PIECES * piece
    return math.ceil(rows / piece) if is_worthwhile else 0


def _chunked(
    statements: list[Statement], head: Kernel, pieces: int, kept: Collection[Buffer]
) -> list[Statement] | None:
    wide = _wide_buffers(statements, head)
    if any(buffer.place or buffer in kept for buffer in wide):
        return None
    users = [
        statement
        for statement in statements
        if not wide.isdisjoint(statement.reads | statement.writes)
    ]
    start, stop = statements.index(users[0]), statements.index(users[-1]) + 1
    # Logits that are sliced along the tokens, to shift them, still divide by sequence.
    leading = (n for user in kernels(users) for n in user.shape[:1])
    for rows in dict.fromkeys(n for n in (head.shape[1], *leading) if bound(n) >= FEWEST_PIECES):
        group = gather(statements[start:stop], wide, partial(_member, rows=rows, wide=wide))
        if {each.statement for each in group.members} >= set(users):
            earlier, later = statements[:start] + group.before, group.after + statements[stop:]
            known = {buffer for kernel in kernels(earlier) for buffer in kernel.buffers}
            wanted = {*kept, *(buffer for kernel in kernels(later) for buffer in kernel.buffers)}
            height = _height(rows, head.shape[1], pieces)
            return [*earlier, *_loops(group.members, rows, height, known, wanted), *later]
    return None


def _height(rows: int, tokens: int, pieces: int) -> int:
    """How many of the `rows` go in a piece. A row is one of the `tokens`, or a sequence of them."""
    if is_free(rows, tokens):
        return maximum(ceil_div(bound(tokens), pieces) // (tokens // rows), 1)
    most = math.ceil(rows / pieces)
    return next((n for n in range(most, most // 2, -1) if not rows % n), most)


def _wide_buffers(statements: Sequence[Statement], head: Kernel) -> set[Buffer]:
    """The logits, and whatever of about their size is made from them or is combined with them."""
    written = {buffer for statement in statements for buffer in statement.writes}
    plain = [k for k in kernels(statements) if not isinstance(k.main_op, Matmul)]
    wide, count, size = set(head.writes), 0, bound(head.size)
    while count != (count := len(wide)):
        for kernel in (kernel for kernel in plain if not wide.isdisjoint(kernel.buffers)):
            wide.update(b for b in kernel.buffers if b in written and 2 * bound(b.size) >= size)
    return wide


def _member(statement: Statement, rows: int, wide: set[Buffer]) -> Member | None:
    if not isinstance(statement, Kernel):
        return None
    found = by_rows(statement, (rows,))
    # A matmul's columns have to remain its last axis.
    if found and isinstance(statement.main_op, Matmul):
        found = found if statement.shape[:-2] == (1,) and not statement.shape[1] % rows else None
    if not found or not wide.isdisjoint(found.crossed):
        found = None if wide.isdisjoint(statement.reads) else _summing(statement, rows)
    return found if found and wide.isdisjoint(found.crossed) else None


def _summing(statement: Kernel, rows: int) -> Member | None:
    """A sum over all rows, such as a weight's gradient, that adds to what its target holds."""
    main_op = statement.main_op
    if not (
        type(main_op) is Matmul or (isinstance(main_op, Reduction) and main_op.function == "add")
    ):
        return None
    (store,), rest = statement.epilogue, remainder(main_op.extents, rows)
    if rest is None or not isinstance(store.value, Result):
        return None
    old, new = statement.shape + main_op.extents, (*statement.shape, rows, *rest)
    try:
        stage = statement.reindexed(
            lambda a: a.reshaped(old, new) if len(a.strides) == len(old) else a
        )
    except NotLinearError:
        return None
    total = Store(store.target, apply("add", store.target, store.value))
    main_op = replace(stage.main_op, extents=(rows, *rest))  # type: ignore
    stage = replace(statement, epilogue=(total,), main_op=main_op)
    return _Sum(statement, stage, crossed_buffers(stage, [len(statement.shape)]))


class _Sum(Member):
    """A member that sums over the rows, which are the first of its extents."""


def _loops(
    members: Sequence[Member], rows: int, height: int, known: set[Buffer], wanted: set[Buffer]
) -> Iterator[Statement]:
    """The loop over pieces, and one for the remainder.

    Earlier statements use the `known` buffers and later ones the `wanted`, so those stay whole.
    """
    written = dict.fromkeys(buffer for each in members for buffer in each.stage.writes)
    whole = known | wanted | {buffer for each in members for buffer in each.crossed}
    private = [buffer for buffer in written if buffer not in whole and not buffer.place]
    first = Load(Buffer(INT64, 1), Affine(0, ()))
    yield Kernel((), (Store(first, Constant(0, INT64)),))
    for buffer in (each for each in written if each not in private and each not in known):
        target = Load(buffer, Affine.dense((buffer.size,)))
        yield Kernel((buffer.size,), (Store(target, Constant(0, target.dtype)),))
    for count, size in ((rows // height, height), (minimum(rest := rows % height, 1), rest)):
        if count:
            smaller = {each: Buffer(each.dtype, each.size // rows * size) for each in private}
            body = [k for each in members for k in _piece(each, size, first.buffer, smaller)]
            yield Loop(count, (*body, Kernel((), (Store(first, apply("add", first, size)),))))


def _piece(
    member: Member, rows: int, first: Buffer, smaller: dict[Buffer, Buffer]
) -> Iterator[Kernel]:
    """The member's kernels for `rows` rows, starting at the row whose number `first` holds."""
    sums = isinstance(member, _Sum)
    axis = len(member.stage.shape) if sums else 0

    def moved(node: Expression) -> Expression:
        if isinstance(node, Load) and node.buffer in smaller:
            return replace(node, buffer=smaller[node.buffer])
        if not isinstance(node, Load | Position) or not any(node.address.strides[axis:][:1]):
            return node
        strides = node.address.strides
        start = apply("mul", Load(first, Affine(0, (0,) * len(strides))), strides[axis])
        if isinstance(node, Position):
            return apply("add", node, start)
        return replace(
            node, indirect=apply("add", node.indirect, start) if node.indirect else start
        )

    stage = member.stage.rewritten(moved)
    main_op: Any = stage.main_op
    if sums:
        main_op = replace(main_op, extents=(rows, *main_op.extents[1:]))
    shape = stage.shape if sums else (rows, *stage.shape[1:])
    if isinstance(main_op, Matmul):
        # A matmul's operands cannot be indirect, so the piece's rows are copied first.
        for side in (side for side in ("left", "right") if getattr(main_op, side).indirect):
            yield (copy := _fetched(getattr(main_op, side), shape + main_op.extents))
            fetched: dict[str, Any] = {side: copy.epilogue[0].target}
            main_op = replace(main_op, **fetched)
    yield replace(stage, shape=shape, main_op=main_op)


def _fetched(load: Load, shape: tuple[int, ...]) -> Kernel:
    own = load.address.distinct(shape)
    address = Affine.dense(own, load.address.slowest_first())
    return Kernel(own, (Store(Load(Buffer(load.buffer.dtype, math.prod(own)), address), load),))
