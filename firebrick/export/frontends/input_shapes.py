"""The sizes that a file's inputs take, from its dynamic axes and the shapes that the user gives."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import sympy
from torch.export import Dim

from firebrick.export.recipe import FlexibleDim
from firebrick.runtime.errors import BuildError

GivenShapes = Mapping[str, Sequence[int | range]]
"""For some inputs, each axis as its one size or as the range of its sizes."""

_MOST_ROWS, _LONGEST = 32, 512
_MOST_ELEMENTS = 1 << 23
_EXAMPLE_ROWS, _EXAMPLE_LENGTH = 2, 32


@dataclass(frozen=True)
class Symbol:
    """What a file says of one of its dynamic sizes."""

    name: str
    low: int = 1
    high: int | None = None
    example: int | None = None


class DynamicAxis(NamedTuple):
    """An axis of size `factor * symbol + offset`."""

    symbol: Symbol
    factor: int = 1
    offset: int = 0

    def at(self, value: Any) -> Any:
        value = value if self.factor == 1 else self.factor * value
        return value + self.offset if self.offset else value

    def __repr__(self) -> str:
        scaled = f"{self.factor}*" * (self.factor != 1) + self.symbol.name
        return repr(f"{scaled}{self.offset:+}" if self.offset else scaled)


Declared = Mapping[str, Sequence[int | DynamicAxis]]
Choice = Mapping[Symbol, int]
"""A value for each symbol."""


class InputShapes:
    """`values` has each symbol's values, and `rows` the symbols that count a batch's rows."""

    def __init__(self, declared: Declared, given: GivenShapes) -> None:
        self._axes = {name: list(axes) for name, axes in declared.items()}
        self.values: dict[Symbol, range] = {}
        numbers: dict[Symbol, range] = {}
        for name, shape in given.items():
            self._take(name, shape, numbers)
        self._chosen = set(self.values)
        used = {axis.symbol: None for _, _, axis in self.dynamic_axes()}
        self.rows = {each for each in used if "batch" in each.name.lower()} or {
            axis.symbol for _, number, axis in self.dynamic_axes() if number == 0
        }
        self.values = {each: (numbers | self.values).get(each) or self._own(each) for each in used}
        self._unbounded = [s for s in used if s.high is None and s not in (*self._chosen, *numbers)]
        self._shrink()

    def dynamic_axes(self) -> list[tuple[str, int, DynamicAxis]]:
        """Each with its input's name and its number there."""
        return [
            (name, number, axis)
            for name, axes in self._axes.items()
            for number, axis in enumerate(axes)
            if isinstance(axis, DynamicAxis)
        ]

    def tie(self, symbols: Sequence[Symbol]) -> None:
        """Makes them one symbol. It has the values that the user gave, if any."""
        kept = next((each for each in symbols if each in self._chosen), symbols[0])
        for name, number, axis in self.dynamic_axes():
            if axis.symbol in symbols and axis.symbol != kept:
                self._axes[name][number] = axis._replace(symbol=kept)
        for each in set(symbols) - {kept}:
            self.values[kept] = _common(
                self.values[kept], self.values.pop(each), each in self._chosen
            )
        self._unbounded = [each for each in self._unbounded if each in self.values]

    def example(self) -> Choice:
        """The file's own example, or else small sizes."""
        usual = {
            s: s.example or (_EXAMPLE_ROWS if s in self.rows else _EXAMPLE_LENGTH)
            for s in self.values
        }
        return {
            symbol: next((value for value in values if value >= usual[symbol]), values[-1])
            for symbol, values in self.values.items()
        }

    def shapes(self, choice: Choice) -> dict[str, list[int]]:
        return {
            name: [a.at(choice[a.symbol]) if isinstance(a, DynamicAxis) else a for a in axes]
            for name, axes in self._axes.items()
        }

    def dynamic_shapes(self, example: Choice) -> dict[str, dict[int, Dim]]:
        """Each input's entry. It warns of the bounds that neither the file nor the user gave."""
        derived = {axis.symbol for _, _, axis in self.dynamic_axes() if axis[1:] != (1, 0)}
        dims, names = {}, set[str]()
        for symbol, values in self.values.items():
            if len(values) > 1:
                is_plain = values.step == 1 and values.start > 0
                name = _identifier(
                    symbol.name + "_n" * (not is_plain), names, is_plain and symbol not in derived
                )
                dims[symbol] = _dim(
                    name, values, None if symbol in self._chosen else example[symbol]
                )
        entries: dict[str, dict[int, Dim]] = {name: {} for name in self._axes}
        for name, number, axis in self.dynamic_axes():
            if axis.symbol in dims:
                entries[name][number] = axis.at(dims[axis.symbol])
        if self._unbounded:
            warnings.warn(
                f"The file does not bound its dynamic axes, so it is built as with {self.flags()}.",
                stacklevel=5,
            )
        return entries

    def flags(self) -> str:
        """The command line's way to ask for these sizes."""

        def text(axis: int | DynamicAxis) -> str:
            if not isinstance(axis, DynamicAxis):
                return str(axis)
            values = self.values[axis.symbol]
            first, last = axis.at(values[0]), axis.at(values[-1])
            return _text(range(first, last + 1, values.step * axis.factor))

        names = dict.fromkeys(name for name, _, _ in self.dynamic_axes())
        return " ".join(f"--shape {n}={','.join(map(text, self._axes[n]))}" for n in names)

    def _take(self, name: str, shape: Sequence[int | range], numbers: dict[Symbol, range]) -> None:
        if name not in self._axes:
            raise BuildError(f"shapes has {[name]}; the model's inputs are {list(self._axes)}.")
        axes = self._axes[name]
        problem = (
            f"The shape given for {name} is [{', '.join(map(_text, shape))}]; it must be {axes}"
        )
        if len(shape) != len(axes) or not all(isinstance(each, Integral | range) for each in shape):
            raise BuildError(f"{problem}.")
        for number, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            lengths = size if isinstance(size, range) else range(size, size + 1)
            if not lengths or lengths.start < 0 or lengths.step < 0:
                raise BuildError(f"{problem}, with ranges that rise from 0 or more.")
            if not isinstance(axis, DynamicAxis):
                if lengths != range(axis, axis + 1):
                    raise BuildError(f"{problem}.")
            elif len(lengths) == 1 and axis.symbol.example is None:
                axes[number] = lengths[0]
                if values := _values_for(axis, lengths):
                    numbers.setdefault(axis.symbol, values)
            else:
                self._narrow(axis, lengths, problem)

    def _narrow(self, axis: DynamicAxis, lengths: range, problem: str) -> None:
        symbol, values = axis.symbol, _values_for(axis, lengths)
        if not values:
            raise BuildError(f"{problem}, and {axis} has none of those sizes.")
        # An export holds only within its ranges. One that comes with no example has none to keep.
        if symbol.example and not symbol.low <= values[0] <= values[-1] <= (
            symbol.high or math.inf
        ):
            end = f"to {axis.at(symbol.high)}" if symbol.high else "up"
            raise BuildError(f"{problem}, where {axis} is from {axis.at(symbol.low)} {end}.")
        if self.values.setdefault(symbol, values) != values:
            raise BuildError(
                f"{problem}, where {symbol.name} is {_text(self.values[symbol])}, as it was "
                "given for an earlier axis."
            )

    def _own(self, symbol: Symbol) -> range:
        """The file's range, with the default bound if it has none."""
        least = (-(a.offset // a.factor) for _, _, a in self.dynamic_axes() if a.symbol == symbol)
        low, usual = max(symbol.low, *least), _MOST_ROWS if symbol in self.rows else _LONGEST
        return range(low, (symbol.high or max(usual, 2 * low, symbol.example or 0)) + 1)

    def _shrink(self) -> None:
        """Halves the default bounds of an input for as long as it would be too large."""
        for name, axes in self._axes.items():
            own = {a.symbol for a in axes if isinstance(a, DynamicAxis)} & {*self._unbounded}
            while own and math.prod(self._largest()[name]) > _MOST_ELEMENTS:
                for symbol in list(own):
                    values, least = self.values[symbol], max(symbol.example or 0, symbol.low)
                    self.values[symbol] = range(
                        values.start, max(values[-1] // 2, least, values.start) + 1
                    )
                    own -= {symbol} if self.values[symbol] == values else set()

    def _largest(self) -> dict[str, list[int]]:
        return self.shapes({symbol: values[-1] for symbol, values in self.values.items()})


def _values_for(axis: DynamicAxis, lengths: range) -> range:
    """The symbol's values at which the axis has one of these lengths."""
    fitting = [n for n in lengths[: axis.factor] if (n - axis.offset) % axis.factor == 0]
    if not fitting:
        return range(0)
    first, last = ((n - axis.offset) // axis.factor for n in (fitting[0], lengths[-1]))
    return range(first, last + 1, math.lcm(lengths.step, axis.factor) // axis.factor)


def _common(kept: range, other: range, is_chosen: bool) -> range:
    if is_chosen and kept != other:
        raise BuildError(
            f"The model needs two axes to be equal, and they were given as {_text(kept)} and "
            f"{_text(other)}. Give them the same range."
        )
    return kept


def _dim(name: str, values: range, usual: int | None) -> Any:
    """A Dim with these values. With a `usual` one, a build may narrow it."""
    low = max(values.start // values.step, 1)
    high = low + len(values) - 1
    root = (
        Dim(name, min=low, max=high)
        if usual is None
        else FlexibleDim(name, low, high, low + values.index(usual))
    )
    return DynamicAxis(Symbol(name), values.step, values.start - values.step * low).at(root)


def _identifier(text: str, taken: set[str], is_underived: bool) -> str:
    """A new name that Dim accepts. It parses a derived one with sympy, which reserves some."""
    name = re.sub(r"\W+|^(?=\d)", "_", text, flags=re.ASCII)
    while name in taken or not (is_underived or _is_symbol(name)):
        name += "_"
    taken.add(name)
    return name


def _is_symbol(name: str) -> bool:
    try:
        return isinstance(sympy.sympify(name), sympy.Symbol)
    except sympy.SympifyError:
        return False


def _text(size: Any) -> str:
    if not isinstance(size, range) or not size:
        return str(size)
    span = f"{size[0]}..{size[-1]}" + f":{size.step}" * (size.step != 1)
    return span if len(size) > 1 else str(size[0])
