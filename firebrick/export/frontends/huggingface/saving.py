"""`save_pretrained` for a model from `from_huggingface`. It writes a plain checkpoint."""

import os
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from firebrick.runtime.errors import StateError


def save_pretrained(
    model: Any, /, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """Writes the checkpoint's own settings and pooling, and merges an adapter into the weights."""
    files = model.sentence_pooling.files if hasattr(model, "sentence_pooling") else {}
    contents = {name: path.read_bytes() for name, path in files.items()}
    with ExitStack() as restoring:
        for config, name, original in model.replaced_settings:
            restoring.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, original)
        plain = _merged(model) if hasattr(model, "peft_config") else model
        type(plain).save_pretrained(plain, save_directory, *args, **options)
    for name, content in contents.items():
        (target := Path(save_directory, name)).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)


def _merged(model: Any) -> Any:
    """A copy of the model with its adapter merged into the weights.

    peft's merge_and_unload would also change any weight that an adapted layer is tied to.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    def unload(module: nn.Module) -> nn.Module:
        if isinstance(module, AuxiliaryTrainingWrapper | BaseTunerLayer):
            for layer in module.modules():
                for key, weight in list(layer.named_parameters(recurse=False)):
                    if holders[id(weight)] > 1:
                        setattr(layer, key, deepcopy(weight))
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(True, False, None)  # type: ignore[operator]
        while isinstance(module, BaseTunerLayer):
            module.merge()
            module = module.base_layer
        for name, child in list(module.named_children()):
            setattr(module, name, unload(child))
        return module

    plain = deepcopy(model)
    holders = Counter(id(weight) for _, weight in plain.named_parameters(remove_duplicate=False))
    try:
        unload(plain)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise StateError(
            f"peft cannot merge this adapter into the weights: {error} Use save_adapter."
        ) from error
    del plain.peft_config
    weights = dict(plain.named_parameters(remove_duplicate=False))
    ties = plain.all_tied_weights_keys.items()
    if any(weights.get(target) is not weights.get(source) for target, source in ties):
        for config in (plain.config, plain.config.get_text_config()):
            config.tie_word_embeddings = False
    return plain
