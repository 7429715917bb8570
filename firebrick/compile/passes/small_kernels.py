"""Spares the dispatches and barriers of kernels that compute only a few numbers.

An optimizer has many: a norm, a step count and some coefficients for each parameter.
"""

from collections.abc import Sequence
from dataclasses import replace

from firebrick.compile.ir.dispatches import Dispatch, concurrent_groups
from firebrick.compile.ir.expressions import Buffer, walk
from firebrick.compile.ir.kernel import MAX_FUSED_BUFFERS, Kernel, Loop, Statement
from firebrick.compile.ir.program import Program, dispatches_of, statements_of
from firebrick.compile.passes.fusion import MAX_NODES
from firebrick.runtime.sizes import bound

FEW_ELEMENTS = 16


def merge_scalar_kernels(program: Program) -> Program:
    """Joins neighbours that each compute single numbers, such as those that a `stack` gathers."""
    main, commit = (_merged(statements_of(body)) for body in (program.main, program.commit))
    return replace(program, main=main, commit=commit)


def _merged(statements: Sequence[Statement]) -> list[Statement]:
    merged: list[Statement] = []
    for statement in statements:
        if merged and (both := _as_one(merged[-1], statement)):
            merged[-1] = both
        else:
            merged.append(statement)
    return merged


def _as_one(first: Statement, second: Statement) -> Kernel | None:
    """A kernel loads everything before it stores, so the second must not read the first's work."""
    if not isinstance(first, Kernel) or not isinstance(second, Kernel):
        return None
    if any(each.main_op or each.size != 1 for each in (first, second)):
        return None
    if not first.writes.keys().isdisjoint(second.reads):
        return None
    a, b = (each.reindexed(lambda address: address.select_axes([])) for each in (first, second))
    both = replace(a, shape=(), epilogue=a.epilogue + b.epilogue)
    is_short = sum(1 for _ in walk(*both.expressions)) <= MAX_NODES
    return both if is_short and len(both.buffers) <= MAX_FUSED_BUFFERS else None


def hoist_small_results(program: Program) -> Program:
    """Moves each kernel with a small result up to the first concurrent group that can take it.

    There it needs no barrier of its own, and finds its operand still in cache.
    """
    groups: list[list[Dispatch]] = []
    written: dict[Buffer, int] = {}  # the last group that does so
    used: dict[Buffer, int] = {}
    for group in concurrent_groups(dispatches_of(program.main)):
        last = len(groups)
        for each in group:
            at = last
            if _is_movable(each):
                waits = [written.get(buffer, -1) for buffer in each.reads]
                at = 1 + max([*waits, *(used.get(buffer, -1) for buffer in each.writes)])
                while at < last and isinstance(groups[at][0].statement, Loop):
                    at += 1
            if at == len(groups):
                groups.append([])
            groups[at].append(each)
            written |= dict.fromkeys(each.writes, at)
            used |= {buffer: max(at, used.get(buffer, at)) for buffer in each.buffers}
    return replace(program, main=[each for group in groups for each in group])


def _is_movable(dispatch: Dispatch) -> bool:
    """Large weights and gradients keep their order, which paging follows."""
    placed = [buffer for buffer in dispatch.reads if buffer.place]
    return (
        isinstance(dispatch.statement, Kernel)
        and not any(buffer.place for buffer in dispatch.writes)
        and all(bound(buffer.size) <= FEW_ELEMENTS for buffer in [*placed, *dispatch.writes])
    )
