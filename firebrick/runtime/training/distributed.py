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
from firebrick.runtime.monitor import exclusive
from firebrick.runtime.results import Step
from firebrick.runtime.session import Session
from firebrick.runtime.training.sync_points import SyncPoint
from firebrick.runtime.training.trainer import Trainer

if TYPE_CHECKING:
    from firebrick.runtime.training.process_group import ProcessGroup

_SEED_STRIDE = 0xD1B54A32D192ED03


class DistributedTrainer(Trainer):
    """A call that fails on any rank raises on all, as they meet just before each change."""

    def __init__(
        self, session: Session, name: str, spec: manifest.Objective, process_group: "ProcessGroup"
    ) -> None:
        super().__init__(session, name, spec)
        self._process_group = process_group
        self._compared_at: int | None = None  # the session's edits

    @exclusive
    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        kind = ADD if self._accumulated else STEP
        return self._weighed_run(kind, self._last_batch, args, kwargs)

    @exclusive
    def apply_gradients(self, scale: float = 1.0) -> Step:
        with self._process_group.before_meeting():
            return super().apply_gradients(scale)

    def _weighed_run(self, *arguments: Any) -> Any:
        """Each rank draws its own random numbers."""
        session, seed = self._session, self._session.seed
        try:
            session.seed = (seed + self._process_group.rank * _SEED_STRIDE) % 2**63
            with self._process_group.before_meeting():
                return super()._weighed_run(*arguments)
        finally:
            session.seed = seed

    def _joint_weight(self, weight: float | None) -> tuple[float | None, float]:
        if weight is None:
            return None, 1.0
        (weights,) = self._process_group.meet(SyncPoint.WEIGHING, weight)
        mean = sum(weights) / len(weights)
        return (mean, weight / mean) if min(weights) < max(weights) else (weight, 1.0)

    def _joint_loss(self, loss: float, share: float) -> float:
        # A batch with no weight has the loss 0 / 0.
        (losses,) = self._process_group.meet(SyncPoint.ACCUMULATING, share and share * loss)
        return sum(losses) / len(losses)

    def _pending(self) -> dict[MomentKey, Storage]:
        if self._accumulated and self._process_group.size > 1:
            raise StateError(
                "This rank has only its own share of the accumulated gradients. Call "
                "apply_gradients or zero_grad on every rank before saving or cloning."
            )
        return super()._pending()

    @contextmanager
    def _pooled(
        self, totals: Storages, staged: Mapping[int, Resident], scale: float
    ) -> Iterator[int]:
        process_group, buckets = self._process_group, self._session.state.buckets
        self._require_agreement(scale, sorted(totals), sorted(staged))
        for bucket in sorted(totals):
            process_group.add_up(totals[bucket], manifest.element_type(buckets[bucket]))
        for bucket in sorted(staged):
            process_group.broadcast(staged[bucket])
        try:
            yield process_group.size
            process_group.meet(SyncPoint.COMMITTING)
        except BaseException:
            # The first rank alone keeps the sum, so that another try adds up to the same.
            for total in totals.values() if process_group.rank else ():
                total.clear()
            raise

    def _require_agreement(self, *terms: Any) -> None:
        """Ranks that differ in any of this would drift apart unnoticed."""
        session, process_group = self._session, self._process_group
        groups = [
            {key: _plain(value) for key, value in group.items() if key != "params"}
            for group in self.param_groups
        ]
        rungs = session.placement.plan and session.placement.plan.rungs.encoding
        limits = _plain([self.clip_norm, self.average_decay, self.schedule_step])
        settings, steps, edited = process_group.meet(
            SyncPoint.UPDATING,
            zlib.crc32(repr((self._name, groups, limits, rungs, terms)).encode()),
            self.step_count,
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


def _plain(value: Any) -> Any:
    """Equal for a number in any type."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return float(value) if hasattr(value, "__float__") else value


def _require_equal(values: list[float], what: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise RankError(f"Ranks 0 and {rank} differ in their {what}. Nothing was updated.")
