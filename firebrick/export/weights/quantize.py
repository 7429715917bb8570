"""Which of a recipe's weights are stored as int8, and which are trained as if they were."""

from collections.abc import Iterator, MutableMapping, Sequence

import numpy as np
import torch
from torch import nn

from firebrick.export.dtypes import from_numpy, torch_dtype
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import DeferredTensor, Values, put_away
from firebrick.export.tensors.int8 import Dequantized, quantized
from firebrick.export.weights.peft import adapter_of
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.state.edits import INT8_SUFFIXES

# A smaller weight would save little once its scales are counted.
LEAST_ELEMENTS = 1024
_NORMS = (nn.LayerNorm, nn.RMSNorm)

Known = MutableMapping[int, Sequence[Values]]
"""What has been quantized before, by the id of the model's tensor."""


def quantize(tensors: ModelTensors, recipe: Recipe, known: Known) -> None:
    groups = (group for each in recipe.objectives.values() for group in each.optimizer.param_groups)
    trained = {id(p) for group in groups for p in group["params"] if p.requires_grad}
    # An adapter stays in floats, so that peft's files can be written and read.
    exact = adapter["keys"].values() if isinstance(adapter := adapter_of(tensors), dict) else ()
    if not (axes := {name: axis for name, axis in _output_axes(tensors) if name not in exact}):
        raise BuildError(
            f'quantize="{recipe.quantize}" finds no weight to act on. It takes parameters with '
            f"weight in their name, two or more axes and at least {LEAST_ELEMENTS} elements."
        )
    for name, axis in axes.items():
        if id(weight := tensors.by_name[name]) not in trained:
            parts = known.get(id(weight)) or _parts(name, tensors.values(name), axis)
            _replace(tensors, name, known.setdefault(id(weight), parts))
        elif recipe.quantize == "qat":
            tensors.fake_quantized[name] = axis
    if not tensors.quantized and not tensors.fake_quantized:
        raise UnsupportedError(
            'quantize="int8" is for weights that stay as they are, and this recipe trains them '
            'all. Leave out train, freeze some, or use quantize="qat".'
        )


def _output_axes(tensors: ModelTensors) -> Iterator[tuple[str, int]]:
    for module in tensors.model.modules():
        # transformers' Conv1D, as in GPT-2, is a linear layer whose weight is transposed.
        is_transposed = (
            getattr(module, "transposed", False) is True or type(module).__name__ == "Conv1D"
        )
        for key, weight in module.named_parameters(recurse=False):
            is_large = weight.ndim > 1 and weight.numel() >= LEAST_ELEMENTS
            is_weight = "weight" in key and weight.is_floating_point() and is_large
            if is_weight and not isinstance(module, _NORMS) and (name := tensors.name_of(weight)):
                yield name, int(is_transposed)


def _parts(name: str, values: Values, axis: int) -> Sequence[Values]:
    if isinstance(values, Dequantized):
        return [values.parts[0], *map(np.asarray, values.parts[1:])]
    if not (weight := from_numpy(np.asarray(values)).float()).isfinite().all():
        raise BuildError(f"{name} has values that are not finite, which int8 cannot hold.")
    whole, *scales = quantized(weight, axis)
    integers = whole.to(torch.int8).contiguous().numpy()
    kept = put_away(integers) if isinstance(values, DeferredTensor) else integers
    return [kept, *(scale.numpy() for scale in scales)]


def _replace(tensors: ModelTensors, name: str, parts: Sequence[Values]) -> None:
    if taken := [name + suffix for suffix in INT8_SUFFIXES[1:] if name + suffix in tensors.by_name]:
        raise UnsupportedError(f"The model has a {taken[0]}, which is the name of an int8 scale.")
    tensors.quantized[name] = tensors.by_name[name].dtype
    keys = [key for key, stored in tensors.state_keys.items() if stored == name]
    for suffix, values in zip(INT8_SUFFIXES, parts, strict=True):
        tensors.state_keys |= {key + suffix: name + suffix for key in keys}
        tensors.deferred.pop(name + suffix, None)
        if isinstance(values, DeferredTensor):
            tensors.deferred[name + suffix] = values
            tensor = torch.empty(values.shape, dtype=torch_dtype(values.dtype), device="meta")
        else:
            tensor = from_numpy(values)
        # The integers stay a parameter, since out-of-core eager reads only parameters lazily.
        tensors.put(name + suffix, tensor if suffix else nn.Parameter(tensor, requires_grad=False))
