"""Reads the user's optimizer: its kind, its groups and the state that it has so far."""

import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from firebrick.export.dtypes import to_numpy
from firebrick.export.replica import ModelTensors
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.optimizers import MOMENT_NAMES

KINDS = {
    torch.optim.AdamW: "adam",
    torch.optim.Adam: "adam",
    torch.optim.SGD: "sgd",
    torch.optim.RMSprop: "rmsprop",
}
# These choose among torch's implementations, and change no result.
_IGNORED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class ImportedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, tensors: ModelTensors) -> None:
        # A subclass may step in any way, so the type must match exactly.
        if type(optimizer) not in KINDS:
            known = ", ".join(kind.__name__ for kind in KINDS)
            raise UnsupportedError(
                f"The optimizer {type(optimizer).__name__} is not supported; use torch's {known}."
            )
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise UnsupportedError("The optimizer has step hooks, which a brick cannot run.")
        self.kind = KINDS[type(optimizer)]
        self.groups: list[dict[str, Any]] = []
        self.group_of: dict[str, int] = {}
        self.steps: dict[str, int] = {}
        self.moments: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for number, group in enumerate(optimizer.param_groups):
            names = [self._add(p, number, optimizer, tensors) for p in group["params"]]
            self.groups.append({"params": names, **hyperparameters(group)})
        if any("initial_lr" in group for group in optimizer.param_groups):
            warnings.warn(
                "The optimizer has a scheduler, which is not captured: the brick starts at "
                'initial_lr. Set model.param_groups[i]["lr"] as you train.',
                stacklevel=2,
            )

    def treatment(self, name: str) -> Hashable:
        """Equal for parameters that one update can take together."""
        started = frozenset(moment for moment, tensors in self.moments.items() if name in tensors)
        return self.group_of[name], self.steps[name], started

    def _add(
        self,
        parameter: torch.Tensor,
        group: int,
        optimizer: torch.optim.Optimizer,
        tensors: ModelTensors,
    ) -> str:
        if (name := tensors.name_of(parameter)) is None:
            raise BuildError(
                f"The optimizer's group {group} has a parameter of shape {list(parameter.shape)} "
                "that is not in the recipe's model. Make the optimizer from that model, and make "
                "any other trained tensor an attribute of it."
            )
        if name in self.group_of:
            raise BuildError(f"The optimizer lists {name} twice; list each parameter once.")
        state = optimizer.state.get(parameter, {})
        self.group_of[name], self.steps[name] = group, int(state.get("step", 0))
        for moment in MOMENT_NAMES[self.kind]:
            if state.get(moment) is not None:
                self.moments[moment][name] = to_numpy(state[moment])
        return name


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings as plain Python, with the rate that a scheduler started from."""
    settings = {key: _plain(value) for key, value in group.items() if key not in _IGNORED}
    settings["lr"] = settings.pop("initial_lr", settings["lr"])
    return settings


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if isinstance(value, str | int | float | None) else repr(value)
