"""Matches a training call's arguments with a program, and runs the kind of step that it needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.execution.signatures import Match, Signatures
from firebrick.runtime.format.brick import STAGED, MomentKey
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import ACCUMULATE, ADD, GRADIENTS, KINDS, STEP, CallMode
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.monitor import exclusive
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.training.accumulated_step import (
    Reducer,
    WeighedBatch,
    accumulate,
    accumulated_step,
    last_batch_step,
)
from firebrick.runtime.training.accumulation import total_keys
from firebrick.runtime.training.backward_step import backward_step
from firebrick.runtime.training.gradients import Take, batch_weight, named_gradients
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.plain_step import plain_step
from firebrick.runtime.training.repeat import Repeat
from firebrick.runtime.training.whole_step import BoundStep

T = TypeVar("T")
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Stepper:
    """Does the work of a `Trainer`, whose methods describe these ones.

    The methods without a decorator expect their caller to hold the session's lock.
    """

    privacy: Privacy | None = None

    def __init__(self, objective: ObjectiveState) -> None:
        self.objective, self._session = objective, objective.session
        label, spec = f"objective {objective.name}", objective.spec
        self._modes = {kind: CallMode(label, kind) for kind in KINDS}
        self._evaluating = CallMode(f"evaluate {objective.name}")
        as_input = self._session.budget.device.as_input
        self._gradient = Signatures(label, spec["gradient"], as_input)
        evaluate = spec["evaluate"]  # a string says why there is no such program
        self._evaluate = (
            evaluate if isinstance(evaluate, str) else Signatures("evaluate", evaluate, as_input)
        )
        in_backward = self._session.budget.ladder.choices.in_backward
        self._repeat: Repeat | None = None
        self._repeat_on_gpu: Repeat | None = None
        self._one_batch_step: Callable[..., Step] = backward_step if in_backward else plain_step
        self._reducer = Reducer()
        # A private objective divides by its expected batch size, whatever a batch holds.
        programs = spec["gradient"]["programs"]
        self._is_weighted = "privacy" not in spec and all(map(manifest.weight_program, programs))

    def train_step(self, args: Args, kwargs: Kwargs) -> Step:
        objective, session = self.objective, self._session
        if objective.accumulated or session.state.staged:
            return self._run_weighed(ADD, last_batch_step, args, kwargs)
        if self._repeat and not kwargs and (step := self._repeat.step(args)):
            return step
        spec, arrays, sizes = self._gradient.match(args, kwargs)
        # Arrays on a GPU are matched in every call, as that is when their producer hands them over.
        on_gpu = not kwargs and _are_on_gpu(spec, arrays)
        if on_gpu and self._repeat_on_gpu and (step := self._repeat_on_gpu.step(arrays)):
            return step
        mode, one_batch_step = self._modes[STEP], self._one_batch_step
        self._repeat = self._repeat_on_gpu = None

        def remember(workspace: Workspace, bound: BoundStep) -> None:
            # On the thread pool, a step is long, and needs what `Session.run` does for the pool.
            is_short = not workspace.executor.threaded([spec["step"]["function"]], sizes.table)
            if is_short and session.account.is_open and not bound.adopting:
                repeat = Repeat(objective, workspace, bound, arrays, sizes)
                self._repeat, self._repeat_on_gpu = (None, repeat) if on_gpu else (repeat, None)

        is_plain = [*map(id, args), *kwargs] == [*map(id, arrays)]
        if one_batch_step is plain_step and (is_plain or on_gpu):
            one_batch_step = partial(plain_step, remember=remember)
        return session.run(mode, sizes, one_batch_step, objective, spec, arrays)

    @exclusive
    def accumulate(self, args: Args, kwargs: Kwargs, weight: float | None = None) -> Evaluation:
        """`weight` counts only if the objective has no `batch_weight`."""
        kind = ADD if self.objective.accumulated else ACCUMULATE
        return self._run_weighed(kind, accumulate, args, kwargs, weight)

    def apply_gradients(self, scale: float) -> Step:
        if not self.objective.accumulated:
            raise StateError("apply_gradients has no gradients; call accumulate first.")
        mode, scale = self._modes[ACCUMULATE], _positive(scale)
        return self._session.run(mode, None, accumulated_step, self.objective, self._reducer, scale)

    @exclusive
    def gradients(self, args: Args, kwargs: Kwargs, take: Take = Storage.whole) -> Gradients:
        """`take` reads each gradient where it lies, and may return less than all of it."""
        spec, arrays, sizes = self._gradient.match(args, kwargs)
        mode = self._modes[GRADIENTS]
        return self._session.run(mode, sizes, named_gradients, self.objective, spec, arrays, take)

    def evaluate(self, args: Args, kwargs: Kwargs) -> Evaluation:
        if isinstance(self._evaluate, str):
            raise BrickError(f"This loss was not built in eval mode: {self._evaluate}")
        spec, arrays, sizes = self._evaluate.match(args, kwargs)

        def run(workspace: Workspace) -> Evaluation:
            return Evaluation(*self._session.execute(workspace, spec, arrays).loss_and_aux())

        return self._session.run(self._evaluating, sizes, run)

    @exclusive
    def weight(self, kind: str, args: Args, kwargs: Kwargs) -> float | None:
        """A batch's `batch_weight`, or None if the objective has none.

        It is computed in the memory planned for `kind`: one of the ladder's kinds of call, or the
        empty string for `evaluate`.
        """
        if not self._is_weighted:
            return None
        signatures = self._gradient if kind else self._evaluate
        assert isinstance(signatures, Signatures)
        mode = self._modes[kind] if kind else self._evaluating
        return self._weight(mode, signatures.match(args, kwargs))

    def set_privacy(self, new: Privacy) -> None:
        raise not_private()

    def pending(self) -> dict[MomentKey, Storage]:
        """The accumulated gradients and staged buffers, under the keys that they have in a file."""
        objective, state = self.objective, self._session.state
        if not objective.accumulated:
            return {}
        written = {bucket for each in self._gradient.spec["programs"] for bucket in each["writes"]}
        keys = total_keys(objective.name, objective.accumulated)
        return {key: state.storages[key] for key in keys} | {
            (objective.name, STAGED, bucket): state.staged[bucket]
            for bucket in written & state.staged.keys()
        }

    def saved(self) -> manifest.TrainerProgress:
        return self.objective.saved()

    def resume(self, progress: manifest.TrainerProgress) -> None:
        self.objective.resume(progress)

    def _run_weighed(
        self,
        kind: str,
        function: Callable[[Workspace, ObjectiveState, Reducer, WeighedBatch], T],
        args: Args,
        kwargs: Kwargs,
        weight: float | None = None,
    ) -> T:
        """Runs `function` on a batch that joins a sum, and so needs its weight."""
        mode, match = self._modes[kind], self._gradient.match(args, kwargs)
        if (own := self._weight(mode, match)) is not None:
            weight = own
        batch = WeighedBatch(match.program, match.arrays, *self._reducer.mean_weight(weight))
        return self._session.run(mode, match.sizes, function, self.objective, self._reducer, batch)

    def _weight(self, mode: CallMode, match: Match) -> float | None:
        spec, arrays, sizes = match
        if self._is_weighted and manifest.weight_program(spec):
            return self._session.run(mode, sizes, batch_weight, self._session, spec, arrays)
        return None


def not_private() -> BrickError:
    return BrickError("This training is not private. Build it with Objective(privacy=...).")


def _are_on_gpu(spec: manifest.Program, arrays: Sequence[Any]) -> bool:
    """Whether any array is, in a call of nothing but arrays, which then tell its program."""
    return any(not isinstance(array, np.ndarray) for array in arrays) and all(
        "array" in tree for tree in spec["arguments"].values()
    )


def _positive(scale: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(scale) < math.inf:
            return float(scale)
    raise InputError(f"scale is {scale!r}; it must be a positive number.")
