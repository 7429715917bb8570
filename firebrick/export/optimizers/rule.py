"""What tracing finds out about an optimizer's step, for one kind of parameter.

A step has two halves. The scalar half works out coefficients from hyperparameters and counters, in
float64. The tensor half takes those, and gives the new weight and moments. Both are functional ATen
graphs, in which the step's branches have become `where`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx

Comparison = Literal["==", "!=", "<", "<=", ">", ">="]
Condition = tuple[str, int, Comparison, float]
"""(hyperparameter, index among its numbers, comparison, constant)"""

MOMENT = ...

Rounding = Literal["signed", "positive", "never"]
"""How a moment may be rounded. A positive one is never negative, and may be a divisor."""


@dataclass(frozen=True)
class Number:
    """A setting that is a run-time value: a number, or a tuple of them. A bool is 0 or 1."""

    key: str
    kind: type[bool] | type[int] | type[float]  # the type in which a written value goes back
    width: int | None = None  # None unless it is a tuple
    # If the step writes it, as a counter: its value in a new optimizer. That is NaN for one that
    # the step makes on first use, and the scalar half takes NaN while it does not exist.
    first: Any = None


@dataclass(frozen=True)
class Moment:
    """A tensor in a parameter's state. With no `shape`, it is like the parameter."""

    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None


@dataclass(eq=False)
class Variant:
    """The tensor half, for the settings under which a certain set of moments is in use.

    The graph takes the coefficients as one float64 vector, the gradient, the weight, and then the
    `moments` in order. It returns the new weight and the new moments, with unchanged dtypes. A
    moment that does not exist yet comes in as zeros, and the graph gives it its first value.
    """

    moments: dict[str, Rounding]
    when: list[list[Condition]]  # it applies if all conditions of any one list hold
    graph: fx.GraphModule
    # If the step changes the gradient: `graph`, with the new gradient as one more result.
    with_gradient: fx.GraphModule | None = None


@dataclass(eq=False)
class Rule:
    """Parameters that a step treats alike share one Rule object, even across groups.

    `scalar_graph` takes float64 tensors of rank 0: each number of the `hyperparameters`, the
    `attributes`, the `scalars`, and then for each of the `moments`, 1 if it exists yet and else 0.
    A scalar that does not exist yet is NaN. It returns the new values of the first three kinds, all
    of them and in that order, and then the coefficients. A coefficient that the branches taken do
    not use is 0. Where the step would raise, one is NaN.

    An elementwise rule's variants are traced on vectors of a real `dtype`, and hold for any length.
    A complex parameter is twice as many real ones. Any other rule is for parameters of one `shape`.
    """

    optimizer: str  # the name of its class
    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None if it is elementwise
    hyperparameters: list[Number]  # of the parameter's group
    fixed: dict[str, Any]  # the group's settings that the trace depends on, as JSON can hold them
    attributes: list[Number]  # of the optimizer itself, which its step changes
    scalars: dict[str, type]  # numbers in a parameter's state: int, float or Tensor
    moments: dict[str, Moment]
    scalar_graph: fx.GraphModule
    variants: list[Variant]  # exactly one applies to any settings
    scalar_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of those that are tensors
    # Scalars that stand for no number, and are 1 or NaN. Each says whether the state has this (key,
    # constant), or with MOMENT as the constant, a moment that the step makes only on some steps.
    flags: dict[str, tuple[str, Any]] = field(default_factory=dict)
    is_constructed: bool = False  # the constructor, and not the step, makes a new state
