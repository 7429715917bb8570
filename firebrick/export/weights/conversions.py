"""Gives a checkpoint's tensors the names and layouts that a model of transformers has them in."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from firebrick.export.dtypes import as_numpy, from_numpy
from firebrick.export.tensors.deferred import put_away
from firebrick.export.weights.checkpoints import Checkpoint
from firebrick.runtime.errors import BuildError


def convert(checkpoint: Checkpoint, model: Any, known: Collection[str]) -> None:
    """Renames and converts the tensors as from_pretrained would. `known` are the model's keys.

    A tensor that is made from others, such as a stack of experts, goes to a temporary file.
    """
    transforms = [] if checkpoint.is_brick else get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    listed = dict.fromkeys(known, True)
    renamed: dict[str, str] = {}
    groups: dict[str, Any] = {}
    for key in sorted(checkpoint.shapes, key=dot_natural_key):
        new, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, listed
        )
        if new not in listed:
            new, pattern = rename_source_key(key, [], [], model.base_model_prefix, listed)
        if pattern is None:
            renamed[key] = new
            continue
        if new not in groups:
            groups[new] = deepcopy(by_pattern[pattern])
        groups[new].add_tensor(new, key, pattern, partial(_loaded, checkpoint, key))
    made = {
        key: put_away(as_numpy(tensor.contiguous()))
        for name, group in groups.items()
        for key, tensor in _converted(checkpoint, name, group, model).items()
    }
    checkpoint.rearrange(renamed, made)


def _loaded(checkpoint: Checkpoint, key: str) -> torch.Tensor:
    return from_numpy(np.asarray(checkpoint.tensor(key, np.dtype("float32"), is_weight=True)))


def _converted(checkpoint: Checkpoint, name: str, group: Any, model: Any) -> Mapping[str, Any]:
    try:
        found = group.convert(name, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError, AttributeError) as error:
        raise BuildError(f"{name} cannot be made from {checkpoint.path}: {error}") from error
    return {key: each[0] if isinstance(each, list) else each for key, each in found.items()}
