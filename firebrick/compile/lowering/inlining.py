"""Reading a stored tensor's formula in its place, so that the store may turn out to be unused."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from firebrick.compile.codegen.iteration import Axes
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, addresses, reindex, rewrite
from firebrick.compile.lowering.values import LazyValue


def inlined(array: LazyValue, formulas: Mapping[Buffer, LazyValue]) -> LazyValue:
    """The same values, without the buffers that have one for each and a known formula."""
    steps = zip(array.shape, *(a.strides for a in addresses(array.element)), strict=True)
    size = math.prod(length for length, *strides in steps if any(strides))

    @cache
    def formula_at(buffer: Buffer, address: Affine) -> Expression:
        formula = formulas.get(buffer) if buffer.size >= size else None
        found = formula and _viewed(formula, address, array.shape)
        return rewrite([found], expand)[0] if found else Load(buffer, address)

    def expand(node: Expression) -> Expression:
        is_direct = isinstance(node, Load) and node.indirect is None
        return formula_at(node.buffer, node.address) if is_direct else node  # type: ignore[union-attr]

    return replace(array, element=rewrite([array.element], expand)[0])


def _viewed(formula: LazyValue, address: Affine, shape: Shape) -> Expression | None:
    """The formula at the places that `address` gives, unless a step carries between its axes."""
    axes = Axes.merged(formula.shape, range(formula.rank), addresses(formula.element))
    strides = address.normalised(shape).strides
    if min(strides, default=0) < 0:
        return None
    start, *steps = (_digits(number, axes.shape) for number in (address.offset, *strides))
    for axis, size in enumerate(axes.shape):
        if start[axis] + sum(s[axis] * (n - 1) for s, n in zip(steps, shape, strict=True)) >= size:
            return None

    def change(old: Affine) -> Affine:
        own = old.select_axes(axes.sources).strides
        first, *rest = (sum(map(int.__mul__, digits, own)) for digits in (start, *steps))
        return Affine(old.offset + first, tuple(rest))

    return reindex([formula.element], change)[0]


def _digits(number: int, shape: Shape) -> list[int]:
    digits = []
    for size in reversed(shape[1:]):
        number, digit = divmod(number, size)
        digits.append(digit)
    return [number, *reversed(digits)]
