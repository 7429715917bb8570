"""Cheap stand-ins for the ops on weights in groups, for comparing two traces with each other.

Each weight is a product of two thin random matrices, so none is read or expanded. Activations are
not rounded, since a tie could part two traces that agree.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.ops.quantized import dequantize, quantized_matmul, quantized_rows

_RANK = 32


def made_up_integers(like: Tensor, number: int) -> Tensor:
    """They take no memory, and hold only the seed of the weight."""
    return torch.tensor(number % 127, dtype=like.dtype).expand(like.shape)


def _factors(integers: Tensor, _: Tensor, scale: Tensor, input_scale: Tensor) -> list[Tensor]:
    generator = torch.Generator().manual_seed(int(integers[0, 0, 0, 0, 0]))
    shapes = (len(scale), _RANK), (_RANK, len(input_scale))
    return [torch.randn(shape, generator=generator) / shape[1] ** 0.5 for shape in shapes]


def _weight(*parts: Tensor) -> Tensor:
    return torch.mm(*_factors(*parts))


def _rows(ids: Tensor, *parts: Tensor) -> Tensor:
    left, right = _factors(*parts)
    return F.embedding(ids, left) @ right


def _product(x: Tensor, *arguments: Any) -> Tensor:
    *parts, transposed, _ = arguments
    left, right = _factors(*parts)
    return x @ left @ right if transposed else x @ right.T @ left.T


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    dequantize: _weight,
    quantized_rows: _rows,
    quantized_matmul: _product,
}
