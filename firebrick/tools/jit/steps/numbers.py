"""Python numbers that differ from step to step, such as a counter, a rate or `loss.item()`.

Python itself computes with them on each step, from the tape. They reach the program as inputs.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from firebrick.export.symbolic.formulas import value_at
from firebrick.export.symbolic.nodes import SYMBOLIC, size_of
from firebrick.export.trace.floats import SHADOWS, Number, calling_instead
from firebrick.export.trace.size_numbers import as_number
from firebrick.tools.jit.steps.tape import SIZES, Phase, Tape, Value, here

NUMBERS = (int, float, np.floating, np.integer)
_OPERANDS = (*NUMBERS, *SYMBOLIC)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_MATH = ("ceil", "cos", "exp", "expm1", "fabs", "floor", "fmod", "isfinite", "isinf", "isnan")
_MATH += ("log", "log10", "log1p", "log2", "pow", "sin", "sqrt", "tan", "tanh", "trunc")  # type: ignore[assignment]


class Freedom(IntEnum):
    """How far numbers may differ from the trace's. A function that fails at one gets the next."""

    INPUTS = 0  # torch's functions get them as tensors
    PYTHON = 1  # those that reach torch are fixed
    NONE = 2  # all are fixed


class StepNumber:
    """Stands for a number in a trace. `sample` is its value, or if it is late, one of its type."""

    __slots__ = ("as_traced", "name", "owner", "sample", "value")

    def __init__(
        self, owner: "Numbers", value: Value, sample: Any, name: str, as_traced: Callable[[], Any]
    ) -> None:
        """`as_traced` makes a Number for it, whose tensor is in the trace."""
        self.owner, self.value, self.sample, self.name = owner, value, sample, name
        self.as_traced = as_traced

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance. A real subclass of float would hand its value to any C function."""
        return type(self.sample)

    def fixed(self) -> Any:
        """The plain number, for which alone the program then holds."""
        self.owner.tape.expect(self.value, self.sample, self.name)
        return self.sample

    def __bool__(self) -> bool:
        self.owner.tape.expect(
            self.owner.tape.record(bool, self.value), bool(self.sample), self.name
        )
        return bool(self.sample)

    def __float__(self) -> float:
        return float(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __index__(self) -> int:
        operator.index(self.sample)
        return int(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.fixed())

    def __format__(self, specification: str) -> str:
        return format(self.fixed(), specification)

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __round__(self, *digits: Any) -> Any:
        return self.owner.computed(round, self, *digits)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __copy__(self) -> "StepNumber":
        return self

    def __deepcopy__(self, memo: Any) -> "StepNumber":
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(isinstance(x, NUMBERS) for x in operands):
            return self.owner.computed(ufunc, *operands)
        return getattr(ufunc, method)(*map(fixed, operands), **options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """It only has to exist, for torch to accept the number. The trace's mode comes first."""
        return NotImplemented


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: StepNumber, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(isinstance(other, _OPERANDS) for other in others):
            return self.owner.computed(function, *operands)
        return NotImplemented

    return method


for _name in _ARITHMETIC:
    _function = getattr(operator, f"__{_name}__")
    setattr(StepNumber, f"__{_name}__", _operator(_function))
    setattr(StepNumber, f"__r{_name}__", _operator(_function, reflected=True))
for _name in (*_COMPARISONS, "neg", "pos", "abs"):
    setattr(StepNumber, f"__{_name}__", _operator(getattr(operator, _name)))
for _name in ("floor", "ceil", "trunc"):
    setattr(StepNumber, f"__{_name}__", _operator(getattr(math, _name)))


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is StepNumber else value


