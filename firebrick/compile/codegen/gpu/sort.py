"""Sorts rows of (key, position) pairs. Ties go by position, so the sort is stable.

A workgroup sorts a tile in shared memory with a bitonic network. In a longer row, each further
kernel merges several sorted runs: every pair finds its place by a binary search in each other run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu.hardware import MOST_THREADS, WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.teams import split
from firebrick.compile.codegen.gpu.vectors import power_from
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.sorting import Pair, comes_before
from firebrick.compile.codegen.values import Index, Value, greatest, least, select
from firebrick.compile.ir.expressions import INT32, INT64, Buffer
from firebrick.compile.ir.kernel import Kernel, Sort
from firebrick.runtime.sizes import bound, ceil_div

LONGEST_TILE = 2 * MOST_THREADS
MOST_RUNS = 8  # that one kernel merges

Source = Callable[[Workgroup, MemRefs, Index, Value], Pair]
"""Gives the unsorted pair at a place in a row."""


@dataclass(frozen=True)
class Pairs:
    keys: Buffer
    positions: Buffer

    def load(self, memories: MemRefs, at: Index) -> Pair:
        return memories[self.keys].load(at), memories[self.positions].load(at)

    def store(self, memories: MemRefs, at: Index, pair: Pair) -> None:
        memories[self.keys].store(at, pair[0])
        memories[self.positions].store(at, pair[1])


def sort(launches: Launches, spec: Kernel, main_op: Sort) -> None:
    pairs, length = Pairs(main_op.keys, main_op.positions), main_op.length

    def source(kernel: Workgroup, memories: MemRefs, row: Index, at: Value) -> Pair:
        return pairs.load(memories, row * length + at)

    sort_rows(launches, spec.size, length, source, pairs)


def position_type(length: int) -> np.dtype:
    return INT32 if bound(length) < 2**31 else INT64


def sort_rows(launches: Launches, rows: int, length: int, source: Source, result: Pairs) -> None:
    """Positions must rise along each row of `source`, and be less than its length."""
    run = min(power_from(max(bound(length), 2)), LONGEST_TILE)
    runs = math.ceil(bound(length) / run)
    merges = next(n for n in range(64) if MOST_RUNS**n >= runs)
    places = [result]
    if merges:
        dtypes = result.keys.dtype, position_type(length)
        places.append(Pairs(*(launches.scratch(each, rows * length) for each in dtypes)))
    _sort_tiles(launches, rows, length, run, source, places[merges % 2])
    for left in reversed(range(merges)):
        ways = next(n for n in range(2, MOST_RUNS + 1) if n ** (left + 1) >= runs)
        _merge(launches, rows, length, run, ways, places[1 - left % 2], places[left % 2])
        run, runs = run * ways, math.ceil(runs / ways)


def count_up_to(
    keys: MemRef, spans: Sequence[tuple[Index, Index, Value]], key: Value, bits: Index
) -> Sequence[Value]:
    """For each sorted span, how many of its keys are less than `key`.

    A span is its start, its length of under 2**bits, and whether equal keys count too.
    """
    kernel = key.kernel
    zero, one = kernel.unify(0, 1)
    with kernel.loop(0, bits, carry=[zero] * len(spans)) as (number, counts):
        step, found = one << (bits - 1 - number), []
        for count, (start, length, takes_equal) in zip(counts, spans, strict=True):
            is_inside = count + step <= length
            other = keys.load(select(is_inside, start + count + step - 1, 0))
            is_less = (other < key) | (takes_equal & other.eq(key))
            found.append(select(is_inside & is_less, count + step, count))
        counts.update(found)
    return counts


def _sort_tiles(
    launches: Launches, rows: int, length: int, run: int, source: Source, target: Pairs
) -> None:
    """Sorts each `run` pairs of a row. Short rows share a tile."""
    tile, runs = max(run, THREADS), ceil_div(length, run) if bound(length) > run else 1
    kernel, memories = launches.begin(tile // 2)
    dtypes = target.keys.dtype, position_type(length)
    keys, positions = (kernel.shared(each, tile) for each in dtypes)
    # The network needs only as many levels as this call's rows do.
    (size,) = kernel.unify(length)
    levels = sum((size > 1 << n).cast(INT64) for n in range(run.bit_length() - 1))

    def place(block: Index, at: Value) -> tuple[Value, Index, Value]:
        number = at // run + block * (tile // run)
        row, own = split(number, (rows, runs)) if runs != 1 else (number, 0)
        column = at % run + own * run
        return (number < rows * runs) & (column < length), row, column

    slots = kernel.thread, kernel.thread + kernel.threads
    for block in kernel.share(ceil_div(rows * runs, tile // run)):
        for at in slots:
            is_inside, row, column = place(block, at)
            for memory in keys, positions:
                memory.store(at, kernel.constant(np.iinfo(memory.dtype).max, memory.dtype))
            for _ in kernel.when(is_inside):
                key, position = source(kernel, memories, row, column)
                keys.store(at, key)
                positions.store(at, position)
        kernel.barrier()
        for level in kernel.each(0, levels):
            for step in kernel.each(0, level + 1):
                _compare_and_swap(kernel, keys, positions, level - step, step)
        kernel.barrier()
        for at in slots:
            is_inside, row, column = place(block, at)
            for _ in kernel.when(is_inside):
                target.store(memories, row * length + column, (keys.load(at), positions.load(at)))


def _compare_and_swap(
    kernel: Workgroup, keys: MemRef, positions: MemRef, bit: Index, step: Index
) -> None:
    """One step of the network. A level's first step mirrors its upper halves, so all ascend."""
    thread, gap = kernel.thread.cast(INT32), (kernel.unify(1)[0] << bit).cast(INT32)
    low = 2 * thread - (thread & gap - 1)
    high = low ^ select(kernel.unify(step)[0].eq(0), 2 * gap - 1, gap)
    first, second = ((keys.load(at), positions.load(at)) for at in (low, high))
    for _ in kernel.when(comes_before(second, first)):
        for at, (key, position) in (low, second), (high, first):
            keys.store(at, key)
            positions.store(at, position)
    # With a gap of up to a warp, in this step and the next, a warp keeps to its own 64 pairs.
    next_gap = select(gap > 1, gap, (kernel.unify(2)[0] << step).cast(INT32))
    for _ in kernel.when(next_gap > WARP):
        kernel.barrier()
    kernel.warp_barrier()


def _merge(
    launches: Launches, rows: int, length: int, run: int, ways: int, source: Pairs, target: Pairs
) -> None:
    kernel, memories = launches.begin()
    for item in kernel.spread(rows * length):
        _, column = split(item, (rows, length))
        pair, own = source.load(memories, item), column // run % ways
        start, spans = column - column % (run * ways), []
        for other in ((own + n) % ways for n in range(1, ways)):
            first = start + other * run
            size = greatest(least(length - first, run), 0)
            spans.append((item - column + first, size, other < own))
        counts = count_up_to(memories[source.keys], spans, pair[0], run.bit_length())  # type: ignore[arg-type]
        target.store(memories, item - own * run + sum(counts), pair)
