"""The training step, as its stages. Each kind of step is a `GradientSource` that fills them in.

No stage changes the model. Each does whatever could fail, and returns deferred calls. The step ends
by making them all with no bytecode in between, so an error or Ctrl-C leaves all of it or none.
"""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Step
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.optimizer import clipping

NO_REDUCTION = nullcontext()


def take_step(source: "GradientSource") -> Step:
    objective, calls = source.objective, []
    source.differentiate()  # 1. the gradient
    with source.reduced():  # 2. its sum over the ranks
        source.measure_norm()  # 3. its norm
        if math.isfinite(source.norm):
            scale = source.factor * clipping(objective.clip_norm, source.norm)  # 4. clipping
            calls += source.buffer_writes()  # 5. what the forward pass wrote
            calls += objective.advancing()  # 6. the counters, the loss scale and the schedule
            calls += source.updates(scale)  # 7. the optimizer
            calls.append((setattr, objective, "last_norm", source.norm))
        # Asked again, since an update inside the backward pass is the first to see the true norm.
        is_skipped = not math.isfinite(source.norm)
        if is_skipped:
            calls = objective.skipping(source.loss)  # in place of 4 to 7
    step = Step(source.loss, source.aux, source.norm, is_skipped)
    objective.session.change(source.workspace, calls + source.consuming())  # 8. the commit
    return step


class GradientSource(ABC):
    """One step's gradient: where it comes from, and how it reaches the weights.

    `take_step` calls the methods once each, in the order in which they are listed.
    """

    objective: ObjectiveState
    workspace: Workspace
    loss: float
    aux: Any
    norm: float
    factor = 1.0
    """The gradient is this multiple of what is in memory. The update kernel applies it."""

    @abstractmethod
    def differentiate(self) -> None:
        """Runs the gradient program, which only reads the state. Sets `loss` and `aux`."""

    def reduced(self) -> AbstractContextManager[None]:
        """Inside this context, the gradient is summed over the ranks."""
        return NO_REDUCTION

    @abstractmethod
    def measure_norm(self) -> None:
        """Sets `norm`, which is not finite if any element of the gradient is not."""

    @abstractmethod
    def buffer_writes(self) -> list[DeferredCall]:
        """The calls that commit what the forward pass wrote, such as BatchNorm's statistics."""

    @abstractmethod
    def updates(self, scale: float) -> list[DeferredCall]:
        """The optimizer's calls, for the gradient in memory times `scale`."""

    def consuming(self) -> list[DeferredCall]:
        """The calls that mark the batch as used, whether or not the step is skipped."""
        return [self.objective.session.counting()]
