"""A deep model cut down to its distinct blocks, which is far quicker to check."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.state import twin_of
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.torch_compat import (
    children_of,
    forward_hooks_of,
    forward_pre_hooks_of,
    set_children,
)

# How many of each kind of block are kept. The second shows that a block can feed the next.
KEPT = 2
_POSITION = re.compile(r"(^|_)(idx|index|id|number)$")


@contextmanager
def without_repeats(recipe: Recipe) -> Iterator[Recipe | None]:
    """Removes the repeated blocks from the model for the time being, and yields its recipe.

    Yields None if no block repeats.
    """
    whole = {
        module: children_of(module)
        for module in recipe.model.modules()
        if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    }
    cut = {module: dict(_distinct(children)) for module, children in whole.items()}
    if cut == whole:
        yield None
        return
    try:
        for module, children in cut.items():
            set_children(module, children)
        left = set(map(id, recipe.model.parameters()))
        objectives = {name: _only(each, left) for name, each in recipe.objectives.items()}
        yield replace(recipe, train=objectives or None, init=None)
    finally:
        for module, children in whole.items():
            set_children(module, children)


def _distinct(children: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    seen: Counter[Hashable] = Counter()
    for name, child in children.items():
        has_weights = child is not None and next(child.parameters(), None) is not None
        key = _structural_key(child) if has_weights else name
        seen[key] += 1
        if seen[key] <= KEPT:
            yield name, child


def _structural_key(block: nn.Module) -> tuple[Any, ...]:
    """A key from the block's classes, tensors and settings, leaving out its position."""
    tensors = (*block.parameters(), *block.buffers())
    return (
        tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors),
        tuple(
            (type(module), len(forward_hooks_of(module)), len(forward_pre_hooks_of(module)))
            for module in block.modules()
        ),
        tuple(
            (key, repr(value))
            for module in block.modules()
            for key, value in vars(module).items()
            if not key.startswith("_") and not _POSITION.search(key)
            if isinstance(value, int | float | str | tuple | None) or callable(value)
        ),
    )


def _only(objective: Objective, parameters: set[int]) -> Objective:
    optimizer = []
    for member in members_of(objective.optimizer):
        groups = [
            {**group, "params": [each for each in group["params"] if id(each) in parameters]}
            for group in member.param_groups
        ]
        optimizer.append(twin_of(member, groups))
        optimizer[-1].state.update(member.state)
    return replace(
        objective, optimizer=optimizer, scheduler="manual", total_steps=None, scheduler_interval=1
    )
