"""A convolution's axes: which positions and taps meet along each, and its matmuls' loops."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from firebrick.runtime.sizes import bound, bounds, ceil_div, multiple_of


@dataclass(frozen=True)
class Phases:
    """`count` consecutive positions of x, whose gradients read the same positions of y.

    Each takes `taps` taps of the weight, and the pattern `repeats` along x.
    """

    first: int
    first_tap: int
    first_source: int
    taps: int
    repeats: int  # one stride apart
    count: int = 1


@dataclass(frozen=True)
class SpatialAxis:
    """One spatial axis: y[i] sums weight[tap] * x[i * stride + tap * dilation - padding]."""

    x_size: int
    y_size: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def x_margins(self) -> tuple[int, int]:
        end = (self.y_size - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.padding, max(0, bound(end - self.padding - self.x_size))

    @property
    def y_margins(self) -> tuple[int, int]:
        phases = self.phases()
        before = ((each.taps - 1) * self.source_step - each.first_source for each in phases)
        after = (each.first_source + each.repeats - self.y_size for each in phases)
        return max([0, *before]), max([0, *bounds(after)])

    @property
    def tap_step(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def source_step(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    def phases(self) -> list[Phases]:
        """Groups the positions of x by the taps that reach them, for the input gradient.

        With a stride, only some taps reach each position. Positions that none reach are left out.
        """
        found: list[Phases] = []
        for first in range(min(self.stride, bound(self.x_size))):
            reaches = [first + self.padding - tap * self.dilation for tap in range(self.taps)]
            if not (taps := [t for t, reach in enumerate(reaches) if reach % self.stride == 0]):
                continue
            repeats = ceil_div(self.x_size - first, self.stride)
            new = Phases(first, taps[0], reaches[taps[0]] // self.stride, len(taps), repeats)
            n = found[-1].count if found else 0
            if found[-1:] == [replace(new, first=first - n, first_tap=taps[0] - n, count=n)]:
                new = replace(found.pop(), count=n + 1)
            found.append(new)
        return found


@dataclass(frozen=True)
class MatmulAxis:
    """One loop of a matmul, and its stride in the result and in each operand."""

    size: int
    target: int = 0
    left: int = 0
    right: int = 0


def along_right(summed: Sequence[MatmulAxis]) -> list[MatmulAxis]:
    """In the order of the right operand's memory."""
    return sorted(summed, key=lambda axis: -bound(abs(axis.right)))


def is_one_run(summed: Sequence[MatmulAxis]) -> bool:
    """Whether both operands step evenly through the whole sum."""
    axes = [axis for axis in along_right(summed) if axis.size != 1]
    return all(
        (outer.left, outer.right) == (inner.left * inner.size, inner.right * inner.size)
        for outer, inner in itertools.pairwise(axes)
    )


def in_pairs(summed: list[MatmulAxis]) -> tuple[list[MatmulAxis], list[MatmulAxis]]:
    """Takes an axis of 2 out of the last even one, since bfloat16 is multiplied in pairs."""
    for at, axis in reversed(list(enumerate(summed))):
        if multiple_of(axis.size) % 2 == 0:
            halved = MatmulAxis(axis.size // 2, 0, 2 * axis.left, 2 * axis.right)
            return [*summed[:at], halved, *summed[at + 1 :]], [replace(axis, size=2)]
    return summed, []


def in_parts(
    summed: Sequence[MatmulAxis], most: int, part_size: int
) -> tuple[list[MatmulAxis], list[MatmulAxis]]:
    """Splits a sum into at most `most` equal parts. Returns the axes across and within parts."""
    across, within = [], []
    for axis in summed:
        parts = max(n for n in range(1, max(most, 1) + 1) if multiple_of(axis.size) % n == 0)
        parts = axis.size if bound(axis.size) <= most else parts
        size = axis.size // parts
        across.append(MatmulAxis(parts, part_size, axis.left * size, axis.right * size))
        within.append(replace(axis, size=size))
        most, part_size = most // bound(parts), part_size * parts
    return across, within
