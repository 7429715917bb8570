"""peft adapters: adding one to a model, and recording what a brick needs to save it."""

import json
import math
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import MISSING, fields
from typing import Any

import torch
from torch import Tensor

from firebrick.export.replica import ModelTensors
from firebrick.export.weights.peft_keys import adapted_modules, plain_key, unwrapped
from firebrick.runtime.adapters import WRAPPED
from firebrick.runtime.errors import BuildError, needs_lora_extra
from firebrick.runtime.manifest import Adapter
from firebrick.runtime.privacy.provenance import account_in_files, label
from firebrick.runtime.state.edits import some

_REPLACED = "_replaced_by_adapter"  # on a model: the keys of the base that a saved adapter changed
_TASK_TYPES = {
    "text-generation": "CAUSAL_LM",
    "text2text-generation": "SEQ_2_SEQ_LM",
    "text-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
    "feature-extraction": "FEATURE_EXTRACTION",
}
_TRAINED_HEADS = ("classification", "question-answering", "ctc")


def add_lora(model: Any, task: str | None, rank: int) -> None:
    """Adds a new LoRA adapter to a transformers model, in place.

    A classifier's head, or any newly initialised one, is trained in full.
    """
    if not isinstance(rank, int) or rank < 1:
        raise BuildError(f"lora is {rank!r}; it must be a positive integer, the rank.")
    with needs_lora_extra("lora"):
        import peft

    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    heads = [
        n for n, m in model.named_children() if m is not model.base_model and [*m.parameters()]
    ]
    whole = _new_modules(model) | set(heads if (task or "").endswith(_TRAINED_HEADS) else ())
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=usual.get(model.config.model_type, "all-linear"),
        modules_to_save=sorted(whole) or None,
        task_type=_TASK_TYPES.get(task or ""),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it, and says so
        try:
            peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise BuildError(
                f"peft cannot choose the layers to adapt in a {type(model).__name__}. Wrap it "
                f"with target_modules of your own, and write a Recipe. {error}"
            ) from error


def _new_modules(model: Any) -> set[str]:
    """The newly initialised modules: children of the model, or of its base, such as a pooler."""
    paths = (key.split(".") for key in getattr(model, "new_head_keys", ()))
    return {".".join(path[: 1 + (path[0] == model.base_model_prefix)]) for path in paths}


