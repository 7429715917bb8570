"""Rules for the ops on a weight that is quantized in groups."""

import numpy as np

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import FLOAT32, INT32, Load, Result, apply, cast
from firebrick.compile.ir.kernel import QuantizedMatmul
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.indexing import addressed, checked
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.ops import quantized
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN, ZERO_UNIT

LONGEST_ROUNDED = 1 << 16  # a kernel keeps a rounded row on its stack


@lowers(quantized.dequantize)
def _dequantize(context: LoweringContext, out: Type, *parts: LazyValue) -> LazyValue:
    return _rows(context, out, LazyValue.positions(out.shape[:1], 0), *parts)


@lowers(quantized.quantized_rows)
def _rows(context: LoweringContext, out: Type, ids: LazyValue, *parts: LazyValue) -> LazyValue:
    integers, groups, scale, input_scale = map(context.contiguous, parts)
    ids, rank, count = checked(context, ids, scale.size), ids.rank, groups.shape[1]
    shape = (*ids.shape, count, 2, GROUP // RUN // 2, RUN)
    row = ids.place(shape, range(rank)).element
    at = {0: apply("trunc_divide", row, PANEL), -2: apply("bitwise_and", row, PANEL - 1)}
    is_4_bits = integers.dtype == np.uint8

    def of_group(which: int) -> LazyValue:
        each = groups.narrow(2, which, 1).permute((0, 1, 3, 2))
        return addressed(each, shape, [*[None] * rank, 1, None, None, None], at).cast(out.dtype)

    halves = context.reshape(
        integers, (integers.shape[0], count, 2 - is_4_bits, shape[-2], PANEL, RUN)
    )
    values = addressed(halves, shape, [*[None] * rank, 1, 2, 3, 5], at).element
    if is_4_bits:
        shift = apply("mul", LazyValue.positions(shape, rank + 1).cast(INT32).element, 4)
        nibbles = apply("bitwise_and", apply("bitwise_right_shift", cast(values, INT32), shift), 15)
        zero = apply("mul", of_group(1).element, 1 / ZERO_UNIT)
        values = apply("sub", cast(nibbles, out.dtype), zero)
    values = apply("mul", cast(values, out.dtype), of_group(0).element)
    values = apply("mul", values, addressed(scale, shape, [None] * len(shape), {0: row}).element)
    padded = context.reshape(LazyValue(shape, values), (*ids.shape, count * GROUP))
    inside = padded.narrow(rank, 0, input_scale.size).element
    return LazyValue(out.shape, apply("mul", inside, input_scale.place(out.shape, [rank]).element))


@lowers(quantized.quantized_matmul)
def _matmul(
    context: LoweringContext,
    out: Type,
    x: LazyValue,
    integers: LazyValue,
    groups: LazyValue,
    scale: LazyValue,
    input_scale: LazyValue,
    transposed: bool,
    rounds: bool,
) -> LazyValue:
    if out.dtype != FLOAT32 or scale.dtype != FLOAT32:
        raise NotImplementedError(f"a quantized weight multiplies float32, not {out.dtype}")
    k_size, columns = x.shape[-1], out.shape[-1]
    rows = x.size // k_size
    left = context.stored(context.reshape(x, (1, rows, k_size)))
    if left.load.address.strides[-1] != 1:
        left = context.contiguous(left)
    whole = 1, rows, columns, k_size
    right, *others = (
        _own(context, part).load.buffer for part in (integers, groups, scale, input_scale)
    )
    unmoved = [Load(each, Affine(0, (0, 0, 0, 0))) for each in others]
    main_op = QuantizedMatmul(
        (k_size,),
        left.place(whole, (0, 1, 3)).load,
        Load(right, Affine(0, (0, 0, 1, 1))),
        **dict(zip(("groups", "scale", "input_scale"), unmoved, strict=True)),  # type: ignore[arg-type]
        transposed=transposed,
        rounds=rounds and k_size <= LONGEST_ROUNDED,
    )
    result = context.write(context.allocate(whole[:3], out.dtype), Result(out.dtype), main_op)
    return context.reshape(result, out.shape)


def _own(context: LoweringContext, part: LazyValue) -> LazyValue:
    """The part as the whole of a buffer, which a kernel addresses by itself."""
    part = context.contiguous(part)
    return part if part.load.buffer.size == part.size else context.copy(part)
