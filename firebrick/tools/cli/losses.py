"""The mean loss of a data set, from the losses of its batches."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from firebrick.runtime.training.trainer import Trainer, weight_of
from firebrick.tools.cli.feeds import Feed

# If rows are independent, two paddings of a batch give sums that agree within this fraction.
_ROUNDING = 1e-4
_MOST_TRIED = 1024  # rows, in search of one that has a label


class Total(NamedTuple):
    """A loss's numerator and denominator, which both add up over batches."""

    loss: float = 0.0
    weight: float = 0.0

    @staticmethod
    def of(mean: float, weight: float) -> "Total":
        """A batch with no weight has the mean 0 / 0, and adds nothing."""
        return Total(weight and weight * mean, weight)

    def plus(self, other: "Total", factor: float = 1.0) -> "Total":
        return Total(self.loss + factor * other.loss, self.weight + factor * other.weight)

    @property
    def mean(self) -> float:
        return self.loss / self.weight if self.weight else math.nan


class Losses:
    """Evaluates batches. It caches what it finds, so the weights must not change meanwhile."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._labelled_rows: dict[int, int | None] = {}  # by batch size

    def of_batch(self, feed: Feed, rows: np.ndarray) -> Total:
        """The batch's total. Its weight is the objective's `batch_weight`, or else its rows."""
        loss = self._loss(feed, rows)
        if (weight := feed.call(partial(weight_of, self._trainer, ""), rows)) is not None:
            return Total.of(loss, weight)
        if math.isnan(loss) and self._has_no_labels(feed, rows):
            return Total()
        return Total.of(loss, len(rows))

    def of_last_rows(self, feed: Feed, count: int) -> Total:
        """The total of the data's last `count` rows, which no call takes as they are.

        They are padded with copies of one row, and a batch of only that row shows what to subtract.
        If the answer depends on the padding, the loss is not a sum over rows. The data's last whole
        batch is then used as an estimate.
        """
        size, rows = feed.holding(count), np.arange(feed.rows - count, feed.rows)

        def unpadded(padding: int) -> tuple[Total, float]:
            padded = self.of_batch(feed, np.append(rows, np.full(size - count, padding)))
            copies = self.of_batch(feed, np.full(size, padding))
            return padded.plus(copies, count / size - 1), abs(padded.loss)

        (first, first_size), (second, second_size) = unpadded(0), unpadded(feed.rows - 1)
        if abs(first.loss - second.loss) <= _ROUNDING * (first_size + second_size):
            return first
        whole = np.arange(feed.rows - size, feed.rows) % feed.rows
        return Total().plus(self.of_batch(feed, whole), count / size)

    def _loss(self, feed: Feed, rows: np.ndarray) -> float:
        return float(feed.call(self._trainer.evaluate, rows).loss)

    def _has_no_labels(self, feed: Feed, rows: np.ndarray) -> bool:
        """Whether a batch's NaN is a mean over no labels, and does not come from a bad row.

        A bad row would also give NaN beside a labelled row. If a batch has no room for a second
        row, the gradient decides: torch's losses give 0 for it when every label is ignored.
        """
        rows = np.resize(rows, size := feed.holding(max(len(rows), 2)))
        if size == 1:
            trainer = self._trainer
            return not trainer.privacy and math.isfinite(
                feed.call(trainer.gradients, rows).grad_norm
            )
        if size not in self._labelled_rows:
            tried = np.unique(np.linspace(0, feed.rows - 1, _MOST_TRIED, dtype=int)).tolist()
            finite = (n for n in tried if math.isfinite(self._loss(feed, np.full(size, n))))
            self._labelled_rows[size] = next(finite, None)
        if (labelled := self._labelled_rows[size]) is None:
            return False
        mixed = (np.append(part, labelled) for part in (rows[1:], rows[:-1]))
        return all(math.isfinite(self._loss(feed, each)) for each in mixed)
