"""A step with the optimizer inside the backward pass, so that the whole gradient never exists."""

import math
from collections.abc import Sequence

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import StateError
from firebrick.runtime.execution.bound_program import PagedProgram
from firebrick.runtime.format.storage import Resident
from firebrick.runtime.memory.ladder import ONE_PASS
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Step
from firebrick.runtime.system.interrupts import must_finish
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.gradients import differentiate
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.plain_step import OneBatch
from firebrick.runtime.training.step import take_step


def backward_step(
    workspace: Workspace,
    objective: ObjectiveState,
    spec: manifest.Program,
    arrays: Sequence[np.ndarray],
) -> Step:
    return take_step(InBackward(workspace, objective, spec, arrays))


class InBackward(OneBatch):
    """A first pass finds only the norm. A second updates each bucket once its gradient is whole.

    "one-pass" leaves out the first, and clips by the last step's norm, if there was a step.
    This is the one source whose `updates` changes the weights itself. The session counts as torn
    from the first bucket's update until the step's last call.
    """

    def differentiate(self) -> None:
        objective, workspace = self.objective, self.workspace
        is_one_pass = objective.session.budget.ladder.choices.in_backward == ONE_PASS
        self._program, self._is_squared = workspace.bound_program(self._spec), True
        if is_one_pass and objective.last_norm is not None:
            self.stale_norm, self.loss = objective.last_norm, math.nan
        else:
            _, self.loss, self.aux, _ = differentiate(
                workspace, objective, self._spec, self._arrays, into=None
            )

    def updates(self) -> list[DeferredCall]:
        objective, workspace, program = self.objective, self.workspace, self._program
        assert isinstance(program, PagedProgram) and workspace.helpers
        session, squares = objective.session, {}
        updates = {
            bucket: objective.updates(workspace, [bucket], program.gradients)
            for bucket in program.gradients
        }

        def update(bucket: int, gradient: Resident) -> None:
            program.check()
            workspace.kernels.square(bucket, gradient)
            squares[bucket] = workspace.kernels.squared_norm(bucket)
            if math.isfinite(sum(squares.values())):
                run_uninterrupted([(setattr, session, "is_torn", True), *updates[bucket]])
            elif session.is_torn:
                raise StateError(
                    "A gradient is not finite, and a one-pass step cannot be skipped once it has "
                    "begun to update the weights. Reload the model."
                )

        must_finish()
        program.fill(self._arrays, session.seed, session.counter + 1, objective.loss_scale)
        program.run(session.state.storages, update)
        self.loss, self.aux = program.loss_and_aux()
        return []
