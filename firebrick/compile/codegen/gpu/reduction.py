"""Reductions. A group of threads computes each result, and combines it in shared memory."""

import math
from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from firebrick.compile.codegen.cpu.reduction import LONGEST_SINGLE_SUM, Merged
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64
from firebrick.compile.ir.kernel import Kernel, Reduction
from firebrick.runtime.sizes import bounds, ceil_div

RADIX = 8  # values that a thread combines between two barriers
FEWEST_TERMS = 4  # for each thread
WANTED_THREADS = 1 << 16
SECTOR = 8  # neighbouring elements that a GPU reads at once

Term = Callable[[Value, Index], Value]
"""Takes the index of a result and of one of its terms, and returns that term."""


def reduction(kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: Reduction) -> None:
    merged = Merged.of(spec, main_op)
    terms, dtype = math.prod(merged.reduced), main_op.operand.dtype
    most_results, most_terms = bounds((spec.size, terms))
    group_size = min(THREADS, _power_of_two(most_terms / FEWEST_TERMS))
    if merged.across:
        wanted = THREADS if kernel.is_alone else WANTED_THREADS
        widest = THREADS // min(SECTOR, _power_of_two(most_results))
        group_size = min(group_size, widest, _power_of_two(wanted / most_results))
    is_long = main_op.function == "add" and most_terms > group_size * LONGEST_SINGLE_SUM
    running = FLOAT64 if is_long and dtype == FLOAT32 else dtype

    def term(result: Value, number: Index) -> Value:
        index = [*unravel(result, merged.kept), *unravel(number, merged.reduced)]
        return Point(kernel, memories, index, -1, None).value(merged.operand).cast(running)

    thread_groups = ThreadGroups(kernel, group_size, interleaved=merged.across)
    for block in kernel.share(ceil_div(spec.size, thread_groups.count)):
        first = block * thread_groups.count
        for result, total in thread_groups.reduce(
            main_op.function, running, first, spec.size, terms, term
        ):
            index = unravel(result, merged.kept)
            Point(kernel, memories, index, -1, None, total.cast(dtype)).run(merged.epilogue)


class ThreadGroups:
    """Divides a workgroup into groups of `size` threads, one for each result.

    If `interleaved`, consecutive threads belong to different groups.
    """

    def __init__(self, kernel: Workgroup, size: int, *, interleaved: bool = False) -> None:
        self._kernel, self._size, self.count = kernel, size, THREADS // size
        self._thread_group_gap, self._member_gap = (1, self.count) if interleaved else (size, 1)

    def reduce(
        self, function: str, dtype: np.dtype, first: Index, stop: Index, terms: Index, term: Term
    ) -> Iterator[tuple[Value, Value]]:
        """Reduces `terms` values for each result from `first` on, one result for each group.

        Yields (result, total) in the one thread of the group that ends up with the total.
        """
        kernel, combine, size = self._kernel, FUNCTIONS[function], self._size
        exchange = kernel.shared(dtype, THREADS * (size > 1))
        start = kernel.constant(identity(function, dtype), dtype)
        for thread, result, member in self._members(first, stop, size):
            with kernel.loop(member, terms, size, carry=[start]) as (number, total):
                total.update([combine(total[0], term(result, number))])
            if size == 1:
                yield result, total[0]
            else:
                exchange.store(thread, total[0])
        while size > 1:
            kernel.barrier()
            shared, size, before = exchange, max(1, size // RADIX), size
            for thread, result, _ in self._members(first, stop, size):
                places = (thread + other * self._member_gap for other in range(0, before, size))
                combined = reduce(combine, map(shared.load, places))
                if size == 1:
                    yield result, combined
                else:
                    shared.store(thread, combined)
        if self._size > 1:
            kernel.barrier()  # before the next block's totals take these places

    def _members(self, first: Index, stop: Index, count: int) -> Iterator[tuple[Value, ...]]:
        """Yields (thread, result, member) for the first `count` threads of each busy group."""
        thread = self._kernel.thread
        result = first + thread // self._thread_group_gap % self.count
        member = thread // self._member_gap % self._size
        for _ in self._kernel.when((result < stop) & (member < count)):
            yield thread, result, member


def _power_of_two(least: float) -> int:
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()
