"""One optimizer step of a brick against the user's real optimizer, a parameter at a time.

Both take the brick's gradients, since Adam blows up the noise in a gradient that is near zero.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from firebrick.export.dtypes import from_numpy
from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.imported import hyperparameters
from firebrick.export.optimizers.restoring import with_saved_settings
from firebrick.export.optimizers.state import plain
from firebrick.export.optimizers.tracing import rules_of
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values, read
from firebrick.runtime.manifest import TrainerProgress, chunk_ranges
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.optimizers import AVERAGE
from firebrick.runtime.results import Step
from firebrick.runtime.training.trainer import stepper_of
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Key
from firebrick.tools.verification.reference.one_parameter import (
    WEIGHT,
    Arrays,
    Counters,
    OneParameter,
    Steps,
)
from firebrick.tools.verification.reference.precision import widened
from firebrick.tools.verification.states import moment_of, stored
from firebrick.tools.verification.tolerance import FLOOR_ROUNDINGS, Verdict, judge, largest

# The weight is rounded once or twice; the usual floor applies only to the change in it.
WEIGHT_ROUNDINGS = 4
# torch keeps some counters in float32, and a brick keeps all in float64.
_COUNTER_ERROR, _TINY = 1e-5, 1e-37
# An elementwise optimizer steps a large parameter this many elements at a time.
_PART = 1 << 19


class UpdateCheck:
    def __init__(
        self,
        entry_point: EntryPoint,
        originals: ModelTensors,
        start: Model,
        *,
        trained: bool,
        quick: bool,
    ) -> None:
        """A `trained` brick is checked with its own hyperparameters, which may have changed."""
        assert entry_point.objective
        self._quick = quick
        self._name, optimizer = entry_point.entry, entry_point.objective.optimizer
        trainer = start.objectives[self._name]
        self._clip_norm = trainer.clip_norm if trained else entry_point.objective.clip_norm
        self._decay = trainer.average_decay if trained else entry_point.objective.average_decay
        self._trained, self._groups = trained, optimizer.param_groups
        spec = session_of(start).state.manifest["objectives"][self._name]
        self._scheduled = spec["scheduler"]["columns"] if "scheduler" in spec else []
        owners = [member for member in members_of(optimizer) for _ in member.param_groups]
        places = {
            originals.name_of(p): (p, owners[number], number)
            for number, group in enumerate(self._groups)
            for p in group["params"]
        }
        names = list(stepper_of(trainer).saved()["steps"])
        rules = rules_of(optimizer, [places[name][0] for name in names])
        self.parameters = {
            name: OneParameter(name, *places[name], rule)
            for name, rule in zip(names, rules, strict=True)
        }

    def compare(
        self,
        before: Model,
        after: Model,
        gradients: dict[str, Values],
        written: dict[str, Values],
        step: Step,
    ) -> dict[Key, Verdict]:
        """`written` holds the parameters that forward itself has changed."""
        norm, exact_norm = norms = _norms(gradients.values())
        actual_norm = np.array(step.grad_norm, norm.numpy().dtype)
        verdicts = {("norm", "grad_norm"): judge(actual_norm, norm.numpy(), exact_norm.numpy())}
        progress, later = self._progress(before), self._progress(after)
        for name, gradient in gradients.items():
            old, new = self._values(before, name), self._values(after, name)
            old[WEIGHT] = written.get(name, old[WEIGHT])
            counters = self.parameters[name].counters_in(later)
            parts = (
                self._judged(each, new_part, counters)
                for each, new_part in self._parts(name, progress, old, new, gradient, norms)
            )
            verdicts["weight", name] = _worst(parts)
            if self._decay is not None:
                verdicts[AVERAGE, name] = _worst(self._averaged(name, before, after, self._decay))
        return verdicts

    def uncertainty(
        self, before: Model, gradients: dict[str, Values], weight: Values, name: str
    ) -> float:
        """The norm of what rounding alone can do to this update, through signs or 16-bit steps."""
        progress, squares = self._progress(before), 0.0
        old = self._values(before, name) | {WEIGHT: weight}
        norms = _norms(gradients.values())
        for steps, _ in self._parts(name, progress, old, {}, gradients[name], norms):
            low, high = steps.bounds(WEIGHT)
            squares += float(np.square(high - low).sum())
        return math.sqrt(squares)

    def _parts(
        self,
        name: str,
        progress: TrainerProgress,
        old: Mapping[str, Values],
        new: Mapping[str, Values],
        gradient: Values,
        norms: tuple[Tensor, Tensor],
    ) -> Iterator[tuple[Steps, Arrays]]:
        """For each part of a parameter, the real optimizer's steps and the brick's results."""
        parameter = self.parameters[name]
        step = partial(parameter.step, self._settings(name, progress), progress)
        cuts = chunk_ranges(gradient.size, _PART) if parameter.takes_parts else []
        for at in cuts if len(cuts) > 1 else [None]:
            start, ours, given = (_part(each, at) for each in (old, new, {WEIGHT: gradient}))
            if parameter.takes_parts and len(start) > 1:
                # torch's own fail if a setting such as amsgrad is turned on late.
                start = {key: np.zeros_like(array) for key, array in ours.items()} | start
            yield Steps(step, start, from_numpy(given[WEIGHT]), self._clip_norm, norms), ours

    def _judged(self, steps: Steps, new: Arrays, counters: Counters) -> Verdict:
        old, (eager, expected) = steps.old, steps.eager
        for key, value in expected.items():
            found = counters.get(key, math.nan)
            if not np.isclose(found, value, rtol=_COUNTER_ERROR, atol=_TINY, equal_nan=True):
                return Verdict(False, math.inf, remark=f"{key} is {found} in place of {value}")
        if self._quick and (verdict := _judge_all(old, new, eager, eager)).ok:
            return verdict
        if (verdict := _judge_all(old, new, eager, steps.exact)).ok:
            return verdict
        # Where decay cancels the gradient, its last bits decide the whole update.
        moved = {key: array.astype(eager[key].dtype) for key, array in steps.moved[0].items()}
        if (other := _judge_all(old, new, moved, steps.exact)).ok:
            return other
        # They may also decide a sign, in either direction.
        excused = {key: steps.excused(key, x) if key in eager else x for key, x in new.items()}
        other = _judge_all(old, excused, eager, steps.exact)
        return other if other.ok else verdict

    def _averaged(self, name: str, before: Model, after: Model, decay: float) -> Iterator[Verdict]:
        """Judges the moving average against torch's update, given the brick's new weights."""
        old, new = (moment_of(model, name, self._name, AVERAGE) for model in (before, after))
        for at in chunk_ranges((weights := stored(after, name)).size, _PART) or [(0, 0)]:
            expected = weight = _tensor(weights, *at)
            if old is not None:
                expected = _tensor(old, *at).clone()
                get_ema_multi_avg_fn(decay)([expected], [weight], None)
            actual, scale = None if new is None else read(new, *at), largest(weight.numpy())
            yield judge(
                actual, expected.numpy(), None, least_scale=scale, roundings=WEIGHT_ROUNDINGS
            )

    def settings(self, model: Model, name: str) -> dict[str, Any]:
        return hyperparameters(self._settings(name, self._progress(model)))

    def _settings(self, name: str, progress: TrainerProgress) -> dict[str, Any]:
        number, rule = self.parameters[name].group, self.parameters[name].rule
        group, saved = self._groups[number], progress["param_groups"][number]
        group = with_saved_settings(group, saved, [rule], only_counters=not self._trained)
        # The identity check has already compared the brick's schedule with the scheduler.
        group |= {key: saved[key] for at, key, _ in self._scheduled if at == number}
        return group | {key: plain(x) for key, x in group.items() if isinstance(x, Tensor)}

    def _progress(self, model: Model) -> TrainerProgress:
        return stepper_of(model.objectives[self._name]).saved()

    def _values(self, model: Model, name: str) -> dict[str, Values]:
        moments = self.parameters[name].rule.moments
        found = {moment: moment_of(model, name, self._name, moment) for moment in moments}
        return {WEIGHT: stored(model, name), **{k: v for k, v in found.items() if v is not None}}


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: (not verdict.ok, verdict.error))


def _part(arrays: Mapping[str, Values], at: tuple[int, int] | None) -> Arrays:
    """That range of each one's flat elements, or without a range, all of each in its own shape."""
    if at is None:
        return {key: read(x, 0, x.size).reshape(x.shape) for key, x in arrays.items()}
    return {key: read(array, *at) for key, array in arrays.items()}


