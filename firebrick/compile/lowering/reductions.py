"""Rules for ops that combine elements along axes: reductions, matmuls, running totals and sorts."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from firebrick.compile.codegen.cpu.reduction import STREAM_FROM_BYTES
from firebrick.compile.ir.affine import Shape, inverse
from firebrick.compile.ir.expressions import (
    BFLOAT16,
    FLOAT64,
    INT32,
    INT64,
    Apply,
    Expression,
    Result,
    apply,
    cast,
    loads,
)
from firebrick.compile.ir.kernel import Cumulative, Matmul, Sort
from firebrick.compile.lowering.context import LoweringContext, Type, lowers, natural_order
from firebrick.compile.lowering.indexing import gather_along
from firebrick.compile.lowering.inlining import inlined
from firebrick.compile.lowering.pointwise import elements
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.weights import Weight
from firebrick.export.ops import primitives
from firebrick.export.ops.attention import FEW_QUERIES
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound, bounds, multiple_of, typical

prims = torch.ops.prims

K_PARTS = 8
ROUNDED_AHEAD_FROM = 256  # rows


def _reduce(
    function: str,
    context: LoweringContext,
    out: Type,
    x: LazyValue,
    dim: Any = None,
    *args: Any,
    **kwargs: Any,
) -> LazyValue:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    axes = sorted({x.axis(dim) for dim in dims}) if x.rank else []
    return context.reshape(context.reduce(function, x.cast(out.dtype), axes), out.shape)


lowers(aten.sum, prims.sum)(partial(_reduce, "add"))
lowers(aten.prod, prims.prod)(partial(_reduce, "mul"))
lowers(aten.amax, aten.max.default, prims.amax)(partial(_reduce, "maximum"))
lowers(aten.amin, aten.min.default, prims.amin)(partial(_reduce, "minimum"))
lowers(prims.xor_sum)(partial(_reduce, "bitwise_xor"))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(
    context: LoweringContext, out: Type, x: LazyValue, *args: Any, **kwargs: Any
) -> LazyValue:
    total = _reduce("add", context, out, x, *args, **kwargs)
    return LazyValue(out.shape, apply("div", total.element, x.size // total.size))


@lowers(aten.hash_tensor.default)
def _hash(
    context: LoweringContext, out: Type, x: LazyValue, *args: Any, **kwargs: Any
) -> LazyValue:
    wide = cast(x.element, FLOAT64 if x.dtype.kind == "f" else INT64)
    bits = LazyValue(x.shape, Apply("bitcast", (wide,), out.dtype))
    return _reduce("bitwise_xor", context, out, bits, *args, **kwargs)


@lowers(aten.mm.default, aten.bmm.default)
def _matmul(context: LoweringContext, out: Type, left: LazyValue, right: LazyValue) -> LazyValue:
    *_, batch, rows, columns = 1, *out.shape
    k_size = left.shape[-1]
    left = context.reshape(left, (batch, rows, k_size))
    right = context.reshape(right, (batch, k_size, columns))
    # When decoding, read the old KV cache and the new row in place, rather than an updated copy.
    reads_cache = bound(rows) <= FEW_QUERIES and any(
        x.buffer in context.patched for x in loads(right.element)
    )
    if (weight := Weight.of(right.element)) and weight.scales:
        return _scaled_matmul(context, out, left, right.shape, weight)
    if min(bounds([rows, columns, k_size])) <= 1 or out.dtype.kind != "f" or reads_cache:
        # With a vector on either side each element is used once, so packing would not pay.
        whole = (batch, rows, k_size, columns)
        a = context.broadcast(left, whole, (0, 1, 2))
        b = inlined(context.broadcast(right, whole, (0, 2, 3)), context.patched)
        # The matrix goes first, since the first load sets the order of the loops.
        factors = (b, a) if rows == 1 or reads_cache else (a, b)
        products = LazyValue(whole, apply("mul", *(factor.element for factor in factors)))
        return context.reshape(_summed(context, products), out.shape)
    whole = (batch, rows, columns, k_size)
    a = context.stored(left).place(whole, (0, 1, 3))
    if weight and weight.rounding and typical(rows) >= ROUNDED_AHEAD_FROM:
        # Tensor cores outrun loads that pass through registers, so they get a copy in 16 bits.
        weight = context.choose(cpu=weight, gpu=None)
    b = LazyValue(right.shape, weight.values) if weight else context.stored(right)
    main_op = Matmul(
        (k_size,), a.load, b.place(whole, (0, 3, 2)).load, weight.rounding if weight else None
    )
    result = context.allocate((batch, rows, columns), out.dtype)
    return context.reshape(context.write(result, Result(out.dtype), main_op), out.shape)


def _scaled_matmul(
    context: LoweringContext, out: Type, left: LazyValue, shape: Shape, weight: Weight
) -> LazyValue:
    """A matmul with int8 weights, which the kernel reads as they are stored.

    A scale that varies only along K multiplies the left operand, and one that is constant along K
    multiplies the result. One that varies along both K and the columns needs a dequantized copy.
    """
    (batch, k_size, columns), values = shape, cast(weight.values, out.dtype)
    after = []
    for scale in weight.scales:
        _, down, across = scale.address.normalised(shape).strides
        if down and across:
            values = apply("mul", values, cast(scale, out.dtype))
        elif down:
            factor = LazyValue(shape, scale).narrow(2, 0, 1).permute((0, 2, 1))
            factors = elements(context, left.shape, out.dtype, left, factor)
            # Only bfloat16 has the range for activations that a scale has made smaller.
            half = left.half if left.half == BFLOAT16 else None
            left = LazyValue(left.shape, apply("mul", *factors), half)
        else:
            after.append(LazyValue(shape, scale).narrow(1, 0, 1))
    right = LazyValue((batch, k_size, columns), values)
    right = right if values.function == "cast" else context.copy(right)  # type: ignore[union-attr]
    result = _matmul(context, Type((*left.shape[:2], columns), out.dtype), left, right)
    factors = elements(context, result.shape, out.dtype, result, *after)
    return context.reshape(
        LazyValue(result.shape, reduce(partial(apply, "mul"), factors)), out.shape
    )


def _summed(context: LoweringContext, products: LazyValue) -> LazyValue:
    """Sums [batch, rows, K, columns] over K.

    If K is the slowest axis of a large matrix, it is summed in parts, so that each of a CPU's
    threads reads contiguous memory.
    """
    batch, rows, k_size, columns = products.shape
    parts, axes = math.gcd(multiple_of(k_size), K_PARTS), natural_order(products)
    slowest = next((axis for axis in axes if products.shape[axis] != 1), None)
    is_small = bound(products.size) * products.dtype.itemsize < STREAM_FROM_BYTES
    if slowest != 2 or parts == 1 or is_small or context.choose(cpu=False, gpu=True):
        return context.reduce("add", products, [2])
    split = context.reshape(products, (batch, rows, parts, k_size // parts, columns))
    return context.reduce("add", context.reduce("add", split, [3]), [2])


def _cumulative(
    function: str, context: LoweringContext, out: Type, x: LazyValue, dim: int, dtype: Any = None
) -> LazyValue:
    x = x.cast(out.dtype)
    if not x.rank or x.shape[dim] == 1:
        return x
    return context.write(context.allocate(x.shape, x.dtype), x, Cumulative(function, x.axis(dim)))


lowers(aten.cumsum.default)(partial(_cumulative, "add"))
lowers(aten.cumprod.default)(partial(_cumulative, "mul"))
lowers(primitives.running_maximum)(partial(_cumulative, "maximum"))


@lowers(aten.sort.stable)
def _sort(
    context: LoweringContext,
    out: Sequence[Type],
    x: LazyValue,
    stable: bool | None,
    dim: int = -1,
    descending: bool = False,
) -> list[LazyValue]:
    if not x.rank or not x.size:
        return [x, LazyValue.full(x.shape, 0, INT64)]
    x, axis = context.stored(x), x.axis(dim)
    order = [*(other for other in range(x.rank) if other != axis), axis]
    rows = x.permute(order)
    key = _ordered_integer(rows.element)
    key = apply("bitwise_not", key) if descending else key
    keys = context.write(context.allocate(rows.shape, key.dtype), key)
    positions = context.contiguous(LazyValue.positions(rows.shape, x.rank - 1))
    main_op = Sort(x.shape[axis], keys.load.buffer, positions.load.buffer)
    context.add((x.size // x.shape[axis],), (), main_op)
    positions = positions.permute(inverse(order))
    return [gather_along(x, axis, positions), positions]


def _ordered_integer(x: Expression) -> Expression:
    """An integer that sorts as torch sorts x: NaN last, and both zeros alike."""
    if x.dtype.kind != "f":
        return cast(x, INT64)
    dtype = INT32 if x.dtype.itemsize == 4 else INT64
    size = Apply("bitcast", (apply("abs", x),), dtype)
    signed = apply("where", apply("lt", x, 0), apply("neg", size), size)
    return apply("where", apply("isnan", x), np.iinfo(dtype).max, signed)
