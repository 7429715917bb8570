"""Pools token states into a sentence embedding, as a sentence-transformers checkpoint specifies."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from firebrick.export.torch_compat import buffers_of
from firebrick.export.weights.pretrained import file_of
from firebrick.runtime.errors import BuildError


def _weighted_sum(tokens: Tensor, weights: Tensor, power: float = 1.0) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1).to(tokens.dtype) ** power


def _largest(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens.masked_fill(mask == 0, torch.finfo(tokens.dtype).min).amax(1)


def _places(mask: Tensor) -> Tensor:
    return torch.arange(1, mask.shape[1] + 1).unsqueeze(1) * mask


def _token_at(tokens: Tensor, mask: Tensor, count: Tensor | int) -> Tensor:
    """Each row's real token with this number, from 1."""
    return _weighted_sum(tokens, mask * (mask.cumsum(1) == count))


# Each takes tokens [rows, length, width] and their mask [rows, length, 1].
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _token_at(tokens, mask, 1),
    "max": _largest,
    "mean": _weighted_sum,
    "mean_sqrt_len_tokens": lambda tokens, mask: _weighted_sum(tokens, mask, 0.5),
    "weightedmean": lambda tokens, mask: _weighted_sum(tokens, _places(mask)),
    "lasttoken": lambda tokens, mask: _token_at(tokens, mask, mask.sum(1, keepdim=True)),
}
# Most configs have a switch for each mode, and join the results in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pooling(nn.Module):
    """Maps the last hidden states and the attention mask to one vector for each row.

    `files` are the checkpoint's files that define the pooling, by their relative paths.
    """

    def __init__(self, modes: list[str], layers: list[nn.Module], files: dict[str, Path]) -> None:
        super().__init__()
        self.modes, self.layers, self.files = modes, nn.Sequential(*layers), files

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pooled = [_MODES[mode](tokens, mask.unsqueeze(-1)) for mode in self.modes]
        return self.layers(torch.cat(pooled, 1))


class _Dense(nn.Module):
    """A frozen dense layer. It stays out of the state_dict, so its own file remains valid."""

    def __init__(self, weights: dict[str, Tensor], activation: nn.Module) -> None:
        super().__init__()
        bias = weights.pop("linear.bias", None)
        self.register_buffer("weight", weights.pop("linear.weight").float(), persistent=False)
        self.register_buffer("bias", bias if bias is None else bias.float(), persistent=False)
        if weights:
            raise ValueError(f"a dense layer also has {', '.join(weights)}")
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(F.linear(x, self.get_buffer("weight"), buffers_of(self)["bias"]))


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


def pooling_of(repo: str) -> Pooling:
    """The checkpoint's pooling, or mean pooling if it specifies none."""
    reader = _Reader(repo)
    try:
        return reader.pooling()
    except Exception as error:  # the files may be of any form, or damaged
        raise BuildError(
            f"Firebrick cannot follow the pooling that {repo} states in "
            f"{', '.join(reader.files)}: {error!r}. Load the model, and write a Recipe with your "
            "own loss."
        ) from error


class _Reader:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self.files: dict[str, Path] = {}

    def pooling(self) -> Pooling:
        if not self._find("modules.json"):
            is_stated = self._find("1_Pooling/config.json")
            return Pooling(self._modes("1_Pooling") if is_stated else ["mean"], [], self.files)
        steps = [(m["type"].rpartition(".")[2], m["path"]) for m in self._json("modules.json")]
        if [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"]:
            raise ValueError("its modules do not begin with Transformer and Pooling")
        layers = [self._layer(*step) for step in steps[2:]]
        return Pooling(self._modes(steps[1][1]), layers, self.files)

    def _modes(self, folder: str) -> list[str]:
        config = self._json(f"{folder}/config.json")
        modes = config.get("pooling_mode") or [
            _SWITCHES[key]
            for key in _SWITCHES
            if config.get(key, key == "pooling_mode_mean_tokens")
        ]
        modes = [modes] if isinstance(modes, str) else modes
        if not modes or not _MODES.keys() >= set(modes):
            raise ValueError(f"its modes are {modes}, and Firebrick knows {', '.join(_MODES)}")
        return modes

    def _layer(self, kind: str, folder: str) -> nn.Module:
        if kind == "Normalize":
            return _Normalize()
        if kind != "Dense":
            raise ValueError(f"it has a {kind}, and Firebrick knows Dense and Normalize")
        config = self._json(f"{folder}/config.json")
        package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
        if not f"{package}.".startswith("torch.nn.") or config.get("use_residual"):
            raise ValueError(f"{folder} is more than a linear layer and an activation of torch's")
        if path := self._find(f"{folder}/model.safetensors"):
            weights = load_file(path)
        else:
            path = self._require(f"{folder}/pytorch_model.bin")
            weights = torch.load(path, map_location="cpu", weights_only=True)
        return _Dense(dict(weights), getattr(nn, name)())

    def _json(self, name: str) -> Any:
        return json.loads(self._require(name).read_text(encoding="utf-8"))

    def _require(self, name: str) -> Path:
        if not (path := self._find(name)):
            raise FileNotFoundError(f"{name} is missing")
        return path

    def _find(self, name: str) -> Path | None:
        if path := file_of(self._repo, name):
            self.files[name] = path
        return path
