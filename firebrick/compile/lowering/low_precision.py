"""Rules for values that are stored in fewer bits than they are computed in."""

from dataclasses import replace

import torch

from firebrick.compile.ir.expressions import rounded
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.dtypes import numpy_dtype
from firebrick.export.ops import autocast


@lowers(autocast.rounded)
def _rounded(context: LoweringContext, out: Type, x: LazyValue, dtype: torch.dtype) -> LazyValue:
    half = numpy_dtype(dtype)
    return LazyValue(x.shape, rounded(x.element, half), half)


@lowers(autocast.may_round)
def _may_round(context: LoweringContext, out: Type, x: LazyValue, dtype: torch.dtype) -> LazyValue:
    return replace(x, half=numpy_dtype(dtype))
