"""Tells a fault from a ReLU, maximum or argmax that rounding has flipped.

A flipped branch moves a gradient far more than rounding does. A mismatch is put down to one only if
rounding noise moves eager's own result about as far, and the same error does not come back on
nearby inputs.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from firebrick.export.tensors.deferred import pieces
from firebrick.runtime.format.arrays import is_inexact
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.reference.eager import EagerError, Situation
from firebrick.tools.verification.reference.precision import Jitter
from firebrick.tools.verification.tolerance import Verdict, judge, wide

JITTERED_RUNS = 8
JITTER_FACTOR = 4
RETRIES = 12
# A retry's error, projected on the first error, must be under this fraction of it.
MOST_OVERLAP = 0.3


@dataclass
class Attempt:
    """The brick's results and the exact ones in one situation, with the verdict on each tensor."""

    actual: Observation
    exact: Observation
    verdicts: dict[Key, Verdict]

    def residual(self, key: Key) -> Iterator[np.ndarray]:
        """The brick's error in one tensor, a piece at a time."""
        pairs = zip(pieces(self.actual.tensors[key]), pieces(self.exact.tensors[key]), strict=True)
        for actual, exact in pairs:
            if not is_inexact(actual.dtype):
                yield (actual != exact).astype(np.float64)
                continue
            with np.errstate(invalid="ignore"):
                residual = np.nan_to_num(wide(actual) - exact, posinf=0, neginf=0)
            yield residual

    def overlap(self, other: "Attempt", key: Key) -> float:
        return abs(sum(map(np.vdot, self.residual(key), other.residual(key))))


def excused(
    situation: Situation, attempt: Attempt, retry: Callable[[], Attempt]
) -> dict[Key, Verdict]:
    """Passing verdicts for the mismatches that come from flipped branches.

    `retry` runs the step again on nearby inputs.
    """
    missed = {key: verdict for key, verdict in attempt.verdicts.items() if not verdict.ok}
    if not missed or not all(math.isfinite(verdict.error) for verdict in missed.values()):
        return {}
    if not _rounding_explains(situation, attempt.exact, missed):
        return {}
    residuals, passed = {key: attempt.overlap(attempt, key) for key in missed}, {}
    for _ in range(RETRIES):
        try:
            again = retry()
        except EagerError:
            continue
        for key, first in list(residuals.items()):
            if not (verdict := again.verdicts.get(key)) or not verdict.ok:
                continue
            if attempt.overlap(again, key) < MOST_OVERLAP * first:
                remark = f"on perturbed inputs; {missed[key].error:.1e} at a kink"
                passed[key] = replace(verdict, remark=remark)
                del residuals[key]
        if not residuals:
            break
    return passed


def _rounding_explains(
    situation: Situation, exact: Observation, missed: Mapping[Key, Verdict]
) -> bool:
    left, scales = dict(missed), exact.least_scales()
    for number in range(JITTERED_RUNS):
        try:
            jittered = situation.run(Jitter(number, situation.half)).tensors
        except EagerError:
            return True  # without float64 there is only the retry to go by
        for key in left.keys() & jittered.keys():
            true = exact.tensors[key]
            moved = judge(jittered[key], true, true, least_scale=scales.get(key[0], 0)).error
            if left[key].error <= JITTER_FACTOR * moved:
                del left[key]
        if not left:
            return True
    return False
