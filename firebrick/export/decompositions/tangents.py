"""Ops that only forward-mode differentiation calls."""

import math

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten
from firebrick.export.trace.recorder import EXPANDED_AT_ONCE


def _zero_tangent(x: Tensor, primal: Tensor, *, self_num_batch_dims: int = 0) -> Tensor:
    """Laid out in memory as its primal is, behind the leading axes of x that vmap has added."""
    batch, step = (
        x.shape[:self_num_batch_dims],
        primal.untyped_storage().nbytes() // primal.itemsize,
    )
    steps = [step * math.prod(batch[axis + 1 :]) for axis in range(len(batch))]
    memory = torch.zeros(math.prod(batch) * step, dtype=primal.dtype)
    layout = [*batch, *primal.shape], [*steps, *primal.stride()], primal.storage_offset()
    return memory.as_strided(*layout)


EXPANDED_AT_ONCE[aten._new_zeros_with_same_feature_meta.default] = _zero_tangent


@decomposes(aten.glu_jvp.default)
def _glu(result: Tensor, x: Tensor, dx: Tensor, dim: int) -> Tensor:
    gate, (da, db) = x.chunk(2, dim)[1].sigmoid(), dx.chunk(2, dim)
    return da * gate + result * (1 - gate) * db


@decomposes(aten.glu_backward_jvp.default)
def _glu_backward(
    result: Tensor, gradient: Tensor, x: Tensor, d_gradient: Tensor, dx: Tensor, dim: int
) -> Tensor:
    (a, b), (da, db) = x.chunk(2, dim), dx.chunk(2, dim)
    gate = b.sigmoid()
    slope = gate * (1 - gate)
    of_a = d_gradient * gate + gradient * slope * db
    of_b = slope * (d_gradient * a + gradient * (da + a * (1 - 2 * gate) * db))
    return torch.cat([of_a, of_b], dim)
