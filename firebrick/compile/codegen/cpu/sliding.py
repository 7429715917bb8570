"""Sums of products over a sliding window, such as the three passes of a depthwise convolution.

Vectors run across the channels. A tile of neighbouring results stays in registers while a few terms
are added to each, so that one load serves every result whose window holds it. For a weight gradient
the results are the taps, and the terms are the pixels.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.reduction import LONGEST_SINGLE_SUM, Merged
from firebrick.compile.codegen.cpu.sweeping import Sweep
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost, offset
from firebrick.compile.codegen.iteration import fold, parallel, vectors
from firebrick.compile.codegen.values import Index, Value, fma, least
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Apply, Load, loads
from firebrick.compile.ir.kernel import Kernel, Reduction, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, is_free

TILE_WIDTH = 8  # enough independent sums to hide the latency of an FMA
# With more taps than a few, rows of results go in blocks, whose windows overlap in L1.
FEW_TAPS, BLOCK_ROWS = 9, 4
MOST_TERMS = 1 << 14  # of a window's sum, which stays in float32 as a matmul's does
UNROLLED_EPILOGUE = 24  # a costlier one runs in a loop, to keep the code short


@dataclass(frozen=True)
class Window:
    """A reduction of `moving` times `fixed`, whose last kept axes are positions and channels.

    `fixed` is the same at every position.
    """

    merged: Merged
    moving: Load
    fixed: Load

    @staticmethod
    def of(spec: Kernel) -> "Window | None":
        match spec.main_op:
            case Reduction("add", _, Apply("mul", (Load(indirect=None), Load(indirect=None)))):
                merged = Merged.of(spec, spec.main_op)
            case _:
                return None
        channels = len(merged.kept) - 1
        if not channels or merged.operand.dtype.kind != "f":
            return None
        for moving, fixed in itertools.permutations(merged.operand.operands):  # type: ignore[union-attr]
            assert isinstance(moving, Load) and isinstance(fixed, Load)
            step, lane = moving.address.strides[channels - 1 : channels + 1]
            overlaps = bound(moving.buffer.size) < bound(spec.elements)
            if (
                step
                and lane == 1
                and fixed.address.strides[channels - 1 : channels + 1] == (0, 1)
                and bound(math.prod(merged.reduced))
                <= (MOST_TERMS if overlaps else LONGEST_SINGLE_SUM)
            ):
                return Window(merged, moving, fixed)
        return None


def sliding(
    kernel: Builder, memories: MemRefs, spec: Kernel, window: Window, unit: VectorUnit
) -> None:
    _Sliding(kernel, memories, window, unit).emit(spec)


class _Sliding:
    """The index is (*outer, row, position, channel, *terms)."""

    def __init__(
        self, kernel: Builder, memories: MemRefs, window: Window, unit: VectorUnit
    ) -> None:
        self.kernel, self.memories, self.window = kernel, memories, window
        self.kept, self.reduced = window.merged.kept, window.merged.reduced
        self.rank, self.dtype = len(self.kept), window.moving.dtype
        # Rows are worth taking together only if they too share `fixed`.
        self.has_rows = self.rank > 2 and not window.fixed.address.strides[self.rank - 3]
        self.rows = self.kept[-3] if self.has_rows else 1
        self.width = _even_part(self.kept[-2], TILE_WIDTH)
        sums = unit.tile_rows * unit.tile_vectors
        self.height = self.rows if not is_free(self.rows) and self.rows * self.width <= sums else 1
        # Few results take two vectors of channels, so that their FMAs need not wait.
        count = self.height * self.width
        wide = 2 if 2 * count < sums and count < TILE_WIDTH - 1 else 1
        self.lanes = min(unit.lanes(self.dtype) * wide, bound(self.kept[-1]))
        # A matmul's tile leaves four registers over. They are for `moving` and `fixed`.
        self.depth = _even_part(self.reduced[-1], min((sums + 4) // wide - count - 1, TILE_WIDTH))
        self.epilogue_cost = cost(*store_expressions(window.merged.epilogue))

    def emit(self, spec: Kernel) -> None:
        kernel, (*outer, size, channels) = self.kernel, self.kept
        outer = outer[:-1] if self.has_rows else outer
        is_wide = len(self.reduced) > 1 and bound(math.prod(self.reduced)) > FEW_TAPS
        block = max(self.height, _even_part(self.rows, BLOCK_ROWS if is_wide else 1))
        items = (*outer, ceil_div(self.rows, block), ceil_div(size, self.width))
        runs = (*self.reduced[:-1], ceil_div(self.reduced[-1], self.depth))
        steps = (ceil_div(channels, self.lanes), block // self.height, *runs)
        extents = (*[1] * len(outer), *[block] * self.has_rows, self.width, channels, *self.reduced)
        streams = loads(self.window.merged.operand, *store_expressions(self.window.merged.epilogue))
        sweep = Sweep(self.memories, streams, self.kept + self.reduced, extents, items, steps)
        work = spec.elements + spec.size * self.epilogue_cost
        for (*item, channel), lanes in parallel(kernel, (*items, channels), self.lanes, work):
            top, left = item[-2] * block, item[-1] * self.width
            for first, width in vectors(
                kernel, left, least(left + self.width, size), size, self.width
            ):
                for row in kernel.each(top, least(top + block, self.rows), self.height):
                    corner = [*item[:-2], *[row] * self.has_rows, first, channel]
                    tile = [channel // self.lanes, (row - top) // self.height]
                    self._tile(corner, width or 1, lanes, partial(sweep.prefetch, item, *tile))

    def _tile(
        self, corner: list[Index], width: int, lanes: int | None, prefetch: Callable[..., None]
    ) -> None:
        places = list(itertools.product(range(self.height), range(width)))
        *outer, size = self.reduced
        whole = size - size % self.depth

        def add_run(rest: list[Index], totals: Sequence[Value]) -> Sequence[Value]:
            left = 1 if is_free(size) else size - whole
            for start, stop, depth in (0, whole, self.depth), (whole, size, left):
                if depth and start != stop:
                    with self.kernel.loop(start, stop, depth, carry=totals) as (at, totals):
                        prefetch(*rest, at // self.depth)
                        index = [*corner, *rest, at]
                        totals.update(self._added(totals, places, index, depth, lanes))
            return totals

        zeros = [self.kernel.constant(0, self.dtype, lanes)] * len(places)
        self._finish(corner, width, lanes, fold(self.kernel, tuple(outer), zeros, add_run))

    def _added(
        self,
        totals: Sequence[Value],
        places: Sequence[tuple[int, int]],
        index: list[Index],
        depth: int,
        lanes: int | None,
    ) -> list[Value]:
        """Adds `depth` terms to each total, in an order that frees each load's register early."""
        moving, fixed, totals = self.window.moving, self.window.fixed, list(totals)

        def load(source: Load, step: int) -> Value:
            return self.memories[source.buffer].load(offset(source.address, index) + step, lanes)

        factors = [load(fixed, term * fixed.address.strides[-1]) for term in range(depth)]
        users: dict[int, list[tuple[int, int]]] = {}
        for (number, place), term in itertools.product(enumerate(places), range(depth)):
            step = self._step(moving.address, *place) + term * moving.address.strides[-1]
            users.setdefault(step, []).append((number, term))
        for step in sorted(users, key=bound):
            value = load(moving, step)
            for number, term in users[step]:
                totals[number] = fma(value, factors[term], totals[number])
        return totals

    def _step(self, address: Affine, row: int, position: int) -> int:
        return row * address.strides[self.rank - 3] + position * address.strides[self.rank - 2]

    def _finish(
        self, corner: list[Index], width: int, lanes: int | None, totals: Sequence[Value]
    ) -> None:
        def run(number: Index, total: Value) -> None:
            index = [*corner[:-2], corner[-2] + number % width, corner[-1]]
            if self.has_rows:
                index[-3] += number // width
            point = Point(self.kernel, self.memories, index, -1, lanes, total)
            point.run(self.window.merged.epilogue)

        if self.epilogue_cost <= UNROLLED_EPILOGUE:
            for number, total in enumerate(totals):
                run(number, total)
            return
        stack = self.kernel.stack(self.dtype, len(totals) * self.lanes)
        for number, total in enumerate(totals):
            stack.store(number * self.lanes, total)
        for at in self.kernel.each(0, len(totals)):
            run(at, stack.load(at * self.lanes, lanes and int(lanes)))


def _even_part(size: int, most: int) -> int:
    """A length of at most `most` that cuts `size` into few parts, evenly if it can."""
    if is_free(size):
        return min(most, bound(size))
    even = max(n for n in range(1, most + 1) if size % n == 0)
    return even if 4 * even >= 3 * most else math.ceil(size / math.ceil(size / most))
