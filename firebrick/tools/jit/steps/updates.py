"""An optimizer's step: its tensor half goes into the program, and its scalar half on the tape."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from firebrick.export.decompositions.table import decomposes
from firebrick.export.ops.primitives import primitive
from firebrick.export.optimizers.rule import Rule, Variant
from firebrick.export.optimizers.state import (
    as_written,
    attributes_of,
    moments_of,
    put_attributes,
    put_state,
    scalars_of,
)
from firebrick.export.torch_compat import OPTIMIZER_HAS_STEPPED
from firebrick.runtime.optimizers import COMPARISONS
from firebrick.tools.jit.steps.scalars import scalar_function
from firebrick.tools.jit.steps.state import State, untraced
from firebrick.tools.jit.steps.tape import UNDO, Mismatch, Tape, Undo

_VARIANTS = WeakValueDictionary[int, Variant]()  # by id, for an op cannot take one


class Cohort:
    """Parameters of one group whose rule and counters are equal, and so their coefficients."""

    def __init__(self, optimizer: Optimizer, group: int, rule: Rule, settings: Any) -> None:
        self.optimizer, self.group, self.rule = optimizer, group, rule
        self.parameters: list[Tensor] = []
        self.scalar_half = scalar_function(rule.scalar_graph)
        self.variant = next(each for each in rule.variants if _applies(each, settings))
        self._fixed = {key: settings.get(key) for key in rule.fixed}
        self._counters = {key: _Counters() for key, kind in rule.scalars.items() if kind is Tensor}
        self._may_be_numbers = [x for x in self.variant.moments if rule.moments[x].shape == ()]
        self._items: list[Any] = []
        self._found: list[Any] = []
        self._given = sum(each.width or 1 for each in rule.hyperparameters)
        self._writes_group = any(each.first is not None for each in rule.hyperparameters)
        self.width = len(rule.scalar_graph.graph.output_node().args[0]) - self._given  # type: ignore[arg-type]
        self.width -= len(rule.attributes) + len(rule.scalars)

    def prepare(self) -> tuple[Any, ...]:
        """Works out the step, and changes nothing."""
        rule, group = self.rule, self.optimizer.param_groups[self.group]
        name = type(self.optimizer).__name__
        if not _applies(self.variant, group) or any(
            group.get(k) != v for k, v in self._fixed.items()
        ):
            raise Mismatch(f"a setting of {name}")
        states = self._states()
        inputs = [x for each in rule.hyperparameters for x in _numbers(group, each.key)]
        inputs += attributes_of(self.optimizer, rule).values() if rule.attributes else ()
        flags = [scalars_of(self.optimizer, p, rule) for p in self.parameters if rule.flags]
        for key in rule.scalars:
            values: list[Any] = list(map(dict.get, states, repeat(key)))
            if key in rule.flags:
                values = [None if math.isnan(each[key]) else 1 for each in flags]
            if key in self._counters and values[0] is not None:
                values = self._counters[key].read(values)
            if values.count(values[0]) != len(values):
                raise Mismatch(f"which of {name}'s parameters have an equal {key}")
            inputs.append(math.nan if values[0] is None else float(values[0]))
        moments = {key: list(map(dict.get, states, repeat(key))) for key in rule.moments}
        for key, values in moments.items():
            if (absent := sum(map(operator.is_, values, repeat(None)))) not in (0, len(values)):
                raise Mismatch(f"which of {name}'s parameters have {key}")
            inputs.append(float(not absent))
        results = self.scalar_half(*inputs)
        if any(map(math.isnan, results[-self.width :])):
            raise Mismatch(f"a setting for which {name} raises")
        return inputs, results, moments, states

    def apply(self, prepared: tuple[Any, ...], undo: Undo) -> tuple[np.ndarray, list[Tensor]]:
        """Advances the counters. Returns the coefficients, and the moments that are in use."""
        inputs, results, moments, states = prepared
        optimizer, rule, given = self.optimizer, self.rule, self._given
        first = given + len(rule.attributes)
        if self._writes_group or rule.attributes:
            self._write_shared(results, undo)
        scalars = dict(zip(rule.scalars, results[first:], strict=False))
        new = [key for key in self.variant.moments if moments[key][0] is None]
        values = (*inputs[first : first + len(scalars)], *scalars.values())
        if new or rule.flags or any(map(math.isnan, values)):
            undo.append(partial(_put_back, optimizer, self.parameters, list(map(dict, states))))
            moments |= {key: [_zeros(rule, key, p) for p in self.parameters] for key in new}
            for number, p in enumerate(self.parameters):
                # `put_state` would write a counter in place, which could not be undone.
                for key in scalars:
                    states[number].pop(key, None)
                put_state(optimizer, p, rule, scalars, {key: moments[key][number] for key in new})
        else:
            for (key, value), old in zip(scalars.items(), inputs[first:], strict=False):
                counters, kind = self._counters.get(key), rule.scalars[key]
                write = counters.write if counters else partial(_write_all, states, key, kind)
                undo.append(partial(write, old))
                write(value)
        for key in self._may_be_numbers:
            for number, (p, value) in enumerate(zip(self.parameters, moments[key], strict=True)):
                if not isinstance(value, Tensor):  # a step in eager has left it so
                    undo.append(restorer(state := optimizer.state[p]))
                    moments[key][number] = state[key] = moments_of(optimizer, p, rule)[key]
        used = [each for key in self.variant.moments for each in moments[key]]
        return np.array(results[-self.width :]), used

    def _states(self) -> list[Any]:
        """Each parameter's. Hashing a tensor runs Python, so the last answer is reused."""
        table = self.optimizer.state
        items = [*table, *table.values()]
        if len(items) != len(self._items) or not all(map(operator.is_, items, self._items)):
            self._items, self._found = items, []
        if not self._found or not self._found[0]:
            self._found = [table.get(parameter, {}) for parameter in self.parameters]
        return self._found

    def _write_shared(self, results: list[float], undo: Undo) -> None:
        group, supply = self.optimizer.param_groups[self.group], iter(results)
        undo += [restorer(group), restorer(vars(self.optimizer))]
        for each in self.rule.hyperparameters:
            numbers = [next(supply) for _ in range(each.width or 1)]
            if each.first is not None and not math.isnan(numbers[0]):
                group[each.key] = as_written(each, numbers if each.width else numbers[0])
        attributes = {each.key: next(supply) for each in self.rule.attributes}
        put_attributes(self.optimizer, self.rule, attributes)


