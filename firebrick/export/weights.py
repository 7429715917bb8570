"""Where each of a recipe's tensors gets its values: its file, the model, or its initialisers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import numpy as np
from torch import Tensor, nn

from firebrick.export.checkpoints import Checkpoint
from firebrick.export.decoder_caches import cache_buffers
from firebrick.export.deferred import DeferredTensor, put_away, same_values
from firebrick.export.dtypes import numpy_dtype, to_numpy
from firebrick.export.initialisers import initial_values
from firebrick.export.integers import SUFFIXES, Dequantized
from firebrick.export.quantization import Known, quantize
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.runtime.edits import some
from firebrick.runtime.errors import BuildError, UnsupportedError


@dataclass(frozen=True)
class _Resolved(Recipe):
    deferred: Mapping[int, DeferredTensor] = field(default_factory=dict)  # by the tensor's id
    known: Known = field(default_factory=dict)


def resolved(recipe: Recipe) -> Recipe:
    """The same recipe, whose files are not opened and whose initialisers are not run again.

    A decoder's cache is empty in it, whatever the model has been given to read.
    """
    tensors = _with_values(recipe)
    for buffer in cache_buffers(recipe.model):
        if not buffer.is_meta and buffer.any() and (name := tensors.name_of(buffer)):
            tensors.deferred[name] = put_away(np.zeros_like(to_numpy(buffer)))
    deferred = {id(tensors.by_name[name]): values for name, values in tensors.deferred.items()}
    settings = {each.name: getattr(recipe, each.name) for each in fields(Recipe)}
    return _Resolved(**settings, deferred=deferred)


def tensors_of(recipe: Recipe) -> ModelTensors:
    """As a brick stores them."""
    tensors = _with_values(recipe)
    if recipe.quantize:
        quantize(tensors, recipe, recipe.known if isinstance(recipe, _Resolved) else {})
    return tensors


def _with_values(recipe: Recipe) -> ModelTensors:
    tensors = ModelTensors(recipe.model)
    if isinstance(recipe, _Resolved):
        found = {name: recipe.deferred.get(id(each)) for name, each in tensors.by_name.items()}
        tensors.deferred = {name: values for name, values in found.items() if values}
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
    """A tensor that the model has for real may be absent, as an adapter's is."""
    found: dict[str, DeferredTensor] = {}
    missing, misshapen, unused = [], [], dict.fromkeys(checkpoint.shapes)
    # transformers saves a model without a head under the names that it has on its own.
    prefix = f"{getattr(tensors.model, 'base_model_prefix', '')}."
    for name, tensor in tensors.by_name.items():
        keys = [key for key in tensors.keys_of(name) if key in checkpoint.shapes]
        short = (key.removeprefix(prefix) for key in tensors.keys_of(name))
        keys = keys or [k for k in short if k in checkpoint.shapes and k not in tensors.state_keys]
        if not keys and tensor.is_meta and name in tensors.state_keys:
            missing.append(name)
        for key in keys:
            stored, parts = _read(checkpoint, key, tensor, tensors)
            for part in parts:
                unused.pop(part, None)
            if stored.shape != tensor.shape:
                misshapen.append(f"{key} is {list(stored.shape)}, not {list(tensor.shape)}")
            elif found.setdefault(name, stored) is not stored and not same_values(
                found[name], stored
            ):
                raise BuildError(
                    f"{key} is tied to {keys[0]}, but {checkpoint.path} has them differ."
                )
    if missing or misshapen or not found:
        problems = {"Missing keys": missing, "Wrong shapes": misshapen, "Unexpected keys": unused}
        listed = "".join(f" {title}: {some(keys)}." for title, keys in problems.items() if keys)
        raise BuildError(f"{checkpoint.path} does not fit the model.{listed}")
    if unused:
        problem = f"{checkpoint.path} holds {some(unused)}, which the model does not have."
        warnings.warn(problem, stacklevel=2)
    return found


def _read(
    checkpoint: Checkpoint, key: str, like: Tensor, tensors: ModelTensors
) -> tuple[DeferredTensor, list[str]]:
    """A tensor, and the keys that hold it: three, if a brick has quantized it."""
    keys, dtype = [key + suffix for suffix in SUFFIXES], numpy_dtype(like.dtype)
    if not all(each in checkpoint.shapes and each not in tensors.by_name for each in keys[1:]):
        is_weight = isinstance(like, nn.Parameter) and like.is_floating_point()
        return checkpoint.tensor(key, dtype, is_weight=is_weight), [key]
    dtypes = map(np.dtype, ("int8", "float32", "float32"))
    return Dequantized(list(map(checkpoint.tensor, keys, dtypes)), dtype), keys
