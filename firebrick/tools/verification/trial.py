"""One call made on the brick and in eager, from the same state, and compared."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from firebrick.export.capture import Call
from firebrick.export.recipe import Objective
from firebrick.export.replica import ModelTensors
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.training import Step, progress_of
from firebrick.tools.verification import batches
from firebrick.tools.verification.observation import Arrays, Observation, named_outputs
from firebrick.tools.verification.reference import Reference
from firebrick.tools.verification.report import Comparison
from firebrick.tools.verification.tolerance import Verdict, judge

RETRIES = 4
PERTURBATION = 1e-3
# A gradient that is zero in theory is only rounding noise from the larger ones.
GRADIENT_SCALE = 1e-2
# Given equal gradients, an update is a handful of operations.
UPDATE_ROUNDINGS = 4

Verdicts = dict[tuple[str, str], Verdict]


class EagerError(Exception):
    """Eager torch itself rejects a batch."""


@dataclass(frozen=True)
class Subject:
    """A call, and where the brick has it: `entry` names its method or objective."""

    label: str
    kind: str  # predict, method, evaluate or train
    call: Call
    entry: str = ""
    objective: Objective | None = None

    def function(self, model: Model) -> Callable[..., Any]:
        if self.kind in ("predict", "method"):
            return model.methods[self.entry] if self.kind == "method" else model.predict
        trainer = model.objectives[self.entry]
        return trainer.train_step if self.kind == "train" else trainer.evaluate

    @property
    def commits(self) -> bool:
        return self.kind in ("method", "train")


def state_of(model: Model, originals: ModelTensors) -> Arrays:
    """Views, which the model's next call changes."""
    return {name: session_of(model).state.tensor(name) for name in originals.by_name}


