"""Which of a recipe's weights are stored as integers and how, and which are trained as if so."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.dtypes import from_numpy, torch_dtype
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors import int8
from firebrick.export.tensors.deferred import DeferredTensor, Values, put_away, trim_heap
from firebrick.export.tensors.grouped import Rounding
from firebrick.export.tensors.quantized import Dequantized, Form
from firebrick.export.weights.calibration import input_powers
from firebrick.export.weights.peft import adapter_of
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.format.quantized import GROUP, PANEL, is_grouped

# A smaller weight would save little once its scales are counted.
LEAST_ELEMENTS = 1024
# A matrix whose padding would make it this many times larger gets a scale for each channel instead.
MOST_PADDED = 2
# A shorter table, such as one of positions, keeps 8 bits: it is small, and every row counts.
LEAST_WORDS = 4096
# A matrix adds about the same error whatever its size. So one under this share of the mean size
# keeps 8 bits, as do the keys' and values' projections where heads share them.
LEAST_SHARE = 1 / 4
# A language model's head keeps 8 bits if 4 would add more than this variance to its logits, which
# costs about half as much in log-perplexity.
MOST_LOGIT_NOISE = 0.1
IN_GROUPS = ("int4", "int8-dynamic")
_NORMS = (nn.LayerNorm, nn.RMSNorm)
# These read their weights in ways that the integer kernels do not have.
_WITHOUT_GROUPS = (nn.RNNBase, nn.RNNCellBase, nn.EmbeddingBag, torch.jit.ScriptModule)

Known = MutableMapping[int, Sequence[Values]]
"""What has been quantized before, by the id of the model's tensor."""


def quantize(tensors: ModelTensors, recipe: Recipe, known: Known) -> None:
    forms = forms_of(tensors, recipe)
    trained = _trained(recipe)
    if recipe.quantize == "qat":
        tensors.fake_quantized = {
            name: form.axis for name, form in forms.items() if id(tensors.own[name]) in trained
        }
    forms = {name: form for name, form in forms.items() if id(tensors.own[name]) not in trained}
    if not forms and not tensors.fake_quantized:
        raise UnsupportedError(
            f'quantize="{recipe.quantize}" is for weights that stay as they are, and this recipe '
            'trains them all. Leave out train, freeze some, or use quantize="qat".'
        )
    for name, form in forms.items():
        if parts := parts_in(tensors.values(name), form):
            known.setdefault(id(tensors.own[name]), parts)
    new = {name: form for name, form in forms.items() if id(tensors.own[name]) not in known}
    powers = input_powers(tensors, recipe, new) if any(x.in_groups for x in new.values()) else {}
    for name, form in new.items():
        known[id(tensors.own[name])] = _rounded(name, tensors.values(name), form, powers.get(name))
    for name, form in forms.items():
        _replace(tensors, name, form, known[id(tensors.own[name])])


def forms_of(tensors: ModelTensors, recipe: Recipe) -> dict[str, Form]:
    """How each weight would be stored, if no objective trained it."""
    # An adapter stays in floats, so that peft's files can be written and read.
    exact = adapter["keys"].values() if isinstance(adapter := adapter_of(tensors), dict) else ()
    holders: dict[str, list[nn.Module]] = {}
    for module, weight in _weights(tensors.model):
        if (name := tensors.name_of(weight)) and name not in exact:
            holders.setdefault(name, []).append(module)
    if not holders:
        raise BuildError(
            f'quantize="{recipe.quantize}" finds no weight to act on. It takes parameters with '
            f"weight in their name, two or more axes and at least {LEAST_ELEMENTS} elements."
        )
    forms = {name: _form(tensors.own[name], each, recipe) for name, each in holders.items()}
    if recipe.quantize == "int4":
        forms |= _narrowed(tensors, forms, holders)
    return forms


def _form(weight: Tensor, holders: Sequence[nn.Module], recipe: Recipe) -> Form:
    axis = _output_axis(holders[-1])
    is_matrix = weight.ndim == 2 and not any(isinstance(x, _WITHOUT_GROUPS) for x in holders)
    if recipe.quantize not in IN_GROUPS or not is_matrix or weight.dtype == torch.float64:
        return Form(weight.dtype, axis)
    outputs, inputs = weight.shape[axis], weight.shape[1 - axis]
    if (outputs + -outputs % PANEL) * (inputs + -inputs % GROUP) >= MOST_PADDED * weight.numel():
        return Form(weight.dtype, axis)
    return Form(weight.dtype, axis, (8,), any(isinstance(x, nn.Embedding) for x in holders))


