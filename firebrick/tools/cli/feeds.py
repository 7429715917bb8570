"""Fitting a data set to the calls that a brick was built for."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime import manifest, sizes
from firebrick.runtime.errors import ArgumentError, InputError, ShapeError
from firebrick.runtime.execution.pytrees import assemble, collect
from firebrick.runtime.execution.shapes import Axis, table_for
from firebrick.runtime.execution.signatures import signature
from firebrick.runtime.format.arrays import as_array, cast
from firebrick.runtime.manifest import describe
from firebrick.tools.cli.data import Data

_BLOCK_ELEMENTS = 1 << 20
_ONE_VALUE = "A norm has only 1 value per channel"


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
    batch_sizes: range
    """The numbers of rows that one call takes."""

    @property
    def batch_size(self) -> int:
        """The largest batch that the data fills, or else the smallest."""
        allowed = self.batch_sizes
        return allowed[max(bisect_right(allowed, self.rows) - 1, 0)]

    @property
    def has_fixed_rows(self) -> bool:
        pairs = zip(self.program["inputs"], self.split, strict=True)
        return not sizes.is_free(*(manifest.sizes_of(s)[self.axis] for s, cut in pairs if cut))

    def holding(self, rows: int) -> int:
        """The smallest batch that holds this many rows, or else the largest."""
        return Axis(0, self.batch_sizes, None).fitting(rows)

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

    The data may have any number of rows along `axis`. If that is None it must fit one call, and
    `advice` ends the error if only its number of rows keeps it from fitting.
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
    return sorted(feeds, key=lambda feed: -feed.batch_sizes[-1])


def rows_axis(spec: manifest.Manifest, entry: manifest.Entry) -> int:
    """The axis of a call's rows.

    It is predict's `batch_axis` if their first inputs have the same fixed sizes, and otherwise 0.
    """

    def first_shapes(entry: manifest.Entry) -> list[tuple[int, ...]]:
        return [manifest.sizes_of(s) for each in entry["programs"] for s in each["inputs"][:1]]

    def are_alike(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) and all(m == n or sizes.is_free(m, n) for m, n in pairs)

    predict = spec["predict"]
    if predict and any(are_alike(a, b) for a in first_shapes(predict) for b in first_shapes(entry)):
        return predict["batch_axis"] or 0
    return 0


def freeing_rows(feed: Feed) -> str:
    """How to build a brick whose rows are fixed so that they are free."""
    return _freeing(feed.axis, feed.batch_sizes[-1])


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
    shapes, cut = [array.shape for array in arrays], axis or 0
    size = _rows_size(entry, slots, cut)
    allowed, split = Axis.of(size).lengths, _having(size, slots, cut)
    misfit = _misfit(program, shapes)
    if not misfit and (axis is None or not sizes.is_free(size)):
        # Data that fits as it is goes whole, since nothing shows which of its axes are rows.
        rows = next((s[cut] for s, on in zip(shapes, split, strict=True) if on), size) or 1
        whole = [False] * len(slots)
        return Feed(program, entry["positional"], arrays, cut, whole, rows, range(rows, rows + 1))
    one_batch = [
        (*shape[:cut], allowed[-1], *shape[cut + 1 :]) if on and len(shape) > cut else shape
        for shape, on in zip(shapes, split, strict=True)
    ]
    other_misfit = _misfit(program, one_batch) if size else misfit
    if axis is None or other_misfit:
        pairs = zip(names, arrays, strict=True)
        got = ", ".join(f"{name}: {describe(a.dtype.name, a.shape)}" for name, a in pairs)
        built = "; or ".join(map(signature, entry["programs"]))
        if other_misfit:
            ending = other_misfit + f" The rows lie on axis {axis}." * (axis is not None)
        elif sizes.is_free(size):
            ending = f"{misfit} {advice}"
        else:
            ending = f"{advice} For fewer rows in one call, {_freeing(cut, size)}."
        raise ShapeError(f"The data has {got}; this brick has {built}.\n{ending}")
    lengths = {name: s[cut] for name, s, on in zip(names, shapes, split, strict=True) if on}
    rows, *other_lengths = set(lengths.values())
    if other_lengths:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ShapeError(f"The arrays need the same number of rows, but {found}.")
    if allowed[0] == 1 < allowed[-1] and _needs_two_rows(program):
        allowed = allowed[1:]
    return Feed(program, entry["positional"], arrays, cut, split, rows, allowed)


def _misfit(program: manifest.Program, shapes: Sequence[Sequence[int]]) -> str:
    """Why one call does not take these shapes, or the empty string if it does."""
    try:
        table_for(program, shapes)
    except ShapeError as error:
        return str(error)
    return ""


def _rows_size(entry: manifest.Entry, slots: list[manifest.Tensor], axis: int) -> int:
    """The built number of rows, which may be free, or 0 if the inputs have none.

    Under a `batch_axis` it is the first input's size on `axis`. Otherwise it is the commonest, of
    the free ones if the first is free. One that also decides another axis cannot be cut.
    """
    shapes = list(map(manifest.sizes_of, slots))
    found = [shape[axis] for shape in shapes if len(shape) > axis]
    if not found or entry["batch_axis"] is not None:
        return found[0] if found else 0
    size = max(filter(sizes.is_free, found) if sizes.is_free(found[0]) else found, key=found.count)
    others = (n for shape in shapes for at, n in enumerate(shape) if (at, n) != (axis, size))
    return 0 if set(sizes.dims_of(size)) & set(sizes.dims_of(*others)) else size


def _having(rows: int, slots: list[manifest.Tensor], axis: int) -> list[bool]:
    return [manifest.sizes_of(s)[axis : axis + 1] == (rows,) and not s.get("shared") for s in slots]


def _needs_two_rows(program: manifest.Program) -> bool:
    """BatchNorm trains on any number of free rows but one, which it refuses as torch does."""
    return any(check["message"].startswith(_ONE_VALUE) for check in program["checks"])


def _freeing(axis: int, most: int) -> str:
    rows = f'{{{axis}: torch.export.Dim("rows", max={most})}}'
    return f"build with dynamic_shapes=, giving {rows} for each input that has rows"


def _array(value: Any, slot: manifest.Tensor) -> np.ndarray:
    # A mapped array stays in its own dtype, and is converted a batch at a time.
    is_mapped = isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"
    array = value if is_mapped else as_array(value, slot["name"])
    return array.reshape(()) if not slot["shape"] and array.size == 1 else array
