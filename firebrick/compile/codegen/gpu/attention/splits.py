"""With few queries, several workgroups divide their keys, and a second kernel joins the sums."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu import teams
from firebrick.compile.codegen.gpu.attention.matrices import Stored, word
from firebrick.compile.codegen.gpu.attention.products import Places
from firebrick.compile.codegen.gpu.attention.results import Seen, Softmax, write_results
from firebrick.compile.codegen.gpu.attention.scores import exp, larger
from firebrick.compile.codegen.gpu.attention.tiling import STEP, Job, Tiling
from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.keys import finite
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import INT64, Load
from firebrick.compile.ir.kernel import AttentionOutput, AttentionParts, Kernel
from firebrick.runtime.sizes import bound, ceil_div, typical

# Keys are split until there are this many warps, which keep the memory busy.
WANTED_WARPS = 8 * MULTIPROCESSORS
MOST_SPLITS, MOST_SPLIT_BYTES = 128, 16 << 20
FEWEST_TILES = 4  # in a split of many queries, whose sums are costly to store and join
RUN, AT_ONCE = 4, 4  # the columns that a lane joins, and the splits whose loads overlap


class Splits:
    """There are `count`. Each has whole tiles, so a call with few keys uses only the first few."""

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

    def share(self, seen: Seen, split: Value) -> tuple[Value, Any]:
        if self.count == 1:
            return seen.start, seen.stop
        length = self._length(seen)
        start = seen.start + length * split
        return start, least(start + length, seen.stop)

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

        team = teams.Team(kernel, WARP // across, across)

        def read(load: Load, split: Any, column: Index, lanes: int) -> list[Value]:
            first, stride, _, _ = load.address.strides
            at = head * first + (query * self.count + split.cast(INT64)) * stride + column
            return teams.lanes_of(aligned(memories[load.buffer]).load(at, lanes))

        for item in kernel.share(math.prod(shape)):
            head, query, block = teams.split(item, shape)
            batch, row, left = teams.split(head, spec.shape), word(kernel, query), block * STEP
            seen = Seen(kernel, memories, spec, main_op, batch, row - row % tiling.rows, tiling)
            length = self._length(seen)
            used = (seen.stop - seen.start + length - 1) // length
            empty = kernel.unify(-math.inf, *[kernel.constant(0, tiling.dtype)] * (RUN + 1))
            with kernel.loop(word(kernel, team.member), used, AT_ONCE * team.size, empty) as loop:
                first, state = loop
                found = [list(state)]
                for split, is_used in teams.batch(first, team.size, AT_ONCE, used):
                    row_max, total = read(self._statistics, split, 0, 2)
                    values = row_max, total, *read(self._sums, split, places.first + left, RUN)
                    found.append(list(map(partial(teams.either, is_used), values, empty)))
                row_max = reduce(partial(larger, kernel), (each[0] for each in found))
                state.update([row_max, *_rescaled(kernel, found, row_max)])
            row_max = team.combine("maximum", state[0])
            total, *sums = (team.combine("add", x) for x in _rescaled(kernel, [state], row_max))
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
