"""When a tensor counts as equal: its error is within a small factor of eager's own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from firebrick.export.tensors.deferred import Values, pieces
from firebrick.runtime.format.arrays import is_inexact
from firebrick.runtime.goldens import MASKING_SIZE
from firebrick.runtime.manifest import TF32, describe

EAGER_FACTOR = 8
# Eager's error can be zero by luck, so this many roundings of the largest element always pass.
FLOOR_ROUNDINGS = 100
# In 16 bits, the brick and eager make much the same roundings, so their errors are more alike.
HALF_FACTOR, HALF_ROUNDINGS = 3, 2
EPSILONS = {"bf16": 2.0**-7, "fp16": 2.0**-10, TF32: 2.0**-10}
# A gradient with a larger error than this is judged again, even if its tolerance allows it.
DOUBTFUL = 1e-3
# A pass under a wider tolerance than this shows nothing, unless the error itself is small. In 16
# bits, flipped branches alone put a CNN's gradients a third off in both implementations.
WIDEST, WIDEST_IN_16_BITS = 0.1, 0.5
# Errors are measured against at least this size.
LEAST_SCALE = 1e-30
# Temporaries of this many elements stay in the cache, whatever the tensor's size.
_BLOCK = 1 << 15


@dataclass(frozen=True)
class Verdict:
    ok: bool
    error: float = 0.0
    eager_error: float = 0.0
    allowed: float = 0.0
    remark: str = ""


def judge(
    actual: Values | None,
    eager: Values | None,
    exact: Values | None,
    *,
    least_scale: float = 0.0,
    roundings: float = FLOOR_ROUNDINGS,
    half: str | None = None,
) -> Verdict:
    """Judges the brick's tensor, `actual`, by its distance from the float64 result, `exact`.

    `eager`'s own distance sets the tolerance. Errors are relative to the largest element, or to
    `least_scale` if that is more.
    """
    if actual is None or eager is None:
        return Verdict(
            False, math.inf, remark=f"{'the brick' if actual is None else 'eager'} has none"
        )
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        got, wanted = (describe(array.dtype, array.shape) for array in (actual, eager))
        return Verdict(False, math.inf, remark=f"{got} in place of {wanted}")
    exact = eager if exact is None or exact.shape != eager.shape else exact
    if not is_inexact(actual.dtype):
        blocks = _blocks(actual, eager, exact)
        wrong = sum(int(np.count_nonzero((ours != a) & (ours != b))) for ours, a, b in blocks)
        return Verdict(
            not wrong, wrong / max(actual.size, 1), remark=f"{wrong} differ" if wrong else ""
        )
    scale = max(largest(exact), least_scale, LEAST_SCALE)
    error = eager_error = 0.0
    wrong = 0
    for ours, theirs, true in _blocks(actual, eager, exact):
        # Without masks, NaNs and infinities, one scale serves the whole block.
        if (gap := _gap(ours, true)) < math.inf and np.abs(true).max() <= scale:
            error = max(error, gap / scale)
            eager_error = max(eager_error, 0.0 if eager is exact else _worst(theirs, true, scale))
            continue
        if not (finite := np.isfinite(ours) & np.isfinite(true)).all():
            wrong += int(np.count_nonzero(~(finite | _same(ours, theirs) | _same(ours, true))))
            ours, theirs, true = ours[finite], theirs[finite], true[finite]
        scales = np.maximum(np.abs(true), scale)
        error = max(error, _worst(ours, true, scales))
        eager_error = max(eager_error, _worst(theirs, true, scales))
    if wrong:
        return Verdict(False, math.inf, remark=f"{wrong} differ in being NaN or infinite")
    if half:
        allowed = HALF_FACTOR * eager_error + HALF_ROUNDINGS * EPSILONS[half]
    else:
        allowed = EAGER_FACTOR * eager_error + roundings * float(ml_dtypes.finfo(actual.dtype).eps)
    return Verdict(error <= allowed, error, eager_error, allowed)


def largest(array: Values) -> float:
    """The largest finite magnitude, leaving out the huge values that serve as masks."""
    found = 0.0
    for (block,) in _blocks(array):
        size = float((sizes := np.abs(block)).max())
        if not size < MASKING_SIZE:
            size = float(sizes.max(where=sizes < MASKING_SIZE, initial=0))
        found = max(found, size)
    return found


def wide(array: np.ndarray) -> np.ndarray:
    """Converts a 16-bit float array to float32, and returns any other as it is."""
    return array.astype(np.float32) if is_inexact(array.dtype) and array.itemsize == 2 else array


def _blocks(*arrays: Values) -> Iterator[list[np.ndarray]]:
    for flats in zip(*map(pieces, arrays), strict=True):
        for start in range(0, flats[0].size, _BLOCK):
            yield [wide(flat[start : start + _BLOCK]) for flat in flats]


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(a - b).max())


def _worst(array: np.ndarray, exact: np.ndarray, scales: np.ndarray | float) -> float:
    with np.errstate(all="ignore"):
        errors = np.abs(array - exact) / scales
    worst = float(errors.max(initial=0))
    if math.isfinite(worst):
        return worst
    return float(errors.max(where=np.isfinite(array), initial=0))


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | (np.isnan(a) & np.isnan(b))
