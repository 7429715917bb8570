"""The numbers that differ between calls of a graph: dynamo's symbolic integers, and its floats."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firebrick.export.symbolic.dynamic_shapes import size_at
from firebrick.export.torch_compat import range_of_symbol
from firebrick.runtime import sizes
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import FreeDim
from firebrick.tools.jit.forms import Form, Span, bound_for

Values = tuple[Any, ...]
"""A value for each of a graph's variables."""
Formula = Callable[[Values], Any]
"""It works on integers and on free sizes."""

_ENDLESS: Any = math.inf
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, exponent: math.prod([base] * exponent),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


def example_of(node: fx.Node) -> Any:
    """The fake tensor or symbolic number that dynamo has found for a node."""
    return node.meta.get("example_value")


def expression_of(number: Any) -> Any:
    """An int, or a SymInt's sympy expression. Comparing a SymInt itself would add a guard."""
    found = number.node.expr if isinstance(number, torch.SymInt) else number
    return found if getattr(found, "free_symbols", None) else int(found)


class Variable(NamedTuple):
    argument: int
    axis: int | None  # None if the argument is the number itself
    is_float: bool = False
    allowed: tuple[int, int] = (0, 0)  # in the calls that dynamo's guards let through
    is_used: bool = True  # dynamo also passes strides, which compiled code never needs

    def read(self, args: Sequence[Any]) -> Any:
        value = args[self.argument]
        if self.axis is not None:
            return value.shape[self.axis]
        return value.item() if self.is_float else value


class Variables(list[Variable]):
    """All that a graph's sizes and numbers are computed from."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._numbers: dict[Any, int] = {}
        lengths, others = list[tuple[Any, Variable]](), list[tuple[Any, Variable]]()
        for argument, node in enumerate(inputs):
            if _is_float(node):
                self.append(Variable(argument, None, is_float=True))
            elif isinstance(value := example_of(node), Tensor):
                lengths += [(n, Variable(argument, axis)) for axis, n in enumerate(value.shape)]
            elif isinstance(value, torch.SymInt):
                others.append((value, Variable(argument, None, is_used=bool(node.users))))
        found = [(expression_of(number), number, place) for number, place in lengths + others]
        found = [each for each in found if not isinstance(each[0], int)]
        # A size such as 2 * n is a variable only if n is not one.
        for expression, number, place in sorted(found, key=lambda each: not each[0].is_Symbol):
            if not self._is_known(expression):
                self._numbers[expression] = len(self)
                self.append(place._replace(allowed=range_of_symbol(number)))

    def formula(self, number: Any) -> Formula:
        """How an int or a SymInt of dynamo's follows from the variables."""
        return self._formula(expression_of(number))

    def _formula(self, expression: Any) -> Formula:
        if isinstance(expression, int) or expression.is_Integer:
            return partial(_constant, int(expression))
        if expression in self._numbers:
            return operator.itemgetter(self._numbers[expression])
        if not (operation := _OPERATIONS.get(type(expression).__name__)):
            raise UnsupportedError(f"the size {expression} does not follow from its inputs.")
        parts = list(map(self._formula, expression.args))
        return lambda values: reduce(operation, [part(values) for part in parts])

    def _is_known(self, expression: Any) -> bool:
        try:
            self._formula(expression)
        except UnsupportedError:
            return False
        return True


def _constant(value: int, _: Values) -> int:
    return value


def _is_float(node: fx.Node) -> bool:
    """Dynamo passes a float that may change as a tensor, whose item the graph then takes."""
    value = example_of(node)
    is_double = isinstance(value, Tensor) and value.dtype == torch.float64 and not value.ndim
    sources = (each for user in node.users for each in user.all_input_nodes)
    reaches_subgraph = is_double and any(each.op == "get_attr" for each in sources)
    is_read = is_double and any(user.target == "item" for user in node.users)
    return is_read or (reaches_subgraph and not value.requires_grad)


class Ranges(Form):
    """A span for each variable. That of a float which is an input has no ends."""

    @property
    def slots(self) -> list[int]:
        """The variables that are free dimensions, in the order of the table of sizes."""
        return [n for n, span in self.free.items() if span.leader == n and span.high < math.inf]

    def dims(self, values: Values) -> list[FreeDim]:
        """Under the names that `narrowed` knows."""
        return [
            FreeDim(name=f"size{n}", min=self[n].low, max=self[n].high, example=values[n])
            for n in self.slots
        ]

    def symbolic(self, values: Values) -> Values:
        """The values, with a free size for each variable that is free."""
        dims = zip(self.slots, self.dims(values), strict=True)
        free = {number: size_at(dim, slot) for slot, (number, dim) in enumerate(dims)}
        return tuple(free.get(span.leader, n) for span, n in zip(self, values, strict=True))


class History:
    """Chooses ranges from the values that the variables have had.

    Lengths that have always been equal are one dimension. Dynamo leaves those of `input_ids` and
    `labels` apart, and guards only that their products are equal, which a trace cannot use.
    """

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._lengths = {n for n, each in enumerate(variables) if each.axis is not None}
        self._first: Values = ()
        self._most: Values = ()
        self._varied: set[int] = set()
        self.leaders = [0 if n in self._lengths else -1 - n for n in range(len(variables))]

    def add(self, values: Values) -> None:
        self._first = self._first or values
        self._most = tuple(map(max, self._most or values, values))
        self._varied |= {n for n, value in enumerate(values) if value != self._first[n]}
        pairs = list(zip(self.leaders, values, strict=True))
        self.leaders = list(map(pairs.index, pairs))

    def ranges(self, values: Values, *, sizes: bool, numbers: bool) -> Ranges:
        """With `sizes`, lengths are free. With `numbers`, so are other numbers that have varied."""
        lengths = self._lengths
        free = (lengths if sizes else set()) | (self._varied - lengths if numbers else set())
        count = len({self.leaders[number] for number in lengths})

        def span(number: int, variable: Variable) -> Span:
            if not variable.is_used or (variable.is_float and number in free):
                return Span(-_ENDLESS, _ENDLESS, number)
            value, leader = values[number], self.leaders[number]
            if number not in free:
                return Span(value, value, number)
            equals = zip(self._variables, self.leaders, strict=True)
            lows, highs = zip(*(x.allowed for x, own in equals if own == leader), strict=True)
            low, high = max(*lows, 1), min(*highs, bound_for(self._most[number], count))
            is_free = low <= value <= high and low < high
            return Span(low, high, leader) if is_free else Span(value, value, number)

        return Ranges(span(*each) for each in enumerate(self._variables))
