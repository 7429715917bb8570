"""Functions whose arguments or gradients torch works out from plain numbers, for free sizes."""

from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.grid_sample import affine_grid
from firebrick.export.overrides.table import overrides_if_free
from firebrick.export.symbolic import size_of
from firebrick.export.trace.size_numbers import tensor_of

overrides_if_free(torch.affine_grid_generator)(affine_grid)


def _wide(number: Any) -> Tensor:
    return (number if isinstance(number, Tensor) else tensor_of(size_of(number))).double()


@overrides_if_free(torch.linspace)
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    if options.get("out") is not None or any(isinstance(x, complex) for x in (start, end)):
        return NotImplemented
    start, end, number = _wide(start), _wide(end), torch.arange(steps)
    step = (end - start) / max(steps - 1, 1)
    # As in torch, each half counts from its own end, so that both ends are exact.
    is_early = number < max(steps // 2, 1)
    values = torch.where(is_early, start + step * number, end - step * (steps - 1 - number))
    values = values.detach().to(dtype or torch.get_default_dtype())
    return values.requires_grad_(options.get("requires_grad", False))


@overrides_if_free(torch.logspace)
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    powers = _linspace(start, end, steps, dtype=torch.float64, **options)
    if powers is NotImplemented:
        return powers
    return (base**powers).to(dtype or torch.get_default_dtype())
