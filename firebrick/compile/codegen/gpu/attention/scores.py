"""What happens to each score of a tile: the scale, the cap, the bias, the mask and dropout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firebrick.compile.codegen.elementary import exp_nonpositive
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.attention.matrices import divides, word
from firebrick.compile.codegen.gpu.attention.products import Fragment, Products, flat, in_rows
from firebrick.compile.codegen.gpu.teams import all_of, either
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.keys import capped
from firebrick.compile.codegen.values import Index, Value, fma, least
from firebrick.compile.ir.expressions import FLOAT32, INT32, INT64, Expression
from firebrick.compile.ir.kernel import Attention


@dataclass(frozen=True)
class Band:
    """Of `rows` by `columns` scores, row r sees the columns from r + `low` to before r + `high`."""

    rows: int
    columns: Index
    low: Value | None = None
    high: Value | None = None


class Scores:
    """For a workgroup's rows from `top` on. They are queries, or if `transposed`, keys."""

    def __init__(
        self,
        products: Products,
        memories: MemRefs,
        attention: Attention,
        batch: Sequence[Index],
        top: Value,
        band: Band,
        *,
        transposed: bool = False,
    ) -> None:
        self._products, self._kernel, self._tiling = products, products.kernel, products.tiling
        self._memories, self._attention, self._batch = memories, attention, batch
        self._top, self._band, self._transposed = top, band, transposed
        self.rows = [top + row.cast(INT32) for row in products.rows]

    def of(self, dots: Fragment, first: Value) -> Fragment:
        """The scores of the tile whose columns start at `first`. Hidden ones are minus infinity."""
        attention = self._attention
        scale, cap = attention.scale, attention.softcap
        if attention.bias is None:
            return self._masked(each(lambda x: capped(x * scale, cap), dots), first)

        def biased(dot: Value, bias: Value) -> Value:
            return capped(dot * scale, cap) + bias if cap else fma(dot, scale, bias)

        return self._masked(each(biased, dots, self._evaluated(attention.bias, first)), first)

    def dropout(self, first: Value) -> Callable[[Fragment], Fragment]:
        """What applies the tile's dropout. It draws once, however often it is applied."""
        if self._attention.dropout is None:
            return lambda values: values
        factors = self._evaluated(self._attention.dropout, first)
        return lambda values: each(Value.__mul__, values, factors)

    def at(self, expression: Expression, query: Index, key: Index = 0) -> Value:
        point = Point(self._kernel, self._memories, [*self._batch, query, key], -1, None)
        return point.value(expression)

    def inside_rows(self) -> list[Value]:
        return [self._inside(row, self._band.rows, self._tiling.rows) for row in self.rows]

    def inside_column(self, column: Value) -> Value:
        return self._inside(column, self._band.columns, self._tiling.columns)

    def _inside(self, number: Value, count: Index, side: int) -> Value:
        """As an index. A tile's padding repeats the last row or column."""
        last: Any = number if divides(side, count) else least(number, word(self._kernel, count) - 1)
        return last.cast(INT64)

    def _evaluated(self, expression: Expression, first: Value) -> Fragment:
        places, order = self._products.score_places, -1 if self._transposed else 1
        start = first + places.first.cast(INT32)
        if divides(self._tiling.columns, self._band.columns):
            columns = [start.cast(INT64) + at for at in places.offsets]
        else:
            columns = [self.inside_column(start + at) for at in places.offsets]
        rows = self.inside_rows()
        return [[self.at(expression, *(row, x)[::order]) for x in columns] for row in rows]

    def _masked(self, scores: Fragment, first: Value) -> Fragment:
        kernel, band, tiling = self._kernel, self._band, self._tiling
        places, end = self._products.score_places, word(kernel, band.columns)
        is_whole = divides(tiling.columns, band.columns)
        is_clear = all_of(
            is_whole or first + tiling.columns <= end,
            band.high is None or first + tiling.columns <= self._top + band.high,
            band.low is None or first >= self._top + band.low + (tiling.rows - 1),
        )
        if not isinstance(is_clear, Value):
            return scores
        # A loop of one turn or none is a branch that has results.
        with kernel.loop(0, (~is_clear).cast(INT32), carry=flat(scores)) as (_, carried):
            start, masked = first + places.first.cast(INT32), []
            for row, values in zip(self.rows, scores, strict=True):
                stop = end if band.high is None else least(row + band.high, end)
                for at, value in zip(places.offsets, values, strict=True):
                    is_seen = all_of(
                        (is_whole and band.high is None) or stop - start > at,
                        band.low is None or row + band.low - start <= at,
                    )
                    masked.append(either(is_seen, value, -math.inf))
            carried.update(masked)
        return in_rows(carried, len(scores))


def each(function: Callable[..., Value], *fragments: Fragment) -> Fragment:
    return [list(map(function, *rows)) for rows in zip(*fragments, strict=True)]


def exp(kernel: Workgroup, x: Value) -> Value:
    """For x <= 0. sm_70's kernels also run on a CPU, which has no ex2."""
    if x.dtype != FLOAT32 or not kernel.gpu.tensor_cores:
        return exp_nonpositive(x)
    return kernel.intrinsic("nvvm.ex2.approx.ftz.f", x * math.log2(math.e), results=[FLOAT32])[0]


def larger(kernel: Workgroup, a: Value, b: Value) -> Value:
    """A maximum that drops a NaN, so that lanes agree on it. The NaN reaches its own weight."""
    return kernel.intrinsic("maxnum", a, b, results=[a.dtype])[0]
