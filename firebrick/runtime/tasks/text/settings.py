"""The assets that say how a brick takes and generates text. docs/reference/format.md lists them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
DECODING = "decoding.json"


@dataclass(frozen=True)
class DecodingSettings:
    """What the brick's methods can do. A brick generates if it has these."""

    context: int | None  # the most tokens in a sequence, if there is a limit
    rewinds: bool  # whether the cache can go back to an earlier position
    has_encoder: bool = False  # whether a prompt is the source of an encoder-decoder
    # A call that ends past this many tokens takes other rotary factors, which depend on that end.
    # So a longer prompt is one call from position 0, and its keys serve no other prompt.
    stable: int | None = None
    restarts: bool = False  # whether a sequence is read again when it grows past `stable`
    adapter_rate: float | None = None  # for learning texts, if the build was given no rate

    def assets(self) -> dict[str, bytes]:
        return {DECODING: json.dumps(asdict(self)).encode()}

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> "DecodingSettings | None":
        if DECODING not in assets:
            return None
        saved, known = json.loads(assets[DECODING]), {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in saved.items() if name in known})


def json_of(assets: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """An asset's settings, without those that are null. A brick that lacks it has none."""
    saved = json.loads(assets.get(name, b"{}"))
    return {key: value for key, value in saved.items() if value is not None}


def as_ids(setting: int | list[int] | None) -> list[int]:
    """transformers states a token as one id, as a list of them, or not at all."""
    return [setting] if isinstance(setting, int) else list(setting or ())
