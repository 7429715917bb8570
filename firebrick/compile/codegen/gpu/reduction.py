"""Reductions, which include a matrix times a vector. A team of threads computes each result.

Along contiguous terms, a team's threads are neighbours. Across contiguous results, neighbours
belong to different teams. Either way a warp reads whole runs of memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.cpu.reduction import LONGEST_SINGLE_SUM, Merged
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost, offset
from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, VECTOR_BYTES, WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.teams import (
    FEW_THREADS,
    MANY_THREADS,
    UNROLLED_COST,
    Team,
    batch,
    either,
    lanes_of,
    split,
    tree,
)
from firebrick.compile.codegen.gpu.vectors import (
    VectorPoint,
    lanes_along,
    main_accesses,
    moves_along,
    power_from,
    power_up_to,
)
from firebrick.compile.codegen.gpu.workgroup import THREADS
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Index, Value, fma, least, select
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64, Apply, Load, Result, loads, reindex
from firebrick.compile.ir.kernel import Kernel, Reduction, Store, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, is_free, multiple_of, typical

SECTOR_BYTES, LINE_BYTES = 32, 128
BYTES_IN_FLIGHT, MOST_IN_FLIGHT = 64, 8  # of one operand, for each thread
MOST_OPERANDS = 96  # that a thread loads at once
MOST_TOGETHER = 4
FEW_STEPS = 4  # one thread takes these as fast as a team could combine them
LAUNCH_STEPS = 32  # and these in the time of a launch
NARROW_WINDOW, UNROLLED_WINDOW = 8, 27


@dataclass(frozen=True)
class Layout:
    """How threads divide a reduction."""

    merged: Merged
    size: int  # of a team
    lanes: int  # across the results or along the terms, as `merged.across` says
    together: int = 1  # neighbouring results of one team, which share some of their loads

    @staticmethod
    def of(merged: Merged, threads: int, fewest: int, wanted: int) -> "Layout":
        """For workgroups of `threads`. Vectors may leave the `fewest` threads in all."""
        merged = _with_windows_across(merged)
        whole, operand, last = merged.kept + merged.reduced, merged.operand, len(merged.kept) - 1
        most = min(bound(math.prod(whole)) / fewest, UNROLLED_COST / max(cost(operand), 1))
        if merged.across:
            most = min(most, UNROLLED_COST / cost(*store_expressions(merged.epilogue)), 8)
        lanes = lanes_along([operand], whole, last if merged.across else -1, most)
        together = 1 if merged.across else _rows_together(merged, lanes)
        if merged.across and wanted > threads:
            together = _windows_together(merged, lanes, wanted)
        layout = Layout(merged, 1, lanes, together)
        items, steps, width = typical(layout.items), bound(layout.vectors), layout.width
        if merged.across:
            # Few columns go half a line at a time, if that gives enough threads for one launch.
            is_short = steps <= LAUNCH_STEPS * threads * width * 2 // LINE_BYTES
            is_narrow = is_short and items * threads * width < LINE_BYTES * fewest
            run = LINE_BYTES // width // (2 if is_narrow else 1)
            size, widest = 1, threads // min(threads, WARP, run, power_from(items))
        else:
            run = min(bound(merged.reduced[-1]) // lanes, WARP)
            size = max(min(SECTOR_BYTES // width, power_up_to(run)), power_from(run / FEW_STEPS))
            size, widest = WARP if run == WARP and steps > 2 * WARP else size, threads
        busy = items * (together if merged.across else 1)
        while busy * size < wanted:
            if steps <= size * (FEW_STEPS if merged.across or size >= WARP else 1):
                break
            size *= 2
        return replace(layout, size=min(size, widest))

    @property
    def tile(self) -> Shape:
        """The results of one team, along each axis."""
        last = (self.together, self.lanes) if self.merged.across else (self.together,)
        return ((1,) * len(self.merged.kept) + last)[-len(self.merged.kept) :]

    @property
    def shifts(self) -> list[list[int]]:
        """How far each of a team's results, or vectors of them, is from its first."""
        axes = range(len(self.merged.kept))
        along = axes[-1] - self.merged.across
        return [[n * (axis == along) for axis in axes] for n in range(self.together)]

    @property
    def items(self) -> int:
        """How many teams the results need."""
        return math.prod(self.merged.kept) // math.prod(self.tile)

    @property
    def vectors(self) -> int:
        """How many steps a team's threads take in all."""
        return math.prod(self.merged.reduced) // (1 if self.merged.across else self.lanes)

    @property
    def width(self) -> int:
        """The bytes of a vector of the main operand."""
        return self.lanes * _itemsize(self.merged)


def _with_windows_across(merged: Merged) -> Merged:
    """Narrow windows that touch or overlap, as in a strided pooling, go to a thread each."""
    apart, side = bound(abs(merged.leading.strides[len(merged.kept) - 1])), merged.reduced[-1]
    is_window = len(merged.reduced) > 1 and 0 < apart <= bound(side) <= NARROW_WINDOW
    return merged._replace(across=merged.across or is_window)


