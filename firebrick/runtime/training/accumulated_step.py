"""Summing the gradients of several batches, perhaps on several ranks, and the step on that sum."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.execution.bound_program import Storages
from firebrick.runtime.format.brick import TOTAL
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Evaluation, Step
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.accumulation import Accumulated, copy_of_latest
from firebrick.runtime.training.gradients import differentiate, square
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.step import NO_REDUCTION, GradientSource, take_step


class WeighedBatch(NamedTuple):
    spec: manifest.Program
    arrays: Sequence[np.ndarray]
    weight: float | None = None  # the mean over the ranks; None if all batches count alike
    share: float = 1.0  # this rank's weight, as a multiple of that mean


class Reducer:
    """Combines the ranks' results. This one is for a process that trains alone."""

    ranks = 1

    def mean_weight(self, weight: float | None) -> tuple[float | None, float]:
        """Returns a `WeighedBatch`'s weight and share, from this rank's weight."""
        return weight, 1.0

    def mean_loss(self, loss: float, share: float) -> float:
        """The weighted mean over the batches that the ranks have just differentiated."""
        return loss

    def summed(
        self, totals: Storages, staged: Mapping[int, Resident], scale: float
    ) -> AbstractContextManager[None]:
        """Inside this context, `totals` hold all ranks' sum, and `staged` rank 0's buffers."""
        return NO_REDUCTION


def accumulate(
    workspace: Workspace, objective: ObjectiveState, reducer: Reducer, batch: WeighedBatch
) -> Evaluation:
    """Adds a batch's gradient to the sum, and stages its buffer writes until the update."""
    spec, arrays, weight, share = batch
    session, state, buckets = objective.session, objective.session.state, spec["gradients"]
    before = (objective.accumulated or Accumulated()).weighed(weight)
    factor = share * before.factor(weight)
    # A bucket's first gradient goes straight into its total, which holds nothing yet.
    totals, started = _totals(workspace, objective, buckets), before.buckets.intersection(buckets)
    into = totals | {bucket: workspace.gradients([bucket])[bucket] for bucket in started}
    program, loss, aux, _ = differentiate(workspace, objective, spec, arrays, into)
    staged = {bucket: state.staged.get(bucket) or state.copy(bucket) for bucket in spec["writes"]}
    calls = list(program.commit(staged))
    for bucket in buckets:
        if bucket not in started:
            workspace.kernels.multiply(bucket, totals[bucket], factor)
        elif factor:  # a batch with no weight may have the gradient 0 / 0
            calls += workspace.kernels.add(bucket, totals[bucket], into[bucket], factor)
    result = Evaluation(reducer.mean_loss(loss, share), aux)
    calls += [
        *objective.charging(),
        (state.staged.update, staged),
        (setattr, objective, "accumulated", before.plus(result, buckets, weight)),
        session.counting(),
    ]
    session.change(workspace, calls)
    return result


def accumulated_step(
    workspace: Workspace, objective: ObjectiveState, reducer: Reducer, scale: float
) -> Step:
    return take_step(AccumulatedSum(workspace, objective, reducer, scale))


def last_batch_step(
    workspace: Workspace, objective: ObjectiveState, reducer: Reducer, batch: WeighedBatch
) -> Step:
    return take_step(SumWithLastBatch(workspace, objective, reducer, batch))


class AccumulatedSum(GradientSource):
    """`scale` times the gradients that `accumulate` has summed."""

    def __init__(
        self, workspace: Workspace, objective: ObjectiveState, reducer: Reducer, scale: float
    ) -> None:
        self.workspace, self.objective = workspace, objective
        self._reducer, self._scale = reducer, scale

    def differentiate(self) -> None:
        accumulated, self._gradients, self._staged = self._sum()
        self.buckets = sorted(accumulated.buckets)
        self.loss, self.aux = self._scale * accumulated.corrected_loss, accumulated.aux
        self.factor = self._scale / self._reducer.ranks * accumulated.correction

    def reduced(self) -> AbstractContextManager[None]:
        return self._reducer.summed(self._gradients, self._staged, self._scale)

    def square(self) -> None:
        square(self.workspace, self.buckets, self._gradients)

    def buffer_writes(self) -> list[DeferredCall]:
        calls: list[DeferredCall] = []
        for bucket, new in self._staged.items():
            old = self.objective.session.state.writable(bucket)
            assert isinstance(old, Resident)
            calls += old.becoming(new, self.workspace.executor)
        return calls

    def updates(
        self,
    ) -> list[DeferredCall]:
        return self.objective.updates(self.workspace, self.buckets, self._gradients)

    def consuming(self) -> list[DeferredCall]:
        return self.objective.discarding()

    def _sum(self) -> tuple[Accumulated, Storages, Mapping[int, Resident]]:
        """Returns the record of the batches, their summed gradients and their buffer writes."""
        objective = self.objective
        assert objective.accumulated
        totals = _totals(self.workspace, objective, objective.accumulated.buckets)
        return objective.accumulated, totals, objective.session.state.staged


class SumWithLastBatch(AccumulatedSum):
    """The sum is made in the new batch's memory, so a failure leaves the accumulated one whole."""

    def __init__(
        self, workspace: Workspace, objective: ObjectiveState, reducer: Reducer, batch: WeighedBatch
    ) -> None:
        super().__init__(workspace, objective, reducer, scale=1.0)
        self._batch = batch

    def consuming(self) -> list[DeferredCall]:
        return [*super().consuming(), self.objective.session.counting()]

    def _sum(self) -> tuple[Accumulated, Storages, Mapping[int, Resident]]:
        spec, arrays, weight, share = self._batch
        workspace, objective, buckets = self.workspace, self.objective, spec["gradients"]
        state, before = objective.session.state, objective.accumulated or Accumulated()
        before = before.weighed(weight)
        totals, own = _totals(workspace, objective, before.buckets), workspace.gradients(buckets)
        program, loss, aux, _ = differentiate(workspace, objective, spec, arrays, own)
        written = {bucket: copy_of_latest(state, bucket) for bucket in spec["writes"]}
        workspace.executor.run(program.commit(written))
        for bucket in buckets:
            workspace.kernels.multiply(bucket, own[bucket], share * before.factor(weight))
            if bucket in totals:
                run_uninterrupted(workspace.kernels.add(bucket, own[bucket], totals[bucket]))
        after = before.plus(Evaluation(self._reducer.mean_loss(loss, share), aux), buckets, weight)
        return after, totals | {bucket: own[bucket] for bucket in buckets}, state.staged | written


def _totals(
    workspace: Workspace, objective: ObjectiveState, buckets: Iterable[int]
) -> dict[int, Storage]:
    """The writable storage of each bucket's summed gradient, which is made on first use."""
    state, totals = objective.session.state, {}
    for bucket in buckets:
        if (key := (objective.name, TOTAL, bucket)) not in state.storages:
            state.replace([(key, Storage(state.buckets[bucket]["size"]))])
        totals[bucket] = state.writable(key, paged=workspace.rungs.paged)
    return totals
