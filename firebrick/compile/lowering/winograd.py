"""A 3x3 convolution in 4/9 of the multiplications: F(2x2, 3x3) of Lavin and Gray (2016).

Each 4x4 patch of the input and each filter becomes 16 numbers. Sixteen matmuls over the channels
then give the 16 numbers from which a 2x2 patch of the result is summed.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, Result, apply
from firebrick.compile.ir.kernel import Matmul, Store
from firebrick.compile.lowering.context import LoweringContext, natural_order
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.sizes import bound, bounds, ceil_div, is_free, maximum, minimum, typical

# What the transforms cost in memory traffic, as multiplications per channel and per filter.
# A brick may run anywhere, so they lie between a Zen 3's (50, 270) and a Skylake's (110, 750).
CHANNEL_COST, FILTER_COST = 75, 500
SAVING = 4  # 5 multiplications in 9 are saved; counting only 4 leaves a safety margin
MAX_SCRATCH_ELEMENTS, MAX_PIECES = 1 << 24, 16

Transform = Callable[..., list[Expression]]
_add, _sub = partial(apply, "add"), partial(apply, "sub")


def pays(result: Shape, inputs: int) -> bool:
    """Whether Winograd's form applies to a result of this shape, and beats a plain matmul."""
    batch, outputs, height, width = result
    if is_free(inputs, outputs) or height % 2 or width % 2:
        return False
    if (piece := _piece(result, inputs)) is None:
        return False
    positions, filters = typical(batch * height * width), inputs * outputs
    cost = CHANNEL_COST * positions * (inputs + outputs)
    cost += FILTER_COST * filters * _filter_passes(result, piece)
    return cost < SAVING * positions * filters


def convolve(context: LoweringContext, y: LazyValue, x: LazyValue, weight: LazyValue) -> None:
    """y[n, o, i, j] = sum(x[n, c, i + a, j + b] * weight[o, c, a, b]). All three are stored."""
    piece = _piece(y.shape, weight.shape[1])
    assert piece
    images, filters, rows, _ = map(_ranges, y.shape, piece)
    every = _of_weight(context, weight) if len(filters) == 1 else None
    for image, row in itertools.product(images, rows):
        band = y.narrow(0, *image).narrow(2, *row)
        left = _of_patches(context, x.narrow(0, *image).narrow(2, *row), band.shape)
        for some in filters:
            right = every or _of_weight(context, weight.narrow(0, *some))
            _multiply(context, band.narrow(1, *some), left, right)