def _itemsize(merged: Merged) -> int:
    main = main_accesses([merged.operand], merged.kept + merged.reduced)
    return max((load.buffer.dtype.itemsize for load in main), default=FLOAT32.itemsize)


def _windows_together(merged: Merged, lanes: int, wanted: int) -> int:
    """Neighbouring pixels of a depthwise convolution share its weights and most of their window."""
    axis, operand = len(merged.kept) - 2, merged.operand
    if axis < 0 or len(merged.reduced) < 2 or all(moves_along(x, axis) for x in loads(operand)):
        return 1
    spare = typical(math.prod(merged.kept + merged.reduced)) / (lanes * wanted * FEW_STEPS)
    code = UNROLLED_COST / lanes / cost(operand, *store_expressions(merged.epilogue))
    most = int(min(spare, code, MOST_TOGETHER))
    return next((n for n in range(most, 1, -1) if not multiple_of(merged.kept[axis]) % n), 1)


def _rows_together(merged: Merged, lanes: int) -> int:
    """A vector that is wider than the matrix's elements would be most of what a thread loads."""
    last = len(merged.kept) - 1
    shared = (x for x in loads(merged.operand) if moves_along(x, -1) and not moves_along(x, last))
    is_wider = any(x.buffer.dtype.itemsize * lanes > VECTOR_BYTES for x in shared)
    return math.gcd(MOST_TOGETHER, multiple_of(merged.kept[-1])) if is_wider else 1


