"""Replaces loads by the expressions that were stored, so that the store may become dead."""

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from firebrick.compile.codegen.iteration import Axes
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, addresses, reindex, rewrite
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.sizes import (
    always,
    bound,
    limits,
)


def inlined(array: LazyValue, definitions: Mapping[Buffer, LazyValue]) -> LazyValue:
    """Recomputes `array` from the `definitions` of the buffers that it loads.

    A buffer with fewer elements than the array stays a load, since each element would be recomputed
    several times.
    """
    steps = zip(array.shape, *(a.strides for a in addresses(array.element)), strict=True)
    size = math.prod(length for length, *strides in steps if any(strides))

    @cache
    def definition_at(buffer: Buffer, address: Affine) -> Expression:
        definition = definitions.get(buffer) if bound(buffer.size) >= bound(size) else None
        found = definition and viewed(definition, address, array.shape)
        return rewrite([found], expand)[0] if found else Load(buffer, address)

    def expand(node: Expression) -> Expression:
        is_direct = isinstance(node, Load) and node.indirect is None
        return definition_at(node.buffer, node.address) if is_direct else node  # type: ignore[union-attr]

    return replace(array, element=rewrite([array.element], expand)[0])


def viewed(definition: LazyValue, address: Affine, shape: Shape) -> Expression | None:
    """The definition, evaluated at the flat positions that `address` gives.

    None if that is not affine, as when a step would carry from one of the definition's axes into
    the next.
    """
    axes = Axes.merged(definition.shape, range(definition.rank), addresses(definition.element))
    strides = address.normalised(shape).strides
    if any(limits(stride)[0] < 0 for stride in strides):
        return None
    start, *steps = (_digits(number, axes.shape) for number in (address.offset, *strides))
    for axis, size in enumerate(axes.shape):
        last = start[axis] + sum(s[axis] * (n - 1) for s, n in zip(steps, shape, strict=True))
        if not always(last, operator.lt, size):
            return None

    def change(old: Affine) -> Affine:
        own = old.select_axes(axes.sources).strides
        first, *rest = (sum(map(operator.mul, digits, own)) for digits in (start, *steps))
        return Affine(old.offset + first, tuple(rest))

    return reindex([definition.element], change)[0]


def _digits(number: int, shape: Shape) -> list[int]:
    digits = []
    for size in reversed(shape[1:]):
        # Any digits will do if no step carries. Dividing 1 by a free size would not give 0.
        number, digit = (0, number) if bound(number) < bound(size) else divmod(number, size)
        digits.append(digit)
    return [number, *reversed(digits)]
