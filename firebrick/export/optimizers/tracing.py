"""Traces an optimizer's own `step` into a Rule for each parameter."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from firebrick.export.exclusion import exclusive
from firebrick.export.optimizers.branches import ANY_SHAPE, ONE_RANK, ONE_SHAPE, Untraceable
from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.coupling import company_of, require_independence
from firebrick.export.optimizers.graphs import rule_of
from firebrick.export.optimizers.numbers import CONVERSIONS, kind_of, taking_symbols
from firebrick.export.optimizers.own_step import (
    is_from_torch,
    is_torchs_own,
    require_own_step,
    step_of,
)
from firebrick.export.optimizers.paths import ALONE, Again, Company, NeedsShape, explain, explore
from firebrick.export.optimizers.rule import Rule
from firebrick.export.optimizers.stand_in import (
    Subject,
    is_constant,
    is_number,
    marks_of,
    settings_of,
)
from firebrick.export.optimizers.state import plain
from firebrick.export.optimizers.surroundings import contents
from firebrick.export.optimizers.variants import Step
from firebrick.export.source_location import is_model_code, location_of_error
from firebrick.export.torch_compat import (
    function_mode_count,
    no_dispatch_modes,
    pop_function_mode,
    push_function_mode,
)
from firebrick.export.trace.floats import calling_instead
from firebrick.runtime.errors import UnsupportedError

_PROBE = (2, 3)  # the shape on which a step is traced until it turns out to depend on one


@dataclass
class _Traced:
    """A rule, and what else must be the same for it to hold."""

    rule: Rule
    shape: tuple[int, ...]
    holds_for: int
    settings: dict[str, Any]
    defaults: dict[str, Any]

    def suits(self, subject: Subject) -> bool:
        if self.holds_for == ONE_SHAPE and subject.shape != self.shape:
            return False
        if self.holds_for == ONE_RANK and len(subject.shape) != len(self.shape):
            return False
        defaults = settings_of(subject.optimizer, subject.optimizer.defaults)
        pairs = ((self.settings, subject.settings), (self.defaults, defaults))
        return all(_summary(now.get(key)) == old[key] for old, now in pairs for key in old)


# Only torch's own classes are kept, since a user's step may depend on anything.
_TORCHS_OWN: dict[Any, list[_Traced]] = {}
_TORCHS_RULES: dict[str, Rule] = {}


def rules_of(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> list[Rule]:
    """The rule by which the optimizer updates each of the parameters, which all get gradients.

    Only their shapes and dtypes are used, and the optimizer is left as it is.

    Raises:
        UnsupportedError: If the step cannot be traced exactly. It says why.
    """
    parameters = list(parameters)
    wanted = set(map(id, parameters))
    rules: dict[int, Rule] = {}
    for number, member in enumerate(members_of(optimizer)):
        require_own_step(member)
        try:
            own = _rules_by_id(member, wanted)
        except Untraceable as reason:
            location = location_of_error(reason)
            raise UnsupportedError(
                f"The optimizer {type(member).__name__} is not supported: its step {reason}."
                + (f"\n  at {location}" if location.file else "")
            ) from reason.__cause__
        for rule in set(own.values()) if member is not optimizer else ():
            if rule.attributes:  # only a user's class has any, so the rule is not a cached one
                rule.attributes = [replace(x, key=f"{number}.{x.key}") for x in rule.attributes]
        rules |= own
    return [rules[id(parameter)] for parameter in parameters]


def _rules_by_id(optimizer: torch.optim.Optimizer, wanted: set[int]) -> dict[int, Rule]:
    is_torchs = is_torchs_own(optimizer)
    known, distinct = (_TORCHS_OWN, _TORCHS_RULES) if is_torchs else ({}, {})
    every = [p for group in optimizer.param_groups for p in group["params"]]
    has_idle = any(id(p) not in wanted for p in every)
    rules = {}
    for group in optimizer.param_groups:
        settings = settings_of(optimizer, group)
        outline = tuple((key, _outline(value)) for key, value in settings.items())
        for p in (each for each in group["params"] if id(each) in wanted):
            state = {} if is_torchs else optimizer.state.get(p, {})
            marks = {} if is_torchs else marks_of(p)
            subject = Subject(
                optimizer, settings, tuple(p.shape), p.dtype.to_real(), is_torchs, marks
            )
            constants = [
                (k, v) if type(v) is bool or is_constant(v) else k for k, v in state.items()
            ]
            key = (type(optimizer), subject.dtype, outline, contents(marks), *constants)
            entries = known.setdefault((key, torch.get_default_dtype()), [])
            entry = next((each for each in entries if each.suits(subject)), None)
            if entry is None:
                # One shape of each rank is enough to show how the step treats other parameters.
                is_known = is_torchs or any(len(each.shape) == p.ndim for each in entries)
                company = ALONE if is_known else company_of(subject, has_idle)
                with _apart(optimizer, is_torchs):
                    entry = _trace(subject, state, company, may_probe=not entries)
                entry.rule = distinct.setdefault(_text(entry.rule), entry.rule)
                entries.append(entry)
            if p.is_complex() and (entry.rule.shape or not is_from_torch(step_of(optimizer))):
                raise Untraceable("is traced only on real parameters, and one is complex")
            rules[id(p)] = entry.rule
    return rules


def _trace(subject: Subject, state: dict[str, Any], company: Company, may_probe: bool) -> _Traced:
    shape = subject.shape
    shapes = {tuple(x.shape) for x in state.values() if isinstance(x, Tensor)}
    is_probe = may_probe and (shapes <= {(), shape} if shape else not shapes)
    while True:
        subject.shape = _PROBE if is_probe else shape
        seen = {k: _resized(v, shape, subject.shape) for k, v in state.items()}
        try:
            paths = explore(subject, [seen], is_probe)
            new = [p for p in paths if not any(place == "state" for place, _ in p.layout)]
            if all(isinstance(path.error, KeyError) for path in new) and not subject.constructs:
                subject.constructs = True
                continue
            if not any(path.outcome for path in paths):
                assert paths[0].error is not None
                raise Untraceable(f"raises {explain(paths[0].error)}")
            if company != ALONE:
                require_independence(subject, paths, company)
            rule = rule_of(subject, Step(subject, paths))
            if is_probe and rule.shape is not None:
                raise NeedsShape
            break
        except Again:
            continue
        except NeedsShape:
            subject, is_probe = replace(subject, kinds={}, constants={}), False
    holds_for = max(path.run.holds_for for path in paths)
    if not is_probe and (rule.shape is not None or holds_for == ANY_SHAPE or 1 in shape):
        holds_for = ONE_SHAPE
    fixed = [key for key in subject.read & subject.settings.keys() if not subject.numbers(key)]
    defaults = settings_of(subject.optimizer, subject.optimizer.defaults)
    return _Traced(
        rule,
        shape,
        holds_for,
        {key: _summary(subject.settings[key]) for key in fixed},
        {key: _summary(defaults.get(key)) for key in subject.read_defaults},
    )


def _resized(value: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    is_moment = isinstance(value, Tensor) and value.shape == old
    return torch.empty(new, dtype=value.dtype, device="meta") if is_moment else value


def _summary(value: Any) -> Any:
    return repr(plain(value)) if is_number(value) else contents(value)


def _outline(value: Any) -> Any:
    """What a trace takes from a setting even if it is a run-time value."""
    if isinstance(value, tuple | list):
        return tuple(map(_outline, value))
    return kind_of(value) if is_number(value) else None


def _text(value: Any) -> str:
    """Equal for rules that do the same."""
    if isinstance(value, fx.GraphModule):
        return repr([(node.target, node.args, node.kwargs) for node in value.graph.nodes])
    if hasattr(value, "__dataclass_fields__"):
        return repr([_text(getattr(value, each.name)) for each in fields(value)])
    return repr(list(map(_text, value)) if isinstance(value, list) else value)


@contextmanager
def _apart(optimizer: torch.optim.Optimizer, is_torchs: bool) -> Iterator[None]:
    """Keeps the trace from the caller's modes, and the caller's random numbers from the step."""
    modules = (sys.modules.get(kind.__module__) for kind in type(optimizer).__mro__)
    namespaces = [vars(each) for each in modules if is_model_code(getattr(each, "__file__", ""))]
    namespaces += [] if is_torchs else [getattr(step_of(optimizer), "__globals__", {})]
    with exclusive(), ExitStack() as stack:
        for _ in range(function_mode_count()):
            stack.callback(push_function_mode, pop_function_mode())
        stack.enter_context(no_dispatch_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(taking_symbols(namespaces))
        if not is_torchs:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(calling_instead(CONVERSIONS))
            stack.enter_context(_refusing_draws())
        yield


@contextmanager
def _refusing_draws() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        if random.getstate() != python or contents(np.random.get_state()) != contents(numpy):
            random.setstate(python)
            np.random.set_state(numpy)
            raise Untraceable("draws random numbers") from None