def _piece(result: Shape, inputs: int) -> Shape | None:
    """The shape of result to compute at a time, so that the transforms fit their scratch."""
    batch, outputs, height, width = bounds(result)
    fitting = []
    for bands in range(1, MAX_PIECES + 1):
        images = math.ceil(batch / bands)
        rows = 2 * math.ceil(height // 2 / max(bands // batch, 1))
        positions = images * rows * width
        room = MAX_SCRATCH_ELEMENTS - 4 * positions * inputs
        if (most := room // (4 * positions + 16 * inputs)) > 0:
            parts = math.ceil(outputs / most)
            piece = images, math.ceil(outputs / parts), rows, width
            if bands * parts <= MAX_PIECES:
                fitting.append((_filter_passes(result, piece), bands * parts, piece))
    return min(fitting)[-1] if fitting else None


def _filter_passes(result: Shape, piece: Shape) -> int:
    """How often the filters are transformed: once, or for each band if they do not all fit."""
    images, filters, rows, _ = (len(_ranges(*each)) for each in zip(result, piece, strict=True))
    return images * rows if filters > 1 else 1


def _ranges(size: int, most: int) -> list[tuple[int, int]]:
    """Each piece's start and length. In a small call the later pieces are empty."""
    return [(at, maximum(minimum(most, size - at), 0)) for at in range(0, bound(size), most)]


def _of_patches(context: LoweringContext, x: LazyValue, result: Shape) -> LazyValue:
    (batch, _, height, width), (xn, xc, xi, xj) = result, x.load.address.strides
    shape = (batch, height // 2, width // 2, x.shape[1])
    corners = LazyValue(shape, _moved(x, 0, (xn, 2 * xi, 2 * xj, xc)))
    return _transformed(context, corners, (xi, xj), 4, _of_input)


def _of_weight(context: LoweringContext, weight: LazyValue) -> LazyValue:
    wo, wc, wi, wj = weight.load.address.strides
    first_taps = LazyValue(weight.shape[:2], _moved(weight, 0, (wo, wc)))
    return _transformed(context, first_taps, (wi, wj), 3, _of_filter)


def _multiply(context: LoweringContext, y: LazyValue, left: LazyValue, right: LazyValue) -> None:
    """Emits the sixteen matmuls, and the output transform from their results to y."""
    (batch, outputs, height, width), (_, *patches, inputs) = y.shape, left.shape
    sums = _planes(LazyValue.full((*patches, outputs), 0, y.dtype))
    whole = (*sums.shape, inputs)
    factors = left.place(whole, (0, 1, 2, 3, 5)).load, right.place(whole, (0, 4, 5)).load
    context.write(sums, Result(y.dtype), Matmul((inputs,), *factors))

    # Along each axis, the first of a pair is s0 + s1 + s2 and the second s1 - s2 - s3.
    shape = (batch, height // 2, 2, width // 2, 2, outputs)
    plane, sn, si, sj, so = sums.load.address.strides

    def paired(axis: int, terms: Sequence[Expression]) -> Expression:
        sign = _sub(1, apply("mul", 2, LazyValue.positions(shape, axis).cast(y.dtype).element))
        return _add(terms[0], apply("mul", sign, _add(*terms[1:])))

    strides = (sn, si, 4 * plane, sj, plane, so)
    rows = ([_moved(sums, (4 * a + b) * plane, strides) for b in range(3)] for a in range(3))
    total = paired(2, [paired(4, row) for row in rows])
    context.write(context.reshape(y.permute((0, 2, 3, 1)), shape), total)


def _of_input(a: Expression, b: Expression, c: Expression, d: Expression) -> list[Expression]:
    return [_sub(a, c), _add(b, c), _sub(c, b), _sub(b, d)]


def _of_filter(a: Expression, b: Expression, c: Expression) -> list[Expression]:
    ends = _add(a, c)
    return [a, apply("mul", _add(ends, b), 0.5), apply("mul", _sub(ends, b), 0.5), c]


def _transformed(
    context: LoweringContext,
    corners: LazyValue,
    steps: tuple[int, int],
    side: int,
    transform: Transform,
) -> LazyValue:
    """Transforms the rows and then the columns of the square that starts at each corner."""
    strides, planes = corners.load.address.strides, _planes(corners)
    rows = [
        transform(*(_moved(corners, i * steps[0] + j * steps[1], strides) for j in range(side)))
        for i in range(side)
    ]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    plane, *within = planes.load.address.strides
    stores = (
        Store(_moved(planes, (4 * i + j) * plane, within), columns[j][i])
        for i, j in itertools.product(range(4), repeat=2)
    )
    context.add(corners.shape, stores)
    return planes


def _planes(like: LazyValue) -> LazyValue:
    """Allocates sixteen arrays with the shape and order of `like`.

    They lie an odd number of cache lines apart, so that they use different sets of the cache.
    """
    line = CACHE_LINE // like.dtype.itemsize
    pitch = (ceil_div(like.size, line) // 2 * 2 + 1) * line
    strides = (pitch, *Affine.dense(like.shape, natural_order(like)).strides)
    return LazyValue((16, *like.shape), Load(Buffer(like.dtype, 16 * pitch), Affine(0, strides)))


def _moved(array: LazyValue, distance: int, strides: Sequence[int]) -> Load:
    return Load(array.load.buffer, Affine(array.load.address.offset + distance, tuple(strides)))