class SavedAdapter:
    """A folder or Hub repository that peft wrote."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        with needs_lora_extra("adapter"):
            import peft

        self._folder = os.fspath(folder)
        with self._loading():
            config = peft.PeftConfig.from_pretrained(self._folder)
            tensors = peft.load_peft_weights(self._folder, device="cpu")
        if config.is_prompt_learning:
            raise BuildError(
                f"{folder} holds a learned prompt. Load it with peft, and write a Recipe."
            )
        self._tensors = {key.removeprefix(WRAPPED): tensor for key, tensor in tensors.items()}
        heads = (task for task in _TASK_TYPES if task.endswith(_TRAINED_HEADS))
        self.task = next((task for task in heads if _TASK_TYPES[task] == config.task_type), None)

    @property
    def is_only_low_rank(self) -> bool:
        """Whether it holds nothing that replaces, or was computed from, the base's weights."""
        return all(".lora_A." in key or ".lora_B." in key for key in self._tensors)

    def labels_for(self, kind: Any, config: Any) -> int | None:
        """The number of labels in the adapter's own head, or None if it is the config's."""
        if not kind.__name__.endswith("Classification"):
            return None
        wider = deepcopy(config)
        wider.num_labels += 1
        with torch.device("meta"):
            make = kind._from_config
            ours, other = (make(each).state_dict() for each in (deepcopy(config), wider))
        keys = (key for key in self._tensors if key in ours and ours[key].shape != other[key].shape)
        return next(
            (n for key in keys if (n := len(self._tensors[key])) != config.num_labels), None
        )

    def add_to(self, model: Any) -> None:
        """Adds the adapter to the model in place, trainable. Embeddings are resized to match it."""
        import peft

        with self._loading():
            base = model.state_dict(keep_vars=True)
            held = {key: t for key, t in self._tensors.items() if plain_key(key) in base}
            given = {id(base[plain_key(key)]) for key in held}
            if random := [
                k for k in getattr(model, "new_head_keys", ()) if id(base[k]) not in given
            ]:
                raise BuildError(
                    f"Neither the checkpoint nor the adapter {self._folder} holds "
                    f"{some(sorted(random))}. Save the adapter with those in its modules_to_save."
                )
            changed = [key for key in held if not _is_same(held[key], base[plain_key(key)])]
            if model.main_input_name == "input_ids":
                table = model.get_input_embeddings().weight
                for key in (key for key in changed if base[plain_key(key)] is table):
                    self._resize(model, len(held[key]), {plain_key(key) for key in held})
            peft.PeftModel.from_pretrained(
                model, self._folder, is_trainable=True, strict_adapter_check="error"
            ).eval()
        setattr(model, _REPLACED, changed)
        if os.path.isdir(self._folder):
            label(model.parameters(), account_in_files(self._folder))

    def _resize(self, model: Any, rows: int, held: Collection[str]) -> None:
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        model.resize_token_embeddings(rows, mean_resizing=False)
        state = model.state_dict(keep_vars=True)
        given = {id(state[key]) for key in held}
        if new := [k for k, t in state.items() if t.shape != shapes[k] and id(t) not in given]:
            raise BuildError(f"The adapter {self._folder} adds tokens, but lacks {some(new)}.")

    @contextmanager
    def _loading(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except KeyError as error:
            raise BuildError(f"The adapter {self._folder} lacks {error}.") from error
        except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
            raise BuildError(f"peft cannot load the adapter {self._folder}: {error}") from error


def adapter_of(tensors: ModelTensors) -> Adapter | str | None:
    """The adapter's record for the manifest, or None if the model has no adapter.

    A string says why it cannot be written in peft's format.
    """
    if not (found := adapted_modules(tensors.model)):
        return None
    import peft

    model: Any
    (prefix, model), *others = found.items()
    names, is_wrapper = list(model.peft_config), isinstance(model, peft.PeftModel)
    names = model.active_adapters if len(names) > 1 and is_wrapper else names
    if others or len(names) != 1:
        return "the model has several adapters in use"
    config = model.peft_config[names[0]]
    if config.is_prompt_learning:
        return f"{config.peft_type.value} saves a prompt that is not one of the model's tensors"
    if reason := next(_departures(model, names[0]), None):
        return reason
    state = model.state_dict(keep_vars=True)
    saved = peft.get_peft_model_state_dict(
        model, state, names[0], save_embedding_layers=_is_resized(unwrapped(model))
    )
    saved |= {key: state[key] for key in getattr(model, _REPLACED, ()) if key in state}
    keys = {}
    for key, tensor in saved.items():
        if (name := tensors.name_of(tensor)) is None:
            return f"peft saves {key} as something other than one of the model's tensors"
        keys[key if is_wrapper else WRAPPED + key] = name
    defaults = {each.name: each.default for each in fields(config) if each.default is not MISSING}
    return {
        "config": _without_paths(_as_json(config.to_dict() | {"inference_mode": True})),
        "defaults": _as_json(defaults),
        "keys": keys,
        "prefix": prefix + WRAPPED * is_wrapper,
    }


def saved_adapter_tensors(tensors: ModelTensors) -> Collection[str]:
    """The names of the tensors that a `SavedAdapter` has set, some perhaps the base model's."""
    adapter = adapter_of(tensors) if hasattr(tensors.model, _REPLACED) else None
    return set(adapter["keys"].values()) if isinstance(adapter, dict) else ()


def _departures(model: Any, name: str) -> Iterator[str]:
    """Ways in which the model does not compute what its adapter's config and tensors say."""
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and (layer.merged or layer.disable_adapters):
            yield f"it was {'merged' if layer.merged else 'disabled'} when the brick was built"
        if isinstance(layer, LoraLayer) and layer.use_rslora.keys() >= {name}:
            divisor = layer.r[name] ** (0.5 if layer.use_rslora[name] else 1)
            if not math.isclose(layer.scaling[name], layer.lora_alpha[name] / divisor):
                yield "it was rescaled when the brick was built"


def _is_resized(model: Any) -> bool:
    """Whether its vocabulary is not that of the checkpoint which it was loaded from."""
    if not (source := getattr(model, "name_or_path", None)):
        return False
    import transformers

    try:
        original = transformers.AutoConfig.from_pretrained(
            source, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):  # it has been moved, or is no model of transformers' own
        return False
    sizes = (getattr(c.get_text_config(), "vocab_size", None) for c in (original, model.config))
    return len(set(sizes)) > 1


def _is_same(stored: Tensor, ours: Tensor) -> bool:
    return torch.equal(stored.to(ours.dtype), ours)


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(settings, default=lambda x: sorted(x) if isinstance(x, set) else str(x))
    return json.loads(text)


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Blanks local paths, which a brick must not reveal. Names of Hub repositories stay."""
    kept = {}
    for key, value in settings.items():
        is_path = key.endswith(("_path", "_file")) and value and not _is_on_the_hub(value)
        kept[key] = None if is_path else _without_paths(value) if isinstance(value, dict) else value
    return kept


def _is_on_the_hub(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return not os.path.exists(name) and bool(try_to_load_from_cache(name, "config.json"))
    except ValueError:  # it is no name of a repository
        return False
