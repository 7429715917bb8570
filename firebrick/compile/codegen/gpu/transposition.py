"""Elementwise kernels whose operands are contiguous along two different axes.

A workgroup takes a tile of those axes. What runs crosswise goes through shared memory, so that
every access to global memory is coalesced.
"""

import math
from collections.abc import Iterator, Sequence

from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.hardware import WARP
from firebrick.compile.codegen.gpu.teams import all_of, split
from firebrick.compile.codegen.gpu.vectors import gathers_along, main_accesses, power_from
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.values import Index
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import Load, loads
from firebrick.compile.ir.kernel import Store, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, multiple_of

TILE = WARP * WARP
FEWEST_ELEMENTS = 4 * TILE
MOST_TILES = 4  # of one kernel; any further operand is read as it lies
SHORTEST_SIDE = 8  # along a shorter last axis, a warp already reads long runs of the other


def crosswise_axis(shape: Shape, stores: Sequence[Store]) -> int | None:
    """The axis along which some main access is contiguous, if that is not the last."""
    if bound(math.prod(shape)) < FEWEST_ELEMENTS or bound(shape[-1]) < SHORTEST_SIDE:
        return None
    accesses = main_accesses(store_expressions(stores), shape)
    axes = range(len(shape) - 1)
    return next((a for load in accesses for a in axes if _is_crosswise(load, a)), None)


def _is_crosswise(load: Load, axis: int) -> bool:
    strides = load.address.strides
    is_direct = not gathers_along(load, axis) and not gathers_along(load, -1)
    return strides[axis] == 1 and bound(abs(strides[-1])) > 1 and is_direct


def transposition(
    kernel: Workgroup, memories: MemRefs, shape: Shape, stores: Sequence[Store], axis: int
) -> None:
    height = min(WARP, power_from(bound(shape[axis])))
    width = TILE // height
    pitch = width + WARP // height  # which spreads a warp over all the banks, whichever way it runs
    sides = {axis: height, len(shape) - 1: width}
    counts = tuple(ceil_div(size, sides.get(n, 1)) for n, size in enumerate(shape))
    accesses = main_accesses(store_expressions(stores), shape)
    crosswise = [load for load in accesses if _is_crosswise(load, axis)][:MOST_TILES]
    read = [load for load in loads(*(store.value for store in stores)) if load in crosswise]
    written = [store.target for store in stores if store.target in crosswise]
    sources, targets = (
        {load: kernel.shared(load.dtype, height * pitch) for load in each}
        for each in (read, written)
    )
    waiting = {load: kernel.stack(load.dtype, TILE // kernel.threads) for load in read}

    def elements(corner: list[Index], *, down: bool) -> Iterator[tuple[Point, Index]]:
        """This thread's elements of the tile, and their places in shared memory."""
        for at in (kernel.thread + n for n in range(0, TILE, kernel.threads)):
            row, column = (at % height, at // height) if down else (at // width, at % width)
            index = [*corner]
            index[axis], index[-1] = row + corner[axis] * height, column + corner[-1] * width
            tests = (
                index[n] < shape[n] for n, side in sides.items() if multiple_of(shape[n]) % side
            )
            for _ in kernel.when(all_of(*tests)):
                yield Point(kernel, memories, index, -1, None), row * pitch + column

    for tile in kernel.share(math.prod(counts)):
        corner = split(tile, counts)
        # Values wait in registers, so that all of a thread's loads are in flight at once.
        for step, (point, _) in enumerate(elements(corner, down=True)):
            for load, registers in waiting.items():
                registers.store(step, point.value(load))
        for step, (_, place) in enumerate(elements(corner, down=True)):
            for load, registers in waiting.items():
                sources[load].store(place, registers.load(step))
        kernel.barrier()
        for point, place in elements(corner, down=False):
            for load, memory in sources.items():
                point.assume(load, memory.load(place))
            values = [point.value(store.value) for store in stores]
            for store, value in zip(stores, values, strict=True):
                if store.target in targets:
                    targets[store.target].store(place, value)
                else:
                    point.store(store.target, value)
        kernel.barrier()
        for point, place in elements(corner, down=True) if targets else ():
            for target, memory in targets.items():
                point.store(target, memory.load(place))