class Numbers:
    """Makes the numbers of one trace. `add_input` gives the program a value from the tape."""

    def __init__(
        self, tape: Tape, freedom: Freedom, add_input: Callable[[Value, Any, Any], Tensor]
    ) -> None:
        self.tape, self.freedom, self._add_input = tape, freedom, add_input
        self.sizes: Any = ()  # the table of the call that is being traced
        self.were_made = self.were_inputs = self.is_over = False

    def read(self, value: Value, sample: Any, name: str) -> Any:
        """What the function sees of a Python value. All but a number is fixed."""
        if value.phase is not Phase.LATE:
            self.tape.expect_type(value, type(sample), name)
            is_free = isinstance(sample, NUMBERS) and not isinstance(sample, bool)
            if not is_free or self.freedom is Freedom.NONE:
                self.tape.expect(value, sample, name)
                return sample
        self.were_made = True
        return StepNumber(self, value, sample, name, partial(self._as_input, value, sample))

    def result(self, value: Value, tensor: Tensor) -> StepNumber:
        """The number in a tensor of rank 0, which `value` holds once the program has run."""
        is_real, is_bool = tensor.is_floating_point(), tensor.dtype is torch.bool
        sample = 0.5 if is_real else True if is_bool else 1
        return StepNumber(self, value, sample, "", lambda: Number(tensor.to(_dtype(sample))))

    def computed(self, function: Callable[..., Any], *operands: Any) -> Any:
        if self.is_over and function is operator.eq:  # a snapshot asks, to find what was replaced
            return operands[0] is operands[1]
        numbers = [self._of_size(x) if isinstance(x, SYMBOLIC) else x for x in operands]
        value = self.tape.record(function, *map(self.on_tape, numbers))
        samples = [x.sample if type(x) is StepNumber else x for x in numbers]
        names = (x.name for x in numbers if type(x) is StepNumber)
        name = next(filter(None, names), "") or f"a number at {here().brief}"
        if value.phase is Phase.LATE:
            traced = partial(self._computed_in_trace, function, numbers)
            return StepNumber(self, value, _sample_of(function, samples), name, traced)
        sample = function(*samples)
        if isinstance(sample, NUMBERS) and not isinstance(sample, bool):
            return StepNumber(self, value, sample, name, partial(self._as_input, value, sample))
        self.tape.expect(value, sample, name)
        return sample

    def on_tape(self, value: Any) -> Any:
        """As an operand for `Tape.record`."""
        value = self._of_size(value) if isinstance(value, SYMBOLIC) else value
        return value.value if type(value) is StepNumber else value

    def for_torch(self, number: StepNumber, *, takes_tensor: bool) -> Any:
        """A Number where a function of torch's can take a tensor, and else the fixed number."""
        if number.value.phase is Phase.LATE:
            return number.as_traced()
        if not takes_tensor or self.freedom is not Freedom.INPUTS:
            return number.fixed()
        self.were_inputs = True
        return number.as_traced()

    @contextmanager
    def in_python(self, item: Callable[[Tensor], Any]) -> Iterator[dict[int, Any]]:
        """Lets `math`, `float`, `int` and `type` take these numbers, and the casts take tensors.

        It yields the replacements of math's functions, by the ids of the originals.
        """

        def convert(kind: type, *args: Any, **kwargs: Any) -> Any:
            value = args[0] if len(args) == 1 and not kwargs else None
            if isinstance(value, Tensor) and kind is not type:
                value = item(value)
            if type(value) is not StepNumber:
                return SHADOWS[kind.__name__](*args, **kwargs)
            return value.__class__ if kind is type else self.computed(kind, value)

        replacements = {}
        shadows: Any = {kind.__name__: partial(convert, kind) for kind in (type, float, int)}
        with ExitStack() as stack, calling_instead(shadows):
            for name in _MATH:
                plain = _PLAIN_MATH[name]
                replacements[id(plain)] = partial(self._math, plain, getattr(math, name))
                stack.enter_context(patch.object(math, name, replacements[id(plain)]))
            yield replacements

    def _math(self, plain: Callable[..., Any], former: Callable[..., Any], *args: Any) -> Any:
        return self.computed(plain, *args) if StepNumber in map(type, args) else former(*args)

    def _of_size(self, size: Any) -> StepNumber:
        evaluate = partial(_size_at, size_of(size), size.node.pytype)
        value = self.tape.record(evaluate, SIZES)
        return StepNumber(self, value, evaluate(self.sizes), "a size", partial(as_number, size))

    def _as_input(self, value: Value, sample: Any) -> Number:
        dtype = _dtype(sample)
        array = self.tape.record(np.array, value, str(dtype).removeprefix("torch."))
        return Number(self._add_input(array, (), dtype))

    def _computed_in_trace(self, function: Callable[..., Any], operands: list[Any]) -> Any:
        """For a late number that goes back into a torch function, as in `x / loss.item()`."""
        traced = [x.as_traced() if type(x) is StepNumber else x for x in operands]
        return traced[0] * 1.0 if function is float else function(*traced)


_PLAIN_MATH = {name: getattr(math, name) for name in _MATH}


def _size_at(size: Any, kind: type, table: Any) -> Any:
    return kind(value_at(size, table))


def _dtype(sample: Any) -> torch.dtype:
    if isinstance(sample, bool | np.bool_):
        return torch.bool
    return torch.int64 if isinstance(sample, int | np.integer) else torch.float64


def _sample_of(function: Callable[..., Any], samples: list[Any]) -> Any:
    """A result of the right type. Made-up operands may lie outside the function's domain."""
    try:
        with np.errstate(all="ignore"):
            return function(*samples)
    except (ArithmeticError, ValueError):
        return function(*(type(sample)(1) for sample in samples))
