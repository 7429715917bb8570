"""A step on one batch, whose whole gradient is kept until the update."""

from collections.abc import Sequence

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.execution.replay import Replay
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Step
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.gradients import differentiate
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.optimizer import norm_of
from firebrick.runtime.training.step import GradientSource, take_step


def plain_step(
    workspace: Workspace,
    objective: ObjectiveState,
    spec: manifest.Program,
    arrays: Sequence[np.ndarray],
) -> Step:
    """Replays the last step's calls if no storage has moved since, and else binds them anew."""
    replay = workspace.replays.get(id(spec))
    if replay and replay.stamp == (objective.token, objective.session.state.generation):
        replayed = ReplayedBatch(workspace, objective, spec, arrays)
        replayed.replay = replay
        return take_step(replayed)
    return take_step(OneBatch(workspace, objective, spec, arrays))


class OneBatch(GradientSource):
    def __init__(
        self,
        workspace: Workspace,
        objective: ObjectiveState,
        spec: manifest.Program,
        arrays: Sequence[np.ndarray],
    ) -> None:
        self.workspace, self.objective = workspace, objective
        self._spec, self._arrays = spec, arrays

    def differentiate(self) -> None:
        self._gradients = self.workspace.gradients(self._spec["gradients"])
        self._program, self.loss, self.aux, self._squares = differentiate(
            self.workspace, self.objective, self._spec, self._arrays, self._gradients
        )

    def measure_norm(self) -> None:
        self.norm = norm_of(self.workspace, self._spec["gradients"], self._gradients, self._squares)

    def buffer_writes(self) -> list[DeferredCall]:
        return self.objective.session.commit(self._program)

    def updates(self, scale: float) -> list[DeferredCall]:
        workspace, objective, buckets = self.workspace, self.objective, self._spec["gradients"]
        calls = objective.updates(workspace, buckets, self._gradients, scale)
        if not workspace.helpers:  # paging decides what to read as it goes, so it has no replay
            calls.append((workspace.replays.__setitem__, id(self._spec), self._recording()))
        return calls

    def _recording(self) -> Replay:
        """Call it after the updates are prepared, as preparing them may move storages."""
        state, program, buckets = (
            self.objective.session.state,
            self._program,
            self._spec["gradients"],
        )
        norms = [self.workspace.kernels.squaring(each, self._gradients[each]) for each in buckets]
        return Replay(
            stamp=(self.objective.token, state.generation),
            bound_program=program,
            gradient=program.segments(state.storages, self._gradients),
            squaring=[call for calls, _ in norms for call in calls],
            squares=[squares for _, squares in norms],
            commit=program.commits({each: state.storages[each] for each in self._spec["writes"]}),
            updates=[self.objective.optimizer.latest[each] for each in buckets],
        )


class ReplayedBatch(OneBatch):
    """The same native calls as `OneBatch` makes, without the Python that looks them up."""

    replay: Replay

    def differentiate(self) -> None:
        objective, session = self.objective, self.objective.session
        self.loss, self.aux = self.replay.differentiate(
            self._arrays, session.seed, session.counter + 1, objective.loss_scale
        )

    def measure_norm(self) -> None:
        self.norm = self.replay.norm()

    def buffer_writes(self) -> list[DeferredCall]:
        return self.replay.commit[self.replay.bound_program.threaded]

    def updates(self, scale: float) -> list[DeferredCall]:
        objective = self.objective
        calls = objective.optimizer.replay(self.replay.updates, objective.param_groups, scale)
        if calls is not None:
            return calls
        # A hyperparameter has turned a moment on or off, so the update needs another kernel.
        self._program = self.replay.bound_program
        self._gradients = self.workspace.gradients(self._spec["gradients"])
        return super().updates(scale)
