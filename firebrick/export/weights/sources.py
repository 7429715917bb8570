"""Where each of a recipe's tensors gets its values: its file, the model, or its initialisers."""

import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.dtypes import numpy_dtype
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import DeferredTensor, same_values
from firebrick.export.tensors.quantized import Dequantized
from firebrick.export.weights.checkpoints import Checkpoint
from firebrick.export.weights.decoder_caches import caches_in
from firebrick.export.weights.initialisers import initial_values
from firebrick.export.weights.peft import saved_adapter_tensors
from firebrick.export.weights.peft_keys import base_keys, require_independent_of_base, unwrapped
from firebrick.export.weights.quantize import (
    IN_GROUPS,
    Known,
    forms_of,
    output_axes,
    parts_in,
    quantize,
)
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.format.quantized import GROUP_SUFFIXES, is_grouped, part_names
from firebrick.runtime.state.edits import some
from firebrick.runtime.system.files import PathLike


@dataclass(frozen=True)
class _Resolved(Recipe):
    deferred: Mapping[int, DeferredTensor] = field(default_factory=dict)  # by the tensor's id
    known: Known = field(default_factory=dict)
    dequantized: dict[int, Tensor] = field(default_factory=dict)


def resolved(recipe: Recipe) -> Recipe:
    """The recipe with its tensors' sources fixed, so that later stages need not find them again.

    Its files are not opened again, nor its initialisers run again.
    """
    tensors = _with_values(recipe)
    deferred = {id(tensors.by_name[name]): values for name, values in tensors.deferred.items()}
    settings = {each.name: getattr(recipe, each.name) for each in fields(Recipe)}
    return _Resolved(**settings, deferred=deferred)


def tensors_of(recipe: Recipe) -> ModelTensors:
    """The recipe's tensors as a brick stores them, with their values and any quantization."""
    tensors = _with_values(recipe)
    if recipe.quantize:
        quantize(tensors, recipe, recipe.known if isinstance(recipe, _Resolved) else {})
    return tensors


def cache_precision(recipe: Recipe) -> AbstractContextManager[None]:
    """Keys and values are float16 where activations are rounded to int8, which is far coarser."""
    return caches_in(recipe.model, torch.float16) if recipe.quantize in IN_GROUPS else nullcontext()


def take_parts(recipe: Recipe, brick: PathLike) -> None:
    """Makes a resolved recipe use the brick's own integers, where they round its weights.

    Calibration sums floats, so another machine or number of threads may choose other integers.
    """
    if not isinstance(recipe, _Resolved) or recipe.quantize not in IN_GROUPS:
        return
    tensors, checkpoint = _with_values(recipe), Checkpoint(brick)
    for name, form in forms_of(tensors, recipe).items():
        if form.in_groups and is_grouped(keys := part_names(name, checkpoint.shapes)):
            stored = Dequantized(checkpoint.parts(keys), np.dtype("float32"), form.axis)
            values = tensors.values(name)
            if (parts := parts_in(stored, form)) and stored.is_rounding_of(values):
                is_lazy = isinstance(values, DeferredTensor)
                recipe.known[id(tensors.own[name])] = parts if is_lazy else [*map(np.array, parts)]


def _with_values(recipe: Recipe) -> ModelTensors:
    tensors = ModelTensors(recipe.model)
    if isinstance(recipe, _Resolved):
        found = {name: recipe.deferred.get(id(each)) for name, each in tensors.by_name.items()}
        tensors.deferred = {name: values for name, values in found.items() if values}
        tensors.dequantized = recipe.dequantized
        return tensors
    blank = [name for name, tensor in tensors.by_name.items() if tensor.is_meta]
    if not blank and recipe.weights is None:
        return tensors
    for name, tensor in tensors.by_name.items():
        try:
            numpy_dtype(tensor.dtype)
        except NotImplementedError as error:
            raise UnsupportedError(f"Firebrick cannot hold {name}: {error}") from error
    if recipe.weights is not None:
        tensors.deferred |= _stored(tensors, Checkpoint(recipe.weights))
    if wanted := dict.fromkeys(name for name in blank if name not in tensors.deferred):
        tensors.deferred |= initial_values(tensors, wanted, recipe.seed, recipe.init)
    if unknown := [tensors.keys_of(name)[0] for name in wanted if name not in tensors.deferred]:
        raise BuildError(
            f"The values of {some(unknown)} cannot be known: they are on the meta device, no "
            "weights file holds them, and no initialiser sets all of their elements. Make them "
            'with device="cpu", set them in reset_parameters, or give the Recipe init=function.'
        )
    return tensors


