"""Rules for convolutions of any rank. Each pass is a matmul over views of its three tensors.

Names follow the plain convolution, from x to y. A transposed convolution swaps the forward pass
with the input gradient.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.matrices import LONG_AXIS
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import BFLOAT16, Load, Result, apply, loads
from firebrick.compile.ir.kernel import Matmul
from firebrick.compile.lowering import winograd
from firebrick.compile.lowering.context import LoweringContext, Type, lowers, natural_order
from firebrick.compile.lowering.convolution_axes import (
    MatmulAxis,
    SpatialAxis,
    along_right,
    in_pairs,
    in_parts,
    is_one_run,
)
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.views import write_padded
from firebrick.compile.lowering.weights import Weight
from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound, bounds

Ints = Sequence[int]

# Pixels a multiple of this apart fall in so few of L1's sets that they evict each other.
ALIASING_BYTES = 512
# With more positions than this, the kernel would gather the same weights several times.
REORDER_WEIGHTS_FROM = 256
# A weight gradient is summed in parts, which threads can share, while these limits hold.
MAX_PARTS, SHORTEST_PART, MAX_PARTIAL_SUMS = 16, 512, 1 << 18
FOLDING_GROWTH = 2  # the most channels that taps may be folded into, for each of the result's
DEPTHWISE_PART = 64  # positions in a part; every tap reads them again, so they must stay in cache


class Convolution:
    """The forward pass and both gradients of one convolution.

    They read past their operands' edges, so those must come from `readable_x` and `readable_y`.
    """

    def __init__(
        self,
        context: LoweringContext,
        x: Shape,
        y: Shape,
        weight: LazyValue,
        groups: int,
        *steps: Ints,
    ) -> None:
        self.context, self.groups = context, groups
        self.x_shape, self.y_shape, self.weight = x, y, weight
        self.inputs, self.outputs = x[1] // groups, y[1] // groups
        self.spatial = range(2, len(x))
        geometry = (x[2:], y[2:], weight.shape[2:], *(per_axis(each, len(x) - 2) for each in steps))
        self.axes = [SpatialAxis(*each) for each in zip(*geometry, strict=True)]
        self.channels_last = [0, *self.spatial, 1]

    def readable_x(self, x: LazyValue) -> LazyValue:
        return self._with_margins(x, [axis.x_margins for axis in self.axes])

    def readable_y(self, y: LazyValue, *, margins: bool = True) -> LazyValue:
        return self._with_margins(y, [a.y_margins if margins else (0, 0) for a in self.axes])

    def by_winograd(self, source: LazyValue, *, to_x: bool) -> winograd.Correlation | None:
        """The pass from x to y, or from y `to_x`, in Winograd's form. None if that does not pay."""
        if self.groups != 1 or [(a.stride, a.dilation) for a in self.axes] != [(1, 1)] * 2:
            return None
        shape, starts = self.y_shape, [-axis.padding for axis in self.axes]
        if to_x:
            shape, starts = self.x_shape, [axis.padding + 1 - axis.taps for axis in self.axes]
        taps, is_bfloat16 = self.weight.shape[2:], self.weight.half == BFLOAT16
        # Tensor cores multiply faster than a GPU's memory could take the planes.
        gpu = None if self.weight.half or self.context.tf32 else winograd.GPU_COSTS
        if min(bounds(taps)) == 1 or not (
            costs := self.context.choose(cpu=winograd.CPU_COSTS, gpu=gpu)
        ):
            return None
        work = winograd.Work(shape, source.shape[1], taps, is_bfloat16, self._is_served, costs)
        if not (plan := winograd.best_plan(work)):
            return None
        source = self._with_margins(source, [(0, 0)] * 2)
        return winograd.Correlation(self.context, plan, source, tuple(starts), self.weight, to_x)

    def forward(self, x: LazyValue) -> LazyValue:
        if folded := self._folded(x):
            return Convolution.forward(*folded)
        y = self.context.allocate(self.y_shape, x.dtype, self.channels_last)
        order = None
        if self.outputs == 1:
            order = [*self.spatial, 1, 0]
        elif _strides(x)[1] == 1 and self._repays_reordering(y):
            order = [0, *self.spatial, 1]
        weight, rounding = self._readable_weight(order)
        (yn, yc, *ys), (xn, xc, *xs), (wo, wc, *ws) = map(_strides, (y, x, weight))
        kept = [MatmulAxis(self.y_shape[0], yn, xn)]
        summed = [MatmulAxis(self.inputs, 0, xc, wc)]
        for axis, y_step, x_step, w_step in zip(self.axes, ys, xs, ws, strict=True):
            kept.append(MatmulAxis(axis.y_size, y_step, x_step * axis.stride))
            summed.append(MatmulAxis(axis.taps, 0, x_step * axis.dilation, w_step))
        kept.append(MatmulAxis(self.groups, yc * self.outputs, xc * self.inputs, wo * self.outputs))
        kept.append(MatmulAxis(self.outputs, yc, 0, wo))
        self._matmul(y, self._from_margin(x), weight, kept, along_right(summed), rounding)
        return y

    def input_gradient(self, y: LazyValue) -> LazyValue:
        phases = [axis.phases() for axis in self.axes]
        has_gaps = self.x_shape[2:] != tuple(sum(p.count * p.repeats for p in x) for x in phases)
        # No epilogue can fuse with several kernels, so those round the result themselves.
        half = self.weight.half if has_gaps or any(len(each) > 1 for each in phases) else None
        x = self.context.allocate(self.x_shape, half or y.dtype, self.channels_last)
        reorders = self.inputs == 1 or self._repays_reordering(x)
        weight, rounding = self._readable_weight([*self.spatial, 0, 1] if reorders else None)
        if has_gaps:
            self.context.write(x, LazyValue.full(x.shape, 0, x.dtype))
        (xn, xc, *xs), (yn, yc, *ys), (wo, wc, *ws) = map(_strides, (x, y, weight))
        for chosen in itertools.product(*phases):
            kept, summed = [MatmulAxis(x.shape[0], xn, yn)], [MatmulAxis(self.outputs, 0, yc, wo)]
            for axis, phase, x_step, y_step, w_step in zip(
                self.axes, chosen, xs, ys, ws, strict=True
            ):
                kept.append(MatmulAxis(phase.repeats, x_step * axis.stride, y_step))
                kept.append(MatmulAxis(phase.count, x_step, 0, w_step))
                steps = -y_step * axis.source_step, w_step * axis.tap_step
                summed.append(MatmulAxis(phase.taps, 0, *steps))
            kept.append(
                MatmulAxis(self.groups, xc * self.inputs, yc * self.outputs, wo * self.outputs)
            )
            kept.append(MatmulAxis(self.inputs, xc, 0, wc))
            target = _shifted(x, [phase.first for phase in chosen])
            left = _shifted(y, [phase.first_source for phase in chosen])
            right = _shifted(weight, [phase.first_tap for phase in chosen])
            self._matmul(target, left, right, kept, along_right(summed), rounding)
        return x

    def weight_gradient(self, x: LazyValue, y: LazyValue) -> LazyValue:
        if folded := self._folded(x):
            return self.context.reshape(Convolution.weight_gradient(*folded, y), self.weight.shape)
        (xn, xc, *xs), (yn, yc, *ys) = _strides(x), _strides(y)
        summed = [MatmulAxis(y.shape[0], 0, xn, yn)]
        for axis, x_step, y_step in zip(self.axes, xs, ys, strict=True):
            summed.append(MatmulAxis(axis.y_size, 0, x_step * axis.stride, y_step))
        size = math.prod(self.weight.shape)
        terms = bound(y.size // y.shape[1])
        most = min(MAX_PARTS, terms // SHORTEST_PART, MAX_PARTIAL_SUMS // bound(size))
        if self.outputs == 1:
            most = terms // max(DEPTHWISE_PART, bound(size // y.shape[1]))
        pair: list[MatmulAxis] = []
        if self.outputs != 1 and self.weight.half == BFLOAT16 and not is_one_run(summed):
            summed, pair = self.context.choose(cpu=in_pairs(summed), gpu=(summed, pair))
        # A GPU's kernel divides a long sum itself.
        kept, summed = in_parts(summed, self.context.choose(cpu=max(most, 1), gpu=1), size)
        parts = math.prod(axis.size for axis in kept)
        is_pointwise = math.prod(self.weight.shape[2:]) == 1
        order = (
            None
            if is_pointwise and bound(self.inputs) >= bound(self.outputs)
            else [0, *range(2, x.rank + 1), 1]
        )
        sums = self.context.allocate((parts, *self.weight.shape), x.dtype, order)
        _, wo, wc, *ws = _strides(sums)
        for axis, x_step, w_step in zip(self.axes, xs, ws, strict=True):
            kept.append(MatmulAxis(axis.taps, w_step, x_step * axis.dilation))
        kept.append(MatmulAxis(self.inputs, wc, xc))
        kept.append(MatmulAxis(self.groups, wo * self.outputs, xc * self.inputs, yc * self.outputs))
        kept.append(MatmulAxis(self.outputs, wo, 0, yc))
        self._matmul(sums, self._from_margin(x), y, kept, along_right(summed) + pair)
        return self.context.reduce("add", sums, [0])

    def _matmul(
        self,
        target: LazyValue,
        left: LazyValue,
        right: LazyValue,
        kept: list[MatmulAxis],
        summed: list[MatmulAxis],
        rounding: np.dtype | None = None,
    ) -> None:
        """Emits target = the sum over `summed` of left * right. `kept` ends with the columns."""
        kept = [*sorted(kept[:-1], key=lambda axis: -bound(abs(axis.left))), kept[-1]]
        axes = kept + summed
        whole, rank = tuple(axis.size for axis in axes), len(kept)

        def view(array: LazyValue, strides: list[int]) -> Load:
            address = Affine(array.load.address.offset, tuple(strides))
            return Load(array.load.buffer, address.normalised(whole[: len(strides)]))

        a, b = view(left, [axis.left for axis in axes]), view(right, [axis.right for axis in axes])
        result = LazyValue(whole[:rank], view(target, [axis.target for axis in kept]))
        if kept[-1].size != 1:
            self.context.write(result, Result(a.dtype), Matmul(whole[rank:], a, b, rounding))
        else:
            # As in a depthwise convolution. A reduction can run its vectors across the groups.
            products = LazyValue(whole, apply("mul", a, b))
            total = self.context.reduce("add", products, range(rank, len(whole)))
            self.context.write(result, total)

    def _from_margin(self, x: LazyValue) -> LazyValue:
        return _shifted(x, [-axis.padding for axis in self.axes])

    def _folded(self, x: LazyValue) -> "tuple[Convolution, LazyValue] | None":
        """In 16 bits, a few channels are too few to convert or to pair as vectors.

        This copies x with the taps of all axes but the last as more channels, so that each window
        is one run of memory. It returns the convolution that takes that copy, and the copy.
        """
        (batch, outputs, *sides), (*leading, last) = self.y_shape, self.axes
        window, half = math.prod(self.weight.shape[1:]), self.weight.half
        if (
            half is None
            or self.groups > 1
            or bound(self.inputs) >= LONG_AXIS
            or (x.load.buffer.dtype == half and window == self.inputs * last.taps)
            or bound(window) > FOLDING_GROWTH * bound(outputs) * bound(last.taps)
        ):
            return None
        xn, xc, *xs, along = _strides(x)
        steps = list(zip(leading, xs, strict=True))
        pixels, taps = [a.stride * n for a, n in steps], [a.dilation * n for a, n in steps]
        sides[-1] = last.x_size + sum(last.x_margins)
        address = Affine(self._from_margin(x).load.address.offset, (xn, *pixels, along, xc, *taps))
        rows = LazyValue((batch, *sides, *self.weight.shape[1:-1]), Load(x.load.buffer, address))
        copies = self.context.padded.setdefault(x.load.buffer, {})
        if (form := (address, rows.shape, half)) not in copies:
            copies[form] = self.context.write(self.context.allocate(rows.shape, half), rows)
        shape, ones = (batch, window // last.taps, *sides), [1] * len(leading)
        weight = self.context.reshape(self.weight, (outputs, shape[1], *ones, last.taps))
        geometry = [*ones, last.stride], [0], [*ones, last.dilation]
        folded = Convolution(self.context, shape, self.y_shape, weight, 1, *geometry)
        return folded, LazyValue.over(copies[form].load.buffer, shape, self.channels_last)

    @property
    def _is_served(self) -> bool:
        """Whether copies of the weight are made only once. One in fewer bits is not widened."""
        buffers = {load.buffer for load in loads(self.weight.element)}
        is_wide = all(buffer.dtype == self.weight.dtype for buffer in buffers)
        is_packed = bool(buffers) and is_wide and buffers <= self.context.frozen
        return self.context.choose(cpu=is_packed, gpu=False)

    def _repays_reordering(self, result: LazyValue) -> bool:
        """Whether to copy the weight so that K ends with the channels, which 16 bits need."""
        is_reused = bound(result.size // result.shape[1]) > REORDER_WEIGHTS_FROM
        return is_reused or self.weight.half is not None or self._is_served

    def _readable_weight(self, order: Ints | None) -> tuple[LazyValue, np.dtype | None]:
        """The weight in memory, in any given `order`, and the rounding that it still needs."""
        weight = self.weight
        is_dense, found = 1 not in (self.inputs, self.outputs), Weight.of(weight.element)
        rounding = found.rounding if found and is_dense and not self._is_served else None
        rounding = self.context.choose(cpu=rounding, gpu=None)  # tensor cores want a 16-bit copy
        source = LazyValue(weight.shape, found.values) if found and rounding else weight
        if source.is_stored:
            strides = source.load.address.normalised(weight.shape).strides
            if order is None or strides == Affine.dense(weight.shape, order).strides:
                return source, rounding
        dtype = weight.half if is_dense and weight.half else weight.dtype
        copy = self.context.allocate(weight.shape, dtype, order or natural_order(weight))
        return self.context.write(copy, weight), None

    def _with_margins(self, array: LazyValue, margins: Sequence[tuple[int, int]]) -> LazyValue:
        """Stores the array with zeros beyond its edges, and returns the view of its interior."""
        batch, channels, *sizes = array.shape
        line, has_margins = CACHE_LINE // array.dtype.itemsize, any(map(any, margins))
        has_vectors = bound(channels) >= line // 2  # which are what kernels convert from 16 bits
        # A GPU reads a window best in long runs, so a copy has even a few channels last.
        is_last = has_vectors or (has_margins and self.context.choose(cpu=False, gpu=True))
        order = self.channels_last if is_last else natural_order(array)
        dtype = array.half if has_vectors and array.half is not None else array.dtype
        if (
            array.is_stored
            and array.load.buffer.dtype == dtype
            and not has_margins
            and (not has_vectors or _strides(array)[1] == 1)
        ):
            return array
        # A large depthwise window keeps twice as many pixels in L1.
        taps = bound(math.prod(axis.taps for axis in self.axes))
        is_large = self.inputs == self.outputs == 1 and taps > 25
        period = ALIASING_BYTES // 2 if is_large else ALIASING_BYTES
        aliases = order[-1] == 1 and channels * dtype.itemsize % period == 0
        aliases = self.context.choose(cpu=aliases, gpu=False)
        sizes = [size + sum(pair) for size, pair in zip(sizes, margins, strict=True)]
        room = (batch, channels + CACHE_LINE // dtype.itemsize * aliases, *sizes)
        copies, form = {}, None
        if array.is_stored:
            copies = self.context.padded.setdefault(array.load.buffer, {})
            form = array.load.address, array.shape, room, *margins, dtype
        if form not in copies:
            padded = self.context.allocate(room, dtype, order).narrow(1, 0, channels)
            before = [0, 0, *(pair[0] for pair in margins)]
            copies[form] = write_padded(self.context, padded, array, before, 0)
        return copies[form]


def _strides(array: LazyValue) -> tuple[int, ...]:
    return array.load.address.strides


def _shifted(array: LazyValue, starts: Ints) -> LazyValue:
    """A view whose spatial axes start at `starts`, which may lie in the margins."""
    for axis, start in enumerate(starts, 2):
        array = array.narrow(axis, start, array.shape[axis])
    return array


@lowers(aten.convolution.default)
def _convolution(
    context: LoweringContext,
    out: Type,
    source: LazyValue,
    weight: LazyValue,
    bias: LazyValue | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> LazyValue:
    shapes = (out.shape, source.shape) if transposed else (source.shape, out.shape)
    passes = Convolution(context, *shapes, weight, groups, stride, padding, dilation)
    if fast := passes.by_winograd(source, to_x=transposed):
        (result,) = fast.emit()
    elif transposed:
        result = passes.input_gradient(passes.readable_y(source))
    else:
        result = passes.forward(passes.readable_x(source))
    if bias is None:
        return result
    offsets = context.broadcast(bias, out.shape, [1])
    return LazyValue(out.shape, apply("add", result.element, offsets.element))


@lowers(aten.convolution_backward.default)
def _convolution_backward(
    context: LoweringContext,
    out: Sequence[Type],
    gradient: LazyValue,
    source: LazyValue,
    weight: LazyValue,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[LazyValue]:
    """Lowers the gradients. Dead code elimination removes those that nothing uses."""
    shapes = (gradient.shape, source.shape) if transposed else (source.shape, gradient.shape)
    passes = Convolution(context, *shapes, weight, groups, stride, padding, dilation)
    if fast := passes.by_winograd(gradient, to_x=not transposed):
        of_bias = context.reduce("add", fast.source, [0, *passes.spatial])
        return [*fast.emit(passes.readable_y(source, margins=False)), of_bias]
    if transposed:
        gradient = passes.readable_x(gradient)
        of_weight = passes.weight_gradient(gradient, passes.readable_y(source, margins=False))
    else:
        gradient = passes.readable_y(gradient, margins=wanted[0])
        of_weight = passes.weight_gradient(passes.readable_x(source), gradient)
    of_bias = context.reduce("add", gradient, [0, *passes.spatial])
    if not wanted[0]:
        return [LazyValue.full(source.shape, 0, source.dtype), of_weight, of_bias]
    of_source = (passes.forward if transposed else passes.input_gradient)(gradient)
    return [of_source, of_weight, of_bias]
