"""Brings an operand into shared memory, a slice of K at a time, for either kind of core."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.gpu.matmul.sources import Source, Strided, is_async
from firebrick.compile.codegen.gpu.matmul.tiling import Tiling
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.tensor_cores import copy_async
from firebrick.compile.codegen.gpu.workgroup import SHARED_ALIGNMENT, Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.runtime.sizes import multiple_of

BANK_LINES = SHARED_ALIGNMENT // VECTOR_BYTES  # padded lines that start in different banks


class Slices:
    """The stages of one operand. A slice lies as its source does, in lines that end in padding."""

    def __init__(
        self, kernel: Workgroup, source: Source, tiling: Tiling, length: int, stages: int
    ) -> None:
        """`length` is the tile's height or width."""
        self._kernel, self._source, self._length = kernel, source, length
        self.is_along_k, dtype = source.is_along_k, tiling.arithmetic.operands
        self._lines, self._across = (length, tiling.slice_k)[:: 1 if self.is_along_k else -1]
        self._padding = tiling.arithmetic.padding(
            is_along_k=self.is_along_k, stacked=source.stacked
        )
        self._pitch = self._across + self._padding // dtype.itemsize
        self._shared = aligned(kernel.shared(dtype, stages * self._lines * self._pitch))
        self._is_async = isinstance(source, Strided) and is_async(source.operand, dtype, kernel.gpu)

    def place(self, side: Index, k: Index) -> Index:
        return side * self._pitch + k if self.is_along_k else k * self._pitch + side

    def view(self, stage: Index, side: Index, k: Index) -> MemRef:
        """The slice from one of its elements on, so that a constant `place` costs nothing."""
        start = stage * (self._lines * self._pitch) + self.place(side, k)
        return replace(self._shared, start=start)

    def copier(
        self, matrix: Index, first: Value, stop: Value
    ) -> Callable[[Index, Value], Callable[[], None]]:
        """For the tile that starts at side `first`, gives the function that starts a slice's copy.

        That takes a stage and a step of K, and returns the function that finishes the copy. Steps
        from `stop` on are zeros. Sides past the end repeat the last, and their results are dropped.
        """
        source, own = self._source, self._own_vectors()
        has_part_tile = multiple_of(source.sides) % self._length
        last = source.sides - (1 if self.is_along_k else source.lanes)
        sides = (first + (side.cast(first.dtype) + more) for side, _, more, _ in own)
        origins = [source.origin(matrix, least(x, last) if has_part_tile else x) for x in sides]  # type: ignore[arg-type]

        def start(stage: Index, begin: Value) -> Callable[[], None]:
            fetched = []
            for (side, k, more, further), origin in zip(own, origins, strict=True):
                step = begin + (k.cast(begin.dtype) + further)
                is_inside = step < stop
                step = select(is_inside, step, 0)
                shared, at = self.view(stage, side, k), self.place(more, further)
                if self._is_async and isinstance(source, Strided):
                    width = source.lanes * shared.dtype.itemsize
                    for _ in self._if_needed():
                        ends = shared, at, source.memory, source.at(origin, step)
                        copy_async(self._kernel, *ends, is_inside, width=width)
                else:
                    fetched.append(
                        (shared, at, source.fetch(origin, step), origin, step, is_inside)
                    )

            def finish() -> None:
                for shared, at, words, origin, step, is_inside in fetched:
                    value = source.decode([select(is_inside, x, 0) for x in words], origin, step)
                    for _ in self._if_needed():
                        shared.store(at, value)

            return finish

        return start

    @property
    def _vectors(self) -> int:
        return self._lines * self._across // self._source.lanes

    def _if_needed(self) -> Iterator[None]:
        kernel = self._kernel
        return kernel.when(self._vectors >= kernel.threads or kernel.thread < self._vectors)

    def _own_vectors(self) -> list[tuple[Value, Value, int, int]]:
        """The side and the step of this thread's first vector, and how far each lies from that."""
        kernel, lanes, stacked = self._kernel, self._source.lanes, self._source.stacked
        thread = kernel.thread % min(self._vectors, kernel.threads)
        in_line, line_bytes = self._across // lanes, self._across * self._shared.dtype.itemsize
        stacked = min(stacked, self._lines, kernel.threads // in_line)
        column = thread // stacked % in_line * lanes
        line = thread // (stacked * in_line) * stacked + thread % stacked
        together = SHARED_ALIGNMENT // line_bytes
        if together > 1 and stacked == 1 and self._padding and self._lines >= BANK_LINES:
            # Short lines that are stored at once must lie so far apart, to fall in different banks.
            apart = BANK_LINES // together
            line = line - line % BANK_LINES + line % together * apart + line // together % apart
        passes = range(0, self._lines, kernel.threads // in_line)
        if self.is_along_k:
            return [(line, column, more, 0) for more in passes]
        return [(column, line, 0, further) for further in passes]
