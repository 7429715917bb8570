"""Rules for values that are stored in fewer bits than they are computed in."""

from dataclasses import replace

import torch

from firebrick.compile.ir.expressions import rounded
from firebrick.compile.ir.kernel import Kernel, Matmul
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.inlining import inlined
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.dtypes import numpy_dtype
from firebrick.export.ops import autocast


@lowers(autocast.rounded)
def _rounded(context: LoweringContext, out: Type, x: LazyValue, dtype: torch.dtype) -> LazyValue:
    # A scatter must add in float32, so its result would take a pass of its own to round.
    half, element = numpy_dtype(dtype), inlined(x, context.unscattered).element
    return LazyValue(x.shape, rounded(element, half), half)


@lowers(autocast.may_round)
def _may_round(context: LoweringContext, out: Type, x: LazyValue, dtype: torch.dtype) -> LazyValue:
    half, last = numpy_dtype(dtype), context.statements[-1] if context.statements else None
    is_last = isinstance(last, Kernel) and x.is_stored and x.load.buffer in last.writes
    main_op = getattr(last, "main_op", None)
    if is_last and isinstance(main_op, Matmul) and main_op.left.buffer.dtype == half:
        context.halves[x.load.buffer] = half
    return replace(x, half=half)
