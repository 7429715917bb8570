"""Winograd's transforms, between an image and its planes.

A tile takes a few channels at a time through two passes, along its rows and then its columns, with
the values between them on the stack. So the code is short, and needs only a row's registers.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.prefetching import PREFETCH_FROM_BYTES
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost, offset
from firebrick.compile.codegen.iteration import shared_indices, vectors
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least, select
from firebrick.compile.ir.expressions import Expression, Load, loads
from firebrick.compile.ir.kernel import FromPlanes, Kernel, Matrix, ToPlanes, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, limits

RUN = 128  # channels at a time, so that a tile's values stay in L1
STREAM_FROM_BYTES = 8 << 20
INSTRUCTIONS = 10  # for each element of a plane


def transform(
    kernel: Builder,
    memories: MemRefs,
    spec: Kernel,
    main_op: ToPlanes | FromPlanes,
    unit: VectorUnit,
) -> None:
    lanes = unit.lanes(main_op.planes.dtype)
    each = _Transform(kernel, memories, spec, main_op, lanes)
    work = INSTRUCTIONS * main_op.planes.buffer.size
    work += spec.size * cost(*store_expressions(spec.epilogue))
    for index in shared_indices(kernel, each.shape, work):
        each.emit(index)
    if each.streams:
        kernel.fence()


class _Transform:
    """Emits the code for one index of `shape`: an image, a tile, and a `RUN` of channels."""

    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        spec: Kernel,
        main_op: ToPlanes | FromPlanes,
        lanes: int,
    ) -> None:
        self._kernel, self._memories, self._spec, self._main_op = kernel, memories, spec, main_op
        self._lanes = lanes
        images, *tiles, self._channels = spec.shape
        tiles = list(main_op.tiles) if isinstance(main_op, FromPlanes) else tiles
        self.shape = (images, *tiles, ceil_div(self._channels, RUN))
        self.streams = isinstance(main_op, ToPlanes) and _suits_streaming(
            main_op.planes, self._channels
        )

    def emit(self, index: Sequence[Index]) -> None:
        kernel, main_op, (*self._tile, number) = self._kernel, self._main_op, index
        self._first, self._next = number * RUN, self._following()
        down, across = main_op.matrices
        height = max(len(down), len(down[0]))
        stack = kernel.stack(main_op.planes.dtype, height * len(across) * RUN)

        def place(row: Index, column: Index, channel: Index) -> Index:
            return (row * len(across) + column) * RUN + (channel - self._first)

        for row in kernel.each(0, len(down[0])):
            for channel, lanes in self._vectors():
                given = [self._load(row, each, channel, lanes) for each in range(len(across[0]))]
                for j, value in enumerate(product(across, given)):
                    stack.store(place(row, j, channel), value.broadcast(lanes))
        for column in kernel.each(0, len(across)):
            for channel, lanes in self._vectors():
                width = lanes and int(lanes)
                given = [stack.load(place(i, column, channel), width) for i in range(len(down[0]))]
                for i, value in enumerate(product(down, given)):
                    if isinstance(main_op, ToPlanes):
                        self._store(i, column, channel, value, lanes)
                    else:
                        stack.store(place(i, column, channel), value)
        if isinstance(main_op, ToPlanes):
            return
        (image, top, left), ahead = (
            (tile[0], tile[1] * len(down), tile[2] * len(across))
            for tile in (self._tile, self._next)
        )
        epilogue = self._spec.epilogue
        for row in kernel.each(0, least(len(down), main_op.sides[0] - top)):
            for column in kernel.each(0, least(len(across), main_op.sides[1] - left)):
                for channel, lanes in self._vectors():
                    result = stack.load(place(row, column, channel), lanes and int(lanes))
                    at = [image, top + row, left + column, channel]
                    self._point(at, lanes, result).run(epilogue)
                    at = [ahead[0], ahead[1] + row, ahead[2] + column, channel]
                    self._prefetch(store_expressions(epilogue), at)

    def _following(self) -> list[Index]:
        """The index of the next tile."""
        index: list[Index] = []
        carry: Index = 1
        for position, size in zip(self._tile[:0:-1], self.shape[2:0:-1], strict=True):
            index.append((position + carry) % size)
            carry = (position + carry) // size
        return [self._tile[0] + carry, *reversed(index)]

    def _prefetch(self, roots: Sequence[Expression], index: Sequence[Index]) -> None:
        """A tile touches more runs of memory than a processor's own prefetcher can follow."""
        for load in loads(*roots):
            is_large = load.buffer.byte_size >= PREFETCH_FROM_BYTES
            if is_large and load.indirect is None and load.address.strides[3] == 1:
                self._memories[load.buffer].prefetch(offset(load.address, index))

    def _vectors(self) -> Iterator[tuple[Index, int | None]]:
        if bound(self._channels) <= RUN:
            return vectors(self._kernel, 0, self._channels, self._channels, self._lanes)
        stop = least(self._first + RUN, self._channels)
        return vectors(self._kernel, self._first, stop, self._channels, self._lanes)

    def _point(self, index: list[Index], lanes: int | None, result: Value | None = None) -> Point:
        return Point(self._kernel, self._memories, index, 3, lanes, result)

    def _store(
        self, row: int, column: Index, channel: Index, value: Value, lanes: int | None
    ) -> None:
        planes, at = self._main_op.planes, [*self._tile, channel, row, column]
        if self.streams:
            self._memories[planes.buffer].stream(offset(planes.address, at), value)
        else:
            self._point(at, lanes).store(planes, value)
            self._prefetch([planes], [*self._next, channel, row, column])

    def _load(self, row: Index, column: int, channel: Index, lanes: int | None) -> Value:
        """One element of a tile's planes, or of its window."""
        kernel, main_op, (image, *tile) = self._kernel, self._main_op, self._tile
        if isinstance(main_op, FromPlanes):
            ahead = [self._next[0], 0, 0, channel, *self._next[1:], row, column]
            self._prefetch([main_op.planes], ahead)
            at = [image, 0, 0, channel, *tile, row, column]
            return self._point(at, lanes).value(main_op.planes)
        corner = (
            tile * step + start
            for tile, step, start in zip(self._next[1:], main_op.steps, main_op.starts, strict=True)
        )
        top, left = corner
        if column >= len(main_op.matrices[1][0]) - main_op.steps[1]:
            self._prefetch([main_op.image], [*self._next, channel, top + row, left + column])
        pixel: list[Index] = []
        tests: list[Any] = []
        for axis, within in enumerate((row, column)):
            start, step, side = main_op.starts[axis], main_op.steps[axis], main_op.sides[axis]
            ends = (0, len(main_op.matrices[0][0]) - 1) if axis == 0 else (column, column)
            (position,) = kernel.unify(tile[axis] * step + within + start)
            inside: Index = position
            if bound(-start - ends[0]) > 0:
                inside = greatest(inside, 0)
            if bound((self.shape[1 + axis] - 1) * step + start + ends[1] - side) >= 0:
                inside = least(inside, side - 1)
            tests += [] if inside is position else [position.eq(inside)]
            pixel.append(inside)
        value = self._point([*self._tile, channel, *pixel], lanes).value(main_op.image)
        return select(tests[0] & tests[-1], value, 0) if tests else value


def _suits_streaming(planes: Load, channels: int) -> bool:
    """Whether they are too large to stay in cache, and are written in whole cache lines."""
    buffer, (*tile, _, down, across) = planes.buffer, planes.address.strides
    steps = planes.address.offset, *tile, down, across, channels
    is_large = limits(buffer.size)[0] * buffer.dtype.itemsize >= STREAM_FROM_BYTES
    in_lines = not any(step * buffer.dtype.itemsize % CACHE_LINE for step in steps)
    return is_large and in_lines and buffer.dtype == planes.dtype


def product(matrix: Matrix, values: Sequence[Value]) -> Iterator[Value]:
    """Zeros are left out, so that a value that is not finite reaches no more than it must."""
    for row in matrix:
        terms = [(factor, value) for factor, value in zip(row, values, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, value in rest:
            if abs(factor) == 1:
                total = total + value if factor > 0 else total - value
            else:
                total = fma(value, factor, total)
        yield total