class _Counters:
    """Reads and writes tensors of one element through numpy, since an op on each takes too long."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[Any] = []

    def read(self, tensors: list[Tensor]) -> list[float]:
        # The views keep their memory, so no other tensor can come to have these addresses.
        if (addresses := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            self._views = [each.detach().numpy().reshape(1).data for each in tensors]
            self._addresses = addresses
        return list(map(operator.getitem, self._views, repeat(0)))

    def write(self, value: float) -> None:
        typed = value if self._views[0].format in "fd" else int(value)
        for view in self._views:
            view[0] = typed


def trace_update(tape: Tape, state: State, cohorts: Sequence[Cohort]) -> None:
    """Puts the update into the trace. `cohorts` hold all the parameters that have gradients."""
    steps = tape.record(_step, cohorts, UNDO)
    for number, cohort in enumerate(cohorts):
        own = tape.record(operator.getitem, steps, number)
        coefficients = state.add_input(
            tape.record(operator.getitem, own, 0), [cohort.width], torch.float64
        )
        moments = _moments(state, cohort, tape.record(operator.getitem, own, 1))
        for parameter, its in zip(cohort.parameters, moments, strict=True):
            _trace_one(cohort, coefficients, state.stand_in(parameter), its)


def _moments(state: State, cohort: Cohort, value: Any) -> list[list[Tensor]]:
    """Each parameter's. A second step of one optimizer goes on from what the first has left."""
    found: list[list[Tensor]] = [[] for _ in cohort.parameters]
    keys = [
        (id(cohort.optimizer), id(p), k) for k in cohort.variant.moments for p in cohort.parameters
    ]
    fresh = [position for position, key in enumerate(keys) if key not in state.moments]
    source = state.add_source(state.tape.record(_picked, value, fresh))
    for position, key in enumerate(keys):
        number = position % len(found)
        if key not in state.moments:
            own = state.by_real[id(cohort.parameters[number])]
            shape, dtype = _type_of(cohort.rule, key[2], own.fake)
            state.moments[key] = state.add_slot(source, f"{key[2]} of {own.name}", shape, dtype)
            state.moments[key].is_steady = True
        found[number].append(state.moments[key].fake)
    return found


