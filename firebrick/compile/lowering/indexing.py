"""Rules for reading and writing at indices that come from data.

An index that could be out of range is checked. A bad one is replaced, so that no kernel leaves its
tensor, and makes the runtime raise IndexError.
"""

import itertools
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import INT64, Expression, Load, apply, rewrite
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.ranges import range_of
from firebrick.compile.lowering.scattering import scattered
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.weights import Weight
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import (
    always,
    bound,
)

LARGE_SOURCE = 1 << 18

Indices = Sequence[LazyValue | None]


def gather_along(source: LazyValue, axis: int, index: LazyValue) -> LazyValue:
    """source[i, index[i, j, k], k] for axis 1. `source` must be stored, and `index` in range."""
    axes = [None if other == axis else other for other in range(source.rank)]
    return addressed(source, index.shape, axes, {axis: index.element})


def addressed(
    source: LazyValue, shape: Shape, axes: Sequence[int | None], indices: dict[int, Expression]
) -> LazyValue:
    """Indexes a stored `source`, and returns a value of `shape`.

    `indices` index some axes of the source. `axes` names the source axis that each axis of the
    result runs along, or None.
    """
    address = source.load.address
    terms = [apply("mul", index, address.strides[axis]) for axis, index in indices.items()]
    indirect = reduce(partial(apply, "add"), terms)
    return LazyValue(shape, Load(source.load.buffer, address.select_axes(axes), indirect))


def clamped(index: Expression, size: int) -> Expression:
    return apply("minimum", apply("maximum", index, 0), size - 1)


def checked(
    context: LoweringContext, index: LazyValue, size: int, *, wraps: bool = False
) -> LazyValue:
    """Returns an int64 index that is always in range, and adds a run-time check if it needs one.

    With `wraps`, a negative index counts from the end.
    """
    if index.dtype.kind != "i":
        raise NotImplementedError("a mask selects a number of elements that depends on the data")
    if size == 0 and index.size:
        raise NotImplementedError("it indexes an axis of size 0")
    index = context.reusable(index).cast(INT64)
    low, high = range_of(index, context.ranges)
    if always(low, operator.ge, 0) and always(high, operator.lt, size):
        return index
    at, lowest = index.element, -size if wraps else 0
    outside = apply("bitwise_or", apply("lt", at, lowest), apply("ge", at, size))
    problem = f"An index is out of range: it must be from {lowest} to {size - 1}"
    context.refuse_where(LazyValue(index.shape, outside), problem, is_index=True)
    if wraps:
        at = apply("where", apply("lt", at, 0), apply("add", at, size), at)
    return LazyValue(index.shape, apply("where", outside, 0, at))


def _advanced(
    context: LoweringContext, source: LazyValue, indices: Indices, *, wraps: bool
) -> LazyValue:
    """source[indices], by numpy's rules."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    block = _broadcast_shape([index.shape for index in given.values()])
    others = [axis for axis in range(source.rank) if axis not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    axes = [*others[:at], *[None] * len(block), *others[at:]]
    sizes = [source.shape[axis] for axis in others]
    shape, end = (*sizes[:at], *block, *sizes[at:]), at + len(block)
    elements = {}
    for axis, index in given.items():
        safe = checked(context, index, source.shape[axis], wraps=wraps) if all(block) else index
        elements[axis] = safe.cast(INT64).place(shape, range(end - index.rank, end)).element
    return addressed(source, shape, axes, elements)


def _broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]


def _at_least_1d(context: LoweringContext, x: LazyValue) -> LazyValue:
    return x if x.rank else context.reshape(x, (1,))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(context: LoweringContext, out: Type, x: LazyValue, indices: Indices) -> LazyValue:
    return _advanced(context, context.stored(x), indices, wraps=True)


@lowers(aten.index_select.default)
def _index_select(
    context: LoweringContext, out: Type, x: LazyValue, dim: int, index: LazyValue
) -> LazyValue:
    source = context.stored(_at_least_1d(context, x))
    selected = _advanced(context, source, [*[None] * x.axis(dim), index], wraps=False)
    return context.reshape(selected, out.shape)


@lowers(aten.embedding.default)
def _embedding(
    context: LoweringContext, out: Type, table: LazyValue, index: LazyValue, *options: Any
) -> LazyValue:
    if not Weight.of(table.element):
        return _advanced(context, context.stored(table), [index], wraps=False)
    safe = checked(context, index, table.shape[0]).place(out.shape, range(index.rank))

    def looked_up(node: Expression) -> Expression:
        if not isinstance(node, Load):
            return node
        axes = [*[None] * index.rank, 1]
        return addressed(LazyValue(table.shape, node), out.shape, axes, {0: safe.element}).element

    return LazyValue(out.shape, rewrite([table.element], looked_up)[0])


@lowers(aten.gather.default)
def _gather(
    context: LoweringContext,
    out: Type,
    x: LazyValue,
    dim: int,
    index: LazyValue,
    sparse_grad: bool = False,
) -> LazyValue:
    if not index.size:
        return LazyValue.full(out.shape, 0, out.dtype)
    source, axis = context.stored(_at_least_1d(context, x)), x.axis(dim)
    index = checked(context, _at_least_1d(context, index), source.shape[axis])
    taken = gather_along(source, axis, index)
    # Left lazy, the gather would keep the whole source alive for the sake of a few elements.
    is_few = bound(source.size) >= max(LARGE_SOURCE, 256 * bound(index.size))
    is_few &= not source.load.buffer.place
    return context.reshape(context.copy(taken) if is_few else taken, out.shape)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(
    context: LoweringContext,
    out: Type,
    old: LazyValue,
    indices: Indices,
    new: LazyValue,
    accumulate: bool = False,
) -> LazyValue:
    result = context.copy(old)
    target = _advanced(context, result, indices, wraps=True)
    new = context.reshape(new, new.shape[max(new.rank - target.rank, 0) :]).cast(out.dtype)
    axis = next(axis for axis, index in enumerate(indices) if index is not None)
    new = context.broadcast(new, target.shape)
    return scattered(context, old, result, target, new, "add" if accumulate else None, axis)


@lowers(primitives.scatter)
def _scatter(
    context: LoweringContext,
    out: Type,
    old: LazyValue,
    dim: int,
    index: LazyValue,
    new: LazyValue,
    function: str | None,
) -> LazyValue:
    result, axis = context.copy(old), old.axis(dim)
    # An expanded index is checked and read once for each of its own elements.
    index = context.reusable(index)
    distinct = index
    if index.is_stored:
        distinct = LazyValue(index.load.address.distinct(index.shape), index.element)
    index = checked(context, distinct, old.shape[axis]).place(index.shape, range(index.rank))
    return scattered(context, old, result, gather_along(result, axis, index), new, function, axis)
