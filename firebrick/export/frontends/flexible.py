"""Free dimensions that Firebrick chose itself, which a build may narrow to what the model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.pytrees import Arguments
from firebrick.export.recipe import FlexibleDim, Recipe, Shapes
from firebrick.export.symbolic.ranges import Ranges
from firebrick.export.torch_compat import tree_leaves, tree_map_only
from firebrick.runtime import sizes
from firebrick.runtime.manifest import Manifest, entries


def flexible(name: str, low: int, high: int, usual: int) -> FlexibleDim | None:
    """None, as for a fixed axis, if the range has only one size."""
    return FlexibleDim(name, low, high, min(max(usual, low), high)) if low < high else None


def flexible_dims(recipe: Recipe) -> dict[str, FlexibleDim]:
    """By name, in order of first use."""
    owners: tuple[Any, ...] = (recipe, *recipe.objectives.values(), *recipe.methods.values())
    found = (getattr(x, "root", x) for each in owners for x in tree_leaves(each.dynamic_shapes))
    return {dim.__name__: dim for dim in found if isinstance(dim, FlexibleDim)}


def at_usual_sizes(recipe: Recipe, *, fixed: bool) -> Recipe:
    """The recipe with examples of the flexible dimensions' usual sizes."""
    usual = {name: dim.usual for name, dim in flexible_dims(recipe).items()}
    return with_ranges(recipe, {name: (n, n) for name, n in usual.items() if fixed}, usual)


def as_built(recipe: Recipe, manifest: Manifest) -> Recipe:
    """The recipe with its flexible dimensions narrowed as they were for this brick."""
    programs = (program for entry in entries(manifest).values() for program in entry["programs"])
    built = {d["name"]: (d["min"], d["max"]) for each in programs for d in each.get("dims", [])}
    ranges = {}
    for name, dim in flexible_dims(recipe).items():
        low, high = built.get(name, (dim.usual, dim.usual))
        if dim.min <= low <= dim.usual <= high <= dim.max and high - low < dim.max - dim.min:
            ranges[name] = low, high
    return with_ranges(recipe, ranges)


def with_ranges(recipe: Recipe, ranges: Ranges, wanted: Mapping[str, int] | None = None) -> Recipe:
    """The recipe with other ranges for some flexible dimensions, and examples that lie in them.

    `wanted` has new sizes for the examples, by the dimensions' names.
    """
    if not ranges and not wanted:
        return recipe
    old = flexible_dims(recipe)
    new = {name: flexible(name, *ends, old[name].usual) for name, ends in ranges.items()}

    def narrowed(dim: Any) -> Any:
        root = getattr(dim, "root", dim)
        own = new.get(root.__name__, root)
        return dim if own is root else own if own is None or dim is root else dim.fn(own)

    def example(arguments: Arguments) -> Any:
        table = []
        for dim in arguments.dims:
            low, high = ranges.get(dim["name"], (dim["min"], dim["max"]))
            table.append(min(max((wanted or {}).get(dim["name"], dim["example"]), low), high))
        leaves = [
            resized(x, [sizes.evaluate(size, table) for size in shape])
            for x, shape in zip(arguments.tensors(), arguments.shapes, strict=True)
        ]
        return arguments.call(lambda *args, **kwargs: kwargs or args, leaves)

    def changes(owner: Any, field: str, calls: Sequence[Call]) -> dict[str, Any]:
        if owner.dynamic_shapes is None or not calls:
            return {}
        examples = [example(call.arguments) for call in calls]
        return {
            field: Shapes(*examples) if len(examples) > 1 else examples[0],
            "dynamic_shapes": tree_map_only(Dim, narrowed, owner.dynamic_shapes),
        }

    objectives = {
        name: replace(each, **changes(each, "batch", loss_calls(recipe, name, None)))
        for name, each in recipe.objectives.items()
    }
    methods = {
        name: replace(each, **changes(each, "inputs", method_calls(recipe, name)))
        for name, each in recipe.methods.items()
    }
    own = changes(recipe, "inputs", predict_calls(recipe))
    return replace(recipe, train=objectives or None, methods=methods, **own)


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cuts each axis short, or repeats it."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x
