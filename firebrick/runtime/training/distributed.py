"""Data-parallel training: each rank accumulates its own batches, and all take the same update."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from firebrick.runtime import manifest
from firebrick.runtime.errors import RankError, StateError
from firebrick.runtime.execution.bound_program import Storages
from firebrick.runtime.format.brick import MomentKey
from firebrick.runtime.format.storage import Resident, Storage, checksums
from firebrick.runtime.memory.ladder import ADD, STEP
from firebrick.runtime.results import Step
from firebrick.runtime.training.accumulated_step import Reducer, last_batch_step
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.stepper import Args, Kwargs, Stepper
from firebrick.runtime.training.sync_points import SyncPoint

if TYPE_CHECKING:  # importing it starts MPI
    from firebrick.runtime.training.process_group import ProcessGroup

_SEED_STRIDE = 0xD1B54A32D192ED03


class DistributedStepper(Stepper):
    """A call that fails on any rank raises on all, as they meet just before each change."""

    def __init__(self, objective: ObjectiveState, process_group: "ProcessGroup") -> None:
        super().__init__(objective)
        self._process_group = process_group
        self._reducer = AllReducer(objective, process_group)

    def train_step(self, args: Args, kwargs: Kwargs) -> Step:
        """Even a single batch is part of a sum here: that over the ranks."""
        kind = ADD if self.objective.accumulated else STEP
        return self._run_weighed(kind, last_batch_step, args, kwargs)

    def apply_gradients(self, scale: float) -> Step:
        with self._process_group.before_meeting():
            return super().apply_gradients(scale)

    def pending(self) -> dict[MomentKey, Storage]:
        if self.objective.accumulated and self._process_group.size > 1:
            raise StateError(
                "This rank has only its own share of the accumulated gradients. Call "
                "apply_gradients or zero_grad on every rank before saving or cloning."
            )
        return super().pending()

    def _run_weighed(self, *arguments: Any) -> Any:
        """Each rank draws its own random numbers."""
        session, seed = self._session, self._session.seed
        try:
            session.seed = (seed + self._process_group.rank * _SEED_STRIDE) % 2**63
            with self._process_group.before_meeting():
                return super()._run_weighed(*arguments)
        finally:
            session.seed = seed


class AllReducer(Reducer):
    def __init__(self, objective: ObjectiveState, process_group: "ProcessGroup") -> None:
        self._objective, self._session = objective, objective.session
        self._process_group, self.ranks = process_group, process_group.size
        self._compared_at: int | None = None  # `Session.edits` when the states were last compared

    def mean_weight(self, weight: float | None) -> tuple[float | None, float]:
        if weight is None:
            return None, 1.0
        (weights,) = self._process_group.meet(SyncPoint.WEIGHING, weight)
        mean = sum(weights) / len(weights)
        return (mean, weight / mean) if min(weights) < max(weights) else (weight, 1.0)

    def mean_loss(self, loss: float, share: float) -> float:
        # A batch with no weight has the loss 0 / 0.
        (losses,) = self._process_group.meet(SyncPoint.ACCUMULATING, share and share * loss)
        return sum(losses) / len(losses)

    @contextmanager
    def summed(
        self, totals: Storages, staged: Mapping[int, Resident], scale: float
    ) -> Iterator[None]:
        process_group, buckets = self._process_group, self._session.state.buckets
        self._require_agreement(scale, sorted(totals), sorted(staged))
        for bucket in sorted(totals):
            process_group.add_up(totals[bucket], manifest.element_type(buckets[bucket]))
        for bucket in sorted(staged):
            process_group.broadcast(staged[bucket])
        try:
            yield
            process_group.meet(SyncPoint.COMMITTING)
        except BaseException:
            # The first rank alone keeps the sum, so that another try adds up to the same.
            for total in totals.values() if process_group.rank else ():
                total.clear()
            raise

    def _require_agreement(self, *terms: Any) -> None:
        """Ranks that differ in any of this would drift apart unnoticed."""
        objective, session, process_group = self._objective, self._session, self._process_group
        groups = [
            {key: _as_floats(value) for key, value in group.items() if key != "params"}
            for group in objective.param_groups
        ]
        encoding = session.placement.rungs.encoding
        limits = _as_floats([objective.clip_norm, objective.average_decay, objective.schedule_step])
        settings, steps, edited = process_group.meet(
            SyncPoint.UPDATING,
            zlib.crc32(repr((objective.name, groups, limits, encoding, terms)).encode()),
            objective.step_count,
            session.edits != self._compared_at,
        )
        _require_equal(steps, "step count")
        _require_equal(settings, "objective, hyperparameters, scale or built call")
        if any(edited):
            (sums,) = process_group.meet(SyncPoint.COMPARING, self._state_checksum())
            _require_equal(sums, "weights or moments")
            self._compared_at = session.edits

    def _state_checksum(self) -> int:
        """Buffers that calls write are left out, since a method may run on one rank alone."""
        state, ladder = self._session.state, self._session.budget.ladder
        buckets = set(range(len(state.buckets))) - (ladder.written - ladder.trained)
        storages = [state.storages[bucket] for bucket in sorted(buckets)]
        storages += [state.storages[key] for key in sorted(state.moments())]
        return zlib.crc32(repr([checksums(each.pieces(), each.size) for each in storages]).encode())


def _as_floats(value: Any) -> Any:
    """Turns numbers into floats, so that equal ones have the same repr whatever their type."""
    if isinstance(value, tuple | list):
        return list(map(_as_floats, value))
    return float(value) if hasattr(value, "__float__") else value


def _require_equal(values: list[float], what: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise RankError(f"Ranks 0 and {rank} differ in their {what}. Nothing was updated.")
