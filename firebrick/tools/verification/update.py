"""One optimizer step of a brick against the user's real optimizer, a parameter at a time.

Both take the brick's gradients, since Adam blows up the noise in a gradient that is near zero.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from firebrick.export.optimizers.imported import hyperparameters
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values, read
from firebrick.runtime.manifest import chunk_ranges
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.optimizers import AVERAGE, rules_of
from firebrick.runtime.results import Step
from firebrick.runtime.training.trainer import stepper_of
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Key
from firebrick.tools.verification.reference.precision import JITTER_ROUNDINGS, widened
from firebrick.tools.verification.states import moment_of, stored
from firebrick.tools.verification.tolerance import FLOOR_ROUNDINGS, Verdict, judge, largest

# The weight is rounded once or twice; the usual floor applies only to the change in it.
WEIGHT_ROUNDINGS = 4
Arrays = dict[str, np.ndarray]
_WEIGHT = "weight"
# The optimizers are elementwise, so a large parameter is stepped this many elements at a time.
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
        self._name, self._optimizer = entry_point.entry, entry_point.objective.optimizer
        trainer = start.objectives[self._name]
        self._clip_norm = trainer.clip_norm if trained else entry_point.objective.clip_norm
        self._decay = trainer.average_decay if trained else entry_point.objective.average_decay
        self._steps = stepper_of(trainer).saved()["steps"]
        spec = session_of(start).state.manifest["objectives"][self._name]
        self._moments = {moment: None for rule in rules_of(spec) for moment in rule["moments"]}
        self._scheduled = spec["scheduler"]["columns"] if "scheduler" in spec else []
        self._settings: list[dict[str, Any]] = []
        self._groups: dict[str | None, dict[str, Any]] = {}
        for group, saved in zip(self._optimizer.param_groups, trainer.param_groups, strict=True):
            settings = {**group, **hyperparameters(saved if trained else group)}
            self._settings.append(settings)
            self._groups |= dict.fromkeys(map(originals.name_of, group["params"]), settings)

    def compare(
        self,
        before: Model,
        after: Model,
        gradients: dict[str, Values],
        written: dict[str, Values],
        step: Step,
    ) -> dict[Key, Verdict]:
        """`written` holds the parameters that forward itself has changed."""
        # The identity check has already compared the brick's schedule with the scheduler.
        for number, key, _ in self._scheduled:
            self._settings[number][key] = before.objectives[self._name].param_groups[number][key]
        norm, exact_norm = norms = _norms(gradients.values())
        actual_norm = np.array(step.grad_norm, norm.numpy().dtype)
        verdicts = {("norm", "grad_norm"): judge(actual_norm, norm.numpy(), exact_norm.numpy())}
        for name, gradient in gradients.items():
            old, new = self._values(before, name), self._values(after, name)
            old[_WEIGHT] = written.get(name, old[_WEIGHT])
            parts = (
                self._judged(name, _part(old, *at), _part(new, *at), _tensor(gradient, *at), norms)
                for at in chunk_ranges(gradient.size, _PART) or [(0, 0)]
            )
            verdicts["weight", name] = _worst(parts)
            if self._decay is not None:
                verdicts[AVERAGE, name] = _worst(self._averaged(name, before, after, self._decay))
            self._steps[name] += 1
        return verdicts

    def _judged(
        self, name: str, old: Arrays, new: Arrays, gradient: Tensor, norms: tuple[Tensor, Tensor]
    ) -> Verdict:
        eager = self._stepped(name, old, gradient, norms[0])
        if self._quick and (verdict := _judge_all(old, new, eager, eager)).ok:
            return verdict
        exact = self._stepped(name, old, widened(gradient), norms[1])
        if (verdict := _judge_all(old, new, eager, exact)).ok:
            return verdict
        # Where decay cancels the gradient, its last bits decide the whole update.
        off = 1 + JITTER_ROUNDINGS * torch.finfo(gradient.dtype).eps
        moved = self._stepped(name, old, widened(gradient) * off, norms[1])
        moved = {key: array.astype(old[_WEIGHT].dtype) for key, array in moved.items()}
        return _judge_all(old, new, moved, exact)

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

    def settings(self, name: str) -> dict[str, Any]:
        return hyperparameters(self._groups[name])

    def _values(self, model: Model, name: str) -> dict[str, Values]:
        found = {moment: moment_of(model, name, self._name, moment) for moment in self._moments}
        return {_WEIGHT: stored(model, name), **{k: v for k, v in found.items() if v is not None}}

    def _stepped(self, name: str, old: Arrays, gradient: Tensor, norm: Tensor) -> Arrays:
        """The weight and moments after one step of torch's optimizer, in the gradient's dtype."""
        state = {key: torch.tensor(array, dtype=gradient.dtype) for key, array in old.items()}
        weight = state.pop(_WEIGHT)
        weight.grad = gradient.clone()
        if self._clip_norm not in (None, math.inf):
            torch.nn.utils.clip_grads_with_norm_([weight], self._clip_norm, norm)
        if state:
            state["step"] = torch.tensor(float(self._steps[name]))
        group = {**self._groups[name], "params": [weight]}
        group.pop("param_names", None)
        optimizer = object.__new__(type(self._optimizer))
        optimizer.__setstate__(
            {
                "defaults": dict(self._optimizer.defaults),
                "state": defaultdict(dict, {weight: state}),
                "param_groups": [group],
            }
        )
        optimizer.step()
        found = {key: state[key] for key in self._moments if state.get(key) is not None}
        return {key: tensor.numpy() for key, tensor in {_WEIGHT: weight, **found}.items()}


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: (not verdict.ok, verdict.error))


def _part(arrays: Mapping[str, Values], start: int, stop: int) -> Arrays:
    return {key: read(array, start, stop) for key, array in arrays.items()}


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
    change = largest(exact[_WEIGHT] - old[_WEIGHT])
    scale = max(largest(old[_WEIGHT]), change * FLOOR_ROUNDINGS / WEIGHT_ROUNDINGS)
    weights = (each[_WEIGHT] for each in (new, eager, exact))
    verdict = judge(*weights, least_scale=scale, roundings=WEIGHT_ROUNDINGS)
    for moment in (key for key in eager if key != _WEIGHT and verdict.ok):
        scale = largest(old[moment]) if moment in old else 0.0
        found = judge(new.get(moment), eager[moment], exact[moment], least_scale=scale)
        if not found.ok:
            return replace(found, remark=f"in its {moment} {found.remark}".strip())
    return verdict
