"""The short way through a plain step that is like the one before it.

A small model's kernels empty the processor's caches, so each line of Python around them is slow.
Matching the arguments and looking up the step again would take a third as long as they do.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter
from threading import Lock
from typing import Any

from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Step
from firebrick.runtime.session import is_out_of_memory
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.whole_step import BoundStep

_kind_of = attrgetter("__class__", "dtype", "shape")


class Repeat:
    """It refers weakly to the workspace, whose memory may be wanted for something else."""

    def __init__(
        self,
        objective: ObjectiveState,
        workspace: Workspace,
        bound: BoundStep,
        args: Sequence[Any],
        sizes: CallSizes,
    ) -> None:
        """Make it after a step on `args` that has updated the weights."""
        self._objective, self._session = objective, objective.session
        self._workspace, self._bound = weakref.ref(workspace), weakref.ref(bound)
        self._kinds, self._pushed = list(map(_kind_of, args)), objective.hyperparameters.pushed
        session = self._session
        self._generations = session.state.generation, session.budget.generation
        self._plan, self._sizes = (
            session.placement.plan,
            sizes if session.budget.plans_by_size else None,
        )
        self._clip_norm, self._keeping = objective.clip_norm, objective.keeping(bound.decider)
        self._moving = objective.moving()

    def step(self, args: Sequence[Any]) -> Step | None:
        """None if anything differs, or if memory has run out. Nothing has changed then."""
        objective, session = self._objective, self._session
        state, budget = session.state, session.budget
        try:
            if (
                list(map(_kind_of, args)) != self._kinds
                or objective.hyperparameters.pushed is not self._pushed
                or session.groups[objective.name] != self._pushed
                or objective.clip_norm is not self._clip_norm
                or objective.is_ahead
            ):
                return None
        except (AttributeError, ValueError, RuntimeError):  # no array, or one among the settings
            return None
        with (loan := Lock()):
            with budget.lock:
                workspace, bound = self._workspace(), self._bound()
                if (
                    not (bound and workspace and workspace.steps)  # it has been closed
                    or (state.generation, budget.generation) != self._generations
                    or session.placement.plan is not self._plan
                    or (self._sizes and self._sizes not in workspace.admitted)
                    or workspace.loan.locked()
                ):
                    return None
                workspace.loan = state.loan = loan
            counting = setattr, session, "counter", session.counter + 1
            revising = setattr, state, "revision", state.revision + 1
            skipping = self._keeping, counting
            try:
                return bound.call(objective, args, (*skipping, revising, *self._moving), skipping)
            except (MemoryError, RuntimeError) as error:
                if session.is_torn or not is_out_of_memory(error):
                    raise
        return None
