"""Generates from an encoder-decoder, whose prompt is a source for its encoder."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from firebrick.runtime.errors import BrickError, InputError, ShapeError
from firebrick.runtime.execution.shapes import Axis
from firebrick.runtime.execution.signatures import Signatures
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.state.caches import ENCODE
from firebrick.runtime.tasks.text import speech
from firebrick.runtime.tasks.text.decoder import CachedDecoder, Decoder, Sequence
from firebrick.runtime.tasks.text.settings import (
    GENERATION_CONFIG,
    PREPROCESSOR_CONFIG,
    DecodingSettings,
    as_ids,
    json_of,
)


@dataclass(eq=False)
class _Answer(Sequence):
    """The decoder's tokens, and the source that they answer."""

    source: np.ndarray


class EncoderDecoder(Decoder):
    """Starts a sequence from a source. A subclass gives its logits."""

    def _read_sources_with(self, reader: Signatures) -> None:
        """`reader` is the entry point whose first input is the source."""
        self._config = json_of(self.model.assets, GENERATION_CONFIG)
        program = reader.spec["programs"][0]
        self._slot, self._source_axes = program["inputs"][0], reader.shapes(program).axes[0]
        self.reads_tokens = self._slot["dtype"] == "int64"  # and not an array of floats
        if self.reads_tokens:
            self.longest_prompt = self._source_axes[1].lengths[-1]

    def begin(self, prompt: list[int]) -> Sequence:
        if len(prompt) > self.longest_prompt:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, but this brick's encoder takes at most "
                f"{self.longest_prompt}. Shorten the prompt, or build with a larger length."
            )
        return self._answer([self._start()], np.array([prompt], np.int64))

    def begin_signal(self, prompt: Any, language: str | None, task: str | None) -> Sequence:
        """As `begin`, for an encoder that takes floats, such as the features of speech."""
        rank = len(self._slot["shape"])
        try:
            source = np.asarray(prompt)
        except ValueError:  # a ragged list
            source = np.asarray(None)
        if source.dtype.kind != "f":
            raise InputError(
                f"This model's prompt is its {self._slot['name']}, as an array of floats; got a "
                f"{type(prompt).__name__} of {source.dtype}."
            )
        if not np.isfinite(source).all():
            raise InputError("The prompt holds values that are not finite.")
        extractor = json_of(self.model.assets, PREPROCESSOR_CONFIG)
        if source.ndim == 1 and extractor.get("feature_extractor_type") == speech.EXTRACTOR:
            source = speech.log_mel(source, extractor)
        # A copy, since a stream may encode it again after the caller has reused the array.
        source = np.array(source, self._slot["dtype"], ndmin=rank)
        lengths = [range(1, 2), *(axis.lengths for axis in self._source_axes[1:])]
        if source.ndim != rank or not all(map(operator.contains, lengths, source.shape)):
            shape = ", ".join(f"{x[0]} to {x[-1]}" if x[1:] else str(x[0]) for x in lengths[1:])
            raise ShapeError(
                f"The prompt has the shape {list(source.shape)}; it must be [{shape}]. For several "
                "prompts, use generate_batch."
            )
        return self._answer(
            speech.first_tokens(self._start(), self._config, language, task), source
        )

    def log_probabilities(self, tokens: list[int], first: int) -> np.ndarray:
        raise BrickError("An encoder-decoder gives no perplexity, since it scores no text alone.")

    def _start(self) -> int:
        start = self._config.get("decoder_start_token_id", self._config.get("bos_token_id"))
        if start is None:
            raise BrickError(
                "The checkpoint has no decoder_start_token_id or bos_token_id, so its decoder has "
                "no first token. Give its config one, and build it again."
            )
        return as_ids(start)[0]

    def _answer(self, tokens: list[int], source: np.ndarray) -> Sequence:
        if len(tokens) > self.context:
            raise InputError(
                f"The decoder starts with {len(tokens)} tokens, but this brick's context is "
                f"{self.context}. Build with a larger context."
            )
        return _Answer(tokens, source)

    def _detect_language(self, sequence: Sequence, run: Callable[[list[int]], np.ndarray]) -> None:
        """Fills in the language, if that is open. `run` gives the logits after some tokens."""
        if speech.UNKNOWN_LANGUAGE in sequence.tokens[1:2]:
            logits = run(sequence.tokens[:1])
            sequence.tokens[1] = max(self._config["lang_to_id"].values(), key=logits.__getitem__)


class CachedEncoderDecoder(EncoderDecoder, CachedDecoder):
    """Runs `encode` when a sequence starts, and again if another has displaced it."""

    def __init__(self, model: Model, settings: DecodingSettings) -> None:
        super().__init__(model, settings)
        self._read_sources_with(self._signatures[ENCODE])

    def logits_after(self, sequence: Sequence) -> np.ndarray:
        assert isinstance(sequence, _Answer)
        held = self._cache.current_note(self._session.state)
        if held is None or held.sequence is not sequence:
            self.model.methods[ENCODE](sequence.source)
            self._detect_language(sequence, lambda tokens: self._prefill(Sequence(tokens), 0)[0])
        return super().logits_after(sequence)


class UncachedEncoderDecoder(EncoderDecoder):
    """For an architecture that can use no cache: a whole pass of `predict` for each token."""

    def __init__(self, model: Model, settings: DecodingSettings) -> None:
        super().__init__(model, settings)
        if not (spec := session_of(model).state.manifest["predict"]):
            raise BrickError("This brick has neither decode nor predict, so it cannot generate.")
        self._read_sources_with(signatures := Signatures("predict", spec))
        program = spec["programs"][0]
        self.vocabulary = program["outputs"][0]["shape"][-1]
        self._takes_mask = "attention_mask" in program["arguments"]
        self._target_axis = signatures.shapes(program).axes[-1][1]
        self.context = min(self.context, self._target_axis.lengths[-1])

    def logits_after(self, sequence: Sequence) -> np.ndarray:
        assert isinstance(sequence, _Answer)
        self._detect_language(sequence, partial(self._logits, sequence.source))
        return self._logits(sequence.source, sequence.tokens)

    def _logits(self, source: np.ndarray, tokens: list[int]) -> np.ndarray:
        inputs = {self._slot["name"]: source}
        if self._takes_mask:
            inputs["attention_mask"] = np.ones_like(source)
            inputs = {name: _padded(x, self._source_axes[1]) for name, x in inputs.items()}
        targets = _padded(np.array([tokens]), self._target_axis)
        logits = self.model.predict(**inputs, decoder_input_ids=targets).logits
        return logits[0, len(tokens) - 1].astype(np.float32, copy=False)


def _padded(row: np.ndarray, axis: Axis) -> np.ndarray:
    return np.pad(row, [(0, 0), (0, axis.fitting(row.shape[1]) - row.shape[1])])
