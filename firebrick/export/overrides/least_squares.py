"""linalg.lstsq, which torch cannot trace because some of its drivers give data-dependent shapes."""

from typing import Any

import torch
from torch import Tensor, linalg

from firebrick.export.ops.autocast import in_float32
from firebrick.export.overrides.table import overrides


@overrides(linalg.lstsq)
@in_float32
def _least_squares(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    a, driver = input, (driver or "gelsy").lower()
    is_tall, has_values = a.shape[-2] > a.shape[-1], driver in ("gelsd", "gelss")
    if has_values and is_tall:
        raise NotImplementedError(
            f"with the driver {driver}, the size of lstsq's residuals depends on the data. "
            "Use the default driver, or gels."
        )
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    # As in LAPACK, a negative rcond stands for the machine's precision.
    rcond = torch.finfo(a.dtype).eps / 2 if rcond is not None and rcond < 0 else rcond
    solution = linalg.pinv(a, rtol=0.0 if driver == "gels" else rcond) @ b
    residuals, rank, values = a.new_empty(0), a.new_empty(0, dtype=torch.int64), a.new_empty(0)
    if driver != "gels":
        rank = linalg.matrix_rank(a.detach(), rtol=rcond)
    elif is_tall:
        residuals = (a @ solution - b).square().sum(-2)
    if has_values:
        values = linalg.svdvals(a.detach())
    solution = solution.squeeze(-1) if is_vector else solution
    return torch.return_types.linalg_lstsq((solution, residuals, rank, values))  # type: ignore[attr-defined]
