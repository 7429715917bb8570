"""A model's adapter as the folder that peft reads and writes."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

import numpy as np

from firebrick.runtime.errors import BrickError, StateError
from firebrick.runtime.format.container import TensorFile, widened, write_tensors
from firebrick.runtime.format.quantized import is_grouped, is_rounding_of
from firebrick.runtime.manifest import Adapter, Manifest, Progress, entries
from firebrick.runtime.privacy.account import Account, account_in
from firebrick.runtime.privacy.provenance import account_in_files, file_metadata
from firebrick.runtime.state.edits import Edit, check_shape, put_state_dict, quantized_parts, some
from firebrick.runtime.state.state import State
from firebrick.runtime.system.files import PathLike, replacing

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPED = "base_model.model."
"""peft's files name every tensor as its own wrapper does."""
# Settings in which an adapter may differ from the built one. These change nothing that the brick
# computes, or else show in the tensors' names.
_FREE = {"base_model_name_or_path", "revision", "peft_version", "auto_mapping", "task_type"}
_FREE |= {"inference_mode", "lora_dropout", "target_modules", "exclude_modules", "modules_to_save"}
_FREE |= {"layers_to_transform", "layers_pattern", "runtime_config", "fan_in_fan_out"}
# These count only if another setting turns them on.
_FREE |= {"megatron_core", "qalora_group_size"}
# The other ways to start an adapter, such as PiSSA, change the base model too.
_PLAIN_STARTS = (None, True, False, "gaussian")


class BaseWeights:
    """The base model's values for the tensors that an adapter brings along, or that calls change.

    The next adapter starts from these, as it would in a base that peft has just been given.
    """

    def __init__(self, state: State) -> None:
        has_adapter = isinstance(state.manifest.get("adapter"), dict)
        self._written = _outside_adapter(state.manifest, "writes") if has_adapter else []
        self._values: dict[str, np.ndarray | None] = {}  # None if a saved file has lost them
        self.adopt(state, self._written)

    def adopt(self, state: State, names: Collection[str]) -> None:
        """Takes the present values of these tensors to be the base model's."""
        kept = {name: values for name, values in self._values.items() if name not in names}
        self._values = kept | {n: state.tensor(n).copy() for n in self._written if n in names}

    def displaced(self, state: State) -> list[str]:
        """The tensors that do not have the base's values now."""
        return [name for name, each in self._values.items() if not _is_equal(state, name, each)]

    def recorded(self, state: State, progress: Progress) -> Progress:
        """Adds the displaced tensors' names to `progress`. A file does not hold their values."""
        return {**progress, "displaced": self.displaced(state)} if self._values else progress

    def resume(self, state: State, progress: Progress) -> None:
        for name in progress.get("displaced", ()):
            if name not in self._values or _is_equal(state, name, self._values[name]):
                self._values = self._values | {name: None}

    def put_adapter(self, edit: Edit, folder: PathLike) -> "BaseWeights":
        """Puts the base with this adapter into the edit. Returns what replaces self on commit."""
        state = edit.state
        config = _matching_config(folder, _adapter(state.manifest))
        arrays, carried = _read_tensors(folder, state.manifest)
        changed = {name: each for name, each in carried.items() if not _is_equal(state, name, each)}
        holders = Counter(state.manifest["state_keys"].values())
        if config.get("modules_to_save") and (tied := [n for n in changed if holders[n] > 1]):
            raise StateError(
                f"The adapter in {folder} has its own copy of {some(tied)}, which this brick "
                "shares between layers. Build one from that adapter."
            )
        if quantized := [name for name in changed if quantized_parts(state.manifest, name)]:
            raise StateError(
                f"The adapter in {folder} has its own {some(quantized)}, which this brick holds "
                "quantized. Build one from that adapter."
            )
        restored = {
            name: self._values[name] for name in self.displaced(state) if name not in carried
        }
        if lost := [name for name, values in restored.items() if values is None]:
            raise StateError(
                f"The adapter in {folder} needs the base model's {some(lost)}, and this model was "
                "saved with other values. Load the adapter into the brick as it was built."
            )
        put_state_dict(edit, arrays | changed | restored, strict=False)
        former = {name: state.tensor(name).copy() for name in changed if name not in self._values}
        after: BaseWeights = copy.copy(self)
        after._values = {
            name: values
            for name, values in (self._values | former).items()
            if name in carried or name in self._written
        }
        return after


