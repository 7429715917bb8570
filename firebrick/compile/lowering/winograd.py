"""Convolutions of stride 1 in Winograd's form, with as few as a quarter of the multiplications.

Each window of the input and each filter becomes up to 36 numbers, which lie in as many planes. A
matmul over the channels in each plane gives the numbers from which a tile of the result is summed.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import BFLOAT16, Buffer, Load, Result, apply
from firebrick.compile.ir.kernel import FromPlanes, Matmul, Matrix, ToPlanes
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.toom_cook import POINTS, ToomCook, transposed
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.weights import Weight
from firebrick.runtime.sizes import bound, bounds, ceil_div, is_free, maximum, minimum, typical


class Costs(NamedTuple):
    """They are counted in a matmul's multiplications."""

    move: int  # of reading or writing an element
    kernels: int  # of starting more kernels, each after a barrier


# A brick may run anywhere, so a CPU's lie between a Zen 3's and a Skylake's. A GPU's follow from an
# H100's 3 TB/s, half of its peak in float32, and 2 us for a launch.
CPU_COSTS, GPU_COSTS = Costs(15, 1 << 19), Costs(24, 1 << 27)
CACHED_SHARE, CACHED_ELEMENTS = 0.6, 1 << 20  # of that cost, for planes with so few elements
SERVED_COST = 9  # of reading an element of filters that were transformed ahead of the call
BFLOAT16_COST = 0.3  # of a multiplication: between a Zen 4's dot products and AMX
MARGIN = 0.9  # the share of a plain matmul's cost under which the longer code is worthwhile
ALIASING_BYTES = 2048
# A piece's planes may take this much, or half as much as the whole result.
SCRATCH_ELEMENTS, MAX_PIECES = 1 << 24, 16


@dataclass(frozen=True)
class Work:
    """What a plan is chosen for."""

    result: Shape
    inputs: int  # channels
    taps: Shape
    is_bfloat16: bool
    is_served: bool
    costs: Costs

    @property
    def multiply_cost(self) -> float:
        return BFLOAT16_COST if self.is_bfloat16 else 1


@dataclass(frozen=True)
class Plan:
    work: Work
    axes: tuple[ToomCook, ...]
    piece: Shape  # of the result, to compute at a time

    @property
    def pieces(self) -> list[list[tuple[int, int]]]:
        """The starts and lengths along each axis. In a small call the later pieces are empty."""
        return [
            [(at, maximum(minimum(most, size - at), 0)) for at in range(0, bound(size), most)]
            for size, most in zip(self.work.result, self.piece, strict=True)
        ]


def best_plan(work: Work) -> Plan | None:
    """The fastest tiles, or None if a plain matmul would be about as fast."""
    if is_free(work.inputs, work.result[1], *work.taps) or min(work.taps) == 1:
        return None
    # Its instructions need planes in bfloat16. Larger tiles would magnify their rounding too much.
    counts = [min(POINTS)] if work.is_bfloat16 else list(POINTS)
    choices = ([ToomCook(taps, n) for n in counts if n > taps] for taps in work.taps)
    plans = (plan for axes in itertools.product(*choices) for plan in _fitting(work, axes))
    best = min(plans, key=lambda x: (_cost(x), math.prod(map(len, x.pieces))), default=None)
    return best if best and _cost(best) < MARGIN * _plain_cost(work) else None


