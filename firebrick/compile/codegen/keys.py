"""What the attention kernels of all targets share: the keys that a query sees, and its scores."""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.elementary import tanh
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.values import Index, Value, greatest, select
from firebrick.compile.ir.kernel import Attention


class KeyRange:
    """A call's keys, which are numbered up to `end`. The first `before` are in the cache."""

    def __init__(
        self, kernel: Builder, memories: MemRefs, attention: Attention, batch: Sequence[Index]
    ) -> None:
        value, past = Point(kernel, memories, batch, -1, None).value, attention.past
        self.window = past.window if past else None
        self.before: Index = value(past.length) if past else 0
        self.end = self.before + (value(attention.count) if attention.count else attention.keys)

    def first_seen(self, query: Index) -> Index:
        return greatest(self.before + query - (self.window - 1), 0) if self.window else 0

    def part(self, number: Index, parts: int) -> tuple[Index, Index]:
        """One of some even shares of the keys that the first query sees."""
        first = self.first_seen(0)
        start, stop = (first + (self.end - first) * (number + n) // parts for n in (0, 1))
        return start, stop


def capped(score: Value, softcap: float | None) -> Value:
    return tanh(score / softcap) * softcap if softcap else score


def larger(a: Value, b: Value) -> Value:
    """A maximum that may drop a NaN. That is safe, since the NaN still reaches its own weight."""
    return select(a > b, a, b)


def finite(row_max: Value) -> Value:
    return select(row_max.eq(-math.inf), 0, row_max)