def write_adapter(folder: PathLike, manifest: Manifest, read: Callable[[str], np.ndarray]) -> None:
    """Writes peft's folder, with any base tensors that have changed, which peft loads too."""
    adapter, progress = _adapter(manifest), manifest["progress"]
    if trained := _outside_adapter(manifest, "gradients"):
        raise BrickError(
            f"This brick also trains {some(trained)}, which the adapter would leave out. Use "
            "save_state, or build with those in the peft config's modules_to_save."
        )
    prefix = _prefix(manifest)
    extra = set(progress.get("displaced", _outside_adapter(manifest, "writes")))
    if outside := [name for name in sorted(extra) if not name.startswith(prefix)]:
        raise BrickError(
            f"Calls have changed {some(outside)}, outside the module that peft has wrapped, so "
            "the adapter would leave them out. Use save_state."
        )
    keys = adapter["keys"] | {
        WRAPPED + key.removeprefix(prefix): name
        for key, name in manifest["state_keys"].items()
        if name in extra
    }
    arrays = {key: read(name) for key, name in keys.items()}
    Path(folder).mkdir(exist_ok=True)
    with replacing(Path(folder, CONFIG)) as temporary:
        temporary.write_text(json.dumps(adapter["config"], indent=2, sort_keys=True))
        metadata = {"format": "pt", **file_metadata(account_in(progress))}
        write_tensors(Path(folder, WEIGHTS), arrays, metadata)


def adapter_account(folder: PathLike) -> Account:
    """What training the adapter has cost in privacy, if Firebrick wrote it."""
    return account_in_files(Path(folder, WEIGHTS))


def _read_tensors(
    folder: PathLike, manifest: Manifest
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The adapter's own tensors, and the base model's that it carries, by the brick's names."""
    adapter, prefix = _adapter(manifest), _prefix(manifest)
    tensors = TensorFile(Path(folder, WEIGHTS)).tensors
    names = {WRAPPED + key.removeprefix(prefix): n for key, n in manifest["state_keys"].items()}
    names |= adapter["keys"]
    missing = [key for key in adapter["keys"] if key not in tensors]
    if (unexpected := [key for key in tensors if key not in names]) or missing:
        raise StateError(
            f"The adapter in {folder} does not fit this model. Missing keys: {some(missing)}. "
            f"Unexpected keys: {some(unexpected)}."
        )
    arrays: dict[str, np.ndarray] = {}
    for key, array in tensors.items():
        first = arrays.setdefault(names[key], array := widened(array))
        if first is not array and not np.array_equal(first, array, equal_nan=True):
            raise StateError(f"{key} is tied to another tensor, but {folder} has them differ.")
    own = {name: arrays.pop(name) for name in dict.fromkeys(adapter["keys"].values())}
    return own, arrays


def _matching_config(folder: PathLike, adapter: Adapter) -> dict[str, Any]:
    """Reads the folder's config, and raises unless it equals the brick's where that matters."""
    try:
        written = json.loads(Path(folder, CONFIG).read_text(encoding="utf-8"))
        theirs = _settings(adapter.get("defaults", {}) | written)
    except OSError as error:
        raise StateError(f"{Path(folder, CONFIG)} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError) as error:
        raise StateError(f"{Path(folder, CONFIG)} is not a peft config: {error}") from error
    ours = _settings(adapter["config"])
    for key in ours | theirs:
        if (ours.get(key) or None) != (theirs.get(key) or None):
            raise StateError(
                f"The adapter in {folder} has {key}={theirs.get(key)!r}; this brick was compiled "
                f"for {key}={ours.get(key)!r}. Build one from that adapter."
            )
    return written


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    # peft keeps these names in a set, so their order is chance.
    targets = {"target_parameters": sorted(config.get("target_parameters") or ())}
    return {
        key: value
        for key, value in (config | targets).items()
        if key not in _FREE and not (key.startswith("init_") and value in _PLAIN_STARTS)
    }


def _adapter(manifest: Manifest) -> Adapter:
    if (adapter := manifest.get("adapter")) is None:
        raise BrickError("This brick has no adapter. Build it from a model that peft has wrapped.")
    if isinstance(adapter, str):
        raise BrickError(f"This brick's adapter has no peft form: {adapter}. Use save_state.")
    return adapter


def _prefix(manifest: Manifest) -> str:
    """The prefix of the base model's keys in this brick. Format 1 does not record it."""
    adapter = _adapter(manifest)
    is_wrapped = all(name.startswith(WRAPPED) for name in adapter["keys"].values())
    return adapter.get("prefix", WRAPPED * is_wrapped)


def _outside_adapter(manifest: Manifest, kind: Literal["gradients", "writes"]) -> list[str]:
    """The tensors of the state_dict that calls train or write, and that are not the adapter's."""
    programs = (program for entry in entries(manifest).values() for program in entry["programs"])
    buckets = (manifest["spans"][bucket] for program in programs for bucket in program[kind])
    names = {slot["name"] for bucket in buckets for slot in bucket["tensors"]}
    return sorted(
        names.intersection(manifest["state_keys"]) - {*_adapter(manifest)["keys"].values()}
    )


def _is_equal(state: State, name: str, array: np.ndarray | None) -> bool:
    """Whether the tensor equals `array`, once that is cast or quantized as the brick stores it."""
    if array is None:
        return False
    parts = [state.tensor(each) for each in quantized_parts(state.manifest, name)]
    if is_grouped(parts):  # the brick does not record which axis has the outputs
        return is_rounding_of(parts, array) or is_rounding_of(parts, array.T)
    check_shape(name, state.places[name][1], array.dtype, array.shape)
    if parts:
        return is_rounding_of(parts, array)
    ours = state.tensor(name)
    return array.astype(ours.dtype, copy=False).tobytes() == ours.tobytes()
