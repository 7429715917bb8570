"""Splits nested arguments and results into their tensors and a tree that says how they nest."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.dtypes import from_numpy, torch_dtype
from firebrick.export.ops.autocast import is_half
from firebrick.export.recipe import DynamicShapes, Example
from firebrick.export.symbolic import is_symbolic, size_of, symint
from firebrick.export.symbolic.dynamic_shapes import Shape, free_shapes, with_dims
from firebrick.export.symbolic.nodes import SYMBOLIC
from firebrick.export.torch_compat import is_or_wraps_fake
from firebrick.export.trace.argument_writes import ArgumentWrites
from firebrick.export.trace.fast_paths import fast_path_results
from firebrick.export.trace.floats import Number, holds_number, numbers_as_floats
from firebrick.export.trace.recorder import is_tracing
from firebrick.export.trace.size_numbers import tensor_of
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import FreeDim, Tree


class Fixed(float):
    """A float argument that is a constant of the brick, as an int is."""


class Arguments:
    """One example of a call. Its arrays and floats are inputs; other leaves are constants.

    `dims` are its free dimensions in the order of their slots, and `shapes` has each input's shape
    in terms of them.
    """

    def __init__(
        self, example: Example, names: Sequence[str], dynamic_shapes: DynamicShapes | None = None
    ) -> None:
        self.positional = not isinstance(example, Mapping)
        pairs = (
            example.items() if isinstance(example, Mapping) else zip(names, example, strict=False)
        )
        self._values = dict(pairs)
        self.leaves: dict[str, Any] = {}
        self.trees = {k: flatten(v, k, self.leaves, floats=True) for k, v in self._values.items()}
        fixed = {path: tuple(getattr(leaf, "shape", ())) for path, leaf in self.leaves.items()}
        self.dims, self.shapes = free_shapes(dynamic_shapes, self.trees, fixed)

    def with_sizes(
        self, dims: Sequence[FreeDim], shapes: Sequence[Shape] | None = None
    ) -> "Arguments":
        """The same example with other free dimensions. Without `shapes`, only ranges change."""
        other = copy.copy(self)
        other.dims = list(dims)
        other.shapes = with_dims(self.shapes, dims) if shapes is None else list(shapes)
        return other

    def fixed(self) -> "Arguments":
        """The same example with no free dimension."""
        return self.with_sizes([], [tuple(tensor.shape) for tensor in self.tensors()])

    def traced(self) -> list[Tensor]:
        """Meta tensors like the inputs, with a SymInt for each free size."""
        return [
            torch.empty(list(map(symint, shape)), dtype=tensor.dtype, device="meta")
            for shape, tensor in zip(self.shapes, self.tensors(), strict=True)
        ]

    def tensors(self) -> list[Tensor]:
        """The inputs as a brick takes them: a float is a float64 of rank 0."""
        return list(map(_as_tensor, self.leaves.values()))

    def call(self, function: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        """Calls `function` with `leaves` in place of the example's inputs, nested as those are."""
        given = list(map(_as_given, leaves, self.leaves.values()))
        values, named = self._around(given), dict(zip(self.leaves, given, strict=True))
        writes = ArgumentWrites(named) if is_tracing() else None
        with numbers_as_floats() if holds_number(given) else nullcontext(), fast_path_results():
            result = function(*values.values()) if self.positional else function(**values)
        if writes:
            writes.check(self.trees, self._around(given), values, result)
        return result

    def _around(self, leaves: Sequence[Any]) -> dict[str, Any]:
        supply = iter(leaves)
        return {k: refill(self.trees[k], v, supply) for k, v in self._values.items()}


def parameter_names(function: Callable[..., Any], count: int, skip: int = 0) -> list[str]:
    """What a function calls its positional arguments, after the first `skip`."""
    parameters = inspect.signature(function).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arg")
    return (named[skip:] + [f"{rest}{number}" for number in range(count)])[:count]


