"""Loop nests over an index space: merging axes, dividing among workgroups, and vectorising."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.values import Index, Masked, Value, greatest, least
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.runtime.sizes import (
    Size,
    bound,
    ceil_div,
    is_free,
    limits,
    maximum,
)

# Work is counted in scalar instructions. Less than this is not worth handing to another thread.
WORK_PER_GROUP = 1 << 16
MAX_GROUPS = 64
PIECE_WORK = WORK_PER_GROUP // 4  # of a free axis, so that workgroups get nearly equal shares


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


def unravel(flat: Index, shape: Sequence[Index]) -> list[Index]:
    index: list[Index] = []
    for size in reversed(shape[1:]):
        index.append(flat % size if size != 1 else 0)
        flat = flat // size if size != 1 else flat
    return [flat, *reversed(index)] if shape else []


def share(kernel: Builder, items: int, work: int, most: int = MAX_GROUPS) -> Iterator[Index]:
    """Divides `items` among at most `most` workgroups, and loops over this workgroup's.

    `work` is the cost of all the items, and decides how many workgroups the kernel gets.
    """
    return kernel.each(*portion(kernel, items, work, most))


def portion(kernel: Builder, items: int, work: int, most: int = MAX_GROUPS) -> tuple[Index, Index]:
    """This workgroup's range of the items, as `share` divides them."""
    groups = min(bound(work) // WORK_PER_GROUP, most, bound(items))
    if kernel.is_alone or groups <= 1:
        return 0, items
    kernel.shared_work = work
    if is_free(items, work):
        kernel.groups = groups
        return spread(kernel, items, work)
    each = math.ceil(items / groups)
    kernel.groups = math.ceil(items / each)
    start = kernel.group() * each
    return start, least(start + each, items)


def spread(kernel: Builder, items: Index, work: Index) -> tuple[Index, Index]:
    """This workgroup's range of the items, when only as many work as the call's `work` repays.

    The busy ones lie evenly among the idle, since a thread claims several neighbours at once.
    """
    busy = greatest(least(kernel.size(work) // WORK_PER_GROUP, kernel.groups), 1)
    first, last = ((kernel.group() + n) * busy // kernel.groups for n in (0, 1))
    return first * items // busy, last * items // busy


def shared_indices(kernel: Builder, shape: Shape, work: int) -> Iterator[list[Index]]:
    """As `share`, over the indices of `shape`."""
    start, stop = portion(kernel, math.prod(shape), work)
    split = max((axis for axis, size in enumerate(shape) if is_free(size)), default=0)
    if not is_free(*shape[1:]) or math.prod(shape[:split]) == 1:
        for item in kernel.each(start, stop):
            yield [*[0] * split, *unravel(item, shape[split:])]
        return
    # Dividing by a free size is slow, so that is done once for each run along the last such axis.
    run = kernel.size(maximum(math.prod(shape[split:]), 1))
    for number in kernel.each(start // run, (stop + run - 1) // run):
        outer, first = unravel(number, shape[:split]), number * run
        for item in kernel.each(greatest(start - first, 0), least(stop - first, run)):
            yield [*outer, *unravel(item, shape[split:])]


def vectors(
    kernel: Builder, start: Index, stop: Index, size: int, lanes: int | None, *, masks: bool = False
) -> Iterator[tuple[Index, int | None]]:
    """Loops from `start` to `stop` on an axis of `size`, and yields (position, lanes).

    The end of the axis gets a shorter vector, or a scalar (None). If its length differs between
    calls, it gets a `Masked` vector where the caller `masks`, and a loop of scalars otherwise.
    """
    rest = size % (lanes or 1)
    if size != rest:
        for position in kernel.each(start, least(stop, size - rest) if rest else stop, lanes or 1):
            yield position, lanes
    for _ in kernel.when(bool(rest) and (stop == size or kernel.size(stop) >= kernel.size(size))):
        if not isinstance(rest, Size):
            yield size - rest, rest if rest > 1 else None
        elif masks and lanes:
            for _ in kernel.when((active := kernel.free_size(rest)) > 0):
                yield size - rest, Masked(lanes, active)
        else:
            for position in kernel.each(size - rest, size):
                yield position, None


def parallel(
    kernel: Builder, shape: Shape, lanes: int | None, work: int
) -> Iterator[tuple[list[Index], int | None]]:
    """Divides `shape` among workgroups, and yields (index, lanes) for vectors on its last axis."""
    *outer, size = shape
    rows, step = math.prod(outer), lanes or 1
    if is_free(size):
        # The pieces have a fixed length, and a call has as many as it needs.
        piece = step * math.ceil(PIECE_WORK * bound(rows * size) / max(bound(work), 1) / step)
        pieces = ceil_div(size, piece) if bound(size) > piece else 1
    else:
        fewest = max(limits(rows)[0], 1)
        groups = min(bound(work) * fewest // bound(rows) // WORK_PER_GROUP, MAX_GROUPS)
        piece = step * math.ceil(size / step / max(math.ceil(groups / fewest), 1))
        pieces = math.ceil(size / piece)
    for *index, number in shared_indices(kernel, (*outer, pieces), work):
        start = number * piece if outer or pieces != 1 else 0
        stop = least(start + piece, size)
        for position, width in vectors(kernel, start, stop, size, lanes, masks=True):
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
