"""Reads the user's optimizer for a brick: its groups, its rules and its state so far."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from firebrick.export.dtypes import to_numpy
from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.own_step import require_own_step
from firebrick.export.optimizers.rule import Rule
from firebrick.export.optimizers.state import (
    attributes_of,
    moments_of,
    plain,
    scalars_of,
)
from firebrick.export.optimizers.tracing import rules_of
from firebrick.export.replica import ModelTensors
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.format.brick import STAGED, TOTAL
from firebrick.runtime.optimizers import AVERAGE

# These choose among torch's implementations, or are a scheduler's notes, and change no result.
_IGNORED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_IGNORED |= {"initial_lr"}


class ImportedOptimizer:
    """It has only the groups until `trace` is told which parameters get gradients."""

    def __init__(self, optimizer: torch.optim.Optimizer, tensors: ModelTensors) -> None:
        for member in members_of(optimizer):
            require_own_step(member)
        self._optimizer = optimizer
        self._parameters: dict[str, torch.Tensor] = {}
        self.groups: list[dict[str, Any]] = []
        self.group_of: dict[str, int] = {}
        for number, group in enumerate(optimizer.param_groups):
            names = [self._add(p, number, tensors) for p in group["params"]]
            self.groups.append({"params": names, **hyperparameters(group)})
        self.rules: dict[str, Rule] = {}
        self.steps: dict[str, int] = {}
        self.scalars: dict[str, dict[str, float]] = defaultdict(dict)  # each by parameter
        self.moments: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        self.attributes: dict[str, float] = {}

    def trace(self, trained: Iterable[str]) -> None:
        """Finds these parameters' rules, and reads the state that those have."""
        optimizer, parameters = self._optimizer, {name: self._parameters[name] for name in trained}
        self.rules = dict(zip(parameters, rules_of(optimizer, parameters.values()), strict=True))
        for name, rule in self.rules.items():
            for moment in rule.moments.keys() & {AVERAGE, TOTAL, STAGED}:
                raise UnsupportedError(
                    f"{rule.optimizer} keeps state[{moment!r}], and a brick has something of its "
                    "own under that name. Rename it."
                )
            scalars = _existing(scalars_of(optimizer, parameters[name], rule))
            self.steps[name] = max(0, int(scalars.get("step", 0)))
            for scalar, value in scalars.items():
                self.scalars[scalar][name] = value
            for moment, tensor in moments_of(optimizer, parameters[name], rule).items():
                self.moments[moment][name] = to_numpy(tensor)
            self.attributes |= _existing(attributes_of(optimizer, rule))
            group = self.group_of[name]
            for key in _IGNORED & {each.key for each in rule.hyperparameters}:
                self.groups[group][key] = plain(optimizer.param_groups[group][key])

    def treatment(self, name: str) -> Hashable:
        """A key that is equal for parameters that can share their coefficients."""
        started = frozenset(moment for moment, tensors in self.moments.items() if name in tensors)
        scalars = tuple(values.get(name) for values in self.scalars.values())
        return self.group_of[name], self.rules[name], scalars, started

    def _add(self, parameter: torch.Tensor, group: int, tensors: ModelTensors) -> str:
        if (name := tensors.name_of(parameter)) is None:
            raise BuildError(
                f"The optimizer's group {group} has a parameter of shape {list(parameter.shape)} "
                "that is not in the recipe's model. Make the optimizer from that model, and make "
                "any other trained tensor an attribute of it."
            )
        if name in self.group_of:
            raise BuildError(f"The optimizer lists {name} twice; list each parameter once.")
        self.group_of[name], self._parameters[name] = group, parameter
        return name


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """A group's present settings, as plain Python."""
    return {key: plain(value) for key, value in group.items() if key not in _IGNORED}


def _existing(numbers: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in numbers.items() if not math.isnan(value)}
