"""Finds the rows of a scan that never meet, such as a batch's sequences, for CPUs and GPUs."""

import operator
from collections.abc import Iterator, Mapping, Sequence

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Apply, Buffer, Constant, Expression, Load, loads
from firebrick.compile.ir.kernel import Kernel, Loop, Matmul, Reduction
from firebrick.runtime.sizes import always, bound

RowAxis = tuple[int, dict[Buffer, int]]
"""An axis of a stage that could run over the rows, and the row stride it gives each buffer."""
RowAxes = tuple[tuple[int, ...], Mapping[Buffer, int]]
"""The same for a whole loop, with an axis for each stage."""


def stages_of(loop: Loop) -> list[Kernel]:
    """The loop's body, without the statement that advances the counter."""
    return [statement for statement in loop.body if loop.counter not in statement.writes]  # type: ignore[misc]


def is_divisible(loop: Loop) -> bool:
    """Whether it is a scan whose stages' addresses tell all that they touch."""
    return bool(loop.counter) and all(
        isinstance(stage, Kernel) and isinstance(stage.main_op, Matmul | Reduction | None)
        for stage in stages_of(loop)
    )


def row_axes_of(loop: Loop, rows: int, taken: Sequence[Sequence[int]] = ()) -> RowAxes | None:
    """How the loop divides into this many rows, along other axes than those already `taken`."""
    if not loop.counter or not is_divisible(loop):
        return None
    stages = stages_of(loop)
    # A buffer that one store writes and nothing reads cannot carry data between rows.
    targets = [store.target.buffer for stage in stages for store in stage.epilogue]
    shared = {each for each in targets if each in loop.reads or targets.count(each) > 1}
    candidates = [
        [
            found
            for found in _row_axes(stage, rows, shared, loop.counter)
            if all(found[0] != axes[number] for axes in taken)
        ]
        for number, stage in enumerate(stages)
    ]
    return _agreeing(candidates, {})


def _row_axes(stage: Kernel, rows: int, shared: set[Buffer], counter: Buffer) -> Iterator[RowAxis]:
    whole = stage.shape + stage.extents
    for axis, size in enumerate(stage.shape):
        if size % rows or (isinstance(stage.main_op, Matmul) and axis == len(stage.shape) - 1):
            continue
        found = {
            (load.buffer, _row_stride(load, whole, axis, rows, counter))
            for load in loads(*stage.expressions)
            if load.buffer in shared
        }
        if len(strides := dict(found)) == len(found) and all(strides.values()):
            yield axis, strides


def _row_stride(load: Load, shape: Sequence[int], axis: int, rows: int, counter: Buffer) -> int:
    """A stride such that row r touches only addresses with `address // stride % rows == r`.

    It is 0 if that cannot be shown.
    """
    strides, sizes = load.address.strides, [*shape]
    sizes[axis] //= rows
    if bound(stride := strides[axis] * sizes[axis]) <= 0:
        return 0
    period = stride * rows
    within = tuple(step if step % period else 0 for step in strides)
    start = load.address.offset
    start = start if bound(start) < bound(period) else start % period
    low, high = Affine(start, within).reach(sizes[: len(within)])
    is_own = always(low, operator.ge, 0) and always(high, operator.lt, stride)
    return stride if is_own and _is_multiple(load.indirect, period, counter) else 0


def _is_multiple(indirect: Expression | None, period: int, counter: Buffer) -> bool:
    match indirect:
        case Apply(function="mul", operands=(Load(buffer=buffer), Constant(value=value))):
            return buffer is counter and not value % period
    return indirect is None


def _agreeing(candidates: Sequence[list[RowAxis]], known: Mapping[Buffer, int]) -> RowAxes | None:
    """Picks an axis for each stage so that all agree on each buffer's row stride, or None.

    Once some strides are known there is rarely a choice, so it backtracks only while none are.
    """
    for axis, strides in candidates[0] if candidates else ():
        if all(known.get(buffer, stride) == stride for buffer, stride in strides.items()):
            if rest := _agreeing(candidates[1:], {**known, **strides}):
                return (axis, *rest[0]), rest[1]
            if known:
                break
    return None if candidates else ((), known)