def flatten(value: Any, path: str, leaves: dict[str, Any], *, floats: bool = False) -> Tree:
    """Adds each array to `leaves` under its path."""
    if isinstance(value, Fixed):
        return {"constant": float(value)}
    if isinstance(value, SYMBOLIC):
        value = tensor_of(size_of(value)) if is_symbolic(value) else size_of(value)
    value = value.tensor if type(value) is Number else value
    if isinstance(value, Tensor | np.ndarray) or (
        floats and isinstance(value, float | np.floating)
    ):
        if path in leaves:
            raise BuildError(f"Two arrays are both called {path}; rename a key.")
        leaves[path] = value
        return {"array": len(leaves) - 1}
    if isinstance(value, str | int | float | np.generic | None):
        return {"constant": value.item() if isinstance(value, np.generic) else value}
    if isinstance(value, tuple | list) and not _field_names(value):
        items = [
            flatten(item, f"{path}[{i}]", leaves, floats=floats) for i, item in enumerate(value)
        ]
        return {"tuple" if isinstance(value, tuple) else "list": items}
    kind, fields = _fields(value, path, is_input=floats)
    return {
        kind: [[k, flatten(v, f"{path}.{k}", leaves, floats=floats)] for k, v in fields.items()]
    }


def _field_names(value: Any) -> Sequence[str]:
    """The field names of a named tuple, or of the result of torch.max and the like."""
    return getattr(type(value), "__match_args__", ())


def _fields(value: Any, path: str, *, is_input: bool) -> tuple[str, Mapping[Any, Any]]:
    if isinstance(value, tuple):
        return "namedtuple", dict(zip(_field_names(value), value, strict=True))
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value):
            raise BuildError(
                f"{path} has the keys {list(value)}; keys must be strings or integers."
            )
        return "record" if dataclasses.is_dataclass(value) else "dict", value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "record", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if not is_input and (holding := _fields_with_tensors(value, depth=4)):
        return "record", holding
    raise BuildError(
        f"{path} is a {type(value).__name__}. Arguments and results can hold tensors, numbers, "
        "strings and None, in tuples, lists, dicts and dataclasses."
    )


def _fields_with_tensors(value: Any, depth: int) -> dict[Any, Any]:
    """The attributes or items that hold tensors, in an object such as a returned KV cache."""
    if isinstance(value, Mapping):
        fields = dict(value)
    else:
        fields = dict(enumerate(value)) if isinstance(value, tuple | list) else {}
    fields = fields or ({} if callable(value) else getattr(value, "__dict__", {}))
    return {
        key: item
        for key, item in fields.items()
        if isinstance(item, Tensor) or (depth and _fields_with_tensors(item, depth - 1))
    }


def refill(tree: Tree, value: Any, supply: Iterator[Any]) -> Any:
    """Rebuilds `value`, whose structure is `tree`, with its arrays taken from `supply`."""
    ((kind, content),) = tree.items()
    if kind in ("array", "constant"):
        return next(supply) if kind == "array" else value
    if isinstance(value, tuple | list):
        trees = [child for _, child in content] if kind == "namedtuple" else content
        items = [refill(child, item, supply) for child, item in zip(trees, value, strict=True)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, child in content:
            mapping[key] = refill(child, value[key], supply)
        return mapping
    record = copy.copy(value)
    for key, child in content:
        object.__setattr__(record, key, refill(child, getattr(value, key), supply))
    return record


def _as_given(leaf: Any, example: Any) -> Any:
    """Converts a brick's input back to the example's type: a Python float or a 16-bit tensor."""
    if isinstance(leaf, Tensor) and isinstance(example, float | np.floating):
        return Number(leaf) if is_or_wraps_fake(leaf) else leaf.item()
    is_16_bit = isinstance(example, np.ndarray) and example.dtype.name in ("float16", "bfloat16")
    if isinstance(leaf, Tensor) and (is_16_bit or is_half(example)):
        return leaf.to(torch_dtype(example.dtype) if is_16_bit else example.dtype)
    return leaf


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        if leaf.is_meta:
            raise BuildError("An example is on the meta device. Only the model may be.")
        return leaf.detach().cpu().float() if is_half(leaf) else leaf.detach().cpu()
    if isinstance(leaf, np.ndarray):
        native = np.array(leaf, leaf.dtype.newbyteorder("="), order="C")
        return _as_tensor(from_numpy(native))
    return torch.tensor(float(leaf), dtype=torch.float64)
