"""A checkpoint's tokenizer and generation settings, as assets for its brick."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import transformers

from firebrick.export.weights.pretrained import file_of
from firebrick.runtime.tasks.text.settings import (
    GENERATION_CONFIG,
    PREPROCESSOR_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
)

# Given none of these, transformers makes up a tokenizer that knows only its special tokens.
_VOCABULARIES = (
    TOKENIZER,
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
)
_SETTINGS = (
    "chat_template",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "truncation_side",
)


def preprocessing_of(
    model: Any, repo: str, adapter: str | os.PathLike[str] | None
) -> dict[str, bytes]:
    """The assets that turn raw inputs into the model's, and its outputs into text."""
    if Path(repo).is_file() and Path(repo).name == transformers.CONFIG_NAME:
        repo = str(Path(repo).parent)
    assets = {}
    if file := file_of(repo, PREPROCESSOR_CONFIG):
        assets[PREPROCESSOR_CONFIG] = file.read_bytes()
    if model.can_generate():
        settings = json.loads(model.generation_config.to_json_string())
        assets[GENERATION_CONFIG] = json.dumps(settings).encode()
    if model.main_input_name == "input_ids" or model.can_generate():
        # An adapter is saved with the tokenizer that it was trained with, which may have changed.
        for place in [repo] if adapter is None else [os.fspath(adapter), repo]:
            if any(file_of(place, name) for name in _VOCABULARIES):
                return assets | _tokenizer_of(place, model.config)
    return assets


def _tokenizer_of(place: str, config: Any) -> dict[str, bytes]:
    try:
        return tokenizer_assets(
            transformers.AutoTokenizer.from_pretrained(
                place, config=config, trust_remote_code=False
            )
        )
    except Exception as error:  # each format's reader has errors of its own
        warnings.warn(
            f"The brick cannot carry the tokenizer of {place}, so it takes only token ids. {error}",
            stacklevel=4,
        )
        return {}


def tokenizer_assets(tokenizer: Any) -> dict[str, bytes]:
    """The tokenizer as transformers has set it up, which may differ from the checkpoint's files."""
    if not tokenizer.is_fast:
        raise NotImplementedError(f"{type(tokenizer).__name__} is written in Python.")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described |= {"padding": None, "truncation": None}
    settings = tokenizer.special_tokens_map | {name: getattr(tokenizer, name) for name in _SETTINGS}
    vocabulary = described["model"]
    # transformers ignores the setting for BPE, whose spaces are exact.
    cleans = tokenizer.clean_up_tokenization_spaces and vocabulary["type"] != "BPE"
    settings["clean_up_tokenization_spaces"] = bool(cleans)
    settings["unknown_id"] = vocabulary.get("unk_id")
    if unknown := vocabulary.get("unk_token"):
        settings["unknown_id"] = tokenizer.backend_tokenizer.token_to_id(unknown)
    return {
        TOKENIZER: json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode(),
        TOKENIZER_CONFIG: json.dumps(settings).encode(),
    }
