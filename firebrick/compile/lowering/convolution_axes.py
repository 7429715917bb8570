"""Which positions and taps of a convolution meet, along one of its spatial axes."""

import math
from dataclasses import dataclass, replace

from firebrick.runtime.sizes import bound, bounds, ceil_div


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
