"""Runs a sequence of tokens through a brick, and reuses what its cache already holds of them."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.execution.signatures import Signatures
from firebrick.runtime.memory.ladder import CallMode
from firebrick.runtime.model import Model, cache_of, session_of
from firebrick.runtime.tasks.text.settings import DecodingSettings


@dataclass(eq=False)
class Sequence:
    """The tokens that the decoder reads. They are only ever appended to."""

    tokens: list[int]


class _Held(NamedTuple):
    """The cache's note: it holds the first `count` tokens of a sequence."""

    sequence: Sequence
    count: int  # type: ignore[assignment]


class Decoder:
    """A way to get logits from a brick. Callers hold the model's lock during each call."""

    vocabulary: int

    def __init__(self, model: Model, settings: DecodingSettings) -> None:
        self.model, self.settings = model, settings
        self.context = self.longest_prompt = settings.context or sys.maxsize

    def begin(self, prompt: list[int]) -> Sequence:
        """The sequence that answers a prompt. This does not run the model."""
        if len(prompt) > self.longest_prompt:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, but this brick's context is "
                f"{self.longest_prompt}. Shorten the prompt, or build with a larger context."
            )
        return Sequence(list(prompt))

    def holds(self, sequence: Sequence) -> bool:
        """False if the model's cache has been used for something else since this sequence."""
        return True

    def logits_after(self, sequence: Sequence) -> np.ndarray:
        """The next token's logits, in an array that the caller may change."""
        raise NotImplementedError

    def log_probabilities(self, tokens: list[int], first: int) -> np.ndarray:
        """That of each token from `first` on, given those before it."""
        raise NotImplementedError


class CachedDecoder(Decoder):
    """Runs `prefill`, `decode` and `score`.

    What the cache holds is noted on the cache itself, which drops the note at any other write. So
    generators, streams, clones and direct calls can share a model in any order.
    """

    def __init__(self, model: Model, settings: DecodingSettings) -> None:
        super().__init__(model, settings)
        self._session, self._cache = session_of(model), cache_of(model)
        self._specs = self._session.state.manifest["methods"]
        self.vocabulary = self._specs["decode"]["programs"][0]["outputs"][0]["shape"][-1]
        self._signatures = {
            name: Signatures(f"method {name}", spec) for name, spec in self._specs.items()
        }

    def holds(self, sequence: Sequence) -> bool:
        return self._cache.note is not None and self._cache.note.sequence is sequence

    def logits_after(self, sequence: Sequence) -> np.ndarray:
        tokens, held = sequence.tokens, self._cache.current_note(self._session.state)
        last = len(tokens) - 1
        restarts = self.settings.restarts and last == self.settings.stable
        if held == (sequence, last) and not restarts:
            logits = self.model.methods["decode"](np.array([tokens[last:]]), np.array(last))
            self._cache.note = _Held(sequence, last + 1)
        else:
            logits = self._prefill(sequence, self._reusable(sequence, held))
        return logits[0].astype(np.float32, copy=False)

    def log_probabilities(self, tokens: list[int], first: int) -> np.ndarray:
        if "score" not in self._specs:
            raise BrickError("This brick has no method score, so it gives no perplexity.")
        if self._is_rescaled(length := len(tokens)):
            inputs, targets = (_row(x, length)[:, : self.context] for x in (tokens, tokens[1:]))
            return self.model.methods["score"](inputs, 0, targets)[0, first - 1 : length - 1]
        if first > 1:
            self._prefill(Sequence(tokens[: first - 1]), 0)
        found = []
        for start, count, width in self._pieces("score", first - 1, len(tokens) - 1):
            inputs, targets = (_row(tokens[at : at + count], width) for at in (start, start + 1))
            found.append(self.model.methods["score"](inputs, np.array(start), targets)[0, :count])
        return np.concatenate(found)

    def _is_rescaled(self, length: int) -> bool:
        return length > (self.settings.stable or length)

    def _reusable(self, sequence: Sequence, held: _Held | None) -> int:
        """How many of the sequence's tokens need not run again. The last one always runs."""
        if held is None or self._is_rescaled(max(held.count, len(sequence.tokens))):
            return 0
        most = min(held.count, len(sequence.tokens) - 1)
        pairs = zip(held.sequence.tokens[:most], sequence.tokens, strict=False)
        shared = next((n for n, (old, new) in enumerate(pairs) if old != new), most)
        return shared if self.settings.rewinds or shared == held.count else 0

    def _prefill(self, sequence: Sequence, position: int) -> np.ndarray:
        for start, count, width in self._pieces("prefill", position, len(sequence.tokens)):
            row = _row(sequence.tokens[start : start + count], width)
            logits = self.model.methods["prefill"](row, np.array(start), np.array(count))
            self._cache.note = _Held(sequence, start + count)
        return logits

    def _pieces(self, method: str, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Cuts a run of tokens into the longest calls that run highest on the memory ladder.

        Yields each call's position, its number of tokens, and the length that it is padded to.
        """
        signatures = self._signatures[method]
        program, mode = signatures.spec["programs"][0], CallMode(signatures.name)
        widths = signatures.shapes(program).axes[0][1].lengths
        tokens = max(stop, self._session.state.filled)

        def width_for(count: int) -> int:
            return next(width for width in widths if width >= count)

        def rank(count: int) -> float:
            row = 1, width_for(count)
            shapes = tuple(row if slot["shape"] else () for slot in program["inputs"])
            return self._session.placement.rank(mode, signatures.sizes(program, shapes), tokens)

        most = min(stop - start, widths[-1])
        ranks = {most: rank(most)}
        while ranks[most] and most > 1 and not self._is_rescaled(stop):
            most = -(-most // 2)
            ranks[most] = rank(most)
        if math.isfinite(min(ranks.values())):  # or else the shortest call says what is needed
            most = min(ranks, key=ranks.__getitem__)
        for position in range(start, stop, most):
            count = min(most, stop - position)
            yield position, count, width_for(count)


class UncachedDecoder(Decoder):
    """For an architecture that can use no cache: a whole pass of `predict` for each token."""

    def __init__(self, model: Model, settings: DecodingSettings) -> None:
        super().__init__(model, settings)
        if not (spec := session_of(model).state.manifest["predict"]):
            raise BrickError("This brick has neither decode nor predict, so it cannot generate.")
        program = spec["programs"][0]
        self.vocabulary = program["outputs"][0]["shape"][-1]
        self._takes_mask = "attention_mask" in program["arguments"]
        self._widths = Signatures("predict", spec).shapes(program).axes[0][1].lengths
        self.context = self.longest_prompt = min(self.context, self._widths[-1])

    def logits_after(self, sequence: Sequence) -> np.ndarray:
        return self._logits(sequence.tokens)[-1]

    def log_probabilities(self, tokens: list[int], first: int) -> np.ndarray:
        rows = zip(self._logits(tokens[:-1])[first - 1 :], tokens[first:], strict=True)
        return np.array([row[n] - np.logaddexp.reduce(row, dtype=np.float64) for row, n in rows])

    def _logits(self, tokens: list[int]) -> np.ndarray:
        width = next(width for width in self._widths if width >= len(tokens))
        inputs = {"input_ids": _row(tokens, width)}
        if self._takes_mask:
            inputs["attention_mask"] = _row([1] * len(tokens), width)
        return self.model.predict(**inputs).logits[0, : len(tokens)].astype(np.float32, copy=False)


def _row(tokens: list[int], width: int) -> np.ndarray:
    return np.array([tokens + [0] * (width - len(tokens))], np.int64)