class Trial:
    """Steps a clone. Eager restarts from the clone's state each time, so errors never compound."""

    def __init__(
        self, model: Model, originals: ModelTensors, subject: Subject, *, trained: bool
    ) -> None:
        self.model, self.subject, self._originals = model.clone(), subject, originals
        self.references = [Reference(originals, exact=exact) for exact in (False, True)]
        self.notes: list[str] = []
        self.got_gradient: set[str] = set()
        self._optimizers = []
        if subject.kind == "train" and subject.objective:
            self._clip_norm = subject.objective.clip_norm
            self._optimizers = [each.optimizer(subject.objective) for each in self.references]
            if trained:
                self._adopt_optimizer()

    def step(
        self, number: int, leaves: Sequence[Any], generator: torch.Generator
    ) -> list[Comparison]:
        start = self.model.clone()
        verdicts = self._attempt(self.model, leaves, updates=True)
        # One ReLU that rounds to the other side of zero moves gradients far beyond rounding.
        for _ in range(RETRIES):
            missed = [
                key for key, v in verdicts.items() if not v.ok and key[0] not in ("weight", "norm")
            ]
            if not missed:
                break
            nudged = [batches.shrunk(leaf, PERTURBATION, generator) for leaf in leaves]
            again = self._attempt(self._nudged(start, generator), nudged, updates=False)
            for key in missed:
                if key in again and again[key].ok and math.isfinite(verdicts[key].error):
                    verdicts[key] = replace(again[key], remark="on perturbed inputs")
        return [
            Comparison(self.subject.label, number, kind, name, **asdict(verdict))
            for (kind, name), verdict in verdicts.items()
        ]

    def _attempt(self, model: Model, leaves: Sequence[Any], *, updates: bool) -> Verdicts:
        before = state_of(kept := model.clone(), self._originals)
        eager, exact = self._expected(kept, leaves)
        actual, step = self._observe(model, leaves, eager)
        verdicts: Verdicts = {}
        for name in actual.outputs | eager.outputs:
            arrays = (each.outputs.get(name) for each in (actual, eager, exact))
            verdicts["loss" if name == "loss" else "output", name] = judge(*arrays)
        sizes = (np.abs(g).max(initial=0) for g in exact.gradients.values() if np.isfinite(g).all())
        least_scale = GRADIENT_SCALE * float(max(sizes, default=0))
        for name in actual.gradients | eager.gradients:
            arrays = (each.gradients.get(name) for each in (actual, eager, exact))
            verdicts["gradient", name] = judge(*arrays, least_scale=least_scale)
        self.got_gradient.update(eager.gradients)
        skips = not all(np.isfinite(gradient).all() for gradient in actual.gradients.values())
        if skips or not self.subject.commits:
            eager.state = exact.state = before
        elif step and updates:
            verdicts |= self._update(step, actual, eager, exact)
        for name, array in actual.state.items():
            unchanged = all(np.array_equal(a, before[name]) for a in (array, eager.state[name]))
            if not unchanged and (skips or name not in actual.gradients):
                verdicts["buffer", name] = judge(array, eager.state[name], exact.state[name])
        return verdicts

    def _expected(self, model: Model, leaves: Sequence[Any]) -> list[Observation]:
        session, found = session_of(model), []
        counter = session.counter + 1 if self.subject.commits else 0
        for reference in list(self.references):
            reference.load(state_of(model, self._originals))
            try:
                found.append(reference.run(self.subject.call, leaves, session.seed, counter))
            except Exception as error:
                if not found:
                    raise EagerError(f"{type(error).__name__}: {error}") from error
                self.notes.append(
                    f"The model does not run in float64 ({error}), so float32 stands in."
                )
                self.references.pop()
        return [found[0], found[-1]]

    def _observe(
        self, model: Model, leaves: Sequence[Any], eager: Observation
    ) -> tuple[Observation, Step | None]:
        call, gradients = self.subject.call, {}
        if call.training:
            differentiate = model.objectives[self.subject.entry].gradients
            gradients = call.arguments.call(differentiate, leaves).gradients
        returned = result = call.arguments.call(self.subject.function(model), leaves)
        if call.is_loss:
            result = np.array(result.loss, eager.outputs["loss"].dtype), result.aux
        observed = Observation(
            named_outputs(call, result), state_of(model, self._originals), gradients
        )
        return observed, returned if call.training else None

    def _update(
        self, step: Step, actual: Observation, eager: Observation, exact: Observation
    ) -> Verdicts:
        """Both take the brick's gradients, as Adam blows up the noise in one that is near zero."""
        pairs = zip(self.references, self._optimizers, strict=False)
        norms = [
            each.step(optimizer, actual.gradients, self._clip_norm) for each, optimizer in pairs
        ]
        verdicts = {
            ("norm", "grad_norm"): judge(
                np.array(step.grad_norm, norms[0].dtype), norms[0], norms[-1]
            )
        }
        for name in actual.gradients:
            arrays = (each.state[name] for each in (actual, eager, exact))
            verdicts["weight", name] = judge(*arrays, roundings=UPDATE_ROUNDINGS)
        return verdicts

    def _nudged(self, model: Model, generator: torch.Generator) -> Model:
        """Weights move too, since a model that takes only ids has no input to perturb."""
        twin = model.clone()
        twin.load_state_dict(dict(self._nudged_weights(model, generator)), strict=False)
        return twin

    def _nudged_weights(
        self, model: Model, generator: torch.Generator
    ) -> Iterator[tuple[str, Any]]:
        for name, array in state_of(model, self._originals).items():
            if isinstance(self._originals.by_name[name], torch.nn.Parameter):
                yield name, batches.shrunk(torch.tensor(array), PERTURBATION, generator)

    def _adopt_optimizer(self) -> None:
        state, trainer = session_of(self.model).state, self.model.objectives[self.subject.entry]
        moments: dict[str, Arrays] = {}
        for (objective, moment, index), memory in state.moments().items():
            for slot in state.spans[index]["tensors"] if objective == self.subject.entry else ():
                moments.setdefault(slot["name"], {})[moment] = memory.view(slot)
        self._clip_norm = trainer.clip_norm
        for reference, optimizer in zip(self.references, self._optimizers, strict=True):
            reference.adopt_moments(optimizer, moments, progress_of(trainer)["steps"])
            for group, saved in zip(optimizer.param_groups, trainer.param_groups, strict=True):
                group.update({key: value for key, value in saved.items() if key != "params"})
