"""Computes a cheap value again where it is read, if that moves fewer bytes than keeping it.

So the backward pass finds a ReLU's mask from the input of the BatchNorm before it, which it reads
in any case. The formula is the same, and so are the bits.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from firebrick.compile.codegen.evaluation import cost
from firebrick.compile.codegen.scalars import CHEAP
from firebrick.compile.ir.affine import Affine, Shape, reordered
from firebrick.compile.ir.expressions import (
    FLOATS_16_BIT,
    Apply,
    Buffer,
    Expression,
    Load,
    loads,
    reindex,
    rounded,
    walk,
)
from firebrick.compile.ir.kernel import MAX_FUSED_BUFFERS, Kernel, Reduction, Statement
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes.formulas import viewed
from firebrick.compile.passes.fusion import MAX_DISTANCE
from firebrick.runtime.sizes import bound

SMALLEST_BYTES = 128 << 10  # anything smaller is in cache, where a load costs less than arithmetic
MOST_COST = 24
_FUNCTIONS = CHEAP | {"div"}


def rematerialise(program: Program) -> Program:
    statements = statements_of(program.main)
    readers: dict[Buffer, set[int]] = defaultdict(set)
    writers: dict[Buffer, set[int]] = defaultdict(set)
    for at, statement in enumerate(statements):
        for users, buffers in (readers, statement.reads), (writers, statement.writes):
            for buffer in buffers:
                users[buffer].add(at)
    pinned, dropped = set(program.live_out), set()
    for at, statement in enumerate(statements):
        if not (formula := _formula(statement)):
            continue
        (buffer,) = statement.writes
        is_settled = all(time < at for each in statement.reads for time in writers[each])
        if buffer in pinned or writers[buffer] != {at} or not is_settled or not readers[buffer]:
            continue
        sources = {each for each in statement.reads if 4 * bound(each.size) > bound(buffer.size)}
        # These stay in memory for as long as the value is needed, with or without it.
        lasting = {each for each in sources if max(readers[each]) >= max(readers[buffer])}
        if _bytes(sources - lasting) > buffer.byte_size or (sources and not lasting):
            continue
        changed = {
            time: kernel
            for time in readers[buffer]
            if (kernel := _inlined(statements[time], buffer, formula))
        }
        costs = {time: _bytes(sources - statements[time].reads.keys()) for time in changed}
        # A source that does not last is its producer's result, and the value would take its place.
        keeping = buffer.byte_size if sources == lasting else _bytes(lasting)
        keeping += buffer.byte_size * len(changed)
        if changed.keys() == readers[buffer] and sum(costs.values()) <= keeping:
            dropped.add(at)
        elif sources == lasting and _bytes(sources) <= buffer.byte_size:
            # A reader nearby is better fused with the kernel that stores the value.
            changed = {time: each for time, each in changed.items() if time > at + MAX_DISTANCE}
        else:
            continue
        for time, kernel in changed.items():
            statements[time] = kernel
            for each in kernel.reads:
                readers[each].add(time)
    return replace(program, main=[each for at, each in enumerate(statements) if at not in dropped])


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.byte_size for buffer in buffers)


def _formula(statement: Statement) -> tuple[Expression, Shape] | None:
    """What a cheap elementwise kernel fills a large scratch buffer with, in the buffer's order."""
    if not isinstance(statement, Kernel) or statement.main_op or len(statement.epilogue) != 1:
        return None
    (store,) = statement.epilogue
    buffer, address = store.target.buffer, store.target.address.normalised(statement.shape)
    order = address.slowest_first()
    if buffer.place or buffer.byte_size < SMALLEST_BYTES or buffer.size != statement.size:
        return None
    if address != Affine.dense(statement.shape, order) or cost(store.value) > MOST_COST:
        return None
    if not {node.function for node in walk(store.value) if isinstance(node, Apply)} <= _FUNCTIONS:
        return None
    # A copy that transposes or gathers is there for the sake of its readers.
    accesses = loads(store.target, store.value)
    is_in_order = all(
        not each.indirect
        and (
            not all(each.address.strides[axis] for axis in order if statement.shape[axis] != 1)
            or each.address.normalised(statement.shape) == address
        )
        for each in accesses
    )
    (value,) = reindex([store.value], lambda each: each.select_axes(order))
    return (value, reordered(statement.shape, order)) if is_in_order else None


def _inlined(reader: Statement, buffer: Buffer, formula: tuple[Expression, Shape]) -> Kernel | None:
    """The reader with the formula in place of `buffer`, unless it would repeat the work."""
    if not isinstance(reader, Kernel) or not isinstance(reader.main_op, Reduction | None):
        return None
    if bound(reader.elements) > bound(buffer.size):
        return None

    @cache
    def value_at(address: Affine) -> Expression | None:
        return viewed(*formula, address, (reader.shape + reader.extents)[: len(address.strides)])

    def change(node: Expression) -> Expression:
        for half in FLOATS_16_BIT:
            if isinstance(node, Apply) and node.function == half.name:
                return rounded(node.operands[0], half)  # which may now save one inside
        is_wanted = isinstance(node, Load) and node.buffer is buffer and not node.indirect
        return (is_wanted and value_at(node.address)) or node  # type: ignore[union-attr]

    kernel = reader.rewritten(change)
    is_whole = buffer not in kernel.reads and len(kernel.buffers) <= MAX_FUSED_BUFFERS
    return kernel if is_whole else None
