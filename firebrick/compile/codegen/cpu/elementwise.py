"""Kernels that are plain loop nests: elementwise, scatters and running totals."""

from collections.abc import Callable, Sequence

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost
from firebrick.compile.codegen.iteration import Axes, fold, parallel
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64, Apply, Expression, addresses, walk
from firebrick.compile.ir.kernel import (
    Cumulative,
    Kernel,
    Scatter,
    Store,
    reindex_stores,
    store_expressions,
)
from firebrick.runtime.sizes import bound

# How many independent vectors are interleaved, to hide the latency of a sum or a polynomial.
SIDE_BY_SIDE = 4
L2_BYTES = 1 << 20
_SERIES = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc", "gelu", "gelu_slope"}


def elementwise(kernel: Builder, memories: MemRefs, spec: Kernel, unit: VectorUnit) -> None:
    roots, (shape, stores) = store_expressions(spec.epilogue), in_memory_order(spec)
    most = lanes_for(roots, unit) * interleaving(roots, spec.size)
    # Other kernels ascend, so this one starts with what they left in cache.
    kernel.descends = not kernel.is_alone and spec.epilogue[0].target.buffer.byte_size >= L2_BYTES
    for index, lanes in parallel(kernel, shape, most, spec.size * cost(*roots)):
        Point(kernel, memories, index, -1, lanes).run(stores)


def in_memory_order(spec: Kernel) -> tuple[Shape, tuple[Store, ...]]:
    """Merges and sorts the axes to follow the first store. Returns the new shape and epilogue."""
    order = spec.epilogue[0].target.address.slowest_first()
    axes = Axes.merged(spec.shape, order, addresses(*store_expressions(spec.epilogue)))
    return axes.shape, reindex_stores(spec.epilogue, lambda each: each.select_axes(axes.sources))


def ordered(
    kernel: Builder,
    memories: MemRefs,
    spec: Kernel,
    main_op: Scatter | Cumulative,
    unit: VectorUnit,
) -> None:
    """Runs the axes that must keep their order as inner loops, and the others in parallel."""
    roots, (free, run) = store_expressions(spec.epilogue), in_order(kernel, memories, spec, main_op)
    contiguous = spec.epilogue[0].target.address.select_axes(free.sources[-1:]).strides == (1,)
    lanes = lanes_for(roots, unit) * 2 if contiguous else None
    for index, width in parallel(kernel, free.shape, lanes, spec.size * cost(*roots)):
        run(index, width)


def in_order(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: Scatter | Cumulative
) -> tuple[Axes, Callable[[list[Index], int | None], None]]:
    """The parallel axes, and a function that emits the serial loops at their (index, lanes)."""
    outer, inner, store = split_axes(spec, main_op)
    dtype = store.value.dtype
    running = running_type(main_op.function, dtype)

    def run(index: list[Index], width: int | None) -> None:
        def step(rest: list[Index], totals: Sequence[Value]) -> list[Value]:
            point = Point(kernel, memories, index + rest, len(index) - 1, width)
            value = point.value(store.value)
            if totals and main_op.function:
                totals = [FUNCTIONS[main_op.function](totals[0], value.cast(running))]
                value = totals[0].cast(dtype)
            elif main_op.function:
                value = FUNCTIONS[main_op.function](point.value(store.target), value)
            point.store(store.target, value)
            return list(totals)

        totals = []
        if isinstance(main_op, Cumulative):
            totals.append(kernel.constant(identity(main_op.function, running), running, width))
        fold(kernel, inner.shape, totals, step)

    return outer, run


def split_axes(spec: Kernel, main_op: Scatter | Cumulative) -> tuple[Axes, Axes, Store]:
    """The parallel axes, the serial ones, and the store under an index of both."""
    roots, address = store_expressions(spec.epilogue), spec.epilogue[0].target.address
    if isinstance(main_op, Cumulative):
        serial = [main_op.axis]
    else:
        serial = [axis for axis, stride in enumerate(address.strides) if stride == 0]
    free = [axis for axis in address.slowest_first() if axis not in serial]
    outer, inner = (Axes.merged(spec.shape, axes, addresses(*roots)) for axes in (free, serial))
    (store,) = reindex_stores(spec.epilogue, lambda a: a.select_axes(outer.sources + inner.sources))
    return outer, inner, store


def running_type(function: str | None, dtype: np.dtype) -> np.dtype:
    """torch keeps running sums and products of float32 in float64."""
    return FLOAT64 if dtype == FLOAT32 and function in ("add", "mul") else dtype


def lanes_for(roots: Sequence[Expression], unit: VectorUnit) -> int:
    """How many of the expressions' smallest float type fill one register."""
    floats = [node.dtype for node in walk(*roots) if node.dtype.kind == "f"]
    return unit.lanes(min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.int64)))


def interleaving(roots: Sequence[Expression], size: int) -> int:
    """How many vectors to compute at once, so that their instructions interleave."""
    has_series = any(isinstance(node, Apply) and node.function in _SERIES for node in walk(*roots))
    return SIDE_BY_SIDE if has_series and bound(size) >= 1024 and cost(*roots) < 64 else 1


def across_lanes(function: str, vector: Value) -> Value:
    """Reduces a vector to a scalar with `function`."""
    combine, strays = FUNCTIONS[function], []
    while vector.lanes and (half := vector.lanes // 2):
        strays += [vector.lane(2 * half)] if vector.lanes % 2 else []
        low, high = (vector.shuffle(vector, range(n, n + half)) for n in (0, half))
        vector = combine(low, high)
    total = vector.lane(0)
    for stray in strays:
        total = combine(total, stray)
    return total