def reduction(launches: Launches, spec: Kernel, main_op: Reduction) -> None:
    """Few results of many terms are summed in parts, which a second kernel combines."""
    layout = Layout.of(Merged.of(spec, main_op), THREADS, FEW_THREADS, MANY_THREADS)
    merged, blocks = layout.merged, ceil_div(layout.items, THREADS // layout.size)
    steps, parts = bound(layout.vectors) // layout.size, 1
    if steps > LAUNCH_STEPS and (room := 4 * MULTIPROCESSORS / max(bound(blocks), 1)) > 2:
        parts = power_up_to(min(room, steps / MOST_IN_FLIGHT))
    shape, dtype = (*merged.kept, parts), merged.operand.dtype
    if parts > 1:
        order = [len(merged.kept), *range(len(merged.kept))] if merged.across else None
        partial = Load(launches.scratch(dtype, math.prod(shape)), Affine.dense(shape, order))
        layout = replace(layout, merged=merged._replace(epilogue=(Store(partial, Result(dtype)),)))
    kernel, memories = launches.begin()
    for number in kernel.share(blocks * parts):
        part, block = split(number, (parts, blocks)) if parts > 1 else (None, number)
        _reduce_block(Team(kernel, THREADS), memories, layout, block, part, parts)
        if is_free(blocks) and kernel.shared_bytes:
            kernel.barrier()
    if parts > 1:
        rest = Reduction(merged.function, (parts,), partial)
        reduction(launches, Kernel(merged.kept, merged.epilogue, rest), rest)


def reduction_in(team: Team, memories: MemRefs, spec: Kernel, main_op: Reduction) -> None:
    """The same, as a stage that one team runs."""
    kernel, layout = team.kernel, Layout.of(Merged.of(spec, main_op), *[team.size] * 3)
    with kernel.borrowing_shared():
        for block in kernel.each(0, ceil_div(layout.items, team.size // layout.size)):
            if _reduce_block(team, memories, layout, block).spans_warps:
                kernel.barrier()


def one_total(team: Team, memories: MemRefs, merged: Merged) -> Value:
    """Gives every member the one result of a reduction."""
    layout = Layout.of(merged._replace(across=False), *[team.size] * 3)
    (total,) = _totals(team, memories, layout, [0], team.member, team.size)
    return team.combine(merged.function, tree(FUNCTIONS[merged.function], lanes_of(total)))


def with_term(total: Value, point: Point, merged: Merged) -> Value:
    """Combines the operand at the point with a running total."""
    operand = merged.operand
    is_product = isinstance(operand, Apply) and operand.function == "mul"
    if merged.function == "add" and is_product and operand.dtype.kind == "f":
        first, second = map(point.value, operand.operands)  # type: ignore[union-attr]
        return fma(first, second, total)
    return FUNCTIONS[merged.function](total, point.value(operand))


def _reduce_block(
    outer: Team,
    memories: MemRefs,
    layout: Layout,
    block: Index,
    part: Index | None = None,
    parts: int = 1,
) -> Team:
    """Divides `outer` into teams, which compute and store the results of one block."""
    kernel, merged, count = outer.kernel, layout.merged, outer.size // layout.size
    own = outer.member % count if merged.across else outer.member // layout.size
    (item,) = kernel.unify(own + block * count)
    team = replace(outer, size=layout.size, gap=outer.gap * (count if merged.across else 1))
    if multiple_of(layout.items) % count:
        team, item = team.only_if(item < layout.items), select(item < layout.items, item, 0)
    lanes = layout.lanes if merged.across else 1
    counts = tuple(size // n for size, n in zip(merged.kept, layout.tile, strict=True))
    corner = [at * n for at, n in zip(split(item, counts), layout.tile, strict=True)]
    first = team.member if part is None else team.member + part * team.size
    totals = _totals(team, memories, layout, corner, first, team.size * parts)
    if not merged.across:
        totals = [tree(FUNCTIONS[merged.function], lanes_of(each)) for each in totals]
    totals = [team.combine(merged.function, each) for each in totals]
    for _ in team.leader():
        for shift, total in zip(layout.shifts, totals, strict=True):
            index = [at + n for at, n in zip(corner, shift, strict=True)]
            whole = index if part is None else [*index, part]
            VectorPoint(kernel, memories, whole, len(index) - 1, lanes, total).run(merged.epilogue)
    return team


def _totals(
    team: Team,
    memories: MemRefs,
    layout: Layout,
    index: Sequence[Index],
    first: Index,
    step: int,
) -> list[Value]:
    """For each result from `index` on, combines every `step`th vector from the `first`."""
    kernel, merged, lanes = team.kernel, layout.merged, layout.lanes
    dtype, axis = merged.operand.dtype, len(merged.kept) - 1 if merged.across else -1
    steps, window = math.ceil(bound(layout.vectors) / step), _window(layout, step)
    unroll = math.prod(window) if window else min(_in_flight(layout), power_from(steps))
    stop = kernel.size(team.limit(layout.vectors))
    end = kernel.size(layout.vectors) if multiple_of(layout.vectors) % (step * unroll) else None

    def add_up(start: Index, stop: Index) -> list[Value]:
        empty = kernel.constant(
            identity(merged.function, dtype), dtype, lanes if lanes > 1 else None
        )
        with kernel.loop(start, stop, step * unroll, [empty] * layout.together) as (at, totals):
            for n, (number, is_inside) in enumerate(batch(at, step, min(unroll, steps), end)):
                if window:
                    term = split(at // unroll, merged.reduced[: -len(window)]) + [0] * len(window)
                else:
                    term = split(number * (1 if merged.across else lanes), merged.reduced)
                point = VectorPoint(kernel, memories, [*index, *term], axis, lanes)
                tap = [0] * (len(term) - len(window)) + split(n, window)
                shifted = (_shifted(merged, [*each, *tap]) for each in layout.shifts)
                new = [with_term(x, point, each) for x, each in zip(totals, shifted, strict=True)]
                totals.update(either(is_inside, *pair) for pair in zip(new, totals, strict=True))
        return totals

    if merged.function != "add" or dtype != FLOAT32 or steps <= LONGEST_SINGLE_SUM:
        return add_up(first, stop)
    # Most GPUs are slow in float64, so only the sums of short runs are added in it.
    run = step * unroll * max(LONGEST_SINGLE_SUM // 2 // unroll, 1)
    zeros = [kernel.constant(0, FLOAT64, lanes if lanes > 1 else None)] * layout.together
    with kernel.loop(first, stop, run, zeros) as (start, wide):
        sums = add_up(start, least(start + run, stop))
        wide.update(total + each.cast(FLOAT64) for total, each in zip(wide, sums, strict=True))
    return [total.cast(dtype) for total in wide]


def _shifted(merged: Merged, by: Sequence[Index]) -> Merged:
    """With constant steps in the operand's offsets, where LLVM sees which loads are the same."""
    (operand,) = reindex([merged.operand], lambda x: replace(x, offset=offset(x, by)))  # type: ignore[arg-type]
    return merged._replace(operand=operand)


def _in_flight(layout: Layout) -> int:
    """How many steps a thread takes at once."""
    operand, elements = layout.merged.operand, layout.lanes * layout.together
    code = UNROLLED_COST / (max(cost(operand), 1) * elements)
    registers = MOST_OPERANDS / (max(len(loads(operand)), 1) * elements)
    return power_up_to(min(BYTES_IN_FLIGHT / layout.width, MOST_IN_FLIGHT, code, registers))


def _window(layout: Layout, step: int) -> tuple[int, ...]:
    """The last axes of a thread's own terms that are written out, so that it divides by none."""
    reduced, operand = layout.merged.reduced, layout.merged.operand
    if step > 1 or len(reduced) < 2 or not (layout.merged.across or layout.lanes == 1):
        return ()
    most = min(
        UNROLLED_WINDOW, 2 * UNROLLED_COST / (max(cost(operand), 1) * math.prod(layout.tile))
    )
    ends = (reduced[axis:] for axis in range(len(reduced)))
    return next((x for x in ends if not is_free(*x) and math.prod(x) <= most), ())
