"""Finds the step that an optimizer's class defines, and refuses one that does more than that."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from firebrick.export.torch_compat import global_step_hooks, step_hooks_of
from firebrick.runtime.errors import UnsupportedError

_UNUSED_BY_STEPS = {"__init__", "__repr__", "__setstate__", "state_dict", "load_state_dict"}


def step_of(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    return _unwrapped(type(optimizer).step)


def is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    """Whether torch defines all the methods that its step could call."""
    kinds = (each for each in type(optimizer).__mro__[::-1] if each is not torch.optim.Optimizer)
    members = {key: value for kind in kinds for key, value in vars(kind).items()}
    members |= {key: value for key, value in vars(optimizer).items() if key != "step"}
    methods = (
        getattr(value, "__func__", value)
        for key, value in members.items()
        if key not in _UNUSED_BY_STEPS
    )
    functions = (_unwrapped(each) for each in methods if isinstance(each, FunctionType))
    return all(map(is_from_torch, (step_of(optimizer), *functions)))


def require_own_step(optimizer: torch.optim.Optimizer) -> None:
    """Raises unless a call of `step()` runs the class's own step and nothing else."""
    name, own = type(optimizer).__name__, step_of(optimizer)
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise UnsupportedError(
            f"The optimizer {name} is not supported, since a brick's gradients are dense. Use Adam."
        )
    arguments = list(inspect.signature(own).parameters.values())[1:]
    if needed := [x.name for x in arguments if x.default is x.empty and "*" not in str(x)]:
        raise UnsupportedError(
            f"The optimizer {name} is not supported: its step needs a {needed[0]}, and a brick "
            "computes one gradient for each step."
        )
    if step_hooks_of(optimizer):
        raise UnsupportedError("The optimizer has step hooks, which a brick cannot run.")
    for hook in global_step_hooks():
        if not is_from_torch(hook):
            raise UnsupportedError(
                f"{getattr(hook, '__name__', hook)} is a global optimizer hook, which a brick "
                "cannot run. Remove it before the build."
            )
    if not is_from_torch(getattr(optimizer.zero_grad, "__func__", None)):
        raise UnsupportedError(
            "The optimizer's zero_grad has been replaced, and a brick starts each step from no "
            "gradient. Put it back, and sum batches with accumulate."
        )
    is_torchs_class = type(optimizer).__module__.startswith("torch.optim")
    names = {f"{kind.__name__}.step" for kind in type(optimizer).__mro__}
    is_foreign = is_torchs_class and not (is_from_torch(own) and own.__code__.co_qualname in names)
    if is_foreign or _unwrapped(optimizer.step, optimizer) is not own:
        raise UnsupportedError(
            f"The optimizer's step has been replaced, and a brick can take only {name}'s own. "
            "Put that back, and move what was added into a subclass, the loss or a Method."
        )


def _unwrapped(step: Any, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """torch wraps a step for its profiler, its schedulers, its compiler and no_grad."""
    while True:
        if isinstance(step, MethodType) and step.__self__ is optimizer:
            step = step.__func__
        if not is_from_torch(step) or not hasattr(step, "__wrapped__"):
            return step
        step = step.__wrapped__


def is_from_torch(function: Any) -> bool:
    """Whether torch defines the function. It goes by its globals, since wraps copies the names."""
    module = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    return module.startswith("torch.")