def _stored(tensors: ModelTensors, checkpoint: Checkpoint) -> dict[str, DeferredTensor]:
    """Matches the model's tensors with the checkpoint's.

    Raises if the checkpoint has one left over, or lacks one that is not new.
    """
    model, in_base = unwrapped(tensors.model), base_keys(tensors.model)
    # A checkpoint of the base lacks the names of peft's wrappers.
    aliases = {
        name: [*(keys := tensors.keys_of(name)), *filter(None, map(in_base.get, keys))]
        for name in tensors.by_name
    }
    if is_pretrained := _is_of_transformers(model):
        from firebrick.export.weights import conversions, pretrained

        known = [
            key + suffix for keys in aliases.values() for key in keys for suffix in GROUP_SUFFIXES
        ]
        conversions.convert(checkpoint, model, known)
    found: dict[str, DeferredTensor] = {}
    axes = output_axes(tensors.model)
    missing, misshapen, used = [], [], set()
    may_lack, keeps = _new_tensors(tensors, in_base), saved_adapter_tensors(tensors)
    for name, tensor in tensors.by_name.items():
        keys = [key for key in dict.fromkeys(aliases[name]) if key in checkpoint.shapes]
        if not keys and name in tensors.state_keys and name not in may_lack:
            missing.append(aliases[name][-1])
        if keys and keys[0] not in tensors.keys_of(name):
            require_independent_of_base(tensors.model, checkpoint.path)
        for key in keys:
            stored, parts = _read(checkpoint, key, tensor, tensors, axes.get(id(tensor), 0))
            used.update(parts)
            if name in keeps and not checkpoint.is_brick:
                continue
            if stored.shape != tensor.shape:
                misshapen.append(f"{key} is {list(stored.shape)}, not {list(tensor.shape)}")
            elif found.setdefault(name, stored) is not stored and not same_values(
                found[name], stored
            ):
                raise BuildError(
                    f"{key} is tied to {keys[0]}, but {checkpoint.path} has them differ."
                )
    unused = _not_ignored(model, [key for key in checkpoint.shapes if key not in used])
    unused = pretrained.unexplained(model, unused) if is_pretrained else unused
    if missing or misshapen or unused or not used:
        problems = {"Missing keys": missing, "Wrong shapes": misshapen, "Unexpected keys": unused}
        listed = "".join(f" {title}: {some(keys)}." for title, keys in problems.items() if keys)
        raise BuildError(
            f"{checkpoint.path} does not fit the model.{listed} To take only part of it, use the "
            "model's load_state_dict(..., strict=False) in place of weights."
        )
    return found


def _is_of_transformers(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def _new_tensors(tensors: ModelTensors, in_base: Mapping[str, str | None]) -> set[str]:
    """The tensors that a checkpoint may lack.

    They are those of an adapter, of a new head, and of the real modules in a meta model.
    """
    model = tensors.model
    head = getattr(unwrapped(model), "new_head_keys", ())
    real = {name for name, tensor in tensors.by_name.items() if not tensor.is_meta}
    plain = {name: in_base.get(name, name) for name in real}
    new = {name for name, key in plain.items() if key is None or key in head}
    # torch's own load_state_dict does without BatchNorm's counter, which older files lack.
    new |= {name for name in tensors.by_name if name.endswith("num_batches_tracked")}
    if any(parameter.is_meta for parameter in model.parameters()):
        for module in model.modules():
            own = {tensors.name_of(t) for t in (*module.parameters(False), *module.buffers(False))}
            new |= real & own if own <= real else set()
    return new


def _not_ignored(model: nn.Module, keys: list[str]) -> list[str]:
    """The keys that no module lists in transformers' `_keys_to_ignore_on_load_unexpected`."""
    for path, module in model.named_modules():
        prefix = f"{path}.".lstrip(".")
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ():
            keys = [
                k
                for k in keys
                if not (k.startswith(prefix) and re.search(pattern, k[len(prefix) :]))
            ]
    return keys


def _read(
    checkpoint: Checkpoint, key: str, like: Tensor, tensors: ModelTensors, axis: int
) -> tuple[DeferredTensor, list[str]]:
    """A tensor, and the keys that hold it: several, if a brick has quantized it."""
    keys, dtype = part_names(key, checkpoint.shapes), numpy_dtype(like.dtype)
    if not keys or any(each in tensors.by_name for each in keys[1:]):
        is_weight = isinstance(like, nn.Parameter) and like.is_floating_point()
        return checkpoint.tensor(key, dtype, is_weight=is_weight), [key]
    return Dequantized(checkpoint.parts(keys), dtype, axis), keys
