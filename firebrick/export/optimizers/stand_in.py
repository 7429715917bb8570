"""Runs an optimizer's own step once, on a stand-in whose settings and state are symbolic."""

import inspect
import sys
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import RUN, Run, Untraceable
from firebrick.export.optimizers.expressions import Expression, Shape, Source
from firebrick.export.optimizers.numbers import Symbol, expression_of, kind_of
from firebrick.export.optimizers.operations import Value
from firebrick.export.optimizers.own_step import step_of
from firebrick.export.optimizers.state import twin_of
from firebrick.export.optimizers.surroundings import Barred, Watched, contents, isolated
from firebrick.export.optimizers.tensors import Traced, traced, tracing_tensors, value_of
from firebrick.export.source_location import is_model_code
from firebrick.export.torch_compat import PARAMETER_MARK

Slot = tuple[str, str]
"""Where a step keeps something: ("state", "group" or "attribute", key)."""

IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
_NOT_SETTINGS = ("params", "param_names")
_STRUCTURE = ("state", "param_groups", "defaults", "step")


class Kind(NamedTuple):
    """What a slot holds. Without a shape it is a number, which `dtype` makes a tensor of rank 0."""

    type: type
    dtype: torch.dtype | None = None
    shape: Shape | None = None


@dataclass
class Subject:
    """The kind of parameter that is traced, and what is known so far about its step."""

    optimizer: torch.optim.Optimizer
    settings: dict[str, Any]
    shape: Shape
    dtype: torch.dtype
    is_torchs: bool
    marks: dict[str, Any]  # attributes that the user has put on the parameter
    kinds: dict[Slot, Kind] = field(default_factory=dict)  # of the slots that the step writes
    pinned: set[str] = field(default_factory=set)  # numeric settings that are constants
    read: set[str] = field(default_factory=set)
    read_defaults: set[str] = field(default_factory=set)
    constants: dict[Slot, tuple[str, Any]] = field(default_factory=dict)  # as in Rule.flags
    results: dict[Any, Any] = field(default_factory=dict)  # as in a Run
    constructs: bool = False  # whether a new state comes from the constructor

    def slot_of(self, key: str, value: Any) -> Slot:
        """The slot of an entry of the state. A constant, such as None, has one for each value."""
        is_switch = type(value) is bool and ("state", key) not in self.kinds
        if not is_switch and not is_constant(value):
            return "state", key
        slot = "state", f"{key} is {value!r}"
        self.constants[slot] = key, value
        return slot

    def numbers(self, key: str) -> tuple[Any, ...] | None:
        """The present numbers of a setting that is a run-time value."""
        value = self.settings.get(key)
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        is_numeric = bool(values) and all(map(is_number, values))
        return values if is_numeric and key not in (*self.pinned, *IMPLEMENTATIONS) else None


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(type(each) is int or is_constant(each) for each in value)
    return isinstance(value, str | torch.dtype | None)


def settings_of(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, with those off that choose among torch's implementations."""
    settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
    ancestors = type(optimizer).__mro__[:-1]
    if any(x.__module__.startswith("torch.") and x is not torch.optim.Optimizer for x in ancestors):
        settings |= {key: False for key in IMPLEMENTATIONS if key in settings}
    return settings


def marks_of(parameter: Tensor) -> dict[str, Any]:
    """Attributes such as `p.no_decay = True`, by which a step may tell parameters apart."""
    return {
        key: value if isinstance(value, str | int | float | tuple | None) else Barred(f"p.{key}")
        for key, value in vars(parameter).items()
        if key not in Traced.__annotations__
    }


def constructed_state(
    optimizer: torch.optim.Optimizer, defaults: dict[str, Any], parameters: list[Any]
) -> dict[Tensor, dict[str, Any]]:
    """The state that a new optimizer of its class makes for the parameters."""
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: defaults[key] for key in defaults if key in accepted}
    try:
        return dict(type(optimizer)(parameters, **options).state)
    except Exception:
        return {}  # then only a state that the real constructor has made can be stepped


def input_of(slot: Slot, kind: Kind, owner: int = 0) -> Expression:
    source = Source(*slot, owner=owner)
    if kind.shape is None:
        return ex.scalar_input(source)
    assert kind.dtype is not None
    return ex.make(ex.INPUT, (source,), kind.shape, kind.dtype)


