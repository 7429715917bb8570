"""Data-parallel training: each rank accumulates its own batches, and all take the same update."""

import zlib
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from firebrick.runtime import manifest
from firebrick.runtime.accumulation import Accumulated, total_keys
from firebrick.runtime.brick import MomentKey
from firebrick.runtime.calls import exclusive
from firebrick.runtime.errors import RankError, StateError
from firebrick.runtime.ladder import ACCUMULATE, ADD
from firebrick.runtime.results import Evaluation, Step
from firebrick.runtime.session import Session
from firebrick.runtime.stores import Resident, Store, checksums
from firebrick.runtime.training import Trainer

if TYPE_CHECKING:
    from firebrick.runtime.team import Team

_SEED_STRIDE = 0xD1B54A32D192ED03


class Stage(IntEnum):
    """Why a rank has come to a meeting."""

    WEIGHING = 0
    ACCUMULATING = 1
    UPDATING = 2
    COMPARING = 3
    FAILING = 4
    EXITING = 5


class DistributedTrainer(Trainer):
    """A call that fails on any rank raises on all, and discards what they had accumulated."""

    def __init__(self, session: Session, name: str, spec: manifest.Objective, team: "Team") -> None:
        super().__init__(session, name, spec)
        self._team = team
        self._compared_at: int | None = None  # the session's edits

    @exclusive
    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        self.accumulate(*args, **kwargs)
        return self.apply_gradients()

    @exclusive
    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """The loss is that of all the ranks' batches together; `aux` is this rank's."""
        session, team = self._session, self._team
        seed, counter = session.seed, session.counter
        try:
            session.seed = (seed + team.rank * _SEED_STRIDE) % 2**63
            return self._accumulate_share(args, kwargs)
        except BaseException:
            session.counter = counter
            self.zero_grad()
            raise
        finally:
            session.seed = seed

    def _accumulate_share(self, args: Any, kwargs: Any) -> Evaluation:
        """The ranks' shares average 1."""
        session, team, share = self._session, self._team, 1.0
        use = self._uses[ADD if self._accumulated else ACCUMULATE]
        before = self._accumulated.loss if self._accumulated else 0.0
        with team.before_meeting():
            spec, arrays = self._gradient.match(args, kwargs)
            weight = self._weight(use, spec, arrays)
        if weight is not None:
            (weights,) = team.meet(Stage.WEIGHING, weight)
            if min(weights) < max(weights):
                mean = sum(weights) / team.size
                weight, share = mean, weight / mean
        with team.before_meeting():
            own = session.run(use, self._accumulate, spec, arrays, weight, share)
        # A batch with no weight has the loss 0 / 0.
        (losses,) = team.meet(Stage.ACCUMULATING, share and share * own.loss)
        loss, accumulated = sum(losses) / team.size, self._accumulated
        assert accumulated
        factor = accumulated.factor(weight)
        accumulated.loss = before + (factor and factor * loss)
        return Evaluation(loss, own.aux)

    def _pending(self) -> dict[MomentKey, Store]:
        if self._accumulated and self._team.size > 1:
            raise StateError(
                "This rank has only its own share of the accumulated gradients. Call "
                "apply_gradients or zero_grad on every rank before saving or cloning."
            )
        return super()._pending()

    def _apply_accumulated(self, accumulated: Accumulated, scale: float) -> Step:
        state, team = self._session.state, self._team
        try:
            keys = total_keys(self._name, accumulated)
            self._require_agreement(scale, keys, sorted(state.staged))
            with self._session.budget.lock:  # so that no clone pages them out meanwhile
                for key in keys:
                    total = state.writable(key, paged=not isinstance(state.stores[key], Resident))
                    team.add_up(total, manifest.element_type(state.spans[key[2]]))
                for span in sorted(state.staged):
                    team.broadcast(state.staged[span])
            summed = replace(accumulated, loss=accumulated.loss * team.size)
            return super()._apply_accumulated(summed, scale / team.size)
        finally:
            self.zero_grad()  # or a second try would add up sums

    def _require_agreement(self, *terms: Any) -> None:
        """Ranks that differ in any of this would drift apart unnoticed."""
        session, team = self._session, self._team
        with team.before_meeting():
            groups = [
                {key: _plain(value) for key, value in group.items() if key != "params"}
                for group in self.param_groups
            ]
            rungs = session.placement.plan and session.placement.plan.rungs.encoding
            limits = _plain([self.clip_norm, self.average_decay, self.schedule_step])
            described = repr((self._name, groups, limits, rungs, terms))
        settings, steps, edited = team.meet(
            Stage.UPDATING,
            zlib.crc32(described.encode()),
            self.step_count,
            session.edits != self._compared_at,
        )
        _require_equal(steps, "step count")
        _require_equal(settings, "objective, hyperparameters, scale or built call")
        if any(edited):
            with team.before_meeting():
                checksum = self._state_checksum()
            _require_equal(team.meet(Stage.COMPARING, checksum)[0], "weights or moments")
            self._compared_at = session.edits

    def _state_checksum(self) -> int:
        """Buffers that calls write are left out, since a method may run on one rank alone."""
        state, ladder = self._session.state, self._session.budget.ladder
        spans = set(range(len(state.spans))) - (ladder.written - ladder.trained)
        stores = [state.stores[span] for span in sorted(spans)]
        stores += [state.stores[key] for key in sorted(state.moments())]
        return zlib.crc32(repr([checksums(each.pieces(), each.size) for each in stores]).encode())


def _plain(value: Any) -> Any:
    """Equal for a number in any type."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return float(value) if hasattr(value, "__float__") else value


def _require_equal(values: list[float], what: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise RankError(f"Ranks 0 and {rank} differ in their {what}. Nothing was updated.")