def _narrowed(
    tensors: ModelTensors, forms: Mapping[str, Form], holders: Mapping[str, Sequence[nn.Module]]
) -> Iterator[tuple[str, Form]]:
    """The weights in groups for which 4 bits save enough to be worth their error."""
    owners = (x for x in tensors.model.modules() if hasattr(x, "get_output_embeddings"))
    heads = [each.get_output_embeddings() for each in owners]  # type: ignore[operator]
    grouped = {name: form for name, form in forms.items() if form.in_groups}
    logits = {
        name
        for name, form in grouped.items()
        for module in holders[name]
        if module in heads or (form.is_table and not isinstance(module, nn.Embedding))
    }
    layers = (name for name, form in grouped.items() if not form.is_table and name not in logits)
    sizes = [tensors.own[name].numel() for name in layers]
    least = LEAST_SHARE * sum(sizes) / max(len(sizes), 1)
    for name, form in grouped.items():
        weight = tensors.own[name]
        if len(weight) >= LEAST_WORDS if form.is_table else weight.numel() >= least:
            yield name, replace(form, bits=(4, 8) if name in logits else (4,))


def _trained(recipe: Recipe) -> set[int]:
    groups = (group for each in recipe.objectives.values() for group in each.optimizer.param_groups)
    return {id(p) for group in groups for p in group["params"] if p.requires_grad}


def output_axes(model: Any) -> Mapping[int, int]:
    """The axis of each weight that has its outputs, by the weight's id."""
    return {id(weight): _output_axis(module) for module, weight in _weights(model)}


def _output_axis(module: nn.Module) -> int:
    # transformers' Conv1D, as in GPT-2, is a linear layer whose weight is transposed.
    return int(getattr(module, "transposed", False) is True or type(module).__name__ == "Conv1D")


def _weights(model: nn.Module) -> Iterator[tuple[nn.Module, Tensor]]:
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False):
            is_large = weight.ndim > 1 and weight.numel() >= LEAST_ELEMENTS
            is_weight = "weight" in key and weight.is_floating_point() and is_large
            if is_weight and not isinstance(module, _NORMS):
                yield module, weight


def parts_in(values: Values, form: Form) -> Sequence[Values] | None:
    """The parts of a weight that comes from a brick, if it has this form there."""
    if not isinstance(values, Dequantized) or is_grouped(values.parts) != form.in_groups:
        return None
    return (
        values.parts
        if (4 if values.parts[0].dtype == np.uint8 else 8) in (form.bits or (8,))
        else None
    )


def _rounded(name: str, values: Values, form: Form, power: Tensor | None) -> Sequence[Values]:
    if form.in_groups:
        *integers, scale, input_scale = _in_groups(values, form, power)
    else:
        whole, *scales = int8.quantized(from_numpy(np.asarray(values)).float(), form.axis)
        integers = [whole.to(torch.int8).contiguous().numpy()]
        scale, input_scale = (each.numpy() for each in scales)
    if not (np.isfinite(scale).all() and np.isfinite(input_scale).all()):
        raise BuildError(f"{name} has values that are not finite, which integers cannot hold.")
    kept = list(map(put_away, integers)) if isinstance(values, DeferredTensor) else integers
    del integers
    trim_heap(values.size)
    return [*kept, scale, input_scale]


def _in_groups(values: Values, form: Form, power: Tensor | None) -> list[np.ndarray]:
    matrix = np.asarray(values).T if form.axis else values
    if power is None:
        return Rounding(matrix, None).parts(form.bits[-1])
    # A lookup weighs all columns alike, so a table that is also a head goes half way.
    rounding = Rounding(matrix, power.sqrt() if form.is_table else power)
    is_noisy = len(form.bits) > 1 and rounding.noise(power) > MOST_LOGIT_NOISE
    return rounding.parts(form.bits[-1 if is_noisy else 0])


def _replace(tensors: ModelTensors, name: str, form: Form, parts: Sequence[Values]) -> None:
    if taken := [name + suffix for suffix in form.suffixes[1:] if name + suffix in tensors.by_name]:
        raise UnsupportedError(f"The model has a {taken[0]}, which is the name of {name}'s scales.")
    tensors.quantized[name] = form
    keys = [key for key, stored in tensors.state_keys.items() if stored == name]
    for suffix, values in zip(form.suffixes, parts, strict=True):
        tensors.state_keys |= {key + suffix: name + suffix for key in keys}
        tensors.deferred.pop(name + suffix, None)
        if isinstance(values, DeferredTensor):
            tensors.deferred[name + suffix] = values
            tensor = torch.empty(values.shape, dtype=torch_dtype(values.dtype), device="meta")
        else:
            tensor = from_numpy(values)
        # The integers are parameters, since out-of-core eager reads only parameters lazily.
        is_scale = tensor.is_floating_point()
        tensors.put(name + suffix, tensor if is_scale else nn.Parameter(tensor, False))
