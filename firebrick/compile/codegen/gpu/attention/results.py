"""The keys that a tile of queries sees, and what the forward pass writes for it."""

from collections.abc import Sequence
from typing import NamedTuple

from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.attention.matrices import Stored, word
from firebrick.compile.codegen.gpu.attention.products import Fragment, Places
from firebrick.compile.codegen.gpu.attention.scores import Band
from firebrick.compile.codegen.gpu.attention.tiling import Tiling
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.keys import KeyRange, finite
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import INT64
from firebrick.compile.ir.kernel import AttentionOutput, AttentionParts, Kernel


class Softmax(NamedTuple):
    """A thread's rows over some of the keys. Totals and sums are relative to the row's maximum."""

    row_maxima: list[Value]
    totals: list[Value]
    sums: Fragment


class Seen:
    """The keys from `start` to `stop`, which are those that the queries from `top` on can see."""

    def __init__(
        self,
        kernel: Workgroup,
        memories: MemRefs,
        spec: Kernel,
        main_op: AttentionOutput,
        batch: Sequence[Index],
        top: Value,
        tiling: Tiling,
    ) -> None:
        attention, keys = main_op.attention, KeyRange(kernel, memories, main_op.attention, batch)
        start, end = keys.first_seen(top.cast(INT64)), keys.end
        if isinstance(main_op, AttentionParts):
            start, end = keys.part(batch[-1], spec.shape[-1])
        self.before, self.band = keys.before, Band(attention.queries, end)
        self.start, self.stop = word(kernel, start), word(kernel, end)
        if attention.causal:
            high = word(kernel, keys.before) + 1
            low = high - keys.window if keys.window else None
            self.band = Band(attention.queries, end, low, high)
            self.stop = word(kernel, least(top + high + (tiling.rows - 1), self.stop))


def write_results(
    kernel: Workgroup,
    memories: MemRefs,
    main_op: AttentionOutput,
    batch: Sequence[Index],
    rows: Sequence[Value],
    left: Index,
    places: Places,
    softmax: Softmax,
) -> None:
    """A query that sees no key gives zeros, as in torch."""
    attention, is_part = main_op.attention, isinstance(main_op, AttentionParts)
    factors = [select(total.eq(0), int(is_part), 1 / total) for total in softmax.totals]
    values = [[x * factor for x in row] for row, factor in zip(softmax.sums, factors, strict=True)]
    shape = attention.queries, attention.value_width
    Stored(kernel, memories, main_op.output, batch, shape).write(rows, left, places, values)
    for row, row_max, factor in zip(rows, softmax.row_maxima, factors, strict=True):
        for _ in kernel.when((places.first + left).eq(0) & (row < attention.queries)):
            point = Point(kernel, memories, [*batch, row.cast(INT64), 0], -1, None)
            point.store(attention.row_max, row_max if is_part else finite(row_max))
            point.store(attention.reciprocal_sum, factor)
