"""Small example inputs for a transformers model, and the axes of them that each call chooses."""

import bisect
import inspect
from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.flexible import flexible
from firebrick.export.frontends.huggingface.heads import Batch
from firebrick.export.recipe import FlexibleDim
from firebrick.runtime.errors import BuildError

_IMAGE_SIZE = 224  # for the convolutional models, whose configs give none
_SAMPLES_PER_FRAME = 320
# Unless a length is given: the bound, and the length of a model that takes only one.
_LONGEST, _USUAL_LENGTH = 512, 128
_EXAMPLE_ROWS, _EXAMPLE_LENGTH = 4, 32
_SERVED_ROWS = 32  # one at a time, short rows would each read all the weights
_POSITION_SETTINGS = {
    False: ("max_encoder_position_embeddings", "max_position_embeddings", "max_seq_len"),
    True: ("max_decoder_position_embeddings", "max_target_positions", "max_position_embeddings"),
}
_LAST_AXES = {
    "input_ids": "length",
    "attention_mask": "length",
    "token_type_ids": "length",
    "decoder_input_ids": "target_length",
    "input_values": "samples",
}


class Examples:
    """`inputs` is predict's example, and `length` the most tokens in a row of `input_ids`."""

    def __init__(self, model: Any, rows: int | None, length: int | None, *, all_rows: bool) -> None:
        self._model, self._asked = model, length
        # Logits over a vocabulary take so much memory that a GPU could not hold many rows' worth.
        served = rows or (1 if model.get_output_embeddings() is not None else _SERVED_ROWS)
        rows = rows or 1
        self._served = flexible("rows", 1, served, rows)
        own = _most_tokens(model, target=False) if model.main_input_name == "input_ids" else None
        if own and length and own < length:
            raise BuildError(f"length is {length}, but this model takes at most {own} tokens.")
        self._ranges = {"rows": (1, rows, rows), "length": self._lengths(own)}
        self._ranges["target_length"] = self._lengths(_most_tokens(model, target=True))
        if model.main_input_name == "input_values":
            _, most, usual = (_SAMPLES_PER_FRAME * each for each in self._lengths(None))
            # transformers' attention takes another path for a single frame.
            least = bisect.bisect_left(range(most), 2, key=self._frames)
            self._ranges["samples"] = max(least, 1), most, usual
            labels = (max(self._frames(each) // 2, 1) for each in (most, usual))
            self._ranges["transcript_length"] = 1, *labels  # type: ignore[assignment]
        self.length = self._ranges["length"][1]
        self._dims = {name: flexible(name, *each) for name, each in self._ranges.items()}
        self.inputs = self._inputs(rows if all_rows else min(rows, _EXAMPLE_ROWS))

    def dynamic_shapes(
        self, batch: Batch, labels: str | None = None, *, serves: bool = False
    ) -> dict[str, Any]:
        """`labels` names the dimension of the labels' last axis. `serves` is for predict."""
        shapes: dict[str, dict[int, FlexibleDim | None]] = {}
        for name, x in batch.items():
            shapes[name] = {0: self._served if serves else self._dims["rows"]}
            if last := labels if name == "labels" else _LAST_AXES.get(name):
                shapes[name][x.ndim - 1] = self._dims[last]
        return shapes

    def context(self, asked: int | None) -> int:
        """The most tokens in the decoder's cache, which by default are those of a row."""
        is_target = self._model.config.is_encoder_decoder
        own = _most_tokens(self._model, target=is_target)
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        # Dynamic scaling exists to go past the stated limit.
        if asked and own and own < asked and rope.get("rope_type") != "dynamic":
            raise BuildError(f"context is {asked}, but this model takes at most {own} tokens.")
        return asked or self._ranges["target_length" if is_target else "length"][1]

    def source(self) -> tuple[Tensor, dict[int, FlexibleDim | None]]:
        """One row of an encoder's input, and its free axes."""
        row = self.inputs[name := self._model.main_input_name][:1]
        return row, {row.ndim - 1: self._dims[_LAST_AXES[name]]} if name in _LAST_AXES else {}

    def _lengths(self, limit: int | None) -> tuple[int, int, int]:
        """The least, the greatest and the usual number of tokens."""
        most = self._asked or _LONGEST
        most = min(most, limit or most)
        return 1, most, most if self._asked else min(most, _USUAL_LENGTH)

    def _frames(self, samples: int) -> int:
        frames_of = getattr(self._model, "_get_feat_extract_output_lengths", None)
        return int(frames_of(torch.tensor(samples))) if frames_of else samples // _SAMPLES_PER_FRAME

    def _inputs(self, rows: int) -> Batch:
        model = self._model
        config, accepted = model.config, inspect.signature(model.forward).parameters
        text = config.get_text_config()
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        main, length = model.main_input_name, min(self.length, _EXAMPLE_LENGTH)
        inputs: Batch = {}
        if main == "input_ids":
            inputs["input_ids"], places = _tokens(text, rows, length), torch.arange(length)
            if "attention_mask" in accepted:
                # With padding, so that verification sees the mask at work.
                kept = torch.randint(length // 2, length, (rows, 1)).clamp(min=2)
                inputs["attention_mask"] = (places < kept).long()
            if "token_type_ids" in accepted and getattr(text, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = (places >= length // 2).long().repeat(rows, 1)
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
        if (
            config.is_encoder_decoder
            and (model.can_generate() or model.base_model is model)
            and "decoder_input_ids" in accepted
        ):
            targets = min(self._ranges["target_length"][1], _EXAMPLE_LENGTH)
            inputs["decoder_input_ids"] = _tokens(text, rows, targets)
        return inputs


def _most_tokens(model: Any, *, target: bool) -> int | None:
    """How many tokens the model has positions for. None if it states no limit."""
    configs = model.config.get_text_config(), model.config
    stated = (getattr(each, name, None) for each in configs for name in _POSITION_SETTINGS[target])
    limit = next((each for each in stated if isinstance(each, int) and each > 0), None)
    # RoBERTa and its relatives count positions from after the padding token.
    offsets = (
        module.padding_idx + 1
        for name, module in model.named_modules()
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None
    )
    return limit and limit - max(offsets, default=0)


def _tokens(config: Any, rows: int, length: int) -> Tensor:
    """Random token ids. Each row ends with the end token, since some heads look for it."""
    tokens = torch.randint(min(4, config.vocab_size - 1), config.vocab_size, (rows, length))
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < config.vocab_size:
        tokens[:, -1] = end
    return tokens
