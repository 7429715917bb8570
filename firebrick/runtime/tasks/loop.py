"""The training loop of the tasks."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from firebrick.runtime.errors import InputError, StateError


class Trained(Protocol):
    """A model of one objective, or several objectives that step as one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    @property
    def step_count(self) -> int: ...


def check_integer(name: str, number: Any, least: int) -> None:
    if not isinstance(number, int | np.integer) or number < least:
        raise InputError(f"{name} is {number!r}; it must be an integer from {least} up.")


def take_steps(
    model: Trained,
    step: Callable[[np.random.Generator], float],
    steps: int,
    seed: int,
    anneal: bool,
    lr: float | None = None,
) -> np.ndarray:
    """The losses of `step`, which draws a batch and trains on it.

    With `anneal`, the learning rate falls to zero along a cosine, and is then put back. A brick's
    own schedule goes first. `lr` stands in for the highest group's rate.
    """
    check_integer("steps", steps, 1)
    check_integer("seed", seed, 0)
    generator = np.random.default_rng([seed, before := model.step_count])
    groups = [] if getattr(model, "is_scheduled", False) else model.param_groups
    rates, losses = [group["lr"] for group in groups], np.empty(steps)
    first = rates if lr is None else with_highest(rates, lr)
    try:
        for number in range(steps):
            _set_rates(groups, first, (1 + math.cos(math.pi * number / steps * anneal)) / 2)
            losses[number] = step(generator)
    finally:
        _set_rates(groups, rates, 1)
    if model.step_count == before:
        raise StateError(
            f"Every step was skipped, {steps} in all, as no gradient was finite. Look for extreme "
            "values in the data, or train a new model at a lower lr."
        )
    if skipped := before + steps - model.step_count:
        warnings.warn(
            f"{skipped} of {steps} steps were skipped, as their gradients were not finite.",
            stacklevel=3,
        )
    return losses


def with_highest(rates: Sequence[float], highest: float) -> list[float]:
    """The rates in the same ratios."""
    return [highest * (rate / max(rates) if max(rates) else 1.0) for rate in rates]


def _set_rates(groups: Sequence[dict[str, Any]], rates: Sequence[float], share: float) -> None:
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate * share
