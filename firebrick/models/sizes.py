"""The sizes that a zoo model leaves free. An option that gives a size is that size's bound."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from firebrick.export.frontends.flexible import flexible
from firebrick.export.pytrees import parameter_names
from firebrick.export.recipe import Recipe
from firebrick.export.symbolic import size_of
from firebrick.runtime.sizes import bound, ceil_div

Axes = dict[int, Any]
"""A `Dim` for each free axis of a tensor, as `dynamic_shapes` takes them. None is a fixed axis."""


def free(name: str, most: int, least: int = 1, step: int = 1) -> Any:
    """A `Dim` of the multiples of `step` from `least` to `most`, or None if there is only one.

    A name has one range in all of a recipe's calls. An export of fixed shapes takes `most`.
    """
    dim = flexible(name, ceil_div(least, step), most // step, usual=most // step)
    return dim if dim is None or step == 1 else step * dim


def largest(size: int) -> int:
    """A size's bound in a trace, and otherwise itself. Code that only picks a method asks this."""
    return bound(size_of(size))


def with_free_sizes(recipe: Recipe, axes_of: Callable[[str, Tensor, bool], Axes]) -> Recipe:
    """Gives `dynamic_shapes` to each call that has none.

    `axes_of` takes an argument's name, its example, and whether the call is a loss.
    """

    def freed(call: Any, function: Any, example: Any, skip: int, is_loss: bool = False) -> Any:
        if call.dynamic_shapes is not None or not example:
            return call
        if not isinstance(example, Mapping):
            names = parameter_names(function, len(example), skip)
            example = dict(zip(names, example, strict=True))
        shapes = {name: axes_of(name, x, is_loss) if x.ndim else {} for name, x in example.items()}
        return replace(call, dynamic_shapes=shapes)

    train = {
        name: freed(each, each.loss, each.batch, 1, is_loss=True)
        for name, each in recipe.objectives.items()
    }
    return replace(
        freed(recipe, recipe.model.forward, recipe.inputs, 0),
        train=train if isinstance(recipe.train, Mapping) else train.get("train"),
        methods={name: freed(m, m.fn, m.inputs, 1) for name, m in recipe.methods.items()},
    )
