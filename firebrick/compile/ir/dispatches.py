"""Kernels bound to buffers. One kernel can run twice, on different ones."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from firebrick.compile.ir.affine import Affine, Shape, are_apart
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Loop, Matmul, Reduction, Statement
from firebrick.runtime.execution.packing import Block
from firebrick.runtime.sizes import Size, bounds, is_free

_MOST_COMPARED = 16  # pairs of stores; more are given a barrier, so that planning stays linear


@dataclass(frozen=True, eq=False)
class Dispatch:
    """A statement on `buffers` in place of its own. Equal structural keys mean equal code."""

    statement: Statement
    structural_key: int
    buffers: tuple[Buffer, ...]
    # Whether it may run beside another that writes other elements of the same buffer.
    shares_writes: bool = True

    @cached_property
    def bound(self) -> dict[Buffer, Buffer]:
        return dict(zip(self.statement.buffers, self.buffers, strict=True))

    @cached_property
    def reads(self) -> list[Buffer]:
        return [self.bound[buffer] for buffer in self.statement.reads]

    @cached_property
    def writes(self) -> list[Buffer]:
        return [self.bound[buffer] for buffer in self.statement.writes]

    def renamed(self, new: Mapping[Buffer, Buffer]) -> "Dispatch":
        buffers = tuple([new.get(buffer, buffer) for buffer in self.buffers])
        return (
            self
            if buffers == self.buffers
            else Dispatch(self.statement, self.structural_key, buffers, self.shares_writes)
        )


class StructuralKeys:
    """Numbers statements by their structure, which is far quicker than generating their code."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def dispatches(self, statements: Iterable[Statement]) -> list[Dispatch]:
        numbers = self._numbers
        return [
            Dispatch(
                statement,
                numbers.setdefault(_structure(statement), len(numbers)),
                tuple(statement.buffers),
            )
            for statement in statements
        ]


def concurrent_groups(dispatches: Iterable[Dispatch]) -> list[list[Dispatch]]:
    """Runs of neighbours that need not wait for each other. A loop runs alone."""
    groups: list[list[Dispatch]] = []
    read: set[Buffer] = set()
    writers: dict[Buffer, list[Dispatch]] = {}
    for each in dispatches:
        is_free = read.isdisjoint(each.writes) and writers.keys().isdisjoint(each.reads)
        if (
            not (groups and is_free)
            or Loop in (type(each.statement), type(groups[-1][0].statement))
            or not all(writes_apart(each, writers.get(x, []), x) for x in each.writes)
        ):
            groups.append([])
            read, writers = set(), {}
        groups[-1].append(each)
        read.update(each.reads)
        for buffer in each.writes:
            writers.setdefault(buffer, []).append(each)
    return groups


def writes_apart(dispatch: Dispatch, others: Sequence[Dispatch], buffer: Buffer) -> bool:
    """Whether it writes no element of the buffer that the others do, as in a concatenation."""
    if not others or not dispatch.shares_writes:
        return not others
    own, theirs = _stores(dispatch, buffer), [x for each in others for x in _stores(each, buffer)]
    is_few = len(own) * len(theirs) <= _MOST_COMPARED
    return is_few and all(a and b and are_apart(a, b) for a in own for b in theirs)


def _stores(dispatch: Dispatch, buffer: Buffer) -> list[tuple[Affine, Shape] | None]:
    """Each store's address with the most that it ranges over, or None if the address is free."""
    kernel = dispatch.statement
    if isinstance(kernel, Loop) or not isinstance(kernel.main_op, Matmul | Reduction | None):
        return [None]
    targets = (x.target for x in kernel.epilogue if dispatch.bound[x.target.buffer] is buffer)
    return [
        None
        if x.indirect or is_free(x.address.offset, *x.address.strides)
        else (x.address, bounds(kernel.shape))
        for x in targets
    ]


def lifetimes(
    groups: Sequence[Sequence[Dispatch]], inputs: Iterable[Buffer], outputs: Iterable[Buffer]
) -> dict[Buffer, Block]:
    """The lifetime of every scratch buffer, counted in concurrent groups."""
    first = dict.fromkeys(inputs, 0)
    last = dict(first)
    for time, group in enumerate(groups):
        for buffer in (buffer for each in group for buffer in each.buffers if not buffer.place):
            first.setdefault(buffer, time)
            last[buffer] = time
    last |= dict.fromkeys(outputs, len(groups))
    return {buffer: Block(buffer.byte_size, first.get(buffer, 0), last[buffer]) for buffer in last}


def shared_lifetimes(
    ways: Sequence[Sequence[Sequence[Dispatch]]],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
) -> dict[Buffer, Block]:
    """Lifetimes, counted in dispatches, that hold for each of these ways to cut into segments."""
    blocks: dict[Buffer, Block] = {}
    for segments in ways:
        groups = [group for segment in segments for group in concurrent_groups(segment)]
        starts = [*itertools.accumulate(map(len, groups), initial=0)]
        starts.append(starts[-1] + 1)
        for buffer, (size, first, last) in lifetimes(groups, inputs, outputs).items():
            own = Block(size, starts[first], starts[last + 1] - 1)
            other = blocks.get(buffer, own)
            blocks[buffer] = Block(size, min(own.first, other.first), max(own.last, other.last))
    return blocks


def has_free_sizes(statement: Statement) -> bool:
    def holds_one(part: Any) -> bool:
        return any(map(holds_one, part)) if isinstance(part, tuple) else isinstance(part, Size)

    return holds_one(_structure(statement))


def _structure(statement: Statement) -> Hashable:
    parts: list[Hashable] = [(buffer.dtype.char, buffer.size) for buffer in statement.buffers]
    seen = {id(buffer): number for number, buffer in enumerate(statement.buffers)}

    def visit(node: Any) -> None:
        kind: Any = type(node)
        if id(node) in seen:
            parts.append(seen[id(node)])
        elif kind is Affine:
            parts.append((node.offset, node.strides))
        elif kind is tuple:
            parts.append((tuple, len(node)))
            for item in node:
                visit(item)
        elif (names := _field_names(kind)) is None:
            # 0.0 equals -0.0, and NaN equals nothing.
            parts.append((kind, repr(node) if isinstance(node, float) else node))
        else:
            seen[id(node)] = len(seen)
            parts.append(kind)
            for name in names:
                visit(getattr(node, name))

    visit(statement)
    return tuple(parts)


@cache
def _field_names(kind: type) -> list[str] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return [field.name for field in dataclasses.fields(kind) if field.compare]
