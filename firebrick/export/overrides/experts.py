"""The grouped matmul of mixture-of-experts layers, which torch traces only in bfloat16."""

import torch
from torch import Tensor

from firebrick.export.overrides.table import overrides
from firebrick.export.torch_compat import grouped_mm


@overrides(grouped_mm)
def _grouped_mm(
    rows: Tensor,
    weights: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The groups' sizes depend on the data, so every expert sees every row and keeps its own."""
    if weights.ndim != 3 or bias is not None:
        raise NotImplementedError("grouped_mm needs one matrix for each group, and no bias")
    if offs is None:
        return (rows @ weights).to(out_dtype or rows.dtype)
    group = (torch.arange(len(rows)).unsqueeze(1) >= offs).sum(1, keepdim=True)
    result = rows.new_zeros(len(rows), weights.shape[2])
    for number, weight in enumerate(weights.unbind()):
        result = torch.where(group == number, rows @ weight, result)
    return result.to(out_dtype or rows.dtype)
