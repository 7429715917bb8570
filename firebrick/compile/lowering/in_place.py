"""Moves the arithmetic of an update from `main` into `commit`, where it runs in place.

Tensors whose new values depend on each other, such as a weight and its moments, share one kernel.
It loads all of them at an index before it stores any, so each sees the others' old values. Whatever
needs state at another index stays in `main`, and its result is copied.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads, rewrite, walk
from firebrick.compile.ir.kernel import MAX_FUSED_BUFFERS, Kernel, Statement, Store
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.formulas import viewed
from firebrick.compile.passes.fusion import MAX_NODES
from firebrick.runtime.sizes import bound

# An update's operands live until the commit. They may be this many times as large as its result.
MOST_KEPT = 4


def commit_in_place(program: Program) -> Program:
    """Takes a program whose commits are copies. `dce` then drops what `main` no longer needs."""
    if not program.commit:
        return program
    updates = _Updates(program)
    commit = [each for each in statements_of(program.commit) if not _is_whole_copy(each)]
    for copies in updates.groups():
        commit += updates.kernels(copies)
    return replace(program, main=updates.main(), commit=commit)


class _Updates:
    def __init__(self, program: Program) -> None:
        self._main = statements_of(program.main)
        self._last_write = {b: time for time, each in enumerate(self._main) for b in each.writes}
        self._added: dict[int, list[Kernel]] = defaultdict(list)  # by the statement they follow
        commits = statements_of(program.commit)
        whole = [k for k in commits if isinstance(k, Kernel) and _is_whole_copy(k)]
        self._copies = {kernel.epilogue[0].target.buffer: kernel for kernel in whole}
        self._definitions = dict(self._elementwise_results())
        # Buffers that `main` computes anyway, and those of them that it has to store.
        self._computed, self._stored = set(program.returned), set(program.returned)
        for each in reversed(self._main):
            is_defined = self._definitions.keys() >= each.writes.keys()
            if not is_defined or not self._computed.isdisjoint(each.writes):
                self._computed.update(each.reads)
                self._stored.update(() if is_defined else each.reads)
        self._expanded, self._copied = cache(self._expand), cache(self._copy)

    def main(self) -> list[Statement]:
        main: list[Statement] = [*self._added[-1]]
        for time, statement in enumerate(self._main):
            main += [statement, *self._added[time]]
        return main

    def groups(self) -> list[list[Kernel]]:
        """The copies, with those together that read each other's tensors or the same operand."""
        group_of: dict[Hashable, dict[Hashable, None]] = {}
        for target, copy in self._copies.items():
            keys: list[Hashable] = [target]
            for load in loads(self._value(copy)):
                if not _is_small(load, copy.shape) and load.buffer.place:
                    keys.append(load.buffer)
                elif not _is_small(load, copy.shape) and copy.size > 1:
                    keys.append((load.buffer, load.address, copy.shape))
            group = {member: None for key in keys for member in group_of.get(key, [key])}
            group_of |= dict.fromkeys(group, group)
        groups = defaultdict(list)
        for target, copy in self._copies.items():
            groups[id(group_of[target])].append(copy)
        return list(groups.values())

    def kernels(self, copies: Sequence[Kernel]) -> Sequence[Kernel]:
        """One kernel for a group, or its copies as they were if that has too many buffers."""
        shape, values = copies[0].shape, list(map(self._value, copies))
        targets = [copy.epilogue[0].target for copy in copies]
        if len({load.buffer for load in loads(*targets, *values)}) > MAX_FUSED_BUFFERS:
            return copies
        computes = not all(isinstance(value, Load) for value in values)
        values = rewrite(values, partial(self._readable, shape, computes))
        return [Kernel(shape, tuple(map(Store, targets, values)), location=self._location(copies))]

    def _elementwise_results(self) -> Iterator[tuple[Buffer, LazyValue]]:
        """Each scratch buffer that one kernel fills, from operands that never change afterwards."""
        written: set[Buffer] = set()
        for time, each in enumerate(self._main):
            if isinstance(each, Kernel) and not each.main_op and len(each.epilogue) == 1:
                target, value = each.epilogue[0].target, each.epilogue[0].value
                is_only = target.buffer not in written and self._last_write[target.buffer] == time
                is_lasting = all(self._last_write.get(buffer, -1) < time for buffer in each.reads)
                order = target.address.slowest_first()
                is_scratch = not target.buffer.place
                if is_scratch and is_only and is_lasting and _fills(target, each.shape, order):
                    yield target.buffer, LazyValue(each.shape, value).permute(order)
            written.update(each.writes)

    def _value(self, copy: Kernel) -> Expression:
        return self._inlined(copy.epilogue[0].value, copy.shape)

    def _inlined(self, root: Expression, shape: Shape) -> Expression:
        def change(node: Expression) -> Expression:
            if isinstance(node, Load) and not node.indirect:
                return self._expanded(node.buffer, node.address.normalised(shape), shape)
            return node

        return rewrite([root], change)[0]

    def _expand(self, buffer: Buffer, address: Affine, shape: Shape) -> Expression:
        """The formula that was stored there, if a commit can and should compute it. Else a load."""
        load, size = Load(buffer, address), math.prod(shape)
        definition = self._definitions.get(buffer)
        if not definition or buffer in self._stored or buffer.size != size:
            return load
        if not (found := viewed(definition.element, definition.shape, address, shape)):
            return load
        formula = self._inlined(found, shape)
        operands = [each for each in loads(formula) if not _is_small(each, shape)]
        state = [each for each in operands if each.buffer.place]
        kept = sum(map(bound, (b.size for b in {x.buffer for x in operands} if not b.place)))
        is_possible = all(self._is_own_element(each, shape) for each in state)
        is_possible &= not any(each.indirect for each in loads(formula))
        # An update is worth computing twice, since `main` then need not store it.
        is_wanted = kept <= MOST_KEPT * size if state else kept <= size
        is_wanted &= bool(state) or buffer not in self._computed
        is_short = sum(1 for _ in walk(formula)) <= MAX_NODES
        return formula if is_possible and is_wanted and is_short else load

    def _is_own_element(self, load: Load, shape: Shape) -> bool:
        copy = self._copies.get(load.buffer)
        return copy is not None and copy.shape == shape and _fills(load, shape)

    def _readable(self, shape: Shape, computes: bool, node: Expression) -> Expression:
        """Has `main` copy the operands that a commit must not read, or would read slowly."""
        if not isinstance(node, Load):
            return node
        if _is_small(node, shape):
            if not node.buffer.place:
                return node
            # Another commit may write this state, and the runtime may have paged it out.
            whole = (node.buffer.size,)
            return replace(node, buffer=self._copied(node.buffer, Affine.dense(whole), whole))
        steps = [step for step, size in zip(node.address.strides, shape, strict=True) if size != 1]
        if computes and steps and steps[-1] != 1:
            # The kernel that makes the operand can usually store it in this order at no cost.
            return Load(self._copied(node.buffer, node.address, shape), Affine.dense(shape))
        return node

    def _copy(self, buffer: Buffer, address: Affine, shape: Shape) -> Buffer:
        source = LazyValue(shape, Load(buffer, address))
        copy = LazyValue.over(Buffer(source.dtype, source.size), shape).load
        time = self._last_write.get(buffer, len(self._main) - 1)
        self._added[time].append(Kernel(shape, (Store(copy, source.element),)))
        return copy.buffer

    def _location(self, copies: Sequence[Kernel]) -> str:
        times = [self._last_write.get(buffer) for copy in copies for buffer in copy.reads]
        writers = (self._main[time] for time in times if time is not None)
        return next((each.location for each in writers if isinstance(each, Kernel)), "")


def _is_whole_copy(statement: Statement) -> bool:
    if not isinstance(statement, Kernel) or statement.main_op:
        return False
    return _fills(statement.epilogue[0].target, statement.shape)


def _fills(load: Load, shape: Shape, order: Sequence[int] | None = None) -> bool:
    """Whether the index visits the whole buffer, whose axes lie in `order`."""
    is_dense = load.address.normalised(shape) == Affine.dense(shape, order)
    return is_dense and not load.indirect and load.buffer.size == math.prod(shape)


def _is_small(load: Load, shape: Shape) -> bool:
    """Whether it is broadcast from a smaller buffer, as a coefficient is."""
    return bound(load.buffer.size) < math.prod(shape)
