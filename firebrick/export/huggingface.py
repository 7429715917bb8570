"""Recipes for the checkpoints of the transformers library."""

import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decoding import decoding_methods
from firebrick.export.recipe import Objective, Recipe
from firebrick.runtime.errors import BuildError, MissingExtraError

try:
    import transformers
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"Hugging Face models need {error.name}, which is not installed. "
        'Install the hf extra: pip install ".[build,hf]" in Firebrick\'s source folder.'
    ) from error

Batch = dict[str, Tensor]

_IMAGE_SIZE = 224  # for the convolutional models, whose configs give none
_SAMPLES_PER_FRAME = 320
_WEIGHT_FILES = ("*.safetensors", "*.bin")


@dataclass(frozen=True)
class _Task:
    auto_class: str
    labels: Callable[[Any, Batch], Batch] | None  # None where transformers has no loss


def _same_tokens(config: Any, inputs: Batch) -> Batch:
    return {"labels": inputs["input_ids"].clone()}


def _target_tokens(config: Any, inputs: Batch) -> Batch:
    return {"labels": inputs["decoder_input_ids"].clone()}


def _has_one_class(config: Any) -> bool:
    return config.num_labels > 1 and config.problem_type in (None, "single_label_classification")


def _classes(config: Any, inputs: Batch) -> Batch:
    rows = len(next(iter(inputs.values())))
    if not _has_one_class(config):
        return {"labels": torch.rand(rows, config.num_labels).squeeze(1)}
    return {"labels": torch.randint(config.num_labels, (rows,))}


def _token_classes(config: Any, inputs: Batch) -> Batch:
    return {"labels": torch.randint_like(inputs["input_ids"], config.num_labels)}


def _spans(config: Any, inputs: Batch) -> Batch:
    rows, length = inputs["input_ids"].shape
    start, end = torch.randint(length, (2, rows)).sort(0).values
    return {"start_positions": start, "end_positions": end}


_TASKS = {
    "text2text-generation": _Task("AutoModelForSeq2SeqLM", _target_tokens),
    "speech-to-text": _Task("AutoModelForSpeechSeq2Seq", _target_tokens),
    "fill-mask": _Task("AutoModelForMaskedLM", _same_tokens),
    "text-generation": _Task("AutoModelForCausalLM", _same_tokens),
    "text-classification": _Task("AutoModelForSequenceClassification", _classes),
    "token-classification": _Task("AutoModelForTokenClassification", _token_classes),
    "question-answering": _Task("AutoModelForQuestionAnswering", _spans),
    "image-classification": _Task("AutoModelForImageClassification", _classes),
    "audio-classification": _Task("AutoModelForAudioClassification", _classes),
    "feature-extraction": _Task("AutoModel", None),
}
# What a config that names no architecture is taken for, if its kind of model has such a head.
_USUAL_TASKS = (*list(_TASKS)[:4], "image-classification")


def recipe(
    repo: str | os.PathLike[str],
    *,
    task: str | None = None,
    batch_size: int = 1,
    length: int = 128,
    train: bool = False,
    lr: float = 5e-5,
) -> Recipe:
    """A recipe for a Hub repository, a saved folder, or a config file (with random weights).

    `task` defaults to the checkpoint's own. `length` counts tokens, and is also how many a
    decoder's cache holds.
    """
    if task is not None and task not in _TASKS:
        raise BuildError(f"task is {task!r}; it must be one of {', '.join(_TASKS)}.")
    for name, count in {"batch_size": batch_size, "length": length}.items():
        if not isinstance(count, int) or count < 1:
            raise BuildError(f"{name} is {count!r}; it must be a positive integer.")
    if not lr >= 0:
        raise BuildError(f"lr is {lr}; it must be at least 0.")
    # New heads and examples come out the same each time, so that verify can make them again.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, task = _load(os.fspath(repo), task, train)
        inputs = _inputs(model, batch_size, length)
        objective = _objective(model, _TASKS[task], inputs, lr) if train else None
        methods = decoding_methods(model, length) if task == "text-generation" else {}
    # A model of both texts and images, such as CLIP, compares each row with every other.
    batch_axis = None if inputs.keys() >= {"input_ids", "pixel_values"} else 0
    return Recipe(model, inputs, objective, methods=methods, batch_axis=batch_axis)


def _load(repo: str, task: str | None, train: bool) -> tuple[Any, str]:
    path = Path(repo)
    has_no_weights = path.is_file() or (
        path.is_dir() and not any(any(path.glob(pattern)) for pattern in _WEIGHT_FILES)
    )
    options = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
        task = task or _task_of(config)
        if train:
            _keep_every_layer(config)
        auto_class = getattr(transformers, _TASKS[task].auto_class)
        if has_no_weights:
            warnings.warn(f"{repo} has no weights, so the model's are random.", stacklevel=3)
            model = auto_class.from_config(config, **options)
        else:
            model = auto_class.from_pretrained(repo, config=config, **options)
    except (OSError, ValueError, ImportError) as error:
        raise BuildError(f"transformers cannot load {repo}: {error}") from error
    # Or predict would return every layer's keys and values beside the logits.
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    return model.eval(), task


