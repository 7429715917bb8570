"""One reply, token by token: when it stops, and what its caller gets."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from firebrick.runtime.model import session_of
from firebrick.runtime.tasks.text import decoder
from firebrick.runtime.tasks.text.pieces import Detokenizer, StopStrings
from firebrick.runtime.tasks.text.rules import rules_of
from firebrick.runtime.tasks.text.sampler import Sampler, Sampling

Reason = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Generation:
    """What a `TextGenerator` has generated for one prompt.

    Attributes:
        text: The new text, without special tokens, and up to any stop string. It is empty if the
            brick has no tokenizer.
        tokens: The ids of all the new tokens, including the one that stopped it.
        reason: Why it ended: "stop" at an end token or a stop string, "length" at
            `max_new_tokens`, or "context" when the prompt and the new tokens fill the context.
    """

    text: str
    tokens: list[int]
    reason: Reason


@dataclass(frozen=True)
class Request:
    """The checked settings of one call."""

    most: int | None
    sampling: Sampling
    seed: int | None
    stop_tokens: frozenset[int]
    stop_strings: Sequence[str]
    config: Mapping[str, Any]  # the checkpoint's generation config
    language: str | None
    task: str | None


class TextStream(Iterator[str]):
    """An iterator over the pieces of a reply, from `TextGenerator.stream`.

    The model runs only while you ask for the next piece, so you may drop a stream at any point.

    Attributes:
        tokens: The ids of the new tokens so far.
        reason: As in `Generation` once the stream has ended, and None until then.
    """

    tokens: list[int]
    reason: Reason | None

    def __init__(self, reply: "Reply") -> None:
        """For `TextGenerator`; others call its `stream`."""
        self._reply, self._pieces = reply, reply.pieces()
        self.tokens, self.reason = reply.tokens, None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        finally:
            self.reason = self._reply.reason

    def close(self) -> None:
        """Ends the stream early."""
        self._pieces.close()
        self._reply.release()


class Reply:
    """The state of one sequence that is being generated."""

    def __init__(
        self,
        source: decoder.Decoder,
        sequence: decoder.Sequence,
        request: Request,
        detokenizer: Detokenizer | None,
    ) -> None:
        self._decoder, self._sequence, self._request = source, sequence, request
        self._detokenizer = detokenizer
        self._aside: decoder.Decoder | None = None  # on a clone of the model
        self._revision: int | None = None  # of the weights, at the last token
        self.tokens: list[int] = []
        self.reason: Reason | None = None

    def whole(self) -> Generation:
        """Holds the model throughout, so that another thread's sequence cannot displace this."""
        pieces = self.pieces(at_once=not self._request.stop_strings)
        text = session_of(self._decoder.model).call("".join, (pieces,), {})
        assert self.reason
        return Generation(text, self.tokens, self.reason)

    def pieces(self, *, at_once: bool = False) -> Generator[str, None, None]:
        """With `at_once`, the model makes all its tokens first.

        Each token sweeps the processor's caches, so decoding text between two is slower.
        """
        request, detokenizer = self._request, self._detokenizer
        stops, room = StopStrings(request.stop_strings), self._room()
        most = room if request.most is None else min(request.most, room)
        reason: Reason = "length" if most == request.most else "context"
        tokens = self._tokens(most)
        for token in list(tokens) if at_once else tokens:
            self.tokens.append(token)
            if token in request.stop_tokens:
                reason = "stop"
                break
            if detokenizer and (piece := stops.add(detokenizer.add(token))):
                yield piece
            if stops.is_found:
                break
        self.release()
        rest = stops.add(detokenizer.finish()) if detokenizer and not stops.is_found else ""
        self.reason = "stop" if stops.is_found else reason
        if rest := rest + stops.held:
            yield rest

    def release(self) -> None:
        if self._aside:
            aside, self._aside = self._aside, None
            aside.model.close()

    def _next_logits(self) -> np.ndarray:
        """A stream that loses the cache to another sequence goes on in a clone of the model.

        Two streams would otherwise each read all their tokens again for every new one.
        """
        source = self._decoder
        revision = session_of(source.model).state.revision
        if revision != self._revision:
            self.release()
            self._revision = revision
        elif not self._aside and not source.holds(self._sequence):
            self._aside = type(source)(source.model.clone(), source.settings)
        return (self._aside or source).logits_after(self._sequence)

    def _room(self) -> int:
        return self._decoder.context - len(self._sequence.tokens)

    def _tokens(self, count: int) -> Iterator[int]:
        request, sequence, start = self._request, self._sequence, len(self._sequence.tokens)
        rules = rules_of(request.config, request.sampling.repetition_penalty, start, start + count)
        sampler, session = Sampler(request.sampling, request.seed), session_of(self._decoder.model)
        for _ in range(count):
            logits = session.call(self._next_logits, (), {})
            for rule in rules:
                rule(logits, sequence.tokens)
            sequence.tokens.append(token := sampler.choose(logits))
            yield token
            if token in request.stop_tokens:
                return
