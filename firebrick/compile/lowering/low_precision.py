"""Rules for values that are stored in fewer bits than they are computed in."""

from dataclasses import replace

import torch

from firebrick.compile.ir.expressions import rounded
from firebrick.compile.lowering.context import Schedule, Type, lowers
from firebrick.compile.lowering.values import Array
from firebrick.export.dtypes import numpy_dtype
from firebrick.export.ops import autocast


@lowers(autocast.rounded)
def _rounded(schedule: Schedule, out: Type, x: Array, dtype: torch.dtype) -> Array:
    half = numpy_dtype(dtype)
    return Array(x.shape, rounded(x.element, half), half)


@lowers(autocast.may_round)
def _may_round(schedule: Schedule, out: Type, x: Array, dtype: torch.dtype) -> Array:
    return replace(x, half=numpy_dtype(dtype))
