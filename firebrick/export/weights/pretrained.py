"""Loads a model of transformers, and accounts for each of its tensors and of its checkpoint's."""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file, logging

from firebrick.runtime.adapters import CONFIG as ADAPTER_CONFIG
from firebrick.runtime.errors import BrickError, BuildError
from firebrick.runtime.format.container import TensorFile
from firebrick.runtime.state.edits import some

_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx)(\.|$)")
# Buffers that older releases saved, and that the model now computes or does without.
_OBSOLETE = re.compile(
    r"(^|\.)((attn|attention)\.(bias|causal_mask)|masked_bias|position_ids|inv_freq|_float_tensor"
    r"|num_batches_tracked|version)$"
)
# Keys that a checkpoint may lack. Only SpecAugment reads the first, and a brick runs without that.
# The second is a counter that starts at 0.
_NEEDLESS = ("masked_spec_embed", "num_batches_tracked")


def load_pretrained(kind: Any, repo: str, config: Any, *, new_head: bool) -> Any:
    """Loads the checkpoint in float32, and raises if it does not fit the model exactly.

    With `new_head`, the head's tensors that it lacks are initialised, and listed in the model's
    `new_head_keys`.
    """
    if is_bare_config(Path(repo), config):
        warnings.warn(f"{repo} has no weights, so the model's are random.", stacklevel=4)
        return kind._from_config(config, dtype=torch.float32)
    # transformers would apply the adapter only if peft is installed, and would then report the
    # adapter's missing keys in place of the model's.
    if file_of(repo, ADAPTER_CONFIG):
        raise BuildError(
            f"{repo} holds both a model and an adapter. Put them in two folders, and give the "
            "second as adapter unless it has been merged into the first."
        )
    try:
        with _bars_only_on_terminals():
            model, found = kind.from_pretrained(
                repo,
                config=config,
                dtype=torch.float32,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except MemoryError:
        raise
    except Exception as error:  # each format's reader has errors of its own, which name no file
        cause = next(_damage(repo), error)
        raise BuildError(f"transformers cannot load {repo}: {cause}") from error
    missing = _without_missing_poolers(model, found["missing_keys"])
    unset = missing | {key for key, _, _ in found["mismatched_keys"]}
    model.new_head_keys = unset & head_keys(model) if new_head else set()
    missing -= model.new_head_keys
    problems = {
        "Missing keys": sorted(key for key in missing if not key.endswith(_NEEDLESS)),
        "Wrong shapes": sorted(
            f"{key} is {list(stored)}, not {list(wanted)}"
            for key, stored, wanted in found["mismatched_keys"]
            if key not in model.new_head_keys
        ),
        "Unexpected keys": sorted(unexplained(model, found["unexpected_keys"])),
    }
    if listed := "".join(f" {title}: {some(keys)}." for title, keys in problems.items() if keys):
        raise BuildError(
            f"{repo} does not fit the {kind.__name__} that its config describes.{listed} "
            "Mend the checkpoint, or name another task to get a new head."
        )
    return model


def unexplained(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of a checkpoint's unexpected `keys` that are neither obsolete nor another head's."""
    keys = [key for key in keys if not _OBSOLETE.search(key)]
    prefix, saved_as = f"{model.base_model_prefix}.", model.config.architectures or ()
    if type(model).__name__ not in saved_as:
        body = (prefix, *_bodies(model), *(f"{n}." for n, _ in model.base_model.named_children()))
        keys = [key for key in keys if key.startswith(body)]
    # Published checkpoints keep the pooler and the heads that they were pretrained with.
    for auto in (transformers.AutoModel, transformers.AutoModelForPreTraining):
        if keys and type(model.config) in auto._model_mapping:
            with torch.device("meta"):
                relative = auto.from_config(deepcopy(model.config))
            known = {key.removeprefix(prefix) for key in relative.state_dict()}
            keys = [key for key in keys if key.removeprefix(prefix) not in known]
    return keys


def file_of(repo: str, name: str) -> Path | None:
    """A file of a folder or a Hub repository, if it has one."""
    if Path(repo).is_file():
        return None
    found = cached_file(repo, name, _raise_exceptions_for_missing_entries=False)
    return found and Path(found)


def is_bare_config(path: Path, config: Any) -> bool:
    """Whether `path` is a config that never had weights.

    Raises if it seems to have lost them. A config that was saved beside weights names their
    architecture.
    """
    if not path.is_dir():
        return path.is_file()
    if any(_WEIGHT_FILE.search(file.name) for file in path.iterdir()):
        return False
    if config.architectures:
        raise BuildError(
            f"{path} holds the config of a saved {config.architectures[0]}, but no weights. Copy "
            f"them there, or name {path / 'config.json'} to get random ones."
        )
    return True


def _bodies(model: Any) -> tuple[str, ...]:
    """The key prefixes of the model's children that are pretrained models themselves."""
    children = model.named_children()
    return tuple(
        f"{n}." for n, child in children if isinstance(child, transformers.PreTrainedModel)
    )


def head_keys(model: Any) -> set[str]:
    """The keys of the model's head. A pooler counts, since mostly only classifiers have one."""
    tensors = model.state_dict(keep_vars=True)
    bodies = _bodies(model) or ("",)
    body = {id(t) for key, t in tensors.items() if key.startswith(bodies) and not _pooler_of(key)}
    return {key for key, tensor in tensors.items() if id(tensor) not in body}


def _pooler_of(key: str) -> str | None:
    return (found := re.match(r"(.*\.)?pooler(?=\.)", key)) and found[0]


def _without_missing_poolers(model: Any, missing: Collection[str]) -> set[str]:
    """Removes a pooler that the checkpoint lacks, and returns the keys that are still missing.

    A model with no classifier then returns no pooler_output, rather than a random one.
    """
    if type(model).__name__.endswith(
        ("Classification", "MultipleChoice", "Prediction", "Training")
    ):
        return set(missing)
    poolers = {
        pooler
        for pooler in filter(None, map(_pooler_of, missing))
        if all(f"{pooler}.{key}" in missing for key in model.get_submodule(pooler).state_dict())
    }
    for pooler in poolers:
        setattr(model.get_submodule(pooler.rpartition(".")[0]), "pooler", None)  # noqa: B010
    return {key for key in missing if _pooler_of(key) not in poolers}


def _damage(repo: str) -> Iterator[str]:
    """What is wrong with each of the checkpoint's files that cannot be read."""
    config = file_of(repo, "config.json")
    for path in sorted(config.parent.iterdir()) if config else ():
        try:
            if path.suffix == ".safetensors":
                TensorFile(path)
            elif path.match("*.index.json"):
                json.loads(path.read_bytes())["weight_map"]
            elif path.match("pytorch_model*.bin"):
                torch.load(path, map_location="meta", weights_only=True)
        except BrickError as error:
            yield str(error)
        except Exception as error:
            yield f"{path} is damaged: {error}"


@contextmanager
def _bars_only_on_terminals() -> Iterator[None]:
    former = logging.set_tqdm_hook(lambda bar, args, named: bar(*args, **{"disable": None} | named))
    try:
        yield
    finally:
        logging.set_tqdm_hook(former)
