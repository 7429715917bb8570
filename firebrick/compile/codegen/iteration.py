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
# A kernel gets up to LIGHT_GROUPS such workgroups, and more only if each has HEAVY_WORK. The most
# that it gets is a multiple of the numbers of cores that are common.
LIGHT_GROUPS, MAX_GROUPS, HEAVY_WORK = 64, 192, 16 * WORK_PER_GROUP
# An IREE thread claims this many neighbouring workgroups at once, if every thread can.
CLAIM = 8
SINGLY_FROM_WORK = 4 * WORK_PER_GROUP  # in a workgroup, to repay a claim of its own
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


def groups_for(work: int) -> int:
    """How many workgroups the work repays, in a number that threads can divide evenly."""
    light = min(bound(work) // WORK_PER_GROUP, LIGHT_GROUPS)
    heavy = 0 if is_free(work) else min(work // HEAVY_WORK, MAX_GROUPS)
    whole_claims = light - light % (2 * CLAIM) or light
    return max(whole_claims, heavy - heavy % LIGHT_GROUPS)


def claim_singly(kernel: Builder) -> None:
    """Spaces out a finished kernel's heavy workgroups, so that a claim holds only one of them.

    Otherwise 24 workgroups would be three claims, and two threads would take as long as for 32.
    """
    is_heavy = limits(kernel.shared_work)[0] >= kernel.groups * SINGLY_FROM_WORK
    if is_heavy and kernel.groups >= 2 * CLAIM:
        kernel.space_out(CLAIM)


def share(kernel: Builder, items: int, work: int) -> Iterator[Index]:
    """Divides `items` among workgroups, and loops over this workgroup's.

    `work` is the cost of all the items, and decides how many workgroups the kernel gets.
    """
    return kernel.each(*portion(kernel, items, work))


def portion(kernel: Builder, items: int, work: int, most: int | None = None) -> tuple[Index, Index]:
    """This workgroup's range of the items, as `share` divides them, or among `most` workgroups."""
    groups = min(bound(work) // WORK_PER_GROUP, most or groups_for(work), bound(items))
    if kernel.is_alone or groups <= 1:
        return 0, items
    kernel.groups, kernel.shared_work = groups, work
    if is_free(items, work):
        return spread(kernel, items, work)
    number = groups - 1 - kernel.group() if kernel.descends else kernel.group()
    return number * items // groups, (number + 1) * items // groups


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
        groups = groups_for(bound(work) * fewest // bound(rows))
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
