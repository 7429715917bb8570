"""Compares a compiled step with the function in eager torch, and takes both back afterwards."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.python_state.places import SCALARS
from firebrick.runtime.errors import UnsupportedError, VerificationError
from firebrick.tools.jit.binding import Use
from firebrick.tools.jit.dependencies import Dependencies
from firebrick.tools.jit.steps.numbers import NUMBERS
from firebrick.tools.jit.steps.structure import flatten, is_batch
from firebrick.tools.jit.steps.trace import Example, Trace
from firebrick.tools.jit.steps.updates import restorer
from firebrick.tools.jit.steps.variables import Reach, changes_in
from firebrick.tools.verification.tolerance import EAGER_FACTOR, EPSILONS

# The error that always passes, as a share of the change that the step makes to a tensor.
_RELATIVE, _ROUNDINGS = 1e-4, 4
# Eager runs again with its weights and inputs disturbed by these shares, to show how far rounding
# alone can move each result. Adam, for one, turns the noise in a zero gradient into a whole step.
_DISTURBANCES = (1e-6, 1e-5, 1e-5)

Observed = dict[str, Any]


class Rehearsals:
    """Runs a call and undoes it. It keeps only what it needs of the trace."""

    def __init__(self, trace: Trace, uses: Sequence[Use], half: str | None) -> None:
        state = trace.context.state
        pairs = zip(state.slots, uses, strict=True)
        self._written = [
            (x.name, x.real)
            for x, use in pairs
            if use.is_written and x.real is not None and not x.moves
        ]
        self._own: list[tuple[str, Any]] = [
            (slot.name, slot.real) for slot in state.sources[0].slots
        ]
        self._located = state.getters
        self._variables, self._eager, self._half = trace.written, trace.context.events.eager, half

    def watch(self, example: Example, dependencies: Dependencies) -> None:
        """Runs the call in eager. Raises if it makes a change in Python that the trace did not."""
        with self._undone(reach := example.reach(), {}):
            with dependencies.watching():
                example.run(_copies(example.leaves))
            known = {variable.identity for variable in self._variables}
            for variable, _ in changes_in(reach.snapshot):
                if variable.identity not in known:
                    raise UnsupportedError(f"it changes {variable.name} in Python.")

    def compare(self, example: Example, compiled: Callable[[], Any]) -> None:
        """Raises VerificationError unless the two differ by no more than rounding explains."""
        reach = example.reach()
        with self._undone(reach, seen := dict[str, Any]()) as before:
            expected = dict(
                self._observe(reach, example.run(_copies(example.leaves)), seen, before)
            )
        with self._undone(reach, seen := {}) as before:
            errors = _distances(expected, self._observe(reach, compiled(), seen, before))
        allowed = {name: _allowed(*expected[name]) if name in expected else 0.0 for name in errors}
        floors = dict(allowed)
        for trial, share in enumerate(_DISTURBANCES):
            if all(errors[name] <= allowed[name] for name in errors):
                return
            disturb = partial(
                _disturb,
                torch.Generator().manual_seed(trial),
                EPSILONS[self._half] if self._half else share,
            )
            with self._undone(reach, seen := {}, disturb, shakes_gradients=trial == 2) as before:
                result = example.run(_copies(example.leaves, disturb))
                noise = _distances(expected, self._observe(reach, result, seen, before))
            for name, distance in noise.items():
                if name in allowed and math.isfinite(distance):
                    allowed[name] = max(allowed[name], floors[name] + EAGER_FACTOR * distance)
        if wrong := [name for name in errors if not errors[name] <= allowed[name]]:
            listed = ", ".join(
                f"{n} (by {errors[n]:.3g}, where {allowed[n]:.3g} passes)" for n in wrong[:3]
            )
            raise VerificationError(f"the compiled step does not equal eager in {listed}.")

    @contextmanager
    def _undone(
        self, reach: Reach, seen: Observed, disturb: Any = None, *, shakes_gradients: bool = False
    ) -> Iterator[dict[int, Tensor]]:
        """Yields the written tensors' first values, by id. `seen` gets the eager steps' inputs."""
        optimizers = reach.of_type(Optimizer)
        tensors = [tensor for _, tensor in self._written] + [get() for _, get in self._located]
        tensors += [x.grad for _, x in self._own if x.grad is not None]
        with ExitStack() as stack:
            stack.callback(reach.snapshot.restore)
            stack.callback(reach.behind_the_tape().restore)
            for generator in reach.generators:
                stack.callback(generator.set_state, generator.get_state())
            for _, tensor in self._own:
                stack.callback(setattr, tensor, "grad", tensor.grad)
            for optimizer in (x for x in optimizers if x not in self._eager):
                tables = [
                    vars(optimizer),
                    optimizer.state,
                    *optimizer.state.values(),
                    *optimizer.param_groups,
                ]
                tensors += [x for table in tables for x in table.values() if isinstance(x, Tensor)]
                for table in tables:
                    stack.callback(restorer(table))
            for owner in self._eager:
                for table in getattr(owner, "param_groups", ()):
                    stack.callback(restorer(table))
            for owner in dict.fromkeys(self._eager):
                stack.enter_context(
                    patch.dict(vars(owner), step=partial(self._instead, owner, seen))
                )
            before = {id(tensor): tensor.detach().clone() for tensor in tensors}
            for tensor in tensors:
                stack.callback(_put_back, tensor, tensor.data, before[id(tensor)])
            if disturb:
                before = dict(before)
                for _, tensor in self._own:
                    if tensor.requires_grad and id(tensor) in before:
                        before[id(tensor)] = disturb(tensor.data).clone()
                    if tensor.requires_grad and shakes_gradients:
                        stack.callback(tensor.register_hook(_shaken).remove)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            yield before

    def _instead(self, owner: Any, seen: Observed, *args: Any, **kwargs: Any) -> None:
        """Nothing is known of what such a step changes, so it is not made. Its input is noted."""
        given = [p.grad for g in getattr(owner, "param_groups", ()) for p in g["params"]]
        given += [
            *args,
            *kwargs.values(),
            *(g["lr"] for g in getattr(owner, "param_groups", ()) if "lr" in g),
        ]
        for value in given:
            value = value.detach().clone() if isinstance(value, Tensor) else value
            seen[f"input {len(seen)} of {type(owner).__name__}.step"] = value

    def _observe(
        self, reach: Reach, result: Any, seen: Observed, before: dict[int, Tensor]
    ) -> Iterator[tuple[str, Any]]:
        """Each value that the call leaves, as its change and its own size."""
        counts: dict[str, int] = {}
        written = {id(tensor) for _, tensor in self._written}
        for name, value in self._values(reach, result, seen):
            counts[name] = counts.get(name, 0) + 1
            name += f" ({counts[name]})" * (counts[name] > 1)
            yield name, _measured(value, before.get(id(value)) if id(value) in written else None)

    def _values(self, reach: Reach, result: Any, seen: Observed) -> Iterator[tuple[str, Any]]:
        yield "the form of its result", flatten(result, leaves := list[Any]())
        yield from (("its result", leaf) for leaf in leaves)
        yield from (*self._written, *seen.items())
        yield from ((name, get()) for name, get in self._located)
        yield from ((variable.name, variable.get()) for variable in self._variables)
        for name, tensor in self._own:
            yield f"{name}.grad", tensor.grad
            yield f"{name}.requires_grad", tensor.requires_grad
        for generator in reach.generators:
            yield "the random numbers that it draws", generator.get_state().numpy().tobytes()
        for owner, _ in reach.followed:
            kind = type(owner).__name__
            if isinstance(owner, Optimizer):
                for group in owner.param_groups:
                    yield from ((f"{kind}'s {k}", v) for k, v in group.items() if k != "params")
                    for p in group["params"]:
                        for key, value in owner.state.get(p, {}).items():
                            if value is not None:
                                yield f"{key} of {reach.names.get(id(p), 'a parameter')}", value
            elif isinstance(owner, LRScheduler | GradScaler):
                yield from (
                    (f"{kind}.{k}", v) for k, v in vars(owner).items() if isinstance(v, SCALARS)
                )


def _measured(value: Any, start: Tensor | None) -> tuple[Any, Any, float]:
    """Its type, its change, and the size of one rounding of it."""
    if isinstance(value, NUMBERS) and not isinstance(value, bool):
        number = torch.tensor(value, dtype=torch.float64)
        return type(value), number, 0.0
    if not isinstance(value, Tensor):
        return type(value), copy.copy(value) if isinstance(value, list) else value, 0.0
    tensor, is_inexact = value.detach(), value.is_floating_point() or value.is_complex()
    if not is_inexact:
        return (value.dtype, value.shape), tensor.double(), 0.0
    rounding = torch.finfo(value.dtype).eps * _norm(tensor)
    return (value.dtype, value.shape), tensor.clone() if start is None else tensor - start, rounding


def _distances(expected: Observed, observed: Iterator[tuple[str, Any]]) -> dict[str, float]:
    distances = dict.fromkeys(expected, math.inf)
    for name, (kind, value, _) in observed:
        if name not in expected or expected[name][0] != kind:
            distances[name] = math.inf
        elif not isinstance(value, Tensor):
            distances[name] = (
                0.0 if value is expected[name][1] or value == expected[name][1] else math.inf
            )
        else:
            theirs = expected[name][1]
            same = (value == theirs) | (value.isnan() & theirs.isnan())
            gap = (value - theirs).masked_fill_(same, 0)
            distances[name] = _norm(gap) if gap.isfinite().all() else math.inf
    return distances


def _allowed(_: Any, change: Any, rounding: float) -> float:
    return _RELATIVE * _norm(change) + _ROUNDINGS * rounding if isinstance(change, Tensor) else 0.0


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs().double().nan_to_num(0, 0, 0)))


def _copies(leaves: list[Any], disturb: Any = None) -> list[Any]:
    copies = [leaf.clone() if is_batch(leaf) else leaf for leaf in leaves]
    for leaf in filter(is_batch, copies if disturb else ()):
        # Targets must stay within their range, and whole numbers whole.
        if leaf.is_floating_point():
            leaf.copy_(
                torch.where(
                    leaf == leaf.round(), leaf, disturb(leaf.clone()).clamp(leaf.min(), leaf.max())
                )
            ) if leaf.numel() else None
    return copies


def _disturb(generator: torch.Generator, share: float, tensor: Tensor) -> Tensor:
    share = max(share, torch.finfo(tensor.dtype).eps)
    return tensor.mul_(1 + share * (2 * torch.rand(tensor.shape, generator=generator) - 1))


def _shaken(gradient: Tensor) -> Tensor:
    """A sum that cancels exactly in eager need not in another order."""
    noise = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(0))
    return gradient + (
        noise * (1e-6 * _norm(gradient) / max(gradient.numel(), 1) ** 0.5 + 1e-9)
    ).to(gradient.dtype)


def _put_back(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    data.copy_(values)
    tensor.data = data
