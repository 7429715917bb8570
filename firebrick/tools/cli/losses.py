"""The mean loss of a data set, from the losses of batches that have a fixed number of rows."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from firebrick.runtime.training import Trainer, weight_of
from firebrick.tools.cli.feeds import Feed

# Two ways to pad a batch agree within this share of their sums, if its rows are independent.
_ROUNDING = 1e-4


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


def batch_total(trainer: Trainer, feed: Feed, rows: np.ndarray) -> Total:
    """In eval mode. Without the objective's `batch_weight`, a batch weighs as much as its rows."""
    loss = feed.call(trainer.evaluate, rows).loss
    if (weight := feed.call(partial(weight_of, trainer, ""), rows)) is not None:
        return Total.of(loss, weight)
    # A NaN in the data reaches the gradient. The mean over no labels does not.
    may_be_empty = math.isnan(loss) and not trainer.privacy
    if may_be_empty and math.isfinite(feed.call(trainer.gradients, rows).grad_norm):
        return Total()
    return Total.of(loss, len(rows))


def last_rows_total(trainer: Trainer, feed: Feed, count: int) -> Total:
    """Of the data's last `count` rows, which are fewer than the feed's batch.

    They are padded with copies of one row, and a batch of only that row shows what to subtract.
    Where that depends on the row, the loss is no sum over rows, and only a real batch has one.
    Then the data's last whole batch stands in for them.
    """
    size, rows = feed.batch_size, np.arange(feed.rows - count, feed.rows)

    def unpadded(padding: int) -> tuple[Total, float]:
        padded = batch_total(trainer, feed, np.append(rows, np.full(size - count, padding)))
        copies = batch_total(trainer, feed, np.full(size, padding))
        return padded.plus(copies, count / size - 1), abs(padded.loss)

    (first, first_size), (second, second_size) = unpadded(0), unpadded(feed.rows - 1)
    if abs(first.loss - second.loss) <= _ROUNDING * (first_size + second_size):
        return first
    whole = np.arange(feed.rows - size, feed.rows) % feed.rows
    return Total().plus(batch_total(trainer, feed, whole), count / size)
