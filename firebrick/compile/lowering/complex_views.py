"""Lowers the views between complex and real tensors. Kernels see both as pairs of reals."""

import torch

from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.values import LazyValue


@lowers(torch.ops.aten.view_as_real.default, torch.ops.aten.view_as_complex.default)
def _same_memory(context: LoweringContext, out: Type, x: LazyValue) -> LazyValue:
    return x
