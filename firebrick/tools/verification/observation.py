"""What one call did, in a form that both a brick and eager torch can give."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from firebrick.export.capture.call import Call
from firebrick.export.capture.out_of_core import values_of
from firebrick.export.pytrees import flatten
from firebrick.export.tensors.deferred import Values, pieces, same_values
from firebrick.runtime.manifest import Tree
from firebrick.tools.verification.tolerance import largest, wide

# A gradient's scale is at least this fraction of the largest gradient's, since one that is zero in
# theory holds only rounding noise from the others.
GRADIENT_SCALE = 1e-2

Arrays = dict[str, Values]
Key = tuple[str, str]
"""A tensor's kind (output, loss, gradient or buffer) and its name."""


@dataclass
class Observation:
    tensors: dict[Key, Values] = field(default_factory=dict)
    layout: dict[str, str] = field(default_factory=dict)
    """The result's containers and Python constants, in words, by path."""

    @staticmethod
    def of(call: Call, result: Any) -> "Observation":
        """A loss's result is `(loss, aux)`."""
        leaves: dict[str, Any] = {}
        value, path = (result[1], "aux") if call.is_loss else (result, "output")
        layout = dict(_layout(flatten(value, path, leaves), path))
        tensors = {("loss", "loss"): result[0]} if call.is_loss else {}
        tensors |= {("output", name): leaf for name, leaf in leaves.items()}
        return Observation({key: _array(leaf) for key, leaf in tensors.items()}, layout)

    def add(self, kind: str, arrays: Mapping[str, Values]) -> None:
        self.tensors |= {(kind, name): array for name, array in arrays.items()}

    def floats_as_in(self, brick: "Observation") -> None:
        """Turns eager's Python float results into arrays, where the brick returns arrays.

        A brick takes a float argument as an array, so a result computed from it is one too.
        """
        arrays = brick.named("output")
        for path in self.layout.keys() & arrays.keys():
            with suppress(ValueError):  # it is no number
                number = float(self.layout[path])
                self.tensors["output", path] = np.asarray(number, arrays[path].dtype)
                del self.layout[path]

    def named(self, kind: str) -> Arrays:
        return {key[1]: array for key, array in self.tensors.items() if key[0] == kind}

    def is_finite(self, *kinds: str) -> bool:
        arrays = (array for kind in kinds for array in self.named(kind).values())
        return all(np.isfinite(piece).all() for array in arrays for piece in pieces(array))

    def has_nan(self) -> bool:
        return any(
            np.isnan(piece).any() for each in self.tensors.values() for piece in pieces(each)
        )

    def least_scales(self) -> dict[str, float]:
        sizes = map(largest, self.named("gradient").values())
        return {"gradient": GRADIENT_SCALE * max(sizes, default=0.0)}


class FirstResults(NamedTuple):
    """What a training call gave on its example, from the brick's own state, and on which rungs."""

    tensors: dict[Key, Values]
    rungs: list[str]


def identical(a: Mapping[Any, Values], b: Mapping[Any, Values]) -> bool:
    return a.keys() == b.keys() and all(same_values(a[key], b[key]) for key in a)


def _array(leaf: Any) -> np.ndarray:
    return wide(np.asarray(values_of(leaf) if isinstance(leaf, torch.Tensor) else leaf))


def _layout(tree: Tree, path: str) -> Iterator[tuple[str, str]]:
    ((kind, content),) = tree.items()
    if kind == "constant":
        yield path, repr(content)
    elif kind in ("tuple", "list"):
        yield path, f"a {kind} of {len(content)}"
        for index, child in enumerate(content):
            yield from _layout(child, f"{path}[{index}]")
    elif kind != "array":
        yield path, f"the fields {[key for key, _ in content]}"
        for key, child in content:
            yield from _layout(child, f"{path}.{key}")