class _State(dict[str, Any]):
    """One parameter's state. A moment that does not exist yet comes into a rule as zeros."""

    def __init__(self, subject: Subject, layout: frozenset[Slot], owner: int) -> None:
        super().__init__()
        self._subject, self._owner = subject, owner
        for slot, kind in subject.kinds.items():
            if slot in layout and slot in subject.constants:
                super().__setitem__(*subject.constants[slot])
            elif slot in layout and slot[0] == "state":
                super().__setitem__(slot[1], _symbolic(slot, kind, owner))
        self._used = set(self)

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._used and type(value) is Traced and not value.views:
            x = value.read().expression
            if x is ex.broadcast(ex.as_tensor(ex.ZERO, x.dtype), x.shape):
                kind = Kind(Tensor, x.dtype, x.shape)
                if self._subject.kinds.get(("state", key), kind) == kind:
                    value.memory.value = Value(input_of(("state", key), kind, self._owner))
        self._used.add(key)
        super().__setitem__(key, value)

    def __missing__(self, key: str) -> Any:
        """torch's own fail if a setting such as amsgrad is turned on late. A brick starts at 0."""
        kind = self._subject.kinds.get(("state", key))
        if not kind or kind.shape is None or is_model_code(sys._getframe(1).f_code.co_filename):
            raise KeyError(key)
        self[key] = _symbolic(("state", key), kind, self._owner)
        return self[key]


class _States(dict[Any, Any]):
    def __init__(self, subject: Subject, owners: dict[Any, int]) -> None:
        super().__init__()
        self._subject, self._owners = subject, owners

    def __missing__(self, parameter: Any) -> _State:
        self[parameter] = _State(self._subject, frozenset(), self._owners.get(parameter, -1))
        return self[parameter]


def _symbolic(slot: Slot, kind: Kind, owner: int) -> Any:
    x = input_of(slot, kind, owner)
    if kind.type is not Tensor:
        return Symbol(x, kind.type)
    return traced(Value(ex.cast(x, torch.bool) if kind.dtype is torch.bool else x, kind.dtype))


class Outcome(NamedTuple):
    weight: Expression
    slots: dict[Slot, tuple[tuple[Expression, ...], Kind]]  # those that exist afterwards
    touches_idle: bool  # whether the step changed a parameter that has no gradient
    gradient: Expression  # as the step leaves it


