"""Reads the user's optimizer: its kind, its groups and the state that it has so far."""

from collections import defaultdict
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from firebrick.export.dtypes import to_numpy
from firebrick.export.replica import ModelTensors
from firebrick.export.torch_compat import global_step_hooks, step_hooks_of
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.optimizers import MOMENT_NAMES

KINDS = {
    torch.optim.AdamW: "adam",
    torch.optim.Adam: "adam",
    torch.optim.SGD: "sgd",
    torch.optim.RMSprop: "rmsprop",
}
# These choose among torch's implementations, or are a scheduler's notes, and change no result.
_IGNORED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_IGNORED |= {"initial_lr"}


class ImportedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, tensors: ModelTensors) -> None:
        # A subclass may step in any way, so the type must match exactly.
        if type(optimizer) not in KINDS:
            known = ", ".join(kind.__name__ for kind in KINDS)
            raise UnsupportedError(
                f"The optimizer {type(optimizer).__name__} is not supported; use torch's {known}."
            )
        _require_own_step(optimizer)
        self.kind = KINDS[type(optimizer)]
        self.groups: list[dict[str, Any]] = []
        self.group_of: dict[str, int] = {}
        self.steps: dict[str, int] = {}
        self.moments: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for number, group in enumerate(optimizer.param_groups):
            names = [self._add(p, number, optimizer, tensors) for p in group["params"]]
            self.groups.append({"params": names, **hyperparameters(group)})

    def treatment(self, name: str) -> Hashable:
        """A key that is equal for parameters that one update kernel can take together."""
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
    """A group's present settings, as plain Python."""
    return {key: plain(value) for key, value in group.items() if key not in _IGNORED}


def plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None) and not isinstance(value, np.generic):
        return value
    if isinstance(value, torch.Tensor | np.generic | np.ndarray):
        return value.item() if value.reshape(-1).shape[0] == 1 else plain(value.tolist())
    return tuple(map(plain, value)) if isinstance(value, tuple | list) else repr(value)


def _require_own_step(optimizer: torch.optim.Optimizer) -> None:
    """Raises if the optimizer's step is hooked or replaced, since a brick has only torch's."""
    name = type(optimizer).__name__
    if step_hooks_of(optimizer):
        raise UnsupportedError("The optimizer has step hooks, which a brick cannot run.")
    for hook in global_step_hooks():
        if not _is_from_torch(hook):
            raise UnsupportedError(
                f"{getattr(hook, '__name__', hook)} is a global optimizer hook, which a brick "
                "cannot run. Remove it before the build."
            )
    if not _is_from_torch(getattr(optimizer.zero_grad, "__func__", None)):
        raise UnsupportedError(
            "The optimizer's zero_grad has been replaced, and a brick starts each step from no "
            "gradient. Put it back, and sum batches with accumulate."
        )
    step: Any = optimizer.step
    # torch wraps the step for its profiler, its schedulers and its compiler.
    while True:
        if isinstance(step, MethodType) and step.__self__ is optimizer:
            step = step.__func__
        if not _is_from_torch(step) or not hasattr(step, "__wrapped__"):
            break
        step = step.__wrapped__
    own = {f"{kind.__name__}.step" for kind in type(optimizer).__mro__}
    if not _is_from_torch(step) or step.__code__.co_qualname not in own:
        raise UnsupportedError(
            f"The optimizer's step has been replaced, and a brick can take only {name}'s own. "
            "Put that back, and move what was added into the loss or into a Method."
        )


def _is_from_torch(function: Any) -> bool:
    """Whether torch defines the function. It goes by its globals, since wraps copies the names."""
    module = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    return module.startswith("torch.")
