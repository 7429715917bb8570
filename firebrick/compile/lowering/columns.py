"""Reads through concatenations along the last axis, such as those of a rotary embedding."""

import math

from firebrick.compile.ir.expressions import Expression, Load, loads, rewrite
from firebrick.compile.ir.kernel import Columns
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.formulas import viewed
from firebrick.runtime.sizes import is_free

MOST_BUFFERS = 6  # in one value's formulas, which join those of the kernel that takes them


def by_columns(context: LoweringContext, x: LazyValue) -> list[tuple[int, LazyValue]]:
    """`x` in pieces along its last axis, each with its start, that read no concatenation's copy."""
    width = x.shape[-1]
    for load in loads(x.element):
        parts, address = context.concatenated.get(load.buffer), load.address.normalised(x.shape)
        if not parts or load.indirect or is_free(address.offset, *address.strides):
            continue
        total = sum(part.shape[-1] for part in parts)
        if address.strides[-1] != 1 or any(stride % total for stride in address.strides[:-1]):
            continue
        first, start, part = address.offset % total, 0, parts[0]
        for part in parts:
            if first < start + part.shape[-1]:
                break
            start += part.shape[-1]
        if (inside := start + part.shape[-1] - first) < width:
            rest = by_columns(context, x.narrow(x.rank - 1, inside, width - inside))
            head = by_columns(context, x.narrow(x.rank - 1, 0, inside))
            return head + [(inside + at, piece) for at, piece in rest]
        whole = part.narrow(part.rank - 1, -start, total)
        if found := viewed(whole.element, whole.shape, address, x.shape):
            return by_columns(context, LazyValue(x.shape, _replaced(x.element, load, found)))
    return [(0, x)]


def _replaced(root: Expression, old: Load, new: Expression) -> Expression:
    return rewrite([root], lambda node: new if node is old else node)[0]


def formulas_of(context: LoweringContext, x: LazyValue) -> tuple[Columns, ...]:
    """What a kernel can compute in place of reading `x`. Nothing, if that takes many buffers."""
    pieces = by_columns(context, x)
    if len({load.buffer for _, piece in pieces for load in loads(piece.element)}) > MOST_BUFFERS:
        return ()
    return tuple(Columns(start, piece.shape[-1], piece.element) for start, piece in pieces)


def taken_over(context: LoweringContext, x: LazyValue) -> tuple[Columns, ...]:
    """The formulas of a value that has just been stored, which the caller must now store itself.

    Nothing if `x` is only part of its buffer, or if that is no plain copy or has been read.
    """
    buffer = x.load.buffer
    users = [each for each in context.statements if buffer in each.reads or buffer in each.writes]
    steps = zip(x.shape, x.load.address.strides, strict=True)
    is_whole = buffer.size == math.prod(size for size, stride in steps if stride)
    if not (formula := context.formulas.get(buffer)) or len(users) != 1 or not is_whole:
        return ()
    found = viewed(formula.element, formula.shape, x.load.address, x.shape)
    if formulas := formulas_of(context, LazyValue(x.shape, found)) if found else ():
        context.statements.remove(users[0])
    return formulas
