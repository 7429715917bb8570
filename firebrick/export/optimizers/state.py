"""Reads and writes a real optimizer's state in the terms of a Rule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from firebrick.export.optimizers.rule import MOMENT, Number, Rule


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer of the same class and attributes, over these groups, and with no state.

    A copy would lose the attributes of a user's class.
    """
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        is_own = isinstance(value, MethodType) and value.__self__ is optimizer
        vars(twin)[name] = MethodType(value.__func__, twin) if is_own else value
    vars(twin).pop("step", None)  # a scheduler's wrapper, which steps the original
    vars(twin).update(param_groups=groups, state=defaultdict(dict))
    return twin


def scalars_of(optimizer: Optimizer, parameter: Tensor, rule: Rule) -> dict[str, float]:
    """The numbers in the parameter's state. One that does not exist yet is NaN."""
    state = _state_of(optimizer, parameter)
    scalars = {key: _number(state.get(key)) for key in rule.scalars}
    for flag, (key, constant) in rule.flags.items():
        scalars[flag] = 1.0 if key in state and _is(state[key], constant) else math.nan
    return scalars


def _state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """A state that a constructor made on the meta device has no values, and so counts as new."""
    state = optimizer.state.get(parameter, {})
    return {} if any(isinstance(x, Tensor) and x.is_meta for x in state.values()) else state


def _is(value: Any, constant: Any) -> bool:
    if constant is MOMENT:
        return isinstance(value, Tensor | int | float)
    return type(value) is type(constant) and value == constant


def moments_of(
    optimizer: Optimizer, parameter: Tensor, rule: Rule, *, wide: bool = False
) -> dict[str, Tensor]:
    """The parameter's moments that exist. They are the optimizer's own tensors, not copies.

    If `wide`, the optimizer has run in float64.
    """
    state, found = _state_of(optimizer, parameter), {}
    for key, moment in rule.moments.items():
        if key in state and _is(value := state[key], MOMENT):
            shape = parameter.shape if moment.shape is None else moment.shape
            dtype = moment.dtype or parameter.dtype
            dtype = torch.promote_types(dtype, torch.float64) if wide else dtype
            is_whole = isinstance(value, Tensor) and (value.shape, value.dtype) == (shape, dtype)
            # A step may leave a plain number where at other times it leaves a tensor.
            found[key] = value if is_whole else torch.zeros(shape, dtype=dtype).add_(value)
    return found


def attributes_of(optimizer: Optimizer, rule: Rule) -> dict[str, float]:
    """The optimizer's own counters. One that does not exist yet is NaN."""
    return {each.key: _number(getattr(optimizer, each.key, None)) for each in rule.attributes}


def put_state(
    optimizer: Optimizer,
    parameter: Tensor,
    rule: Rule,
    scalars: Mapping[str, float],
    moments: Mapping[str, Tensor],
) -> None:
    """The inverse of `scalars_of` and `moments_of`. Keys that are not given stay as they are.

    The optimizer takes the moments themselves. A scalar that is a tensor is changed in place.
    """
    state = optimizer.state[parameter]
    state.update(moments)
    for name, value in sorted(scalars.items(), key=lambda each: not math.isnan(each[1])):
        key, constant = rule.flags.get(name, (name, MOMENT))
        if math.isnan(value):
            if key in state and _is(state[key], constant):
                del state[key]
        elif name in rule.flags:
            state.update({} if constant is MOMENT else {key: constant})
        elif rule.scalars[key] is not Tensor:
            state[key] = rule.scalars[key](value)
        elif isinstance(state.get(key), Tensor):
            state[key].fill_(value)
        else:
            state[key] = torch.tensor(value, dtype=rule.scalar_dtypes[key])
    if not state:
        del optimizer.state[parameter]  # a step may ask whether the parameter is in it


def put_attributes(optimizer: Optimizer, rule: Rule, attributes: Mapping[str, float]) -> None:
    """The inverse of `attributes_of`."""
    for each in rule.attributes:
        if not math.isnan(value := attributes[each.key]):
            setattr(optimizer, each.key, as_written(each, value))


def as_written(number: Number, value: Any) -> Any:
    """A number that the scalar half returned, or a sequence of them, in the step's own type."""
    return number.kind(value) if number.width is None else tuple(map(number.kind, value))


def plain(value: Any) -> Any:
    """A setting as JSON can hold it."""
    if isinstance(value, str | int | float | None) and not isinstance(value, np.generic):
        return value
    if isinstance(value, torch.Tensor | np.generic | np.ndarray):
        return value.item() if value.reshape(-1).shape[0] == 1 else plain(value.tolist())
    return tuple(map(plain, value)) if isinstance(value, tuple | list) else repr(value)


def _number(value: Any) -> float:
    return float(value) if isinstance(value, Tensor | Real | np.bool_) else math.nan
