"""Recipes for the checkpoints of the transformers library."""

import os
import warnings
from functools import partial
from typing import Any

import torch

from firebrick.runtime.errors import BuildError, MissingExtraError

try:
    import transformers
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"Hugging Face models need {error.name}, which is not installed. "
        'Install the hf extra: pip install ".[build,hf]" in Firebrick\'s source folder.'
    ) from error

from firebrick.export.frontends.huggingface.decoding import decoding_methods
from firebrick.export.frontends.huggingface.encoder_decoder import encoder_decoder_methods
from firebrick.export.frontends.huggingface.examples import Examples
from firebrick.export.frontends.huggingface.heads import (
    HEADS,
    classify_at_last_end_token,
    classify_at_last_token,
    no_training,
    scoring_layers,
)
from firebrick.export.frontends.huggingface.preprocessing import preprocessing_of
from firebrick.export.frontends.huggingface.saving import save_pretrained
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.weights.oversized import Oversized, load_oversized
from firebrick.export.weights.peft import SavedAdapter, add_lora
from firebrick.export.weights.pretrained import load_pretrained
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.tasks.text.settings import DecodingSettings
from firebrick.runtime.tasks.text.training import ADAPTER_RATE, BUILD_RATE

# For a config that names no architecture, the task is the first of these that its model supports.
_USUAL = (
    "text2text-generation",
    "speech-to-text",
    "fill-mask",
    "text-generation",
    "image-classification",
)


