"""Reads an ONNX input's dynamic axes, and finds sizes for them at which the graph runs."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, combinations, islice

import onnx

from firebrick.export.frontends.input_shapes import Choice, DynamicAxis, InputShapes, Symbol

RANGES_KEY = "firebrick.ranges"
"""The metadata in which `to_onnx` notes each dynamic size's min and max, by name, as JSON."""
_DERIVED = re.compile(r"(?:([1-9]\d*) ?\* ?)?([^\W\d]\w*)(?: ?([+-]) ?(\d+))?")
_UNNAMED = ("", "?", "None")
_MOST_SETS = 16


def stated_ranges(model: onnx.ModelProto) -> dict[str, tuple[int, int]]:
    text = next((each.value for each in model.metadata_props if each.key == RANGES_KEY), "{}")
    with suppress(ValueError, TypeError, AttributeError):
        ranges = {name: (int(low), int(high)) for name, (low, high) in json.loads(text).items()}
        return {name: (low, high) for name, (low, high) in ranges.items() if 0 < low <= high}
    return {}


def declared_axes(
    value: onnx.ValueInfoProto, ranges: Mapping[str, tuple[int, int]], rank: int | None
) -> list[int | DynamicAxis] | None:
    """`rank` serves for an input that states none. None if there is neither."""

    def declared(number: int, axis: onnx.TensorShapeProto.Dimension) -> int | DynamicAxis:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return axis.dim_value
        if axis.dim_param in _UNNAMED:
            return DynamicAxis(Symbol(f"{value.name}_{number}"))
        match = _DERIVED.fullmatch(axis.dim_param)
        factor, name, sign, offset = match.groups() if match else (None, axis.dim_param, "", "")
        symbol = Symbol(name, *ranges.get(name, (1, None)))
        return DynamicAxis(symbol, int(factor or 1), int(sign + offset) if sign else 0)

    if value.type.tensor_type.HasField("shape"):
        return [declared(*each) for each in enumerate(value.type.tensor_type.shape.dim)]
    unknown = onnx.TensorShapeProto.Dimension()
    return None if rank is None else [declared(number, unknown) for number in range(rank)]


def examples_to_try(shapes: InputShapes) -> list[Choice]:
    """Small sizes come first. Some graphs need large images, and some take only one row."""
    small, found = shapes.example(), list[Choice]()
    for fewest_rows in False, True:
        for longest in False, True:
            choice = {
                symbol: (values[0] if fewest_rows else small[symbol])
                if symbol in shapes.rows
                else (values[-1] if longest else small[symbol])
                for symbol, values in shapes.values.items()
            }
            found += [choice] * (choice not in found)
    return found


def tie_equal_axes(shapes: InputShapes, example: Choice, runs: Callable[[Choice], bool]) -> None:
    """Ties the axes that the file names apart, or not at all, though the graph needs them equal."""

    def can_change(symbols: Sequence[Symbol]) -> bool:
        now = example[symbols[0]]
        values = shapes.values[symbols[0]]
        other = now + values.step if now < values[-1] else now - values.step
        return runs({**example, **dict.fromkeys(symbols, other)})

    alike: dict[tuple[int, int], dict[Symbol, None]] = defaultdict(dict)
    for _, number, axis in shapes.dynamic_axes():
        if len(shapes.values[axis.symbol]) > 1:
            alike[number, example[axis.symbol]][axis.symbol] = None
    for group in alike.values():
        left = [symbol for symbol in group if symbol in shapes.values]
        bound = [symbol for symbol in left if len(left) > 1 and not can_change([symbol])]
        # The smallest sets that can change together. An encoder and a decoder each have their own.
        while len(bound) > 1:
            sets = (c for n in range(1, len(bound)) for c in combinations(bound[1:], n))
            tried = ([bound[0], *others] for others in chain(islice(sets, _MOST_SETS), [bound[1:]]))
            if tied := next(filter(can_change, tried), None):
                shapes.tie(tied)
            bound = [symbol for symbol in bound if symbol not in (tied or bound[:1])]