class StandIn:
    """`company` has the owner of each parameter of each group. A negative one has no gradient."""

    def __init__(
        self, subject: Subject, layout: frozenset[Slot], company: tuple[tuple[int, ...], ...]
    ) -> None:
        self._subject, real = subject, subject.optimizer
        self._ids = {id(p) for group in real.param_groups for p in group["params"]}
        self._optimizer = optimizer = twin_of(real, [])
        self._parameters = {owner: self._parameter(owner) for each in company for owner in each}
        groups = [self._group(owners, layout) for owners in company]
        self._group_0 = next(g for g, owners in zip(groups, company, strict=True) if 0 in owners)
        attributes = vars(optimizer)
        for name, value in list(attributes.items()):
            is_method = isinstance(value, MethodType) and value.__self__ is optimizer
            if ("attribute", name) in subject.kinds:
                del attributes[name]
            elif name not in _STRUCTURE and not is_method:
                attributes[name] = isolated(value, f"self.{name}", self._ids)
        for slot in layout:
            if slot[0] == "attribute":
                attributes[slot[1]] = _symbolic(slot, subject.kinds[slot], 0)
        optimizer.defaults = Watched(settings_of(real, real.defaults), subject.read_defaults)
        self._owners = {parameter: owner for owner, parameter in self._parameters.items()}
        attributes.update(param_groups=groups, state=_States(subject, self._owners))
        self._gradient: Any = self._parameters[0].grad
        self._is_new = not any(place == "state" for place, _ in layout)
        for parameter, owner in () if self._is_new else self._owners.items():
            optimizer.state[parameter] = _State(subject, layout, owner)
        self._before = {slot: (value, contents(value)) for slot, value in self._shared().items()}

    def _parameter(self, owner: int) -> Traced:
        subject = self._subject
        weight, gradient = (
            Value(ex.make(ex.INPUT, (Source(place, owner=owner),), subject.shape, subject.dtype))
            for place in ("weight", "gradient")
        )
        parameter = traced(weight, requires_grad=True)
        vars(parameter).update(subject.marks | {PARAMETER_MARK: True})
        parameter.grad = traced(gradient) if owner >= 0 else None
        return parameter

    def _group(self, owners: tuple[int, ...], layout: frozenset[Slot]) -> Watched:
        subject, owner = self._subject, 0 if 0 in owners else owners[0]
        group: dict[str, Any] = {"params": [self._parameters[each] for each in owners]}
        for key, value in subject.settings.items():
            if (numbers := subject.numbers(key)) is None:
                is_number_tensor = isinstance(value, Tensor) and is_number(value)
                value = value.item() if is_number_tensor else value
                group[key] = isolated(value, f"the setting {key}", self._ids)
            elif ("group", key) not in subject.kinds or isinstance(value, tuple | list):
                symbols = [
                    Symbol(ex.scalar_input(Source("group", key, i, owner)), kind_of(number))
                    for i, number in enumerate(numbers)
                ]
                group[key] = tuple(symbols) if isinstance(value, tuple | list) else symbols[0]
        for slot in layout:
            if slot[0] == "group" and slot[1] not in group:
                group[slot[1]] = _symbolic(slot, subject.kinds[slot], owner)
        return Watched(group, subject.read, settles=not subject.is_torchs)

    def _shared(self) -> dict[Slot, Any]:
        attributes, group = vars(self._optimizer).items(), dict.items(self._group_0)
        shared = {("attribute", k): v for k, v in attributes if k not in _STRUCTURE}
        shared |= {("group", k): v for k, v in group if k not in _NOT_SETTINGS}
        return shared | {("default", k): v for k, v in dict.items(self._optimizer.defaults)}

    def step(self, run: Run) -> Outcome:
        token, run.outermost = RUN.set(run), sys._getframe()
        try:
            attributes = vars(self._optimizer)
            attributes.update({k: bool(v) for k, v in attributes.items() if _is_switch(v)})
            with tracing_tensors():
                if self._subject.constructs and self._is_new:
                    self._construct_state()
                step_of(self._optimizer)(self._optimizer)
            return self._outcome()
        finally:
            RUN.reset(token)
            run.outermost = None

    def _construct_state(self) -> None:
        optimizer = self._optimizer
        states = constructed_state(optimizer, optimizer.defaults, list(self._owners))
        for parameter, state in states.items():
            for key, value in state.items():
                optimizer.state[parameter][key] = value

    def _outcome(self) -> Outcome:
        parameter, state = self._parameters[0], self._optimizer.state
        if state.keys() - self._owners.keys():
            raise Untraceable("keeps something in self.state that belongs to no one parameter")
        own = {self._subject.slot_of(*entry): entry[1] for entry in state[parameter].items()}
        values = {k: 1 if k in self._subject.constants else v for k, v in own.items()}
        tensors = [parameter, *(each for each in values.values() if type(each) is Traced)]
        if len({id(each.memory) for each in tensors}) < len(tensors):
            raise Untraceable("keeps a tensor that shares memory with the weight or other state")
        shared = self._shared()
        for slot in self._before.keys() - shared.keys():
            raise Untraceable(f"deletes {describe(slot)}")
        for slot, value in shared.items():
            old, old_contents = self._before.get(slot, (self, None))
            is_same = old_contents == contents(value) and (old is value or not _is_traced(value))
            if slot in self._subject.kinds or not is_same:
                values[slot] = value
        idle = [(p, owner) for owner, p in self._parameters.items() if owner < 0]
        touches_idle = any(p.read().expression.op is not ex.INPUT for p, _ in idle)
        slots = {slot: _stored(slot, value) for slot, value in values.items()}
        weight, gradient = (each.read().as_tensor() for each in (parameter, self._gradient))
        return Outcome(weight, slots, touches_idle, gradient)


def _is_switch(value: Any) -> bool:
    return type(value) is Symbol and value.kind is bool


def _is_traced(value: Any) -> bool:
    return any(type(each) in (Symbol, Traced) for each in ex.leaves([value]))


def describe(slot: Slot) -> str:
    place, key = slot
    return f"self.{key}" if place == "attribute" else f"{place}[{key!r}]"


def _stored(slot: Slot, value: Any) -> tuple[tuple[Expression, ...], Kind]:
    if slot[0] == "default" or not isinstance(slot[1], str):
        raise Untraceable(f"changes {describe(slot)}")
    if isinstance(value, Tensor):
        x, dtype = value_of(value).expression, value_of(value).dtype
        return (x,), Kind(Tensor, dtype, None if x.is_scalar else x.shape)
    numbers = tuple(value) if isinstance(value, tuple) and slot[0] == "group" else (value,)
    if not all(type(x) is not Traced and is_number(x) for x in numbers):
        found = type(value).__name__
        raise Untraceable(f"keeps a {found} in {describe(slot)}, and not a number or a tensor")
    expressions = tuple(ex.cast(expression_of(each), torch.float64) for each in numbers)
    if all(each.is_scalar for each in expressions):
        return expressions, Kind(kind_of(numbers[0]))
    return expressions, Kind(float, torch.float64, ())
