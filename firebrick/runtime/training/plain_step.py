"""A step on one batch, whose whole gradient is kept until the update."""

from collections.abc import Callable, Sequence

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Step
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.gradients import differentiate, square
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.step import GradientSource, take_step
from firebrick.runtime.training.whole_step import BoundStep, bound_step


def plain_step(
    workspace: Workspace,
    objective: ObjectiveState,
    spec: manifest.Program,
    arrays: Sequence[np.ndarray],
    remember: Callable[[Workspace, BoundStep], None] | None = None,
) -> Step:
    """Makes one call if the brick has a function for this step, and else goes by its stages."""
    if not (whole := bound_step(workspace, objective, spec)):
        return take_step(OneBatch(workspace, objective, spec, arrays))
    step = whole.run(objective, arrays)
    if remember and not step.skipped:
        remember(workspace, whole)
    return step


class OneBatch(GradientSource):
    def __init__(
        self,
        workspace: Workspace,
        objective: ObjectiveState,
        spec: manifest.Program,
        arrays: Sequence[np.ndarray],
    ) -> None:
        self.workspace, self.objective, self.buckets = workspace, objective, spec["gradients"]
        self._spec, self._arrays = spec, arrays

    def differentiate(self) -> None:
        self._gradients = self.workspace.gradients(self.buckets)
        self._program, self.loss, self.aux, self._is_squared = differentiate(
            self.workspace, self.objective, self._spec, self._arrays, self._gradients
        )

    def square(self) -> None:
        if not self._is_squared:
            square(self.workspace, self.buckets, self._gradients)

    def buffer_writes(self) -> list[DeferredCall]:
        return self.objective.session.commit(self._program)

    def updates(self) -> list[DeferredCall]:
        return self.objective.updates(self.workspace, self.buckets, self._gradients)