def from_huggingface(
    repo: str | os.PathLike[str],
    *,
    task: str | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    context: int | None = None,
    train: bool = False,
    lr: float | None = None,
    average_decay: float | None = None,
    privacy: Privacy | None = None,
    lora: int | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Recipe:
    """Loads a transformers checkpoint in float32, and returns a recipe for it.

    The brick's calls take keyword arguments under transformers' names, such as `input_ids`,
    `attention_mask` and `labels`. Each call chooses its rows and its length, up to the bounds. If
    the architecture takes only some lengths, the build narrows them, and warns. A text-generation
    model that can use a KV cache of fixed size also gets the methods `prefill`, `decode` and
    `score`, and an encoder-decoder gets `encode`, `prefill` and `decode`. The checkpoint's
    tokenizer, chat template and generation settings become the recipe's `assets`, which
    `TextGenerator` reads. Code in a repository is never run.

    Args:
        repo: A Hub repository, a folder from `save_pretrained`, or a config file, which gives
            seeded random weights.
        task: "text-generation", "text2text-generation", "fill-mask", "text-classification",
            "token-classification", "question-answering", "image-classification",
            "audio-classification", "speech-to-text", "ctc" or "feature-extraction". The default is
            the adapter's task, or else the checkpoint's. Another task gives the model a new, seeded
            head.
        batch_size: The most rows in a call. `predict` serves any number, this many at a time,
            except in a model that compares its rows, such as CLIP. The default is 1 for training,
            and 32 for `predict` unless the model has logits over a vocabulary.
        length: The most tokens in a row. Raw audio has 320 samples for each. The default is the
            model's own limit, up to 512.
        context: The most tokens in a sequence that the brick generates, with its prompt. The
            default is `length`.
        train: Adds a fine-tuning step, with AdamW and clipping at norm 1.
        lr: The learning rate that training starts with. If it is None, that is 5e-5, and an
            adapter learns texts at 1e-3 in `TextGenerator.fit` and `firebrick train`.
        average_decay: As in `Objective`. It needs `train`.
        privacy: As in `Objective`. It needs `train`.
        lora: The rank of a new LoRA adapter.
        adapter: The folder of an adapter that peft saved, in place of `lora`.

    Returns:
        A recipe whose `model` is the transformers model. To save trained weights as a checkpoint,
        call `write_back(model, recipe.model)` and then `recipe.model.save_pretrained(folder)`.
        A model that takes over a third of the available memory stays on the meta device, and
        the build reads it tensor by tensor.

    Raises:
        BuildError: An argument is invalid, transformers cannot load the checkpoint, it or the
            adapter lacks tensors or has extra ones, or Firebrick knows no example input or loss for
            the model.
        MissingExtraError: transformers is not installed, or an adapter needs peft and that is not.
    """
    if task is not None and task not in HEADS:
        raise BuildError(f"task is {task!r}; it must be one of {', '.join(HEADS)}.")
    for name, count in {"batch_size": batch_size, "length": length, "context": context}.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise BuildError(f"{name} is {count!r}; it must be a positive integer.")
    if lr is not None and not lr >= 0:
        raise BuildError(f"lr is {lr}; it must be at least 0.")
    extras: Any = {"average_decay": average_decay, "privacy": privacy}
    for name in (name for name, value in extras.items() if value is not None and not train):
        raise BuildError(f"{name} is for the fine-tuning step; pass train=True to build one.")
    if lora is not None and adapter is not None:
        raise BuildError("lora makes a new adapter and adapter loads a saved one; give only one.")
    # New heads and examples come out the same each time, so that verify can make them again.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        saved = None if adapter is None else SavedAdapter(adapter)
        task = task or (saved.task if saved else None)
        model, task, oversized = _load(os.fspath(repo), task, train, saved)
        if lora is not None:
            add_lora(model, task, lora)
        if saved:
            saved.add_to(model)
        # A private step divides by the example's rows, unless it is told what to expect.
        examples = Examples(model, batch_size, length, all_rows=privacy is not None)
        inputs, objective = examples.inputs, None
        if train:
            loss, batch, weight = (HEADS[task].training if task else no_training)(model, inputs)
            extras["dynamic_shapes"] = examples.dynamic_shapes(batch, HEADS[task or ""].label_axis)
            optimizer = torch.optim.AdamW(model.parameters(), lr=BUILD_RATE if lr is None else lr)
            objective = Objective(
                loss, batch, optimizer, 1.0, batch_weight=weight, micro_batches=False, **extras
            )
        model.save_pretrained = partial(save_pretrained, model)
        methods, assets = {}, preprocessing_of(model, os.fspath(repo), adapter)
        rate = ADAPTER_RATE if train and lr is None and (lora or saved) else None
        settings = partial(DecodingSettings, adapter_rate=rate)
        if task == "text-generation":
            decoding = decoding_methods(model, examples.context(context))
            methods = decoding.methods
            rotary: Any = {"stable": decoding.stable, "restarts": decoding.restarts}
            assets |= settings(decoding.context, decoding.rewinds, **rotary).assets()
        elif "decoder_input_ids" in inputs and model.can_generate():
            decoding = encoder_decoder_methods(model, examples.context(context), *examples.source())
            methods = decoding.methods
            assets |= settings(decoding.context, rewinds=True, has_encoder=True).assets()
        elif context is not None:
            raise BuildError(f"context is for a model that generates, but the task is {task}.")
    if oversized:
        oversized.unload()
    # A model of both texts and images, such as CLIP, compares each row with every other.
    batch_axis = None if inputs.keys() >= {"input_ids", "pixel_values"} else 0
    shapes = examples.dynamic_shapes(inputs, serves=True)
    return Recipe(
        model,
        inputs,
        objective,
        methods=methods,
        dynamic_shapes=shapes,
        batch_axis=batch_axis,
        weights=oversized.weights if oversized else None,
        assets=assets,
    )


def _load(
    repo: str, asked: str | None, train: bool, adapter: SavedAdapter | None
) -> tuple[Any, str | None, Oversized | None]:
    try:
        config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
        task = asked or _task_of(config)
        regularisers = _regularisers(config) if train else {}
        config.update({name: type(value)(0) for name, value in regularisers.items()})
        kind = _class_for(task, config) if task else getattr(transformers, config.architectures[0])
        if kind is None:
            raise BuildError(
                f"transformers cannot load {repo} for {task}: {config.model_type} has no such head."
            )
        is_other = kind.__name__ not in (config.architectures or ())
        new_head = asked not in (None, "feature-extraction") and is_other
        if adapter and (labels := adapter.labels_for(kind, config)):
            config.num_labels, new_head = labels, True
        oversized = None
        if not adapter or adapter.is_only_low_rank:
            oversized = load_oversized(kind, repo, config, new_head=new_head)
        model = (
            oversized.model if oversized else load_pretrained(kind, repo, config, new_head=new_head)
        )
    except (OSError, ValueError, ImportError) as error:
        raise BuildError(f"transformers cannot load {repo}: {error}") from error
    model.replaced_settings = [(model.config, *pair) for pair in regularisers.items()]
    # With a cache on, predict would return every layer's keys and values beside the logits.
    for module in model.modules():
        for setting in ("use_cache", "use_mems_eval", "use_mems_train"):
            if getattr(getattr(module, "config", None), setting, False):
                model.replaced_settings.append((module.config, setting, True))
                setattr(module.config, setting, False)
    if (
        config.is_encoder_decoder
        and hasattr(model, "classification_head")
        and hasattr(model, "model")
    ):
        model.forward = partial(classify_at_last_end_token, model)
    elif task == "text-classification" and scoring_layers(model):
        model.forward = partial(classify_at_last_token, model)
    return model.eval(), task, oversized


def _class_for(task: str, config: Any) -> Any:
    found = getattr(transformers, HEADS[task].auto_class)._model_mapping.get(type(config), None)
    if not isinstance(found, tuple):
        return found
    return next((kind for kind in found if kind.__name__ in (config.architectures or ())), found[0])


def _task_of(config: Any) -> str | None:
    """The checkpoint's task. None if its head belongs to no task; such a model can only predict."""
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    if saved is None:
        return next((task for task in _USUAL if _class_for(task, config)), "feature-extraction")
    return next((task for task in HEADS if _class_for(task, config) is saved), None)


def _regularisers(config: Any) -> dict[str, Any]:
    """The LayerDrop and SpecAugment settings that are on, with a warning for each.

    They choose in Python what to run, which a compiled step cannot follow.
    """
    found = {
        name: value
        for name, value in config.to_dict().items()
        if value and (name.endswith("layerdrop") or name == "apply_spec_augment")
    }
    for name, value in found.items():
        warnings.warn(f"The checkpoint has {name}={value}; it trains without.", stacklevel=4)
    return found
