"""The training step, as its stages. Each kind of step is a `GradientSource` that fills them in.

No stage changes the model. Each does whatever could fail, and returns deferred calls. The step ends
by making them all with no bytecode in between, so an error or Ctrl-C leaves all of it or none.
Where nothing has to come between the stages, `whole_step` runs the same kernels in one call.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Step
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.control import GIVEN_NORM, NORM, SKIPPED, UPDATED
from firebrick.runtime.training.objective_state import ObjectiveState

NO_REDUCTION = nullcontext()


def take_step(source: "GradientSource") -> Step:
    objective, calls = source.objective, []
    decider = objective.decider(source.workspace)
    source.differentiate()  # 1. the gradient
    with source.reduced():  # 2. its sum over the ranks
        source.square()  # 3. the sums of its squares
        objective.push()
        inputs = objective.optimizer.inputs(source.buckets, source.factor)

        def decide(norm: float) -> float:
            inputs[GIVEN_NORM] = norm
            decider.fill(objective.block, inputs, objective.schedule)
            return decider.run()

        status = decide(source.stale_norm)  # 4. the norm, clipping, counts and coefficients
        if status == UPDATED:
            calls += source.buffer_writes()  # 5. what the forward pass wrote
            calls += source.updates()  # 6. the optimizer
            if not math.isnan(source.stale_norm):
                status = decide(math.nan)  # such an update is the first to see the true norm
        if status not in (UPDATED, SKIPPED):
            raise objective.refusal(status, source.loss)
    calls = calls + objective.advancing() if status == UPDATED else []
    calls += objective.keeping(decider), *source.consuming()
    step = Step(source.loss, source.aux, decider.new[NORM], status == SKIPPED)
    objective.session.change(source.workspace, calls)  # 7. the commit
    objective.catch_up()
    return step


class GradientSource(ABC):
    """One step's gradient: where it comes from, and how it reaches the weights.

    `take_step` calls the methods once each, in the order in which they are listed.
    """

    objective: ObjectiveState
    workspace: Workspace
    loss: float
    aux: Any
    buckets: Collection[int]  # those that have a gradient
    factor = 1.0
    """The gradient is this multiple of what is in memory. The update kernel applies it."""
    stale_norm = math.nan
    """The norm to clip by, if the true one is known only after the update."""

    @abstractmethod
    def differentiate(self) -> None:
        """Runs the gradient program, which only reads the state. Sets the attributes above."""

    def reduced(self) -> AbstractContextManager[None]:
        """Inside this context, the gradient is summed over the ranks."""
        return NO_REDUCTION

    @abstractmethod
    def square(self) -> None:
        """Fills in the workspace's sums of squares, unless `differentiate` has."""

    @abstractmethod
    def buffer_writes(self) -> list[DeferredCall]:
        """The calls that commit what the forward pass wrote, such as BatchNorm's statistics."""

    @abstractmethod
    def updates(self) -> list[DeferredCall]:
        """The optimizer's calls."""

    def consuming(self) -> list[DeferredCall]:
        """The calls that mark the batch as used, whether or not the step is skipped."""
        return [self.objective.session.counting()]
