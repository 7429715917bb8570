"""Gives the expression that a buffer was stored from, in place of a load of that buffer."""

import operator

from firebrick.compile.codegen.iteration import Axes
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Expression, addresses, reindex
from firebrick.runtime.sizes import always, bound, limits


def viewed(formula: Expression, stored: Shape, address: Affine, shape: Shape) -> Expression | None:
    """The formula of a dense array of shape `stored`, at the flat positions that `address` gives.

    None if that is not affine, as when a step would carry from one of the array's axes into
    the next.
    """
    axes = Axes.merged(stored, range(len(stored)), addresses(formula))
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

    return reindex([formula], change)[0]


def _digits(number: int, shape: Shape) -> list[int]:
    digits = []
    for size in reversed(shape[1:]):
        # Any digits will do if no step carries. Dividing 1 by a free size would not give 0.
        number, digit = (0, number) if bound(number) < bound(size) else divmod(number, size)
        digits.append(digit)
    return [number, *reversed(digits)]
