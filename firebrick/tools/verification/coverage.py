"""Tells whether the steps of a call could have shown a fault at all."""

import math
from collections.abc import Mapping

import numpy as np

from firebrick.export.deferred import pieces
from firebrick.runtime.edits import some
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.subjects import Subject
from firebrick.tools.verification.tolerance import (
    DOUBTFUL,
    LEAST_SCALE,
    WIDEST,
    WIDEST_IN_HALVES,
    Verdict,
    judge,
    largest,
)


class Coverage:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._finite: dict[Key, bool] = {}
        self._close: dict[Key, bool] = {}
        self._previous: Observation | None = None
        has_inputs = any(tensor.numel() for tensor in subject.call.arguments.tensors())
        self._varies = not has_inputs and subject.kind != "train"

    def new_weights(self) -> None:
        """Results that differ with the weights do not show that the inputs reach them."""
        self._previous = None

    def add_results(self, eager: Observation) -> None:
        for key, values in eager.tensors.items():
            if values.size and not self._finite.get(key):
                self._finite[key] = any(np.isfinite(piece).any() for piece in pieces(values))
        if self._varies:
            return
        if self._subject.kind == "train":
            self._varies = any(largest(g) > LEAST_SCALE for g in eager.named("gradient").values())
        elif self._previous:
            self._varies = _differ(self._previous, eager)
        # A method that has no output shows only in what it writes.
        kept = {k: v for k, v in eager.tensors.items() if self._subject.commits or k[0] != "buffer"}
        self._previous = None if self._varies else Observation(kept)

    def add_verdicts(self, verdicts: Mapping[Key, Verdict]) -> None:
        widest = WIDEST_IN_HALVES if self._subject.half else WIDEST
        for key, verdict in verdicts.items():
            is_close = verdict.allowed <= widest or verdict.error <= DOUBTFUL
            self._close[key] = self._close.get(key, False) or is_close

    @property
    def is_blank(self) -> bool:
        """Other batches or weights might show more."""
        return not self._varies or not all(self._finite.values())

    def doubts(self) -> list[str]:
        label, found = self._subject.label, []
        if lost := [name for (_, name), is_finite in self._finite.items() if not is_finite]:
            found.append(f"Eager gives only NaN or infinity for {some(lost)} of {label}.")
        elif not self._varies and self._subject.kind == "train":
            found.append(f"Every gradient of {label} is zero on every batch that was tried.")
        elif not self._varies:
            found.append(f"The results of {label} are the same on every batch that was tried.")
        if loose := [name for (_, name), is_close in self._close.items() if not is_close]:
            found.append(
                f"Eager's {self._subject.half or 'float32'} is so far from its float64 that almost "
                f"anything would pass for {some(loose)} of {label}."
            )
        return found


def _differ(a: Observation, b: Observation) -> bool:
    """By more than the tolerance, and not only in where they are NaN."""
    verdicts = (judge(a.tensors[key], b.tensors[key], None) for key in a.tensors.keys() & b.tensors)
    is_other = a.named("buffer").keys() != b.named("buffer").keys()
    return is_other or any(not each.ok and math.isfinite(each.error) for each in verdicts)
