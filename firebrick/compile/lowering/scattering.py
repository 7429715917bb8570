"""Lowers scatters, and records the small ones so that their readers can skip the full copy."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from firebrick.compile.ir.affine import Affine, are_apart
from firebrick.compile.ir.expressions import (
    BOOL,
    Buffer,
    Constant,
    Load,
    Position,
    addresses,
    apply,
)
from firebrick.compile.ir.kernel import Kernel, Scatter
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.format.encodings import marks_density
from firebrick.runtime.sizes import is_free, typical

# Marks repay their kernels on a table of this many bytes, if a call names at most half of it.
MARKED_FROM_BYTES, GPU_MARKED_FROM_BYTES = 1 << 20, 16 << 20
MOST_SLICES = 64  # pairs that are compared, so that lowering stays linear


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
    if function == "add" and is_zero and typical(target.size) < typical(old.size):
        context.sparse[copy.load.buffer] = [(target, new)]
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
    """Lowers dense + sparse as scatters into a copy of `dense`.

    None unless `sparse` is the result of scatter-adds into zeros.
    """
    if not (added := _scatters(context, sparse)):
        return None
    order = sparse.load.address.slowest_first()
    total = context.write(context.allocate(sparse.shape, sparse.dtype, order), dense)
    _add_into(context, total.load.buffer, added)
    if len(added) == 1 and (chosen := _added_in_rows(context, dense, total, *added[0])):
        context.unscattered[total.load.buffer] = chosen.permute(order)
    if (earlier := _scatters(context, dense)) and _is_laid_out_as(dense, total):
        context.sparse[total.load.buffer] = earlier + added
    return total


def add_slices(context: LoweringContext, a: LazyValue, b: LazyValue) -> LazyValue | None:
    """Lowers a + b as writes into a copy of one, if they are different slices padded with zeros.

    So are the gradients of a tensor's slices. A GPU then has no launch between them and their
    reader, since each write can be an epilogue.
    """
    earlier, later = sorted((_parts(context.sliced, x) for x in (a, b)), key=len, reverse=True)
    if not later or not _is_laid_out_as(a, b):
        return None
    spans = [[(x.load.address, x.shape) for x, _ in each] for each in (earlier, later)]
    if len(earlier) * len(later) > MOST_SLICES or not all(
        itertools.starmap(are_apart, itertools.product(*spans))
    ):
        return None
    if context.choose(cpu=True, gpu=False):
        return None
    base = a if earlier is context.sliced[a.load.buffer] else b
    total = context.write(context.allocate(a.shape, a.dtype, a.load.address.slowest_first()), base)
    for target, new in later:
        context.write(LazyValue(target.shape, replace(target.load, buffer=total.load.buffer)), new)
    context.sliced[total.load.buffer] = earlier + later
    return total


def _added_in_rows(
    context: LoweringContext, dense: LazyValue, total: LazyValue, target: LazyValue, new: LazyValue
) -> LazyValue | None:
    """The sum as an expression, if the scatter adds to one element of each contiguous row.

    That is how the targets enter a cross-entropy's gradient.
    """
    shape, start = (*total.shape[:-1], 1), target.load.indirect
    address = total.load.address
    if start is None or target.shape != shape or new.shape != shape or address.strides[-1:] != (1,):
        return None
    if target.load.address.normalised(shape) != address.normalised(shape):
        return None
    columns, terms = (context.broadcast(x, total.shape) for x in (LazyValue(shape, start), new))
    is_chosen = apply(
        "eq", LazyValue.positions(total.shape, total.rank - 1).element, columns.element
    )
    chosen = apply("add", dense.element, terms.element)
    return LazyValue(total.shape, apply("where", is_chosen, chosen, dense.element))


def write_marked(context: LoweringContext, gradient: LazyValue, value: LazyValue) -> bool:
    """Writes a gradient that is a few rows added to zeros, and marks the lines that hold those.

    The gradient must have a bucket to itself. Its first kernel fills that with zeros, and the
    others make every marked line right even if that one is skipped. Returns whether it applied.
    """
    added, dtype = _scatters(context, value), gradient.load.buffer.dtype
    if not added or dtype != value.dtype or not _is_laid_out_as(value, gradient):
        return False
    line, rows = marks_density(dtype).elements, [_rows(target) for target, _ in added]
    is_few = 2 * typical(sum(target.size for target, _ in added)) <= gradient.size
    size = gradient.load.buffer.byte_size
    if not is_few or None in rows:
        return False
    if context.choose(cpu=size < MARKED_FROM_BYTES, gpu=size < GPU_MARKED_FROM_BYTES):
        return False
    made = (x for x in reversed(context.statements) if value.load.buffer in x.writes)
    context.location = next(x.location for x in made if isinstance(x, Kernel))
    lines = marks_density(dtype).bytes_for(gradient.size)
    whole, marks = Buffer(dtype, lines * line, gradient.load.buffer.place), Buffer(BOOL, lines)
    for buffer in whole, marks:
        context.write(LazyValue.over(buffer, (buffer.size,)), Constant(0, buffer.dtype))
    for start, width in filter(None, rows):
        count = min(math.ceil((width - 1) / line) + 1, lines)  # the most that a row can touch
        first = apply("minimum", apply("trunc_divide", start.element, line), lines - count)
        for buffer, each, constant in (whole, line, 0), (marks, 1, 1):
            shape, along = (*start.shape, count * each), Affine(0, (*[0] * start.rank, 1))
            at = LazyValue(start.shape, apply("mul", first, each)).place(shape, range(start.rank))
            target = LazyValue(shape, Load(buffer, along, at.element))
            context.write(target, Constant(constant, buffer.dtype), Scatter(None))
    _add_into(context, whole, added)
    context.marks[whole] = marks
    return True


def _scatters(context: LoweringContext, value: LazyValue) -> list[tuple[LazyValue, LazyValue]]:
    """The scatter-adds into zeros that made all of a stored value, if any did."""
    return _parts(context.sparse, value)


def _parts(
    facts: Mapping[Buffer, list[tuple[LazyValue, LazyValue]]], value: LazyValue
) -> list[tuple[LazyValue, LazyValue]]:
    if not value.is_stored:
        return []
    whole = Affine.dense(value.shape, value.load.address.slowest_first())
    found = value.load.buffer.size, value.load.address.normalised(value.shape)
    return facts.get(value.load.buffer, []) if found == (value.size, whole) else []


def _is_laid_out_as(value: LazyValue, other: LazyValue) -> bool:
    return value.load.address.normalised(value.shape) == other.load.address.normalised(other.shape)


def _add_into(
    context: LoweringContext, buffer: Buffer, added: list[tuple[LazyValue, LazyValue]]
) -> None:
    for target, new in added:
        moved = replace(target.load, buffer=buffer)
        context.write(LazyValue(target.shape, moved), new, Scatter("add"))


def _rows(target: LazyValue) -> tuple[LazyValue, int] | None:
    """Where each row starts and how wide they are, if a scatter's target is contiguous rows."""
    address, start = target.load.address.normalised(target.shape), target.load.indirect
    along = [axis for axis, stride in enumerate(address.strides) if stride]
    others = [axis for axis in range(target.rank) if axis not in along]
    shape, row = (tuple(target.shape[axis] for axis in axes) for axes in (others, along))
    if start is None or is_free(*row) or address.select_axes(along) != Affine.dense(row):
        return None
    if any(each.strides[axis] for each in addresses(start) for axis in along):
        return None
    starts = LazyValue(target.shape, start).view(shape, lambda each: each.select_axes(others))
    return starts, math.prod(row)
