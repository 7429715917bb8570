"""Other batches made from a recipe's example, kept inside the example's own range of values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.examples import Arguments


def example_leaves(arguments: Arguments) -> list[Any]:
    """Tensors, but Python floats stay floats, as the model expects."""
    pairs = zip(arguments.leaves.values(), arguments.tensors(), strict=True)
    return [float(leaf) if isinstance(leaf, float) else tensor for leaf, tensor in pairs]


def varied(leaves: Sequence[Any], step: int, generator: torch.Generator) -> list[Any]:
    """Floats shrink by up to half; ids, labels and masks rotate along each axis."""
    return [
        leaf.roll([step] * leaf.ndim, list(range(leaf.ndim)))
        if is_discrete(leaf) and leaf.ndim
        else shrunk(leaf, 0.5, generator)
        for leaf in leaves
    ]


def shrunk(leaf: Any, most: float, generator: torch.Generator) -> Any:
    """Each float moved towards zero by up to the fraction `most`. Signs and zeros stay."""
    if isinstance(leaf, float):
        return leaf * (1 - most * torch.rand((), generator=generator).item())
    if is_discrete(leaf):
        return leaf
    return leaf * (1 - most * torch.rand(leaf.shape, generator=generator))


def is_discrete(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or leaf.is_complex():
        return False
    return not leaf.is_floating_point() or bool((leaf == leaf.round()).all())
