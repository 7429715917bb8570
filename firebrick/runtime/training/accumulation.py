"""The batches that wait for an update, and how much each of them counts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from firebrick.runtime.format.brick import STAGED, TOTAL, MomentKey
from firebrick.runtime.format.storage import Resident
from firebrick.runtime.results import Evaluation
from firebrick.runtime.state.state import State


@dataclass(slots=True)
class Accumulated:
    """The record of the batches whose gradients are in the sum.

    A batch is added with the factor weight / `unit`, and an update multiplies the sum by
    `correction`. So n batches give n times their weighted mean, and equal ones their exact sum.
    """

    loss: float = 0.0  # summed with the same factors
    aux: Any = None  # the latest batch's
    buckets: frozenset[int] = frozenset()  # those that have a gradient
    batches: int = 0  # how many had a weight
    unit: float = 0.0  # the first weight that was not 0
    weight: float = 0.0  # the sum of their weights

    def weighed(self, weight: float | None) -> Self:
        """A copy that counts one more batch's weight, if the objective has weights."""
        if weight is None:
            return self
        return replace(
            self, batches=self.batches + 1, unit=self.unit or weight, weight=self.weight + weight
        )

    def factor(self, weight: float | None) -> float:
        """What a batch's gradient is multiplied by. `weighed` must have counted that batch."""
        return 1.0 if weight is None else weight and weight / self.unit

    def plus(self, batch: Evaluation, buckets: Iterable[int], weight: float | None) -> Self:
        """A copy with a weighed batch's results. A loss of weight 0 is 0 / 0, and is left out."""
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


def copy_of_latest(state: State, bucket: int) -> Resident:
    """Copies a bucket of buffers, as the accumulated batches have left it."""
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
