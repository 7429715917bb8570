"""When a tensor counts as equal: its error is within a small factor of eager's own."""

import math
from dataclasses import dataclass

import numpy as np

from firebrick.runtime.manifest import describe

EAGER_FACTOR = 8
# Eager's error can be zero by luck, so this many roundings of the largest element always pass.
FLOOR_ROUNDINGS = 100
# Larger values are taken for masks, and do not set the scale for the rest of their tensor.
MASKING_SIZE = 1e8


@dataclass(frozen=True)
class Verdict:
    ok: bool
    error: float = 0.0
    eager_error: float = 0.0
    allowed: float = 0.0
    remark: str = ""


def judge(
    actual: np.ndarray | None,
    eager: np.ndarray | None,
    exact: np.ndarray | None,
    *,
    least_scale: float = 0.0,
    roundings: float = FLOOR_ROUNDINGS,
) -> Verdict:
    """`exact` is the float64 result. Errors are relative to at least `least_scale`."""
    if actual is None or eager is None:
        return Verdict(
            False, math.inf, remark=f"{'the brick' if actual is None else 'eager'} has none"
        )
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        got, wanted = (describe(array.dtype, array.shape) for array in (actual, eager))
        return Verdict(False, math.inf, remark=f"{got} in place of {wanted}")
    exact = eager if exact is None or exact.shape != eager.shape else exact
    if actual.dtype.kind not in "fc":
        wrong = np.count_nonzero((actual != eager) & (actual != exact))
        return Verdict(
            not wrong, wrong / max(actual.size, 1), remark=f"{wrong} differ" if wrong else ""
        )
    finite = np.isfinite(actual) & np.isfinite(exact)
    alike = _same(actual, eager) | _same(actual, exact)
    if wrong := np.count_nonzero(~finite & ~alike):
        return Verdict(False, math.inf, remark=f"{wrong} differ in being NaN or infinite")
    actual, eager, exact = (
        array if finite.all() else array[finite] for array in (actual, eager, exact)
    )
    sizes = np.abs(exact)
    scale = np.max(sizes, where=sizes < MASKING_SIZE, initial=max(least_scale, 1e-30))
    scales = np.maximum(sizes, scale)
    error, eager_error = (
        float(np.max(np.abs(array - exact) / scales, where=np.isfinite(array), initial=0))
        for array in (actual, eager)
    )
    allowed = EAGER_FACTOR * eager_error + roundings * float(np.finfo(actual.dtype).eps)
    return Verdict(error <= allowed, error, eager_error, allowed)


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | (np.isnan(a) & np.isnan(b))