def _task_of(config: Any) -> str:
    def classes(task: str) -> list[str]:
        found = getattr(transformers, _TASKS[task].auto_class)._model_mapping.get(type(config), ())
        return [each.__name__ for each in (found if isinstance(found, tuple) else [found])]

    if not config.architectures:
        return next(filter(classes, _USUAL_TASKS), "feature-extraction")
    for task in _TASKS:
        if set(classes(task)) & set(config.architectures):
            return task
    raise BuildError(
        f"The checkpoint is a {config.architectures[0]}, which is none of the tasks "
        f"{', '.join(_TASKS)}. Choose one of them, or load the model and write a Recipe for it."
    )


def _keep_every_layer(config: Any) -> None:
    """These regularisers choose in Python what to run, which a compiled step cannot follow."""
    for name, value in config.to_dict().items():
        if value and (name.endswith("layerdrop") or name == "apply_spec_augment"):
            warnings.warn(f"The checkpoint has {name}={value}; it trains without.", stacklevel=4)
            setattr(config, name, type(value)(0))


def _inputs(model: Any, rows: int, length: int) -> Batch:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    main = model.main_input_name
    inputs: Batch = {}
    if main == "input_ids":
        limit = getattr(text, "max_position_embeddings", None) or length
        if 0 < limit < length:
            raise BuildError(f"length is {length}, but this model takes at most {limit} tokens.")
        inputs["input_ids"] = _tokens(text, rows, length)
        if "attention_mask" in accepted:
            # With padding, so that verification sees the mask at work.
            kept = torch.randint(length // 2, length, (rows, 1)).clamp(min=2)
            inputs["attention_mask"] = (torch.arange(length) < kept).long()
        if "token_type_ids" in accepted and getattr(text, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.arange(length) >= length // 2).long().repeat(rows, 1)
    if main == "pixel_values" or (vision is not config and "pixel_values" in accepted):
        size = getattr(vision, "image_size", _IMAGE_SIZE)
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(rows, getattr(vision, "num_channels", 3), *sides)
    if main == "input_values":
        inputs[main] = torch.randn(rows, length * _SAMPLES_PER_FRAME)
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
    if not inputs:
        raise BuildError(
            f"{type(model).__name__} takes {main}, for which Firebrick cannot make an example. "
            "Load the model and write a Recipe for it."
        )
    # A classifier over an encoder and a decoder makes the decoder's input itself.
    if config.is_encoder_decoder and (model.can_generate() or model.base_model is model):
        inputs["decoder_input_ids"] = _tokens(text, rows, length)
    return inputs


def _tokens(config: Any, rows: int, length: int) -> Tensor:
    """Ordinary ones, ending as a tokenizer would: some heads look for the end token."""
    tokens = torch.randint(min(4, config.vocab_size - 1), config.vocab_size, (rows, length))
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < config.vocab_size:
        tokens[:, -1] = end
    return tokens


def _objective(model: Any, task: _Task, inputs: Batch, lr: float) -> Objective:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    if task.labels:
        batch = inputs | task.labels(model.config, inputs)
        # transformers shifts the labels to make it.
        batch.pop("decoder_input_ids", None)
        classifies = task.labels is _classes and _has_one_class(model.config)
        return Objective(_class_loss if classifies else _own_loss, batch, optimizer, clip_norm=1.0)
    if "attention_mask" not in inputs or inputs.keys() & {"pixel_values", "decoder_input_ids"}:
        raise BuildError(
            f"{type(model).__name__} has no head, and so no loss to train by. Choose a task "
            "that adds one, such as image-classification, or write a Recipe with your own loss."
        )
    pairs = {name: torch.stack([each, each], 1) for name, each in inputs.items()}
    pairs["input_ids"][:, 1] = _tokens(model.config, *inputs["input_ids"].shape)
    pairs["labels"] = torch.rand(len(pairs["input_ids"]))
    return Objective(_similarity_loss, pairs, optimizer, clip_norm=1.0)


def _own_loss(model: Any, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def _class_loss(model: Any, labels: Tensor, **inputs: Tensor) -> Tensor:
    """The model's own, but that some heads first drop the unlabelled rows, which has no shape."""
    return F.cross_entropy(model(**inputs).logits, labels)


def _similarity_loss(model: Any, labels: Tensor, **pairs: Tensor) -> Tensor:
    """Sentence-BERT's regression: the cosine of two texts' mean embeddings should be the label."""
    texts = {name: pair.flatten(0, 1) for name, pair in pairs.items()}
    mask = texts["attention_mask"].unsqueeze(-1)
    means = (model(**texts).last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)
    first, second = means.unflatten(0, (-1, 2)).unbind(1)
    return F.mse_loss(F.cosine_similarity(first, second), labels)
