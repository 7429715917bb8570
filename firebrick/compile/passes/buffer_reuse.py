"""Lets an elementwise kernel overwrite an input that nothing else will read.

A copy of such an input disappears. So a gradient is built where it belongs, and not beside it.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads
from firebrick.compile.ir.kernel import (
    Kernel,
    Loop,
    Product,
    Reduction,
    Scatter,
    Step,
    Store,
    store_expressions,
)


def in_place(dispatches: Sequence[Dispatch], pinned: Collection[Buffer]) -> list[Dispatch]:
    """The runtime knows the `pinned` buffers, so they stay as they are."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, each in enumerate(dispatches):
        for buffer in each.buffers:
            first.setdefault(buffer, time)
            last[buffer] = time
    merged: dict[Buffer, Buffer] = {}
    kept: list[Dispatch] = []
    for time, each in reversed(list(enumerate(dispatches))):
        is_copy = False
        for store, load in _aligned_inputs(each.step):
            source, target = each.bound[load.buffer], each.bound[store.target.buffer]
            dies = last[source] == time and not source.place and source not in pinned
            is_new = first[target] == time and target not in each.reads
            if dies and is_new and source not in merged and source not in each.writes:
                merged[source] = merged.get(target, target)
                first[target] = -1  # it can take over only one input
                is_copy = each.step.stores == (store,) and store.value is load  # type: ignore[union-attr]
        if not is_copy:
            kept.append(each.renamed(merged))
    return kept[::-1]


def in_place_in_loops(steps: Sequence[Step], kept: Collection[Buffer]) -> list[Step]:
    """The same within a turn, for buffers that only the loop uses. Scans have `turn_fusion`."""
    uses = Counter(buffer for step in steps for buffer in step.buffers)
    own = {each for each, count in uses.items() if count == 1 and not each.place} - set(kept)
    return [
        replace(step, body=_turn_in_place(list(step.body), own))
        if isinstance(step, Loop) and step.counter is None and all(map(_is_plain, step.body))
        else step
        for step in steps
    ]


def _is_plain(step: Step) -> bool:
    """Whether all its buffers are in its expressions."""
    return isinstance(step, Kernel) and isinstance(step.core, Product | Reduction | Scatter | None)


def _turn_in_place(body: list[Any], own: set[Buffer]) -> tuple[Step, ...]:
    def times(buffer: Buffer) -> list[int]:
        """Empty if the buffer carries a value into the turn."""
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


def _aligned_inputs(kernel: Step) -> Iterator[tuple[Store, Load]]:
    """Each store that fills a buffer, with each like buffer that is read only where it writes."""
    if not isinstance(kernel, Kernel) or kernel.core is not None:
        return
    accesses = loads(*store_expressions(kernel.stores))
    for store in kernel.stores:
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
