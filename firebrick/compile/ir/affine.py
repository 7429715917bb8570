"""Linear functions of an index, which is all that views and addresses are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from firebrick.runtime.sizes import bound, maximum, minimum

Shape = tuple[int, ...]
"""Sizes, strides and offsets may be free; see `runtime.sizes`."""


@dataclass(frozen=True)
class Affine:
    """offset + sum(index[axis] * strides[axis]), counted in elements."""

    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> "Affine":
        """A layout without gaps, whose axes run from slowest to fastest in `order`."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step if shape[axis] != 1 else 0
            step *= shape[axis] or 1
        return Affine(0, tuple(strides))

    def normalised(self, shape: Shape) -> "Affine":
        """Equal functions over `shape` become equal objects."""
        pairs = zip(self.strides, shape, strict=True)
        return Affine(self.offset, tuple(stride if size != 1 else 0 for stride, size in pairs))

    def distinct(self, shape: Shape) -> Shape:
        """`shape`, with 1 for each axis along which the address only repeats."""
        return tuple(n if stride else 1 for n, stride in zip(shape, self.strides, strict=True))

    def select_axes(self, axes: Sequence[int | None]) -> "Affine":
        """Permute, drop and broadcast: each new axis names an old one, or None to repeat."""
        return Affine(self.offset, tuple(0 if a is None else self.strides[a] for a in axes))

    def sliced(self, axis: int, start: int, step: int = 1) -> "Affine":
        strides = list(self.strides)
        strides[axis] *= step
        return Affine(self.offset + start * self.strides[axis], tuple(strides))

    def reshaped(self, old: Shape, new: Shape) -> "Affine | None":
        """The same function over a row-major reshape, if that is linear too."""
        if math.prod(old) == 0:
            return Affine(self.offset, (0,) * len(new))
        runs: list[list[int]] = []  # [size, stride] of axes that merge, fastest first
        for size, stride in zip(reversed(old), reversed(self.strides), strict=True):
            if size == 1:
                continue
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= size
            else:
                runs.append([size, stride])
        strides = []
        for size in reversed(new):
            if size == 1:
                strides.append(0)
                continue
            length, stride = runs[0]
            if length % size:
                return None
            strides.append(stride)
            runs[:1] = [[length // size, stride * size]] if length != size else []
        return Affine(self.offset, tuple(reversed(strides)))

    def slowest_first(self) -> list[int]:
        return sorted(range(len(self.strides)), key=lambda axis: -bound(abs(self.strides[axis])))

    def reach(self, shape: Sequence[int]) -> tuple[int, int]:
        """The lowest and the highest address, in a call where `shape` is not empty."""
        pairs = list(zip(self.strides, shape, strict=True))
        down, up = (
            sum(pick(stride, 0) * (size - 1) for stride, size in pairs)
            for pick in (minimum, maximum)
        )
        return self.offset + down, self.offset + up


def are_apart(first: tuple[Affine, Shape], second: tuple[Affine, Shape]) -> bool:
    """Whether two addresses, each over a fixed shape, are sure never to meet.

    They are if their ranges are apart, or those of their remainders by one of the strides, as for
    the columns of a margin and the rest of a padded image.
    """

    def remainders(address: Affine, shape: Shape, period: int) -> tuple[int, int]:
        return Affine(address.offset, tuple(x % period for x in address.strides)).reach(shape)

    (low, high), (other_low, other_high) = first[0].reach(first[1]), second[0].reach(second[1])
    if high < other_low or other_high < low:
        return True
    for period in {abs(stride) for stride in first[0].strides + second[0].strides} - {0}:
        (low, high), (other_low, other_high) = (remainders(*x, period) for x in (first, second))
        if high - low < (other_low - low) % period < period - (other_high - other_low):
            return True
    # A margin on both sides spans what lies between them, so its sides are taken one at a time.
    for (address, shape), other in (first, second), (second, first):
        if 2 in shape:
            axis = shape.index(2)
            side = (*shape[:axis], 1, *shape[axis + 1 :])
            return all(are_apart((address.sliced(axis, n), side), other) for n in (0, 1))
    return False


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def reordered(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)
