"""Lowers scatters, and records the small ones so that their readers can skip the full copy."""

import math
from dataclasses import replace

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Constant, Position, addresses, apply
from firebrick.compile.ir.kernel import Scatter
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.sizes import bound


def scattered(
    context: LoweringContext,
    old: LazyValue,
    copy: LazyValue,
    target: LazyValue,
    new: LazyValue,
    function: str | None,
    axis: int,
) -> LazyValue:
    """Scatters `new` into `target`, and returns `copy`.

    `copy` is a copy of `old`, and `target` is the part of it that is indexed along `axis` and
    perhaps others.
    """
    context.write(target, new, Scatter(function))
    is_zero = isinstance(old.element, Constant) and old.element.value == 0
    if function == "add" and is_zero and bound(target.size) < bound(old.size):
        context.sparse[copy.load.buffer] = target, new
    if function is None and old.is_stored and (row := _one_row(copy, target, axis)):
        new = context.broadcast(context.reshape(context.stored(new), row.shape), old.shape)
        here = Position(
            Affine(0, tuple(s * (a == axis) for a, s in enumerate(copy.load.address.strides)))
        )
        is_new = apply("eq", here, row.place(old.shape, range(old.rank)).element)
        patched = LazyValue(old.shape, apply("where", is_new, new.element, old.element))
        context.patched[copy.load.buffer] = patched.permute(copy.load.address.slowest_first())
    return copy


def _one_row(whole: LazyValue, target: LazyValue, axis: int) -> LazyValue | None:
    """The target's offset, if it is the whole slice at one position along `axis`; else None."""
    start, shape = target.load.indirect, (*whole.shape[:axis], 1, *whole.shape[axis + 1 :])
    if start is None or any(any(a.normalised(target.shape).strides) for a in addresses(start)):
        return None
    row = (
        target.load.address.reshaped(target.shape, shape)
        if target.size == math.prod(shape)
        else None
    )
    if row != whole.load.address.normalised(shape):
        return None
    return LazyValue(target.shape, start).view(shape, lambda a: Affine(a.offset, (0,) * whole.rank))


def add_sparse(context: LoweringContext, dense: LazyValue, sparse: LazyValue) -> LazyValue | None:
    """Lowers dense + sparse as a scatter into a copy of `dense`.

    None unless `sparse` is the result of a scatter-add into zeros.
    """
    if not sparse.is_stored or (old := sparse.load.buffer) not in context.sparse:
        return None
    order = sparse.load.address.slowest_first()
    whole = Affine.dense(sparse.shape, order)
    if (old.size, whole) != (sparse.size, sparse.load.address.normalised(sparse.shape)):
        return None
    total = context.write(context.allocate(sparse.shape, sparse.dtype, order), dense)
    target, new = context.sparse[old]
    moved = replace(target.load, buffer=total.load.buffer)
    context.write(LazyValue(target.shape, moved), new, Scatter("add"))
    return total
