"""Fitting a data set to the calls that a brick was built for."""

import hashlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import ArgumentError, InputError, ShapeError
from firebrick.runtime.execution.pytrees import assemble, collect
from firebrick.runtime.execution.signatures import built_rows, signature
from firebrick.runtime.format.arrays import as_array, cast
from firebrick.runtime.manifest import describe
from firebrick.tools.cli.data import Data

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Feed:
    """One program, and the data for each of its inputs."""

    program: manifest.Program
    positional: bool
    arrays: list[np.ndarray]
    axis: int
    split: list[bool]
    """Which inputs are cut into batches. The others go whole to every call."""
    rows: int
    batch_size: int

    def arguments(self, rows: np.ndarray | slice) -> dict[str, Any]:
        index = (*[slice(None)] * self.axis, rows)
        leaves = [a[index] if cut else a for a, cut in zip(self.arrays, self.split, strict=True)]
        return {name: assemble(tree, leaves) for name, tree in self.program["arguments"].items()}

    def call(self, function: Callable[..., Any], rows: np.ndarray | slice) -> Any:
        values = self.arguments(rows)
        return function(*values.values()) if self.positional else function(**values)

    def fingerprint(self) -> dict[str, str]:
        """A digest of each input after its cast, so it does not depend on the file format.

        Raises if a value does not fit the input's dtype.
        """
        found = {name: repr(value) for name, value in constants_of(self.program).items()}
        for slot, array in zip(self.program["inputs"], self.arrays, strict=True):
            name, array = slot["name"], np.atleast_1d(array)
            digest = hashlib.sha256(repr(array.shape).encode())
            step = max(1, _BLOCK_ELEMENTS // max(1, math.prod(array.shape[1:])))
            for start in range(0, len(array), step):
                block = as_array(array[start : start + step], name)
                digest.update(cast(block, np.dtype(slot["dtype"]), name).tobytes())
            found[name] = digest.hexdigest()
        return found


def feeds_for(entry: manifest.Entry, data: Data, axis: int | None, advice: str) -> list[Feed]:
    """The programs that suit the data, the largest batch first.

    The data may have any number of rows along `axis`. `advice` ends the error if only that number
    keeps it from fitting.
    """
    # A program that takes fewer of the data's arrays than another would silently leave some out.
    supplied = [
        set(names) for names in map(_names, entry["programs"]) if set(names) <= {*data.keys()}
    ]
    feeds, errors = [], []
    for program in entry["programs"]:
        if any(set(_names(program)) < names for names in supplied):
            continue
        try:
            feeds.append(_feed(entry, program, data, axis, advice))
        except InputError as error:
            errors.append(error)
    if not feeds:
        # A wrong shape says more than the missing arguments of some other program.
        raise next((error for error in errors if isinstance(error, ShapeError)), errors[0])
    first, *others = (constants_of(feed.program) for feed in feeds)
    for other in others:
        for name in first.keys() & other.keys():
            if first[name] != other[name]:
                raise ArgumentError(
                    f"This brick was built for both {name}={first[name]} and {name}={other[name]}. "
                    "Add one of them to the data arguments."
                )
    feeds = [feed for feed in feeds if _names(feed.program) == _names(feeds[0].program)]
    return sorted(feeds, key=lambda feed: -feed.batch_size)


def rows_axis(spec: manifest.Manifest, entry: manifest.Entry) -> int:
    """The axis of a call's rows.

    It is predict's `batch_axis` if their first inputs have the same shape, and otherwise 0.
    """

    def first_shapes(entry: manifest.Entry) -> set[tuple[int, ...]]:
        return {tuple(s["shape"]) for program in entry["programs"] for s in program["inputs"][:1]}

    predict = spec["predict"]
    if predict and first_shapes(predict) & first_shapes(entry):
        return predict["batch_axis"] or 0
    return 0


def constants_of(program: manifest.Program) -> dict[str, Any]:
    """The arguments that were fixed at build time, by path."""

    def walk(tree: manifest.Tree, path: str) -> Iterator[tuple[str, Any]]:
        ((kind, content),) = tree.items()
        if kind == "constant":
            yield path, content
        elif kind in ("tuple", "list"):
            for index, child in enumerate(content):
                yield from walk(child, f"{path}[{index}]")
        elif kind != "array":
            for key, child in content:
                yield from walk(child, f"{path}.{key}")

    return dict(pair for name, tree in program["arguments"].items() for pair in walk(tree, name))


def _names(program: manifest.Program) -> list[str]:
    return [slot["name"] for slot in program["inputs"]]


def _feed(
    entry: manifest.Entry, program: manifest.Program, data: Data, axis: int | None, advice: str
) -> Feed:
    slots, names, constants = program["inputs"], _names(program), constants_of(program)
    keys = data.keys_for(names)
    if unknown := [name for name in data.named if name not in names and name not in constants]:
        raise ArgumentError(
            f"This brick has no argument {unknown[0]}; it takes {', '.join([*names, *constants])}."
        )
    for name, constant in constants.items():
        if name in data:
            collect({"constant": constant}, data[name], name, [])
    arrays = [_array(data[key], slot) for key, slot in zip(keys, slots, strict=True)]
    pairs = list(zip(slots, arrays, strict=True))
    differing = [slot for slot, array in pairs if list(array.shape) != slot["shape"]]
    cut = axis or 0
    if not differing:
        # Data of exactly the built shapes is passed whole, since nothing shows which axes are rows.
        rows = _batch_size(entry, slots, cut) or 1
        return Feed(program, entry["positional"], arrays, cut, [False] * len(slots), rows, rows)
    batch_size = _batch_size(entry, slots, cut)
    split = [s["shape"][cut : cut + 1] == [batch_size] and not s.get("shared") for s in slots]
    only_rows_differ = all(
        has_rows and _without(array.shape, cut) == _without(slot["shape"], cut)
        for (slot, array), has_rows in zip(pairs, split, strict=True)
        if slot in differing
    )
    if axis is None or not only_rows_differ or not batch_size:
        got = ", ".join(f"{s['name']}: {describe(a.dtype.name, a.shape)}" for s, a in pairs)
        built = "; or ".join(map(signature, entry["programs"]))
        free = "" if axis is None else f"\nOnly the number of rows, on axis {axis}, may differ."
        ending = f"\n{advice}" if only_rows_differ else free
        raise ShapeError(f"The data has {got}; this brick has {built}.{ending}")
    lengths = {s["name"]: a.shape[cut] for (s, a), on in zip(pairs, split, strict=True) if on}
    rows, *other_lengths = set(lengths.values())
    if other_lengths:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ShapeError(f"The arrays need the same number of rows, but {found}.")
    return Feed(program, entry["positional"], arrays, cut, split, rows, batch_size)


def _batch_size(entry: manifest.Entry, slots: list[manifest.Tensor], axis: int) -> int:
    """The built number of rows. Without a `batch_axis`, it is the commonest size on `axis`."""
    if entry["batch_axis"] is not None:
        return built_rows(slots, axis) or 0
    return statistics.mode([s["shape"][axis] for s in slots if len(s["shape"]) > axis] or [0])


def _array(value: Any, slot: manifest.Tensor) -> np.ndarray:
    # A mapped array stays in its own dtype, and is converted a batch at a time.
    is_mapped = isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"
    array = value if is_mapped else as_array(value, slot["name"])
    return array.reshape(()) if not slot["shape"] and array.size == 1 else array


def _without(shape: Any, axis: int) -> tuple[int, list[int]]:
    return len(shape), [size for index, size in enumerate(shape) if index != axis]
