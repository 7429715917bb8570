"""Finds kernels that can take the same rows one after another, each row on its own."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from firebrick.compile.ir.affine import Affine, Shape, reordered
from firebrick.compile.ir.expressions import Buffer, Load, NotLinearError, Position, loads, walk
from firebrick.compile.ir.kernel import (
    Kernel,
    Matmul,
    QuantizedMatmul,
    Reduction,
    Scatter,
    Statement,
)
from firebrick.runtime.sizes import (
    always,
)


@dataclass(frozen=True)
class Member:
    statement: Statement
    stage: Kernel  # the statement, under an index that has the rows as axes
    crossed: set[Buffer]  # where one row may touch another's elements
    rest: tuple[Kernel, ...] = ()  # what remains of the statement once all rows are done


@dataclass
class Group:
    """`before`, the members and `after`, in that order, do what the statements did."""

    before: list[Statement] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    after: list[Statement] = field(default_factory=list)


class _Footprint:
    """All that some statements touch, so that another is checked against them at once."""

    def __init__(self) -> None:
        self.touched: set[Buffer] = set()
        self.written: set[Buffer] = set()

    def add(self, statement: Statement) -> None:
        self.touched.update(statement.reads, statement.writes)
        self.written.update(statement.writes)

    def conflicts(self, statement: Statement) -> bool:
        return not (
            self.written.isdisjoint(statement.reads) and self.touched.isdisjoint(statement.writes)
        )


def gather(
    statements: Sequence[Statement],
    wanted: Collection[Buffer],
    member: Callable[[Statement], Member | None],
) -> Group:
    """Groups the statements that touch a `wanted` buffer or depend on a member, where possible."""
    group, inside, after = Group(), _Footprint(), _Footprint()
    for statement in statements:
        follows, waits = inside.conflicts(statement), after.conflicts(statement)
        may_join = not waits and (
            follows or any(b in wanted for b in statement.reads | statement.writes)
        )
        if may_join and (new := member(statement)) and _fits(new, group.members):
            group.members.append(new)
            inside.add(new.statement)
        elif follows or waits:
            group.after.append(statement)
            after.add(statement)
        else:
            group.before.append(statement)
    return group


def _fits(new: Member, members: Sequence[Member]) -> bool:
    return all(
        buffer not in new.statement.writes and buffer not in old.statement.writes
        for old in members
        for buffer in new.crossed | old.crossed
        if all(buffer in each.statement.reads | each.statement.writes for each in (new, old))
    )


def by_rows(statement: Statement, rows: Shape) -> Member | None:
    """The step with `rows` as its first axes, in the order of the memory that it writes."""
    if not isinstance(statement, Kernel):
        return None
    if not isinstance(main_op := statement.main_op, Reduction | Matmul | Scatter | None):
        return None
    target, extents = statement.epilogue[0].target, statement.extents
    order = [axis for axis in target.address.slowest_first() if statement.shape[axis] != 1]
    old = reordered(statement.shape, order)
    if (rest := remainder(old, math.prod(rows))) is None:
        return None
    new, rank = (*rows, *rest), len(statement.shape)
    keeps_columns = order[-1:] == [rank - 1] and rest[-1:] == statement.shape[-1:]
    if isinstance(main_op, QuantizedMatmul) and not keeps_columns:
        return None

    def change(address: Affine) -> Affine | None:
        more = extents if len(address.strides) > rank else ()
        moved = address.select_axes([*order, *range(rank, len(address.strides))])
        return moved.reshaped(old + more, new + more)

    try:
        stage = replace(statement.reindexed(change), shape=new)
    except NotLinearError:
        return None
    crossed = crossed_buffers(stage, range(len(rows)))
    is_unsafe = isinstance(main_op, Scatter) and target.buffer in crossed
    return None if is_unsafe else Member(statement, stage, crossed)


def remainder(shape: Shape, count: int) -> Shape | None:
    """What is left of a shape when its first axes are divided into `count` rows."""
    for axis, size in enumerate(shape):
        if size != count and not size % count:
            return (size // count, *shape[axis + 1 :])
        if count % size:
            return None
        count //= size
    return () if count == 1 else None


def crossed_buffers(stage: Kernel, row_axes: Sequence[int]) -> set[Buffer]:
    """All but those of which row n touches only the nth of as many equal parts."""
    whole = stage.shape + stage.extents
    rows = reordered(whole, row_axes)

    def stays(load: Load) -> bool:
        strides = load.address.strides + (0,) * (len(whole) - len(load.address.strides))
        part, uneven = divmod(load.buffer.size, math.prod(rows))
        own = Affine(0, reordered(strides, row_axes)).normalised(rows).strides
        one_row = [1 if axis in row_axes else n for axis, n in enumerate(whole)]
        low, high = Affine(load.address.offset, strides).reach(one_row)
        # An index from data is safe for the first row and the last, so it cannot leave its row.
        is_computed = load.indirect and any(isinstance(x, Position) for x in walk(load.indirect))
        is_even = not uneven and own == tuple(part * n for n in Affine.dense(rows).strides)
        is_inside = is_even and always(low, operator.ge, 0) and always(high, operator.lt, part)
        return is_inside and not is_computed

    return {load.buffer for load in loads(*stage.expressions) if not stays(load)}
