"""Tells whether a private step's batch is a Poisson sample, from the samples that were drawn.

Sampling hides an example only if each sample is used once, whole, and whatever it holds.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# How many of a sample's rows are watched. Its indices are sorted, so the first ones soon recur.
_WATCHED_ROWS = 4
_WITNESSES: weakref.WeakValueDictionary[int, "Witness"] = weakref.WeakValueDictionary()


class SampleSource(Protocol):
    """What draws the samples: a `Privacy`."""

    @property
    def sample_rate(self) -> float: ...


@dataclass(eq=False)
class _Draw:
    sample_rate: float
    size: int
    first_indices: list[int]
    is_used: bool = False


class Witness:
    """Matches the batches of one objective, in one model, with the samples that were drawn."""

    def __init__(self, privacy: SampleSource) -> None:
        self.privacy = privacy
        self.is_misled = False
        """A batch has contradicted its sample, so those that agreed may have done so by chance."""
        self._draws: deque[_Draw] = deque()
        self._offered: _Draw | None = None  # the latest that another objective drew, at our rate
        self._digests: dict[int, int] = {}  # of the row that each watched index last gave
        _WITNESSES[id(self)] = self

    def follow(self, privacy: SampleSource) -> None:
        """New settings may come with a new data set, whose indices give other rows."""
        self.privacy, self._digests = privacy, {}

    def expect(self, draw: _Draw) -> None:
        """Queues a sample that was drawn for this objective."""
        while self._draws and self._draws[0].is_used:
            self._draws.popleft()
        self._draws.append(draw)

    def offer(self, draw: _Draw) -> None:
        """Notes another objective's sample, which this one may use if it has none of its own."""
        self._offered = draw

    def sample_rate_of(self, arrays: Sequence[np.ndarray]) -> float:
        """The chance that an example had to be in this batch: 1, unless it is the next sample."""
        rows = max((array for array in arrays if array.ndim), key=lambda array: array.size)
        passed_over, offered = 0, self._offered
        if offered and offered.size == len(rows) and all(each.is_used for each in self._draws):
            self._draws.append(offered)
        while self._draws:
            if (draw := self._draws.popleft()).is_used:
                continue
            if draw.size == len(rows):
                draw.is_used = True
                self.is_misled |= self._have_moved(draw.first_indices, rows)
                return 1.0 if passed_over or self.is_misled else draw.sample_rate
            passed_over += 1
        self.is_misled |= passed_over > 0
        return 1.0

    def _have_moved(self, indices: Sequence[int], rows: np.ndarray) -> bool:
        """Whether an index gives another's row in place of its own.

        Either sign alone is harmless: augmentation changes a row, and examples may be equal.
        """
        for index, row in zip(indices, np.asarray(rows[: len(indices)]), strict=False):
            digest = hash(row.tobytes())
            if self._digests.get(index, digest) != digest and digest in self._digests.values():
                return True
            self._digests[index] = digest
        return False


def announce(privacy: SampleSource, indices: np.ndarray) -> None:
    """Tells the witnesses of a new sample.

    It is meant for the objective that holds this very `privacy`, or else for any with its rate.
    Others with that rate, such as a clone's, may take it up if they have none of their own.
    """
    living = [each for reference in _WITNESSES.valuerefs() if (each := reference())]
    owners = [each for each in living if each.privacy is privacy]
    alike = [each for each in living if each.privacy.sample_rate == privacy.sample_rate]
    draw = _Draw(privacy.sample_rate, len(indices), indices[:_WATCHED_ROWS].tolist())
    for witness in owners or alike:
        witness.expect(draw)
    for witness in alike if owners else ():
        witness.offer(draw)
