"""Replaces loads by the expressions that were stored, so that the store may become dead."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Buffer, Expression, Load, addresses, rewrite
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.formulas import viewed
from firebrick.runtime.sizes import (
    bound,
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
        found = definition and viewed(definition.element, definition.shape, address, array.shape)
        return rewrite([found], expand)[0] if found else Load(buffer, address)

    def expand(node: Expression) -> Expression:
        is_direct = isinstance(node, Load) and node.indirect is None
        return definition_at(node.buffer, node.address) if is_direct else node  # type: ignore[union-attr]

    return replace(array, element=rewrite([array.element], expand)[0])
