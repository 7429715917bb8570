"""The batches of a verification: the example, the user's own, and others made from the example."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.pytrees import Arguments
from firebrick.export.recipe import Example
from firebrick.export.tensors.deferred import DeferredTensor, Values, pieces, read
from firebrick.runtime.errors import ArgumentError, ShapeError
from firebrick.runtime.execution.pytrees import collect
from firebrick.runtime.execution.shapes import table_for
from firebrick.runtime.format.arrays import as_array, cast
from firebrick.runtime.manifest import Table
from firebrick.runtime.sizes import encode

NUDGE = 1e-3  # a relative change that moves values off a non-differentiable point
SHAKE = 0.1  # an absolute change to weights that all hold one value


def example_leaves(arguments: Arguments) -> list[Any]:
    """The example's inputs as tensors. Python floats stay floats, as the model expects."""
    pairs = zip(arguments.leaves.values(), arguments.tensors(), strict=True)
    return [float(leaf) if isinstance(leaf, float) else tensor for leaf, tensor in pairs]


def fitted(arguments: Arguments, batch: Example) -> list[Any] | None:
    """A real batch's leaves in the example's dtypes, or None if it does not fit the call."""
    trees = arguments.trees
    values = batch if isinstance(batch, Mapping) else dict(zip(trees, batch, strict=False))
    if len(batch) != len(trees) or values.keys() != trees.keys():
        return None
    given: list[Any] = []
    try:
        for name, tree in trees.items():
            collect(tree, values[name], name, given)
    except ArgumentError:
        return None
    arrays = list(map(as_array, given, arguments.leaves))
    likes = [tensor.numpy(force=True) for tensor in arguments.tensors()]
    if table_of(arguments, arrays) is None:
        return None
    return [
        float(array)
        if isinstance(leaf, float)
        else torch.from_numpy(cast(array, like.dtype, name).copy())
        for (name, leaf), array, like in zip(arguments.leaves.items(), arrays, likes, strict=True)
    ]


def table_of(arguments: Arguments, leaves: Sequence[Any]) -> Table | None:
    """The free dimensions' values in a batch, or None if its shapes do not fit the call."""
    pairs = zip(arguments.leaves, arguments.shapes, strict=True)
    inputs = [{"name": name, "shape": [], "sizes": list(map(encode, each))} for name, each in pairs]
    program: Any = {"inputs": inputs, "dims": arguments.dims}
    try:
        return table_for(program, [np.shape(leaf) for leaf in leaves])
    except ShapeError:
        return None


def variants(leaf: Any, step: int, generator: torch.Generator) -> list[Any]:
    """Other values for an example input that are probably valid, the most revealing first."""
    if isinstance(leaf, float):
        found = variants(torch.tensor(leaf, dtype=torch.float64), step, generator)
        return [each.item() for each in found]
    if not leaf.numel():
        return []
    uniform = torch.rand(leaf.shape, generator=generator)
    is_float = leaf.is_floating_point() or leaf.is_complex()
    found = []
    if is_float and is_constant(leaf) and not leaf.any():
        found.append(uniform.to(leaf.dtype))
    elif is_float and (is_constant(leaf) or not is_whole(leaf)):
        # Scaling by one factor keeps a sorted tensor sorted, and a symmetric one symmetric.
        found += [] if _is_sorted(leaf) else [leaf * (1 - uniform / 2)]
        found.append(leaf * (1 - uniform.flatten()[0] / 2))
    if is_constant(leaf):
        # Each row keeps its first element, so that no mask hides a whole row.
        changes = torch.ones(leaf.shape, dtype=torch.bool)
        if leaf.ndim and leaf.shape[-1] > 1:
            changes = uniform < 0.5
            changes[..., 0], changes.view(-1)[-1] = False, True
        found += [torch.where(changes, other, leaf) for other in _neighbours(leaf)]
    elif is_float and _is_sorted(leaf):
        found.append(leaf / 2)
    else:
        axes = list(range(leaf.ndim))
        for chosen in (axes, axes[:1], axes[-1:]):
            found += [leaf.roll([shift] * len(chosen), chosen) for shift in {step, 1}][::-1]
    return distinct([leaf, *found])[1:]


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    found: list[Tensor] = []
    for each in tensors:
        if not any(torch.equal(each, known) for known in found):
            found.append(each)
    return found


def nudged(leaf: Any, phase: float) -> Any:
    """Perturbs floats by up to `NUDGE`, keeping their ties and their order.

    Round values, those that bfloat16 holds exactly, do not move.
    """
    if isinstance(leaf, float) or not leaf.is_floating_point():
        return leaf
    moved = leaf * (1 + NUDGE * torch.sin(phase + 0.3 / NUDGE * leaf.abs().log()))
    return torch.where((leaf == leaf.bfloat16()) | ~leaf.isfinite(), leaf, moved)


class Nudged(DeferredTensor):
    def __init__(self, values: Values, phase: float) -> None:
        super().__init__(values.shape, values.dtype)
        self._values, self._phase = values, phase

    def read(self, start: int, stop: int) -> np.ndarray:
        return nudged(torch.tensor(read(self._values, start, stop)), self._phase).numpy()


class Shaken(DeferredTensor):
    """A tensor with each element moved by up to `SHAKE`, as a function of its position."""

    def __init__(self, values: Values) -> None:
        super().__init__(values.shape, values.dtype)
        self._values = values

    def read(self, start: int, stop: int) -> np.ndarray:
        moves = SHAKE * np.sin(np.square(np.arange(start + 1.0, stop + 1)))
        return (read(self._values, start, stop) + moves).astype(self.dtype)


def holds_one_value(values: Values) -> bool:
    first = read(values, 0, min(1, values.size))
    return bool(values.size) and all((piece == first).all() for piece in pieces(values))


def nudged_batch(leaves: Sequence[Any], generator: torch.Generator) -> tuple[list[Any], float]:
    """Returns the perturbed batch, and the phase with which to perturb the weights.

    A constant dummy input would stay constant, so it is replaced by a variant.
    """
    phase = 2 * math.pi * torch.rand((), generator=generator).item()
    return [
        next(iter(variants(leaf, 1, generator)), leaf) if _is_dummy(leaf) else nudged(leaf, phase)
        for leaf in leaves
    ], phase


def is_constant(leaf: Tensor) -> bool:
    return bool((leaf == leaf.flatten()[0]).all())


def _is_dummy(leaf: Any) -> bool:
    is_floats = isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() > 1
    return is_floats and is_constant(leaf)


def _neighbours(leaf: Tensor) -> list[Tensor]:
    value = leaf.flatten()[0]
    if leaf.dtype == torch.bool:
        return [~value]
    if leaf.is_complex():
        return []
    options = [value.item() - 1, value.item() + 1] if value.item() > 0 else [0, 1]
    limit = math.inf if leaf.is_floating_point() else torch.iinfo(leaf.dtype).max
    return [torch.tensor(option, dtype=leaf.dtype) for option in options if option <= limit]


def is_whole(leaf: Tensor) -> bool:
    if not leaf.is_floating_point():
        return not leaf.is_complex()
    return bool((leaf == leaf.round()).all())


def _is_sorted(leaf: Tensor) -> bool:
    if leaf.is_complex() or not leaf.ndim or leaf.shape[-1] < 3:
        return False
    return bool((leaf.diff() > 0).all())
