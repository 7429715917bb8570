"""The batches that wait for an update, and how much each of them counts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from firebrick.runtime.format.brick import STAGED, TOTAL, MomentKey
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.results import Evaluation
from firebrick.runtime.state.state import State


@dataclass(slots=True)
class Accumulated:
    """What goes with the sum of the gradients.

    A batch is added with the factor weight / `unit`, and an update multiplies the sum by
    `correction`. So n batches give n times their weighted mean, and equal ones their exact sum.
    """

    loss: float = 0.0  # summed with the same factors
    aux: Any = None  # the latest batch's
    buckets: frozenset[int] = frozenset()  # that have a gradient
    batches: int = 0  # that had a weight
    unit: float = 0.0  # the first weight that was not 0
    weight: float = 0.0  # of all of them

    def weighed(self, weight: float | None) -> Self:
        """With one more batch's weight, if the objective has weights."""
        if weight is None:
            return self
        return replace(
            self, batches=self.batches + 1, unit=self.unit or weight, weight=self.weight + weight
        )

    def factor(self, weight: float | None) -> float:
        """For a batch that has been weighed."""
        return 1.0 if weight is None else weight and weight / self.unit

    def plus(self, batch: Evaluation, buckets: Iterable[int], weight: float | None) -> Self:
        """With the results of a batch that has been weighed. With no weight, its loss is 0 / 0."""
        factor = self.factor(weight)
        loss = self.loss + (factor and factor * batch.loss)
        return replace(self, loss=loss, aux=batch.aux, buckets=self.buckets.union(buckets))

    @property
    def correction(self) -> float:
        return self.batches * self.unit / self.weight if self.weight else 1.0

    @property
    def corrected_loss(self) -> float:
        """NaN, as in torch, if no batch had anything to average."""
        return math.nan if self.batches and not self.weight else self.correction * self.loss


def total_keys(objective: str, accumulated: Accumulated) -> list[MomentKey]:
    return [(objective, TOTAL, bucket) for bucket in sorted(accumulated.buckets)]


def multiply(gradient: Storage, dtype: np.dtype, factor: float) -> None:
    """In place. A factor of 0 also clears NaN."""
    for piece in gradient.changing() if factor != 1 else ():
        values = piece.view(dtype)
        values[:] = factor and factor * values


def copy_of_latest(state: State, bucket: int) -> Resident:
    """Of a bucket's buffers, as the accumulated batches have left them."""
    latest = state.staged.get(bucket) or state.storages[bucket]
    latest.copy_to(copy := state.catalogue.zeros(latest.size))
    return copy


def restage(state: State) -> None:
    """Copies the staged buffers that came from a file or a clone to where calls write them."""
    keys = [key for key in state.storages if isinstance(key, tuple) and key[1] == STAGED]
    for key in keys:
        state.storages[key].copy_to(copy := state.catalogue.zeros(state.storages[key].size))
        state.staged[key[2]] = copy
    state.drop(keys)
