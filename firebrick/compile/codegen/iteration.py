"""Loop nests over an index space: merging axes, dividing among workgroups, and vectorising."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.affine import Affine, Shape

# Work is counted in scalar instructions. Less than this is not worth handing to another thread.
WORK_PER_GROUP = 1 << 16
MAX_GROUPS = 64


@dataclass(frozen=True)
class Axes:
    """Some axes of an index, reordered and merged into as few loops as their addresses allow."""

    shape: Shape
    sources: tuple[int | None, ...]  # the original axis whose stride each loop takes

    @staticmethod
    def merged(shape: Shape, order: Sequence[int], addresses: Sequence[Affine]) -> "Axes":
        sizes: list[int] = []
        sources: list[int] = []
        for axis in order:
            if shape[axis] == 1:
                continue
            if sources and all(
                each.strides[sources[-1]] == each.strides[axis] * shape[axis] for each in addresses
            ):
                sizes[-1], sources[-1] = sizes[-1] * shape[axis], axis
            else:
                sizes.append(shape[axis])
                sources.append(axis)
        return Axes(tuple(sizes), tuple(sources)) if sizes else Axes((1,), (None,))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def unravel(flat: Index, shape: Shape) -> list[Index]:
    index: list[Index] = []
    for size in reversed(shape[1:]):
        index.append(flat % size if size > 1 else 0)
        flat = flat // size if size > 1 else flat
    return [flat, *reversed(index)] if shape else []


def share(kernel: Builder, items: int, work: int, most: int = MAX_GROUPS) -> Iterator[Index]:
    """Divides `items` among at most `most` workgroups, and loops over this workgroup's.

    `work` is the cost of all the items, and decides how many workgroups the kernel gets.
    """
    if kernel.is_alone:
        return kernel.each(0, items)
    each = math.ceil(items / max(1, min(work // WORK_PER_GROUP, most, items)))
    kernel.groups = math.ceil(items / each)
    if kernel.groups == 1:
        return kernel.each(0, items)
    kernel.shared_work = work
    start = kernel.group() * each
    return kernel.each(start, least(start + each, items))


def vectors(
    kernel: Builder, start: Index, stop: Index, size: int, lanes: int | None
) -> Iterator[tuple[Index, int | None]]:
    """Loops from `start` to `stop` on an axis of `size`, and yields (position, lanes).

    The end of the axis gets a shorter vector, or a scalar (None), so nothing needs a mask.
    """
    rest = size % (lanes or 1)
    if size > rest:
        for position in kernel.each(start, least(stop, size - rest) if rest else stop, lanes or 1):
            yield position, lanes
    if rest:
        for _ in kernel.when(stop >= size):
            yield size - rest, rest if rest > 1 else None


def parallel(
    kernel: Builder, shape: Shape, lanes: int | None, work: int
) -> Iterator[tuple[list[Index], int | None]]:
    """Divides `shape` among workgroups, and yields (index, lanes) for vectors on its last axis."""
    *outer, size = shape
    rows, step = math.prod(outer), lanes or 1
    wanted = math.ceil(min(work // WORK_PER_GROUP, MAX_GROUPS) / rows)
    piece = step * math.ceil(size / step / max(wanted, 1))
    pieces = math.ceil(size / piece)
    for item in share(kernel, rows * pieces, work):
        *index, number = unravel(item, (*outer, pieces)) if outer or pieces > 1 else [0]
        start = number * piece
        stop = least(start + piece, size)
        for position, width in vectors(kernel, start, stop, size, lanes):
            yield [*index, position], width


def fold(
    kernel: Builder,
    shape: Shape,
    start: Sequence[Value],
    body: Callable[[list[Index], Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """Carry values through nested loops over `shape`, in order."""
    if not shape:
        return body([], start)
    with kernel.loop(0, shape[0], carry=start) as (first, carried):
        inner = fold(kernel, shape[1:], carried, lambda rest, so_far: body([first, *rest], so_far))
        carried.update(inner)
    return carried
