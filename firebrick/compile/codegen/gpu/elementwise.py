"""Elementwise kernels. Neighbouring threads take neighbouring vectors of the first store."""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.cpu.elementwise import in_memory_order
from firebrick.compile.codegen.evaluation import MemRefs, cost
from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.teams import (
    FEW_THREADS,
    MANY_THREADS,
    UNROLLED_COST,
    Team,
    batch,
    split,
)
from firebrick.compile.codegen.gpu.transposition import crosswise_axis, transposition
from firebrick.compile.codegen.gpu.vectors import (
    VectorPoint,
    lanes_along,
    main_accesses,
    power_up_to,
)
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.values import Index
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import loads
from firebrick.compile.ir.kernel import Kernel, Store, store_expressions
from firebrick.runtime.sizes import bound, ceil_div, multiple_of

MOST_OPERANDS = 64  # that a thread holds at once
MOST_IN_FLIGHT = 4  # vectors of one operand


def elementwise(launches: Launches, spec: Kernel) -> None:
    kernel, memories = launches.begin()
    shape, stores = in_memory_order(spec)
    if (axis := crosswise_axis(shape, stores)) is not None:
        return transposition(kernel, memories, shape, stores, axis)
    roots, most = store_expressions(stores), _most_elements(stores)
    lanes = lanes_along(roots, shape, -1, min(most, bound(spec.size) / FEW_THREADS))
    # Short vectors keep too few bytes in flight, so a thread takes several.
    size = lanes * sum(load.buffer.dtype.itemsize for load in main_accesses(roots, shape))
    wanted = min(2 * VECTOR_BYTES / size, MOST_IN_FLIGHT)
    unroll = power_up_to(min(wanted, most / lanes, bound(spec.size) / lanes / MANY_THREADS))
    count, step = spec.size // lanes, kernel.threads
    for block in kernel.share(ceil_div(count, step * unroll)):
        first = kernel.thread + block * (step * unroll)
        for _ in kernel.when(not multiple_of(count) % step or first < count):
            _run(kernel, memories, shape, stores, lanes, first, step, unroll)


def elementwise_in(team: Team, memories: MemRefs, spec: Kernel) -> None:
    """The same, as a stage that one team runs."""
    shape, stores = in_memory_order(spec)
    most = min(_most_elements(stores), bound(spec.size) / team.size)
    lanes = lanes_along(store_expressions(stores), shape, -1, most)
    unroll, stop = power_up_to(min(most / lanes, MOST_IN_FLIGHT)), team.limit(spec.size // lanes)
    for first in team.kernel.each(team.member, stop, team.size * unroll):
        _run(team.kernel, memories, shape, stores, lanes, first, team.size, unroll)


def _most_elements(stores: Sequence[Store]) -> float:
    """How many one thread has the registers and the code for."""
    roots = store_expressions(stores)
    return min(2 * UNROLLED_COST / cost(*roots), MOST_OPERANDS / len(loads(*roots)))


def _run(
    kernel: Workgroup,
    memories: MemRefs,
    shape: Shape,
    stores: Sequence[Store],
    lanes: int,
    first: Index,
    step: int,
    unroll: int,
) -> None:
    """Computes `unroll` vectors, and only then stores them."""
    count = math.prod(shape) // lanes
    stop = kernel.size(count) if multiple_of(count) % (step * unroll) else None
    done = []
    for number, is_inside in batch(first, step, unroll, stop):
        point = VectorPoint(kernel, memories, split(number * lanes, shape), -1, lanes)
        done.append((is_inside, point, [point.value(store.value) for store in stores]))
    for is_inside, point, values in done:
        for _ in kernel.when(is_inside):
            for store, value in zip(stores, values, strict=True):
                point.store(store.target, value)
