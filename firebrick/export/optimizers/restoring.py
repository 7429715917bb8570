"""Gives a torch optimizer the settings and counters that a brick has saved."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from firebrick.export.optimizers.rule import Rule
from firebrick.export.optimizers.state import as_written, plain
from firebrick.runtime.manifest import TrainerProgress


def saved_scalars(progress: TrainerProgress, name: str, rule: Rule) -> dict[str, float]:
    """The numbers in a parameter's state, as `put_state` takes them."""
    # Format 1 has only the counts, which are the `step` of those optimizers that have one.
    counts = {"step": {name: progress["steps"][name] or math.nan}}
    scalars = progress.get("scalars", counts)
    return {key: scalars.get(key, {}).get(name, math.nan) for key in rule.scalars}


def put_saved_attributes(optimizer: Optimizer, progress: TrainerProgress, rule: Rule) -> None:
    """`optimizer` is the one that the rule is of, even if that is a member of a list."""
    for each in rule.attributes:
        name = each.key.rpartition(".")[2]
        if (value := progress.get("attributes", {}).get(each.key)) is not None:
            setattr(optimizer, name, as_written(each, value))
        else:
            vars(optimizer).pop(name, None)


def with_saved_settings(
    group: Mapping[str, Any], saved: Mapping[str, Any], rules: list[Rule], *, only_counters: bool
) -> dict[str, Any]:
    """A copy of torch's group with the values of the brick's, in the types that it has now."""
    counters = {x.key for rule in rules for x in rule.hyperparameters if x.first is not None}
    result = {key: value for key, value in group.items() if key not in counters - saved.keys()}
    for key in (counters if only_counters else saved.keys() - {"params"}) & saved.keys():
        own, value = group.get(key), plain(saved[key])
        if key in group and (plain(own) == value or not _is_plain(own)):
            continue  # of any other object, a brick has only a description
        result[key] = _like(own, value)
    return result


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, str) or not isinstance(plain(value), str)


def _like(own: Any, value: Any) -> Any:
    if isinstance(own, tuple | list) and isinstance(value, tuple) and len(own) == len(value):
        return (list if isinstance(own, list) else tuple)(map(_like, own, value))
    return own.new_tensor(value).reshape(own.shape) if isinstance(own, Tensor) else value
