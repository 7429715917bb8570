"""Which tensors of a model that peft has changed are the base model's, and under what keys."""

import re

import torch
from torch import nn

from firebrick.runtime.errors import BuildError

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")


def adapted_modules(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The outermost modules that peft has changed, by the prefix of their keys."""
    if getattr(module, "peft_config", None):
        return {path: module}
    children = (adapted_modules(child, f"{path}{name}.") for name, child in module.named_children())
    return {prefix: found for each in children for prefix, found in each.items()}


def unwrapped(model: nn.Module) -> nn.Module:
    is_wrapper = getattr(model, "peft_config", None) and hasattr(type(model), "get_base_model")
    return model.get_base_model() if is_wrapper else model  # type: ignore[operator]


def plain_key(key: str) -> str:
    """The key without the names that peft's layers put between a module and its tensors."""
    return _WRAPPERS.sub("", key)


def base_keys(model: nn.Module) -> dict[str, str | None]:
    """For each tensor that peft has moved or added: its key in the base, or None if it has none.

    A copy that the adapter trains whole stands for its original until the two differ.
    """
    found: dict[str, str | None] = {}
    for prefix, module in adapted_modules(model).items():
        base = unwrapped(module)
        inner = next(f"{n}.".lstrip(".") for n, each in module.named_modules() if each is base)
        layers = {name for name, each in module.named_modules() if hasattr(each, "base_layer")}
        own = dict(module.named_parameters(remove_duplicate=False))
        tensors = own | dict(module.named_buffers(remove_duplicate=False))
        for key, tensor in tensors.items():
            parts = key.split(".")
            is_added = not key.startswith(inner) or any(
                ".".join(parts[:depth]) in layers and part != "base_layer"
                for depth, part in enumerate(parts)
            )
            original = _COPY.sub(".original_module", key)
            if original != key and not tensor.is_meta:
                is_added = not torch.equal(tensor, tensors[original])
            found[prefix + key] = None if is_added else prefix + plain_key(original[len(inner) :])
    return found


def require_independent_of_base(model: nn.Module, path: object) -> None:
    """Some adapters start from the base's weights, so those cannot be replaced afterwards."""
    for module in adapted_modules(model).values():
        for config in module.peft_config.values():  # type: ignore[operator]
            start = getattr(config, "init_lora_weights", True)
            uses_base = ("use_dora", "trainable_token_indices", "token_indices")
            if start not in (True, False, "gaussian") or any(map(vars(config).get, uses_base)):
                raise BuildError(
                    f"{path} would replace the weights that this adapter was started from. "
                    "Load them into the base model before peft wraps it."
                )
