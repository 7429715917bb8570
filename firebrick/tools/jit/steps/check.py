"""Compares a compiled step with the function in eager torch. Neither run has a lasting effect."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firebrick.runtime.errors import UnsupportedError, VerificationError
from firebrick.tools.jit.dependencies import Dependencies
from firebrick.tools.jit.steps.effects import refusing_effects
from firebrick.tools.jit.steps.example import Example
from firebrick.tools.jit.steps.numbers import NUMBERS
from firebrick.tools.jit.steps.rehearsal import Rehearsal
from firebrick.tools.jit.steps.structure import is_batch
from firebrick.tools.jit.steps.trace import Trace
from firebrick.tools.jit.steps.variables import changes_in
from firebrick.tools.verification.tolerance import EAGER_FACTOR, EPSILONS, HALF_FACTOR

# The error that always passes: a share of the step's change to a tensor, and a few roundings of it.
_log = logging.getLogger(__name__)

_SHARE, _ROUNDINGS = 1e-4, 4
# For more, eager runs again with its weights and inputs disturbed by these shares. That shows how
# far rounding alone can move each result: Adam makes a whole step of a gradient that is only noise.
_DISTURBANCES = (1e-6, 1e-5, 1e-5)

Keeping = Callable[[], AbstractContextManager[Any]]
"""Says where eager keeps what its backward pass needs."""


class _Measured(NamedTuple):
    kind: Any
    value: Any  # for a tensor that the step writes, its change
    rounding: float = 0.0


def dependencies_of(trace: Trace, example: Example, keeping: Keeping) -> Dependencies:
    """Watches a run in eager. Raises if that makes a change in Python which the trace did not."""
    rehearsal, dependencies = Rehearsal(trace, example), Dependencies()
    known = {variable.identity for variable in trace.written}
    with rehearsal.undone(), keeping():
        # The trace has not run the schedulers, nor the optimizers' own code.
        with dependencies.watching(), refusing_effects(trace.tape.refuse, {}):
            _in_eager(example)
        for variable, _ in changes_in(rehearsal.reach.snapshot):
            if variable.identity not in known:
                raise UnsupportedError(f"it changes {variable.name} in Python.")
    return dependencies


def compare(
    trace: Trace, example: Example, compiled: Callable[[], Any], half: str | None, keeping: Keeping
) -> None:
    """Raises VerificationError unless the two differ by no more than rounding explains."""
    rehearsal = Rehearsal(trace, example)
    with rehearsal.undone(), keeping():
        observed = rehearsal.observed(_in_eager(example))
        expected = {name: _measured(value, start) for name, value, start in observed}
    with rehearsal.undone():
        errors = _distances(expected, rehearsal.observed(compiled()))
    floors = {name: _floor(each) for name, each in expected.items()}
    allowed = dict.fromkeys(errors, 0.0) | floors
    for trial, share in enumerate(_DISTURBANCES):
        if all(errors[name] <= allowed[name] for name in errors):
            return
        generator = torch.Generator().manual_seed(trial)
        disturb = partial(_disturb, generator, EPSILONS[half] / 2 if half else share)
        with rehearsal.undone(disturb), keeping(), ExitStack() as hooks:
            for tensor in rehearsal.trained if trial == len(_DISTURBANCES) - 1 else ():
                hooks.enter_context(tensor.register_hook(partial(_shaken, generator)))
            noise = _distances(expected, rehearsal.observed(_in_eager(example, disturb)))
        for name in floors:
            if math.isfinite(noise[name]):
                explained = (HALF_FACTOR if half else EAGER_FACTOR) * noise[name]
                allowed[name] = max(allowed[name], floors[name] + explained)
    for name in (name for name in errors if not errors[name] <= allowed[name]):
        # The sizes stay out of the reason, which is logged once however often it comes up.
        _log.info("%s is off by %.2g, where %.2g would pass.", name, errors[name], allowed[name])
        raise VerificationError(f"the compiled step does not equal eager in {name}.")


def _in_eager(example: Example, disturb: Callable[[Tensor], Tensor] | None = None) -> Any:
    leaves = example.copied_leaves()
    for x in filter(is_batch, leaves if disturb else ()):
        if disturb and x.is_floating_point() and x.numel():
            # Targets must stay within their range, and whole numbers whole.
            x.copy_(torch.where(x == x.round(), x, disturb(x.clone()).clamp(x.min(), x.max())))
    return example.run(leaves)


def _measured(value: Any, start: Tensor | None) -> _Measured:
    if isinstance(value, NUMBERS) and not isinstance(value, bool):
        return _Measured(type(value), torch.tensor(value, dtype=torch.float64))
    if not isinstance(value, Tensor):
        return _Measured(type(value), value.copy() if isinstance(value, list) else value)
    tensor, kind = value.detach(), (value.dtype, value.shape)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return _Measured(kind, tensor.double())
    rounding = torch.finfo(tensor.dtype).eps * _norm(tensor)
    if start is None:
        return _Measured(kind, tensor.clone(), rounding)
    return _Measured(kind, tensor - start.nan_to_num(0, 0, 0), rounding)


def _distances(expected: dict[str, _Measured], observed: Iterable[Any]) -> dict[str, float]:
    distances = dict.fromkeys(expected, math.inf)
    for name, value, start in observed:
        ours, theirs = _measured(value, start), expected.get(name)
        if theirs is None or ours.kind != theirs.kind:
            distances[name] = math.inf
        elif not isinstance(a := ours.value, Tensor):
            distances[name] = 0.0 if a is theirs.value or a == theirs.value else math.inf
        else:
            b = theirs.value
            gap = (a - b).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
            distances[name] = _norm(gap) if gap.isfinite().all() else math.inf
    return distances


def _floor(measured: _Measured) -> float:
    if not isinstance(measured.value, Tensor):
        return 0.0
    return _SHARE * _norm(measured.value) + _ROUNDINGS * measured.rounding


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs().nan_to_num_(0, 0, 0), dtype=torch.float64))


def _disturb(generator: torch.Generator, share: float, tensor: Tensor) -> Tensor:
    share = max(share, torch.finfo(tensor.dtype).eps)
    return tensor.mul_(1 + share * (2 * torch.rand(tensor.shape, generator=generator) - 1))


def _shaken(generator: torch.Generator, gradient: Tensor) -> Tensor:
    """A sum that cancels exactly in eager need not do so in another order."""
    size = 1e-6 * _norm(gradient) / math.sqrt(max(gradient.numel(), 1)) + 1e-9
    return gradient + (size * torch.randn(gradient.shape, generator=generator)).to(gradient.dtype)
