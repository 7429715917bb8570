"""The loop in which a workgroup's own rows meet one tile of the passing rows after another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from firebrick.compile.codegen.gpu.attention.matrices import Matrix, word
from firebrick.compile.codegen.gpu.attention.products import Fragment, Products, Tile, flat, in_rows
from firebrick.compile.codegen.gpu.attention.tiling import Job, Operand
from firebrick.compile.codegen.gpu.tensor_cores import commit_copies, wait_for_copies
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import INT64


class Sweep:
    """The own rows start at `top`, and stay in shared memory.

    Rows that are too wide for that are copied a chunk at a time, for each product. The workgroup
    then sums only the chunk of the results that starts at column `left`.
    """

    def __init__(
        self,
        products: Products,
        job: Job,
        own: Sequence[Matrix],
        passing: Sequence[Matrix],
        corner: tuple[Value, Index],
    ) -> None:
        self._products, self._kernel, self._tiling = products, products.kernel, products.tiling
        self._job, self._own, self._passing = job, own, passing
        self._top, self._left = corner
        tiling = self._tiling
        self._is_chunked = job.widest > tiling.chunk
        self._own_tiles = [self._tile(x, tiling.rows, 1) for x in job.own]
        self._stages = [self._tile(x, tiling.columns, tiling.stages) for x in job.passing]

    @contextmanager
    def over(
        self, start: Index, stop: Index, step: int, state: list[Fragment]
    ) -> Iterator[tuple[Value, list[Fragment]]]:
        """Yields the first of a tile's passing rows, and `state`, whose items the body replaces."""
        kernel, overlaps = self._kernel, self._tiling.stages > 1
        first: Any = word(kernel, start)
        stop, stage = word(kernel, stop), kernel.constant(0, INT64)
        for _ in kernel.when(overlaps and first < stop):
            self._copy_passing(first, 0)
        for matrix, tile in (
            () if self._is_chunked else zip(self._own, self._own_tiles, strict=True)
        ):
            matrix.copy(tile, self._top, 0, (0, tile.rows))
        carry = [stage, *flat(list(map(flat, state)))]
        with kernel.loop(first, stop, step, carry) as (first, carried):
            self._first, stage = first, carried[0]
            self._tiles = self._staged(stage if overlaps else 0)
            if not self._is_chunked:
                if not overlaps:
                    kernel.barrier()
                    self._copy_passing(first, 0)
                self._wait()
                for _ in kernel.when(overlaps and first + step < stop):
                    self._copy_passing(first + step, stage ^ 1)
            _refill(state, carried[1:])
            yield first, state
            carried.update([stage ^ 1, *flat(list(map(flat, state)))])
        _refill(state, carried[1:])
        self._wait()  # the workgroup's next item will use the same memory

    def dots(self, number: int) -> Fragment:
        """The dot products of the own operand of this number with the passing one."""
        kernel, products = self._kernel, self._products
        own, passing = self._own_tiles[number], self._tiles[number]
        zeros = products.zeros(products.score_places)
        if not self._is_chunked:
            return products.dots(own, passing, zeros)
        with kernel.loop(0, self._job.own[number].width, own.width, flat(zeros)) as (left, sums):
            kernel.barrier()
            self._own[number].copy(own, self._top, left, (0, own.rows))
            self._passing[number].copy(passing, self._first, left, (0, passing.rows))
            self._wait()
            sums.update(flat(products.dots(own, passing, in_rows(sums, len(zeros)))))
        return in_rows(sums, len(zeros))

    def weighted(self, number: int, weights: Fragment, sums: Fragment) -> Fragment:
        """Adds the rows of the passing operand of this number to the sums, with these weights."""
        tile = self._tiles[number]
        if self._is_chunked:
            self._kernel.barrier()
            self._passing[number].copy(tile, self._first, self._left, (0, tile.rows))
            self._wait()
        return self._products.weighted(weights, tile, sums)

    def _tile(self, operand: Operand, rows: int, stages: int) -> Tile:
        tiling, stride = self._tiling, self._tiling.stride(operand)
        memory = self._kernel.shared(tiling.shared_dtype(operand), stages * rows * stride)
        return Tile(memory, rows, tiling.held(operand.width), stride)

    def _staged(self, stage: Index) -> list[Tile]:
        return [replace(tile, memory=tile.at(stage * tile.rows)) for tile in self._stages]

    def _copy_passing(self, first: Value, stage: Index) -> None:
        for matrix, tile in zip(self._passing, self._staged(stage), strict=True):
            matrix.copy(tile, first, 0, (0, tile.rows))

    def _wait(self) -> None:
        """Until every thread's copies have arrived."""
        if self._kernel.gpu.tensor_cores:
            commit_copies(self._kernel)
            wait_for_copies(self._kernel)
        self._kernel.barrier()


def _refill(state: list[Fragment], values: Sequence[Value]) -> None:
    source = iter(values)
    state[:] = [[[next(source) for _ in row] for row in fragment] for fragment in state]
