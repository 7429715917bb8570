"""How a GPU divides a chunk among its threads, for the norm and the optimizers."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.gpu.reduction import ThreadGroups
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.optimizer import Blocks
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.expressions import FLOAT64
from firebrick.runtime.manifest import BLOCK_ELEMENTS

PER_THREAD = 4  # elements of an update, to repay converting its coefficients


class Threads(Blocks):
    """Neighbouring threads take neighbouring elements, or each a run that has to stay whole."""

    def __init__(self, builder: Callable[[], Workgroup]) -> None:
        self._builder = builder

    def builder(self) -> Workgroup:  # type: ignore[override]
        kernel = self._builder()
        kernel.groups = 0  # each launch has its own number
        return kernel

    def lanes(self, dtype: np.dtype) -> int:
        return 1

    def size(self, run: int | None) -> int:
        return THREADS * (run or PER_THREAD)

    def once(self, kernel: Builder) -> Iterable[object]:
        assert isinstance(kernel, Workgroup)
        return kernel.when(kernel.thread.eq(0))

    def runs(
        self, kernel: Builder, length: Value, run: int | None
    ) -> Iterator[tuple[Index, Index]]:
        assert isinstance(kernel, Workgroup)
        size, start = run or 1, kernel.group() * self.size(run)
        stop = least(start + self.size(run), length)
        for first in kernel.each(start + kernel.thread * size, stop, THREADS * size):
            yield first, least(first + run, stop) if run else first + 1

    def sum_squares(self, kernel: Builder, gradient: MemRef, sums: MemRef, length: Value) -> None:
        assert isinstance(kernel, Workgroup)
        block = kernel.group()
        terms = least(length - block * BLOCK_ELEMENTS, BLOCK_ELEMENTS)

        def square(block: Value, number: Index) -> Value:
            value = gradient.load(block * BLOCK_ELEMENTS + number).cast(FLOAT64)
            return value * value

        thread_group = ThreadGroups(kernel, THREADS)
        for _, total in thread_group.reduce("add", FLOAT64, block, block + 1, terms, square):
            sums.store(block, total)
