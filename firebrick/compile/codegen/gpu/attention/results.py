"""The keys that a tile of queries sees, their split among workgroups, and the forward results."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.attention.matrices import Stored, word
from firebrick.compile.codegen.gpu.attention.products import Fragment, Places
from firebrick.compile.codegen.gpu.attention.scores import Band, exp, larger
from firebrick.compile.codegen.gpu.attention.tiling import STEP, Job, Tiling
from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.keys import KeyRange, finite
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least, select
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import INT64, Load
from firebrick.compile.ir.kernel import AttentionOutput, AttentionParts, Kernel
from firebrick.runtime.sizes import bound, ceil_div, typical

# Keys are split until there are this many warps, which keep the memory busy.
WANTED_WARPS = 8 * MULTIPROCESSORS
MOST_SPLITS, MOST_SPLIT_BYTES = 128, 16 << 20
FEWEST_TILES = 4  # in a split of many queries, whose sums are costly to store and join
RUN = 4  # the columns that a lane joins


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


class Splits:
    """With few queries, `count` workgroups divide their keys, and a second kernel joins them.

    A split has whole tiles, so a call with few keys uses only the first few splits.
    """

    def __init__(
        self, launches: Launches, spec: Kernel, main_op: AttentionOutput, job: Job, tiling: Tiling
    ) -> None:
        self._launches, self._spec, self._main_op, self._tiling = launches, spec, main_op, tiling
        self._width = ceil_div(main_op.attention.value_width, STEP) * STEP
        groups, rows = job.heads * ceil_div(job.rows, tiling.rows), bound(job.rows)
        if isinstance(main_op, AttentionParts):
            self._fewest, wanted = 1, WANTED_WARPS // (max(typical(groups), 1) * tiling.warps)
        else:
            self._fewest, wanted = FEWEST_TILES, MULTIPROCESSORS // max(bound(groups), 1)
        size = max(bound(job.heads) * rows, 1)
        room = MOST_SPLIT_BYTES // (size * self._width * tiling.dtype.itemsize)
        possible = job.columns // (tiling.columns * self._fewest)
        self.count = max(1, min(wanted, room, possible, MOST_SPLITS))
        if self.count > 1:
            # A row of each is one query's, in one split of one head.
            self._sums, self._statistics = (
                Load(
                    launches.scratch(tiling.dtype, size * self.count * width),
                    Affine(0, (rows * self.count * width, width, self.count * width, 1)),
                )
                for width in (self._width, 2)
            )

    def share(self, seen: Seen, split: Index) -> tuple[Value, Value]:
        if self.count == 1:
            return seen.start, seen.stop
        length = self._length(seen)
        start = seen.start + length * word(self._launches.kernels[-1][0], split)
        return start, select(start + length < seen.stop, start + length, seen.stop)

    def write(
        self,
        kernel: Workgroup,
        memories: MemRefs,
        index: tuple[Index, Index],
        rows: Sequence[Value],
        left: Index,
        places: Places,
        softmax: Softmax,
    ) -> None:
        """`index` is the head's number and the split's."""
        queries = self._main_op.attention.queries
        sums = Stored(kernel, memories, self._sums, index, (queries, self._width))
        sums.write(rows, left, places, softmax.sums)
        pairs = list(map(list, zip(softmax.row_maxima, softmax.totals, strict=True)))
        statistics = Stored(kernel, memories, self._statistics, index, (queries, 2))
        statistics.write(rows, left, Places(places.first, [0, 1], 2), pairs)

    def join(self) -> None:
        """A warp takes 16 columns of one query. Its lanes are 4 across by 8 splits."""
        spec, main_op, tiling = self._spec, self._main_op, self._tiling
        kernel, memories = self._launches.begin(WARP)
        shape = spec.size, main_op.attention.queries, self._width // STEP
        across = STEP // RUN
        places = Places(kernel.lane % across * RUN, list(range(RUN)), RUN)

        def joined(combine: Callable[[Value, Value], Value], value: Value) -> Value:
            for bit in (across << n for n in range((WARP // across).bit_length() - 1)):
                value = combine(value, kernel.shuffle(value, "bfly", bit))
            return value

        def read(load: Load, split: Value, column: Index, lanes: int) -> list[Value]:
            first, stride, _, _ = load.address.strides
            at = head * first + (query * self.count + split.cast(INT64)) * stride + column
            vector = aligned(memories[load.buffer]).load(at, lanes)
            return [vector.lane(n) for n in range(lanes)]

        for item in kernel.share(math.prod(shape)):
            head, query, block = unravel(item, shape)
            batch, row, left = unravel(head, spec.shape), word(kernel, query), block * STEP
            seen = Seen(kernel, memories, spec, main_op, batch, row - row % tiling.rows, tiling)
            length = self._length(seen)
            used = (seen.stop - seen.start + length - 1) // length
            empty = kernel.unify(-math.inf, *[kernel.constant(0, tiling.dtype)] * (RUN + 1))
            first: Any = word(kernel, kernel.lane // across)
            with kernel.loop(first, used, RUN * WARP // across, empty) as (first, state):
                # Several splits at a time, so that their loads overlap.
                splits = [first + n * WARP // across for n in range(RUN)]
                found = [list(state)]
                for split in splits:
                    inside = select(split < used, split, first)
                    row_max, total = read(self._statistics, inside, 0, 2)
                    values = row_max, total, *read(self._sums, inside, places.first + left, RUN)
                    found.append(list(map(partial(select, split < used), values, empty)))
                row_max = reduce(partial(larger, kernel), (each[0] for each in found))
                state.update([row_max, *_rescaled(kernel, found, row_max)])
            row_max = joined(partial(larger, kernel), state[0])
            total, *sums = (joined(operator.add, x) for x in _rescaled(kernel, [state], row_max))
            for _ in kernel.when(kernel.lane < across):
                softmax = Softmax([row_max], [total], [sums])
                write_results(kernel, memories, main_op, batch, [row], left, places, softmax)

    def _length(self, seen: Seen) -> Any:
        """How many keys each split has."""
        most = self.count * self._tiling.columns
        tiles = greatest((seen.stop - seen.start + (most - 1)) // most, self._fewest)
        return tiles * self._tiling.columns


def _rescaled(kernel: Workgroup, parts: Sequence[Sequence[Value]], row_max: Value) -> list[Value]:
    """Adds up parts, each a maximum and then sums that are relative to it, under a new maximum."""
    sums = [kernel.constant(0, row_max.dtype)] * (len(parts[0]) - 1)
    for own, *values in parts:
        factor = exp(kernel, own - finite(row_max))
        sums = [fma(x, factor, total) for x, total in zip(values, sums, strict=True)]
    return sums
