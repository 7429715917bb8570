"""A plain step as one call of compiled code, which has the stages of `step` in their order."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.execution.bound_program import Bindings
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.manifest import ARENA, GRADIENT, STATE
from firebrick.runtime.memory.ladder import Rungs
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.optimizers import AVERAGE, updates_of
from firebrick.runtime.results import Step
from firebrick.runtime.system.interrupts import must_finish
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.control import LOSS_SCALE, NORM, SKIPPED, STATUS, UPDATED
from firebrick.runtime.training.objective_state import ObjectiveState

Argument = tuple[str, ...] | tuple[str, int] | tuple[str, str, int]
CONTROL, SQUARES, COEFFICIENTS, SCRATCH, MOMENT = (
    "control",
    "squares",
    "coefficients",
    "scratch",
    "moment",
)
_NOTHING, _TOP_RUNG, _joined = [()], Rungs(), chain.from_iterable


def step_arguments(objective: manifest.Objective, program: manifest.Program) -> list[Argument]:
    """The whole buffers that the program's `step` takes. A moment is (MOMENT, its name, bucket)."""
    arguments: list[Argument] = [(x,) for x in (ARENA, CONTROL, SQUARES, COEFFICIENTS, SCRATCH)]
    state = {*program["reads"], *program["writes"], *program["gradients"]}
    arguments += [(STATE, bucket) for bucket in sorted(state)]
    for update, number in zip(updates_of(objective), program["step"]["variants"], strict=True):
        if update.bucket in program["gradients"]:
            moments = [*update.rule["variants"][number]["moments"]]
            moments += [AVERAGE] * objective.get("averages", False)
            arguments += [(GRADIENT, update.bucket), *((MOMENT, x, update.bucket) for x in moments)]
    return arguments


class BoundStep:
    """It holds for as long as none of the state's storages is replaced or shared."""

    def __init__(
        self, workspace: Workspace, objective: ObjectiveState, spec: manifest.Program
    ) -> None:
        state, buckets = objective.session.state, spec["gradients"]
        self._program, self.decider = workspace.bound_program(spec), objective.decider(workspace)
        self._inputs = objective.optimizer.inputs(buckets)
        self._status = self.decider.new[STATUS : STATUS + 1]
        self.adopting: list[DeferredCall] = []  # the moments that the first update makes
        found: dict[Argument, Storage] = {
            (ARENA,): self._program.arena,
            (CONTROL,): self.decider.memory,
            (SQUARES,): workspace.kernels.squares,
            (COEFFICIENTS,): self.decider.coefficients,
            (SCRATCH,): workspace.tensor_updates.scratch,
        }
        for bucket in spec["writes"]:
            state.writable(bucket)
        for bucket in buckets:
            operands = objective.optimizer.operands(
                workspace, _TOP_RUNG, bucket, objective.variant(bucket)
            )
            self.adopting += operands.adopting
            found[GRADIENT, bucket] = workspace.gradients([bucket])[bucket]
            found |= {(MOMENT, name, bucket): each for name, each in operands.moments.items()}
            if operands.average:
                found[MOMENT, AVERAGE, bucket] = operands.average
        memories = []
        for each in step_arguments(objective.spec, spec):
            memory = state.storages[each[1]] if each[0] == STATE else found[each]  # type: ignore[index]
            assert isinstance(memory, Resident)
            memories.append(memory)
        self._calls = self._program.bind_step(memories, self.decider.memory)

    def run(self, objective: ObjectiveState, arrays: Sequence[np.ndarray]) -> Step:
        skipping = objective.keeping(self.decider), objective.session.counting()
        must_finish()
        return self.call(
            objective, arrays, (*skipping, *objective.advancing(), *self.adopting), skipping
        )

    def call(
        self,
        objective: ObjectiveState,
        arrays: Sequence[np.ndarray],
        updating: Sequence[DeferredCall],
        skipping: Sequence[DeferredCall],
    ) -> Step:
        """Takes the step, and then makes the calls of `updating` or `skipping`, or neither."""
        session, program, decider = objective.session, self._program, self.decider
        program.fill(arrays, session.seed, session.counter + 1, objective.block[LOSS_SCALE])
        decider.fill(objective.block, self._inputs, objective.schedule)
        # The status is read only once the call has set it, so no bytecode comes between the two.
        outcome = map({UPDATED: updating, SKIPPED: skipping}.get, self._status, _NOTHING)
        try:
            program.run_step(self._calls, decider.on_host, _joined(outcome))
        except (MemoryError, RuntimeError):
            session.is_torn = decider.new[STATUS] == UPDATED or program.is_outcome_lost
            raise
        if objective.is_ahead:
            objective.catch_up()
        program.check()
        loss, aux = program.loss_and_aux()
        if (status := decider.new[STATUS]) > SKIPPED:
            raise objective.refusal(status, loss)
        return Step(loss, aux, decider.new[NORM], status == SKIPPED)


def bound_step(
    workspace: Workspace, objective: ObjectiveState, spec: manifest.Program
) -> BoundStep | None:
    """None if Python has work between the stages, or the update is not the one that was built."""
    session, step = objective.session, spec.get("step")
    # A mapped file is checked for changes between the gradient and the update.
    if not step or session.placement.mapping or session.placement.rungs != _TOP_RUNG:
        return None
    objective.push()
    if objective.hyperparameters.variants != step["variants"]:
        return None
    if (kept := workspace.steps.get(id(spec))) is None:
        kept = workspace.steps[id(spec)] = Bindings()
    if bound := kept.get((objective.token, session.state.generation)):
        return bound
    bound = BoundStep(workspace, objective, spec)
    # Binding may have moved storages, and the next step will find the new moments in the state.
    return (
        bound if bound.adopting else kept.keep((objective.token, session.state.generation), bound)
    )