def _tensor(values: Values, start: int, stop: int) -> Tensor:
    return torch.from_numpy(read(values, start, stop))


def _norms(gradients: Iterable[Values]) -> tuple[Tensor, Tensor]:
    """The gradients' total norm, in their own dtype and in float64."""
    own, wide = [], []
    for gradient in gradients:
        for start, stop in chunk_ranges(gradient.size, _PART) or [(0, 0)]:
            part = _tensor(gradient, start, stop)
            own.append(torch.linalg.vector_norm(part))
            wide.append(torch.linalg.vector_norm(widened(part)))
    return torch.linalg.vector_norm(torch.stack(own)), torch.linalg.vector_norm(torch.stack(wide))


def _judge_all(old: Arrays, new: Arrays, eager: Mapping[str, np.ndarray], exact: Arrays) -> Verdict:
    """The weight's verdict, or else that of the first of its moments that fails."""
    change = largest(exact[WEIGHT] - old[WEIGHT])
    scale = max(largest(old[WEIGHT]), change * FLOOR_ROUNDINGS / WEIGHT_ROUNDINGS)
    weights = (each[WEIGHT] for each in (new, eager, exact))
    verdict = judge(*weights, least_scale=scale, roundings=WEIGHT_ROUNDINGS)
    for moment in (key for key in eager if key != WEIGHT and verdict.ok):
        scale = largest(old[moment]) if moment in old else 0.0
        found = judge(new.get(moment), eager[moment], exact[moment], least_scale=scale)
        if not found.ok:
            return replace(found, remark=f"in its {moment} {found.remark}".strip())
    return verdict
