"""Lets an elementwise kernel overwrite an input that nothing else will read.

A copy of such an input disappears. So a gradient is computed directly in its bucket.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads
from firebrick.compile.ir.kernel import (
    Kernel,
    Loop,
    Matmul,
    Reduction,
    Scatter,
    Statement,
    Store,
    store_expressions,
)
from firebrick.compile.ir.program import Program, dispatches_of, statements_of

# To overwrite an input, a kernel has to wait for its other readers. A GPU would have run them side
# by side, unless they are so large that each fills it.
WAITING_FROM_BYTES = 4 << 20


def reuse_buffers(program: Program) -> Program:
    """The buffers that the runtime or `commit` uses are never merged into others."""
    dispatches, pinned = dispatches_of(program.main), {*program.filled, *program.live_out}
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, each in enumerate(dispatches):
        for buffer in each.buffers:
            first.setdefault(buffer, time)
            last[buffer] = time
    readers = Counter(buffer for each in dispatches for buffer in each.reads)
    merged: dict[Buffer, Buffer] = {}
    kept: list[Dispatch] = []
    for time, each in reversed(list(enumerate(dispatches))):
        is_copy = False
        for store, load in _aligned_inputs(each.statement):
            source, target = each.bound[load.buffer], each.bound[store.target.buffer]
            dies = last[source] == time and not source.place and source not in pinned
            is_new = first[target] == time and target not in each.reads
            only_copies = each.statement.epilogue == (store,) and store.value is load  # type: ignore[union-attr]
            if program.on_gpu and readers[source] > 1 and not only_copies:
                dies &= source.byte_size >= WAITING_FROM_BYTES
            if dies and is_new and source not in merged and source not in each.writes:
                merged[source] = merged.get(target, target)
                first[target] = -1  # it can take over only one input
                is_copy = only_copies
        if not is_copy:
            kept.append(each.renamed(merged))
    return _in_disposable_state(replace(program, main=kept[::-1]))


def _in_disposable_state(program: Program) -> Program:
    """Computes a commit's operand in the state that it is bound for, where that is allowed.

    So a jitted step makes a gradient in `.grad`, and its commit clips that in place.
    """
    commit = dispatches_of(program.commit)
    readers = Counter(buffer for each in commit for buffer in each.reads)
    free, taken = set(program.disposable - readers.keys()), {*program.filled, *program.returned}
    merged: dict[Buffer, Buffer] = {}
    kept = []
    for each in commit:
        is_copy = False
        for store, load in _aligned_inputs(each.statement) if free else ():
            source, target = each.bound[load.buffer], each.bound[store.target.buffer]
            if target in free and not source.place and readers[source] == 1 and source not in taken:
                merged[source] = target
                free.remove(target)
                taken.add(source)
                is_copy = each.statement.epilogue == (store,) and store.value is load  # type: ignore[union-attr]
        kept += [] if is_copy else [each.renamed(merged)]
    main = [each.renamed(merged) for each in dispatches_of(program.main)]
    return replace(program, main=main, commit=kept)


def reuse_buffers_in_loops(program: Program) -> Program:
    """The same within an iteration of a chunked loss. Scans get this from `loop_fusion`.

    It has to come before the fusion of reductions, which hides the kernels of a softmax.
    """
    statements, kept = statements_of(program.main), program.live_out
    uses = Counter(buffer for statement in statements for buffer in statement.buffers)
    own = {each for each, count in uses.items() if count == 1 and not each.place} - set(kept)
    main = [
        replace(statement, body=_body_in_place(list(statement.body), own))
        if isinstance(statement, Loop)
        and statement.counter is None
        and all(map(_is_plain, statement.body))
        else statement
        for statement in statements
    ]
    return replace(program, main=main)


def _is_plain(statement: Statement) -> bool:
    """Whether `Kernel.rewritten` reaches all of its buffers."""
    return isinstance(statement, Kernel) and isinstance(
        statement.main_op, Matmul | Reduction | Scatter | None
    )


def _body_in_place(body: list[Any], own: set[Buffer]) -> tuple[Statement, ...]:
    def times(buffer: Buffer) -> list[int]:
        """The statements that use a buffer, or none if it carries a value into the iteration."""
        found = [time for time, kernel in enumerate(body) if buffer in kernel.buffers]
        return found if buffer in own and buffer not in body[found[0]].reads else []

    def moved(old: Buffer, new: Buffer, node: Expression) -> Expression:
        return replace(node, buffer=new) if isinstance(node, Load) and node.buffer is old else node

    for time in range(len(body)):
        for store, load in _aligned_inputs(body[time]):
            source, target = load.buffer, store.target.buffer
            is_free = times(source)[-1:] == [time] and source not in body[time].writes
            if is_free and times(target)[:1] == [time]:
                body = [kernel.rewritten(partial(moved, target, source)) for kernel in body]
                break
    return tuple(body)


def _aligned_inputs(kernel: Statement) -> Iterator[tuple[Store, Load]]:
    """Each store that fills a buffer, with each buffer like it that is read only at that index."""
    if not isinstance(kernel, Kernel) or kernel.main_op is not None:
        return
    accesses = loads(*store_expressions(kernel.epilogue))
    for store in kernel.epilogue:
        target, address = store.target.buffer, store.target.address.normalised(kernel.shape)
        elsewhere = {
            load.buffer
            for load in accesses
            if load.indirect is not None or load.address.normalised(kernel.shape) != address
        }
        if target.size == kernel.size and target not in elsewhere:
            for load in loads(store.value):
                is_alike = (load.buffer.dtype, load.buffer.size) == (target.dtype, target.size)
                if is_alike and load.buffer not in elsewhere:
                    yield store, load