def _fitting(work: Work, axes: tuple[ToomCook, ...]) -> Iterator[Plan]:
    """The ways to cut the result so that a piece's planes fit their scratch."""
    (batch, outputs, height, width), (down, across) = bounds(work.result), axes
    scratch = max(SCRATCH_ELEMENTS, batch * outputs * height * width // 2)
    elements = scratch // (down.planes * across.planes)
    for bands in range(1, MAX_PIECES + 1):
        images = math.ceil(batch / bands)
        rows = math.ceil(math.ceil(height / down.outputs) / max(bands // batch, 1))
        tiles = images * rows * math.ceil(width / across.outputs)
        if (most := (elements - tiles * work.inputs) // (tiles + work.inputs)) > 0:
            parts = math.ceil(outputs / most)
            if bands * parts <= MAX_PIECES:
                piece = images, math.ceil(outputs / parts), rows * down.outputs, width
                yield Plan(work, axes, piece)
            if parts == 1:
                return


def _cost(plan: Plan) -> float:
    work, (batch, outputs, *sides) = plan.work, plan.work.result
    planes, filters = math.prod(axis.planes for axis in plan.axes), work.inputs * outputs
    tiles = typical(batch * math.prod(map(ceil_div, sides, (axis.outputs for axis in plan.axes))))
    images, parts, rows, _ = map(len, plan.pieces)
    width = 0.5 if work.is_bfloat16 else 1  # of all but the sums
    moved = typical(batch * math.prod(sides)) * (work.inputs + outputs) * width
    moved += planes * tiles * (work.inputs * width * parts + outputs)
    is_cached = planes * (tiles * (work.inputs + outputs) + filters) <= CACHED_ELEMENTS
    move = work.costs.move * (CACHED_SHARE if is_cached else 1)
    of_filter = (SERVED_COST if work.is_served else move) * planes * width * images * rows
    if not work.is_served:
        # Filters are transformed once, or for each band if they do not all fit.
        passes = images * rows if parts > 1 else 1
        of_filter += move * (math.prod(work.taps) + planes * width) * passes
    of_products = (planes * tiles * work.multiply_cost + of_filter) * filters
    return of_products + move * moved + work.costs.kernels


def _plain_cost(work: Work) -> float:
    batch, outputs, *sides = work.result
    multiplies = typical(batch * math.prod(sides)) * work.multiply_cost
    of_tap = SERVED_COST if work.is_served else work.costs.move
    return (multiplies + of_tap) * math.prod(work.taps) * work.inputs * outputs


@dataclass(frozen=True)
class Correlation:
    """result[n, o, i, j] = sum(source[n, c, i + a + starts[0], j + b + starts[1]] * w[o, c, a, b])

    The source is stored, and is zero outside its edges. For the pass from y to x, `is_reversed`, w
    is the weight with its taps reversed and its channels swapped.
    """

    context: LoweringContext
    plan: Plan
    source: LazyValue
    starts: Shape
    weight: LazyValue
    is_reversed: bool

    def emit(self, partner: LazyValue | None = None) -> list[LazyValue]:
        """The result. With a `partner`, also the weight's gradient of the sum of their product.

        So where the source is a gradient and `partner` was the input, these are both gradients of a
        convolution, and they share the transform of the source.
        """
        context, dtype = self.context, self.source.dtype
        result = context.allocate(self.plan.work.result, dtype, (0, 2, 3, 1))
        gradient = context.allocate(self.weight.shape, dtype)
        weight = self.weight if Weight.of(self.weight.element) else context.stored(self.weight)
        images, filters, rows, _ = self.plan.pieces
        every, axis = None, int(self.is_reversed)
        for number, (image, row) in enumerate(itertools.product(images, rows)):
            band = result.narrow(0, *image).narrow(2, *row)
            windows = self._of_image(
                self.source.narrow(0, *image),
                band.shape,
                (self.starts[0] + row[0], self.starts[1]),
                tuple(each.of_window for each in self.plan.axes),
            )
            for some in filters:
                if partner:
                    part = partner.narrow(0, *image).narrow(1, *some).narrow(2, *row)
                    self._add_gradient(gradient.narrow(axis, *some), windows, part, number > 0)
                if len(filters) > 1 or not every:
                    every = self._of_filters(weight.narrow(axis, *some))
                self._multiply(band.narrow(1, *some), windows, every)
        return [result, gradient] if partner else [result]

    def _multiply(self, result: LazyValue, windows: LazyValue, filters: LazyValue) -> None:
        sums = self._planes((*windows.shape[2:5], result.shape[1]), result.dtype)
        whole = (*sums.shape, windows.shape[-1])
        filters = self.context.reshape(filters, (*filters.shape[:3], filters.shape[-1]))
        left = windows.place(whole, (0, 1, 2, 3, 4, 6))
        right = filters.place(whole, (0, 1, 6, 5) if self.is_reversed else (0, 1, 5, 6))
        self.context.write(sums, Result(sums.dtype), Matmul(whole[6:], left.load, right.load))
        self._from_planes(result, sums, [axis.of_tile for axis in self.plan.axes])

    def _add_gradient(
        self, gradient: LazyValue, windows: LazyValue, partner: LazyValue, adds: bool
    ) -> None:
        matrices = tuple(axis.of_tile for axis in self.plan.axes)
        tiles = self._of_image(partner, partner.shape, (0, 0), matrices)
        left, right = (windows, tiles) if self.is_reversed else (tiles, windows)
        sums = self._planes((gradient.shape[0], 1, 1, gradient.shape[1]), gradient.dtype)
        whole = (*sums.shape, *tiles.shape[2:5])
        left, right = left.place(whole, (0, 1, 6, 7, 8, 2)), right.place(whole, (0, 1, 6, 7, 8, 5))
        self.context.write(sums, Result(sums.dtype), Matmul(whole[6:], left.load, right.load))
        self._from_planes(gradient, sums, self._filter_matrices, adds)

    @property
    def _filter_matrices(self) -> list[Matrix]:
        step = -1 if self.is_reversed else 1
        return [tuple(row[::step] for row in axis.of_filter) for axis in self.plan.axes]

    def _of_filters(self, weight: LazyValue) -> LazyValue:
        # Reversed, a matmul reads them down their columns, where long rows would share cache sets.
        pads = self.is_reversed and weight.shape[1] * weight.dtype.itemsize % ALIASING_BYTES == 0
        return self._to_planes(weight, (1, 1), (0, 0), tuple(self._filter_matrices), pads)

    def _of_image(
        self, image: LazyValue, result: Shape, starts: Shape, matrices: tuple[Matrix, ...]
    ) -> LazyValue:
        """The planes of a window for each tile of the result."""
        tiles = tuple(map(ceil_div, result[2:], (axis.outputs for axis in self.plan.axes)))
        return self._to_planes(image, tiles, starts, matrices)

    def _to_planes(
        self,
        image: LazyValue,
        tiles: Shape,
        starts: Shape,
        matrices: tuple[Matrix, ...],
        pads: bool = False,
    ) -> LazyValue:
        batch, channels, *sides = image.shape
        shape = (batch, *tiles, channels)
        planes = self._planes(
            shape, BFLOAT16 if self.plan.work.is_bfloat16 else image.dtype, pads=pads
        )
        element = image.place((*shape, *sides), (0, 3, 4, 5)).element
        steps = tuple(axis.outputs for axis in self.plan.axes)
        target = planes.permute((2, 3, 4, 5, 0, 1)).load
        self.context.add(
            shape, (), ToPlanes(element, tuple(sides), starts, steps, matrices, target)
        )
        return planes

    def _from_planes(
        self, image: LazyValue, planes: LazyValue, matrices: list[Matrix], adds: bool = False
    ) -> None:
        """The adjoint of `_to_planes` with these matrices, for windows that do not overlap."""
        target = image.permute((0, 2, 3, 1))
        whole = (*target.shape, *planes.shape[3:5], *planes.shape[:2])
        source = planes.place(whole, (6, 7, 0, 4, 5, 3)).load
        main_op = FromPlanes(source, image.shape[2:], tuple(map(transposed, matrices)))
        value = Result(image.dtype)
        self.context.write(target, apply("add", value, target.element) if adds else value, main_op)

    def _planes(self, shape: Shape, dtype: np.dtype, *, pads: bool = False) -> LazyValue:
        """Allocates an array of `shape` for each plane, with a line after each row if it `pads`.

        They lie an odd number of cache lines apart, so that they use different sets of the cache.
        """
        down, across = (axis.planes for axis in self.plan.axes)
        line = CACHE_LINE // dtype.itemsize
        room = (*shape[:-1], shape[-1] + line * pads)
        pitch = (ceil_div(math.prod(room), line) // 2 * 2 + 1) * line
        address = Affine(0, (across * pitch, pitch, *Affine.dense(room).strides))
        return LazyValue(
            (down, across, *shape), Load(Buffer(dtype, down * across * pitch), address)
        )