def _trace_one(cohort: Cohort, coefficients: Tensor, weight: Tensor, moments: list[Tensor]) -> None:
    tensors: list[Any] = [weight.grad, weight.detach(), *moments]
    if weight.is_complex():
        tensors = list(map(torch.view_as_real, tensors))
    _VARIANTS[id(cohort.variant)] = cohort.variant
    with torch.no_grad():
        results = optimizer_update(id(cohort.variant), coefficients, tensors)
        for tensor, result in zip(_written(id(cohort.variant), tensors), results, strict=True):
            tensor.copy_(result)


@primitive("(int variant, Tensor coefficients, Tensor[] tensors) -> Tensor[]")
def optimizer_update(variant: int, coefficients: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """One op in the trace, since a decomposition is traced only once for each shape."""
    return list(map(torch.empty_like, _written(variant, tensors)))


@decomposes(optimizer_update)
def _tensor_half(variant: int, coefficients: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    graph = _VARIANTS[variant].with_gradient or _VARIANTS[variant].graph
    return list(fx.Interpreter(graph).run(coefficients, *tensors))


def _written(variant: int, tensors: list[Tensor]) -> list[Tensor]:
    """Of the gradient, the weight and the moments, those that get the update's results."""
    return tensors[1:] + tensors[:1] * bool(_VARIANTS[variant].with_gradient)


def cohort_key(optimizer: Optimizer, parameter: Tensor, rule: Rule) -> Any:
    with untraced():
        state = optimizer.state.get(parameter, {})
        scalars = [None if state.get(key) is None else float(state[key]) for key in rule.scalars]
    return id(rule), *scalars, *(state.get(key) is None for key in rule.moments)


def restorer(mapping: dict[Any, Any]) -> Callable[[], None]:
    """What puts a dict back as it is now, along with the lists in it."""
    saved = mapping.copy()
    lists = [(each, each.copy()) for each in saved.values() if type(each) is list]

    def restore() -> None:
        mapping.clear()
        mapping.update(saved)
        for each, items in lists:
            each[:] = items

    return restore


def _step(cohorts: Sequence[Cohort], undo: Undo) -> list[tuple[np.ndarray, list[Tensor]]]:
    # All read the groups and the optimizer's counters before any writes them.
    prepared = [cohort.prepare() for cohort in cohorts]
    return [cohort.apply(each, undo) for cohort, each in zip(cohorts, prepared, strict=True)]


def mark_stepped(optimizer: Optimizer) -> None:
    vars(optimizer)[OPTIMIZER_HAS_STEPPED] = True


def _picked(tensors: list[Tensor], positions: list[int]) -> list[Tensor]:
    return tensors if len(positions) == len(tensors) else [tensors[at] for at in positions]


def _applies(variant: Variant, group: Any) -> bool:
    return any(
        all(COMPARISONS[test](_numbers(group, key)[at], value) for key, at, test, value in when)
        for when in variant.when
    )


def _numbers(group: Any, key: str) -> list[float]:
    value = group.get(key, math.nan)
    return list(map(float, value)) if isinstance(value, tuple | list) else [float(value)]


def _type_of(rule: Rule, key: str, parameter: Tensor) -> tuple[Any, torch.dtype]:
    moment = rule.moments[key]
    return (
        parameter.shape if moment.shape is None else moment.shape,
        moment.dtype or parameter.dtype,
    )


def _zeros(rule: Rule, key: str, parameter: Tensor) -> Tensor:
    shape, dtype = _type_of(rule, key, parameter)
    if shape == parameter.shape:
        return torch.zeros_like(parameter, dtype=dtype)
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _write_all(states: list[Any], key: str, kind: type, value: float) -> None:
    typed = kind(value)
    for state in states:
        state[key] = typed


def _put_back(optimizer: Optimizer, parameters: list[Tensor], states: list[Any]) -> None:
    for parameter, old in zip(parameters, states, strict=True):
        optimizer.state[parameter].clear()
        optimizer.state[parameter].update(old)
        if not old:
            del optimizer.state[parameter]
