"""The rule for complex tensors at the edge of a graph, which kernels see as pairs of reals."""

import torch

from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.values import LazyValue


@lowers(torch.ops.aten.view_as_real.default, torch.ops.aten.view_as_complex.default)
def _same_memory(context: LoweringContext, out: Type, x: LazyValue) -> LazyValue:
    return x
