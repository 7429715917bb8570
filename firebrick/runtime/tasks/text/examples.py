"""From a training example, such as a conversation, to its tokens and the ones to learn."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # it imports jinja2, which only conversations need
    from firebrick.runtime.tasks.text.chat import ChatFormat

IGNORED = -100

Labelled = tuple[list[int], list[int]]
"""The tokens that a model reads, and its labels."""

_PAIR = '{"prompt": ..., "completion": ...}'
_FORMS = f'a text, a list of messages, {{"text": ...}}, {{"messages": [...]}} or {_PAIR}'
_TEMPLATE_VARIABLES = ("tools", "documents")


class Labeller:
    """Labels examples as transformers' models take them. `end` follows a text or a completion."""

    def __init__(self, tokenizer: Tokenizer, end: int | None, *, has_encoder: bool) -> None:
        self._tokenizer, self._has_encoder = tokenizer, has_encoder
        self._end = [] if end is None else [end]

    def __call__(self, example: Any) -> Labelled:
        fields = _fields_of(example)
        if self._has_encoder:
            if not {"prompt", "completion"} <= fields.keys():
                raise InputError(f"An encoder-decoder trains only on {_PAIR}.")
            source, target = (self._tokenizer.encode(fields[n]) for n in ("prompt", "completion"))
            return source, self._ended(target)
        variables = {name: fields[name] for name in _TEMPLATE_VARIABLES if name in fields}
        if "messages" in fields:
            return self._conversation(fields["messages"], variables)
        if {"prompt", "completion"} <= fields.keys():
            return self._pair(fields["prompt"], fields["completion"], variables)
        if "text" in fields:
            tokens = self._ended(self._tokenizer.encode(fields["text"]))
            return (tokens, tokens) if fields["text"].strip() else ([], [])
        raise InputError(f"An example is {_FORMS}; this one has values for {list(fields)}.")

    def _conversation(self, messages: Any, variables: Mapping[str, Any]) -> Labelled:
        tokens, is_reply = self._chat.labelled(messages, **variables)
        return tokens, [
            n if learns else IGNORED for n, learns in zip(tokens, is_reply, strict=True)
        ]

    def _pair(self, prompt: Any, completion: Any, variables: Mapping[str, Any]) -> Labelled:
        """The prompt means what it does to `generate`, and the completion is what should follow."""
        if isinstance(prompt, str):
            asked, encode = self._tokenizer.encode(prompt), self._tokenizer.encode
            if not isinstance(completion, str):
                raise InputError("The prompt is a text, so its completion must be one too.")
            # The two are tokenized together, since a token may span the place where they meet.
            tokens = labels = self._ended(encode(prompt + completion))
        else:
            asked = self._chat.encode(prompt, **variables)
            if not isinstance(completion, list | tuple):
                completion = [{"role": "assistant", "content": completion}]
            tokens, labels = self._conversation([*prompt, *completion], variables)
        shared = _shared_length(asked, tokens)
        return tokens, [IGNORED] * shared + labels[shared:]

    def _ended(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[-1:] == self._end else tokens + self._end

    @cached_property
    def _chat(self) -> "ChatFormat":
        from firebrick.runtime.tasks.text.chat import ChatFormat

        return ChatFormat(self._tokenizer)


def _fields_of(example: Any) -> dict[str, Any]:
    """A table that holds several forms has nulls in the columns that a row does not use."""
    if isinstance(example, str):
        return {"text": example}
    if isinstance(example, list | tuple):
        return {"messages": example}
    if not isinstance(example, Mapping):
        raise InputError(f"An example is {_FORMS}; this one is a {type(example).__name__}.")
    return {key: value for key, value in example.items() if value is not None}


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
