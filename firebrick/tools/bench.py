"""Times a recipe's calls in a brick, in eager torch and under torch.compile, in rotation."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.recipe import Objective, Recipe
from firebrick.runtime.model import Model

FIREBRICK, EAGER, COMPILED = "firebrick", "eager", "torch.compile"
ROUND_SECONDS = 0.3
PAUSE_SECONDS = 0.2  # lets the last contender's spinning threads go to sleep
WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Timing:
    """The first call's time and the quartiles of the rest, in seconds, or else an `error`."""

    first: float = 0.0
    quartiles: tuple[float, ...] = ()
    error: str = ""


def bench(
    recipe: Recipe, model: Model, rounds: int, *, with_compile: bool
) -> Iterator[tuple[str, dict[str, Timing]]]:
    """Yields each call's label and its timings by contender. Both models get trained."""
    modes = {
        module: module.training or not recipe.model.training for module in recipe.model.modules()
    }
    groups: list[tuple[list[Call], Callable[..., Any], Objective | None]] = [
        (predict_calls(recipe), model.predict, None),
        *((method_calls(recipe, name), model.methods[name], None) for name in recipe.methods),
        *(
            (loss_calls(recipe, name, None), model.objectives[name].train_step, objective)
            for name, objective in recipe.objectives.items()
        ),
    ]
    for calls, compiled, objective in groups:
        for module, is_training in modes.items():
            module.training = is_training and objective is not None
        for number, call in enumerate(calls, 1):
            tensors, eager = call.arguments.tensors(), partial(call.function, recipe.model)
            arrays = [each.resolve_conj().numpy().copy() for each in tensors]
            functions = {EAGER: eager} | ({COMPILED: torch.compile(eager)} if with_compile else {})
            contenders = {FIREBRICK: _bound(call, compiled, arrays)} | {
                name: partial(_in_torch, _bound(call, function, tensors), objective)
                for name, function in functions.items()
            }
            label = call.name + f" #{number}" * (len(calls) > 1) + _unlike(objective)
            yield label, _race(contenders, rounds)


def _unlike(objective: Objective | None) -> str:
    """A suffix for the label, naming the work that only the brick does."""
    extras = [n for n in ("privacy", "average_decay") if getattr(objective, n, None) is not None]
    return f" (torch without {' or '.join(extras)})" if extras else ""


def _bound(call: Call, function: Callable[..., Any], leaves: list[Any]) -> Callable[[], Any]:
    return call.arguments.call(partial(partial, function), leaves)


def _in_torch(function: Callable[[], Any], objective: Objective | None) -> None:
    if objective is None:
        with torch.no_grad():
            function()
        return
    optimizer = objective.optimizer
    optimizer.zero_grad()
    result = function()
    loss = result[0] if isinstance(result, tuple) else result
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    loss.backward(inputs=trained)
    if objective.clip_norm is not None:
        torch.nn.utils.clip_grad_norm_(trained, objective.clip_norm)
    optimizer.step()
    loss.item()


def _race(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, Timing]:
    first, failures = {}, {}
    for name, function in contenders.items():
        try:
            first[name], *_ = [_seconds(function) for _ in range(WARM_UP_CALLS)]
        except Exception as error:
            if name != COMPILED:
                raise
            failures[name] = Timing(error=f"{type(error).__name__}: {error}".splitlines()[0])
    seconds: dict[str, list[float]] = {name: [] for name in first}
    for _ in range(rounds):
        for name, times in seconds.items():
            time.sleep(PAUSE_SECONDS)
            end = time.perf_counter() + ROUND_SECONDS
            times.append(_seconds(contenders[name]))
            while time.perf_counter() < end:
                times.append(_seconds(contenders[name]))
    quartiles = {
        name: np.percentile(times, [25, 50, 75]).tolist() for name, times in seconds.items()
    }
    return {name: Timing(first[name], tuple(quartiles[name])) for name in first} | failures


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
