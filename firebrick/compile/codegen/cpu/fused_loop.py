"""A whole loop as one kernel, since one iteration can take less time than a dispatch.

A stage is a kernel in the loop's body. The work is divided into independent rows, such as a batch's
sequences or a linear recurrence's channels. Each workgroup takes its own rows through all the
iterations, so workgroups never synchronise.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.rows import shifted
from firebrick.compile.codegen.evaluation import MemRefs, cost
from firebrick.compile.codegen.iteration import WORK_PER_GROUP
from firebrick.compile.codegen.loop_rows import is_divisible, row_axes_of, stages_of
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.expressions import INT64, loads
from firebrick.compile.ir.kernel import Kernel, Loop, Matmul, Reduction, Rows, Statement
from firebrick.runtime.sizes import (
    bound,
    ceil_div,
    is_free,
    maximum,
    minimum,
    typical,
)

# The most work for one workgroup in one iteration. Beyond it, a dispatch for each stage is faster.
MOST_WORK_ALONE = 2 * WORK_PER_GROUP  # for each stage
MOST_WORK_DIVIDED = 32 * WORK_PER_GROUP
MOST_GROUPS = 8
MATMUL_ROWS = 16  # each block reads the whole right operand, which pays from this many rows
RUN_BYTES = 256  # the least contiguous run in a block, so that blocks share few cache lines

Emit = Callable[[MemRefs, Kernel], None]


@dataclass(frozen=True)
class Division:
    """Divides a loop's `rows` into a `block` for each workgroup.

    `axes` has, for each stage, the axis that runs over the rows.
    """

    rows: int = 1
    block: int = 1
    axes: tuple[int, ...] = ()

    @property
    def groups(self) -> int:
        return bound(ceil_div(self.rows, self.block))


def division_of(loop: Loop) -> Division | None:
    """How to divide the loop among workgroups, or None if a dispatch for each stage is faster."""
    work = sum(typical(work_of(statement)) for statement in loop.body)
    if work > MOST_GROUPS * MOST_WORK_DIVIDED:
        return None
    best = max(_divisions(loop), key=lambda each: each.groups, default=Division())
    most = MOST_WORK_DIVIDED if best.groups > 1 else MOST_WORK_ALONE * len(loop.body)
    return best if work <= best.groups * most else None


def emit_loop(
    kernel: Builder, memories: MemRefs, loop: Loop, division: Division, emit: Emit
) -> None:
    """Emits the whole loop into `kernel`. `emit` generates one stage."""
    if division.groups == 1:
        with kernel.alone():
            _repeat(kernel, memories, loop, emit)
        return
    kernel.groups, kernel.shared_work = division.groups, work_of(loop)
    if (counter := loop.counter) and counter in memories:
        own = kernel.stack(INT64, 1)  # workgroups advance at their own pace
        own.store(0, memories[counter].load(0))
        memories = {**memories, counter: own}
    for first, height in _block(kernel, division):
        views, body = dict(memories), list(loop.body)
        for number, (stage, axis) in enumerate(zip(stages_of(loop), division.axes, strict=True)):
            each = stage.shape[axis] // division.rows
            start: list[Index] = [*[0] * axis, first * each]
            more, stage = shifted(kernel, memories, stage, start)
            views, body[number] = views | more, _narrowed(stage, axis, height * each)
        with kernel.alone():
            _repeat(kernel, views, replace(loop, body=tuple(body)), emit)


def _block(kernel: Builder, division: Division) -> Iterator[tuple[Value, int]]:
    """This workgroup's first row and its number of rows, in a branch for each way to know that."""
    first = kernel.group() * division.block
    if is_free(division.rows, division.block):
        for _ in kernel.when(first < division.rows):
            (height,) = kernel.unify(least(division.block, division.rows - first))
            with kernel.own_size(height, bound(division.block)) as size:
                yield first, size
        return
    rest = division.rows % division.block
    is_whole = first + division.block <= division.rows
    for size, applies in ((division.block, not rest or is_whole), (rest, rest > 0 and ~is_whole)):
        for _ in kernel.when(applies):
            yield first, size


def _narrowed(stage: Kernel, axis: int, size: int) -> Kernel:
    """Cuts a shifted stage's `axis` to `size`, and shrinks its buffers to match.

    `shifted` gave each load a buffer of its own, so resizing them affects no other stage.
    """
    for load in loads(*stage.expressions):
        load.buffer.size -= maximum(load.address.strides[axis], 0) * (stage.shape[axis] - size)
    return replace(stage, shape=(*stage.shape[:axis], size, *stage.shape[axis + 1 :]))


def _repeat(kernel: Builder, memories: MemRefs, loop: Loop, emit: Emit) -> None:
    for _ in kernel.each(0, loop.count):
        for statement in loop.body:
            if isinstance(statement, Loop):
                _repeat(kernel, memories, statement, emit)
            else:
                emit(memories, statement)


def work_of(statement: Statement) -> int:
    if isinstance(statement, Loop):
        return statement.count * sum(map(work_of, statement.body))
    match statement.main_op:
        case Rows(stages=stages):
            return sum(map(work_of, stages))
        case Matmul():
            return statement.elements // 4 + statement.size * cost(*statement.expressions)
        case Reduction(operand=operand):
            return statement.elements * cost(operand) + statement.size * cost(
                *statement.expressions
            )
        case _:
            size = max(
                statement.size,
                *(buffer.size for buffer in statement.writes if not statement.epilogue),
                0,
                key=bound,
            )
            return size * (cost(*statement.expressions) if statement.epilogue else 100)


def _divisions(loop: Loop) -> Iterator[Division]:
    if not is_divisible(loop):
        return
    stages = stages_of(loop)
    heaviest = max(stages, key=lambda stage: bound(work_of(stage)))
    wanted = min(MOST_GROUPS, bound(work_of(loop)) // MOST_WORK_ALONE)
    for rows in (heaviest.shape[a] for a in heaviest.epilogue[0].target.address.slowest_first()):
        if bound(rows) > 1 and (found := row_axes_of(loop, rows)):
            axes = found[0]
            pairs = list(zip(stages, axes, strict=True))
            shortest = reduce(maximum, (_least_block(stage, axis, rows) for stage, axis in pairs))
            block = ceil_div(rows, maximum(minimum(wanted, ceil_div(rows, shortest)), 1))
            # Where rows are close together in memory, round the block up to whole vectors.
            if any(_row_bytes(*pair, rows) < 64 for pair in pairs) and typical(block) > 16:
                block = ceil_div(block, 16) * 16
            yield Division(rows, maximum(minimum(rows, block), 1), axes)


def _row_bytes(stage: Kernel, axis: int, rows: int) -> int:
    target = stage.epilogue[0].target
    elements = abs(target.address.strides[axis]) * (stage.shape[axis] // rows)
    return bound(elements) * target.dtype.itemsize


def _least_block(stage: Kernel, axis: int, rows: int) -> int:
    if isinstance(main_op := stage.main_op, Matmul) and not main_op.right.address.strides[axis]:
        return minimum(MATMUL_ROWS, maximum(rows // 2, MATMUL_ROWS // 4))
    is_one_sum = stage.main_op and stage.size == rows
    return 1 if is_one_sum else math.ceil(RUN_BYTES / max(_row_bytes(stage, axis, rows), 1))
