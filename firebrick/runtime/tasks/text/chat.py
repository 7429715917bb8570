"""From a conversation to token ids, by the checkpoint's chat template.

Only the template may write control tokens. Where a message spells one, it is marked before the
template runs, and the tokenizer then takes it as text.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.tasks.text.templates import END_OF_REPLY, MARKS, REPLY, TYPED, render
from firebrick.runtime.tasks.text.tokenizer import Tokenizer, require_text

Message = dict[str, Any]
Span = tuple[int, int]

_MESSAGE = 'a dict such as {"role": "user", "content": "Hello"}'
_REASONING = ("reasoning_content", "thinking", "reasoning")


class _Rendered(NamedTuple):
    text: str
    typed: list[int]  # characters from messages that could be part of a control token
    replies: list[Span]


class ChatFormat:
    """A tokenizer's chat templates. Raises BrickError if it has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (templates := tokenizer.config.get("chat_template")):
            raise BrickError(
                "This brick's checkpoint has no chat template, so it takes no messages. Give it "
                "plain text, or build from an instruction-tuned checkpoint."
            )
        self._tokenizer = tokenizer
        self._templates = templates if isinstance(templates, dict) else {"default": templates}
        self._controls = tokenizer.controls("\0".join(self._templates.values()))
        self._any_control = _starts_of(frozenset(self._controls.values()))
        # The model's own replies hold such tokens as <think>, and must keep them.
        self._special = _starts_of(frozenset(tokenizer.controls().values()))

    def encode(
        self, messages: Sequence[Any], /, template: str | None = None, **variables: Any
    ) -> list[int]:
        """The tokens of a conversation, and of the start of the assistant's next turn."""
        return self.encode_within(None, messages, template, variables)

    def encode_within(
        self,
        limit: int | None,
        messages: Sequence[Any],
        template: str | None,
        variables: Mapping[str, Any],
    ) -> list[int]:
        """As `encode`, with a `limit` as in `Tokenizer.encode`."""
        # Marking and rendering read all the text. A template may leave out a reply, but no other.
        others = (x for x in messages if isinstance(x, Mapping) and x.get("role") != "assistant")
        texts = (x["content"] for x in others if isinstance(x.get("content"), str))
        self._tokenizer.refuse_if_huge("\n".join(texts), limit)
        variables = {"add_generation_prompt": True, **variables}
        text, typed, _ = self._rendered(self._prepared(messages), template, variables)
        tokens = self._tokenizer.encode_rendered(text, typed, self._controls, limit)
        return [token.id for token in tokens]

    def labelled(
        self, messages: Sequence[Any], /, template: str | None = None, **variables: Any
    ) -> tuple[list[int], list[bool]]:
        """The tokens of a whole conversation, and whether the assistant writes each of them.

        Those are what the template's `generation` tags enclose. Without such tags, they are each
        reply and the control token that ends it.
        """
        prepared = self._prepared(messages)
        text, typed, replies = self._rendered(prepared, template, variables)
        tokens = self._tokenizer.encode_rendered(text, typed, self._controls, None)
        if not replies:
            found = self._replies_by_marks(text, prepared, template, variables)
            found = found or self._replies_by_prefixes(text, prepared, template, variables)
            ends = {token.start: token.stop for token in tokens if token.id in self._controls}
            replies = [(start, _past_end_token(text, stop, ends)) for start, stop in found]
        is_reply = np.zeros(len(text) + 1, bool)
        for start, stop in replies:
            is_reply[start:stop] = True
        # Some tokenizers trim a token's spaces from its offsets, which may leave it no characters.
        labels = [is_reply[min(start, max(stop - 1, 0)) : stop].any() for _, start, stop in tokens]
        return [token.id for token in tokens], list(map(bool, labels))

    def _replies_by_marks(
        self, text: str, messages: list[Message], template: str | None, variables: Mapping[str, Any]
    ) -> list[Span]:
        """Where each reply's content lands. Empty if the template does more than to copy it."""
        marked, count = [], 0
        for message in messages:
            if message["role"] == "assistant":
                content = message.get("content")
                if not isinstance(content, str) or message.keys() & {"tool_calls", *_REASONING}:
                    return []
                # The marks go inside the spaces, so that the template can still trim those.
                core = content.strip()
                content = content.replace(core, REPLY + core + END_OF_REPLY, 1)
                message, count = message | {"content": content}, count + 1
            marked.append(message)
        again = self._rendered(marked, template, variables)
        return again.replies if (again.text, len(again.replies)) == (text, count) else []

    def _replies_by_prefixes(
        self, text: str, messages: list[Message], template: str | None, variables: Mapping[str, Any]
    ) -> list[Span]:
        """What each reply adds to the prompt that asks for it."""
        asking, replies = {**variables, "add_generation_prompt": True}, []
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = self._rendered(messages[:number], template, asking).text
            after = self._rendered(messages[: number + 1], template, variables).text.rstrip()
            if not (text.startswith(after) and after.startswith(before.rstrip())):
                raise InputError(
                    f"The chat template rewrites message {number} as the conversation goes on, so "
                    "the assistant's part of it cannot be found. Make each turn an example of its "
                    "own, or put {% generation %} tags in the template."
                )
            start = len(before if after.startswith(before) else before.rstrip())
            # Where the turn ends with a control token, the span stops in front of that.
            ends = (len(each) for each in self._controls.values() if after.endswith(each))
            replies.append((start, len(after) - max(ends, default=0)))
        return replies

    def _rendered(
        self, messages: list[Message], template: str | None, variables: Mapping[str, Any]
    ) -> _Rendered:
        if template is None:
            has_tools = variables.get("tools") is not None and "tool_use" in self._templates
            template = "tool_use" if has_tools else "default"
        if template not in self._templates:
            raise InputError(
                f"This brick has no chat template named {template!r}; it has "
                f"{sorted(self._templates)}. Choose one with encode(messages, template=NAME)."
            )
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        given = _as_json(variables, self._any_control)
        names = self._tokenizer.special_tokens | usual | given | {"messages": messages}
        return _without_marks(render(self._templates[template], names))

    def _prepared(self, messages: Sequence[Any]) -> list[Message]:
        """The messages as transformers gives them to a template, with their marks."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(f"A conversation is a list of one or more messages, each {_MESSAGE}.")
        prepared = []
        for number, given in enumerate(map(_fields_of, messages)):
            if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
                raise InputError(f"Message {number} has no role. It must be {_MESSAGE}.")
            message = {key: value for key, value in given.items() if value is not None}
            if not isinstance(message.get("content"), str | list | tuple) and not (
                "content" not in message and message.get("tool_calls")
            ):
                raise InputError(f"Message {number} has no text as content. It must be {_MESSAGE}.")
            for reasoning in [message[key] for key in _REASONING if key in message][:1]:
                message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
            is_reply = message["role"] == "assistant"
            prepared.append(_as_json(message, self._special if is_reply else self._any_control))
        return prepared


@lru_cache(maxsize=16)
def _starts_of(controls: frozenset[str]) -> re.Pattern[str]:
    """Matches the first character of a control token, or of its start at the end of a string.

    A template may join that string to one that has the rest.
    """
    starts = {each[:n] for each in controls if not each[0].isalnum() for n in range(1, len(each))}
    first = re.escape("".join({each[0] for each in controls}))
    whole, partial = _any_of(controls), _any_of(starts)
    # A pattern that starts with a set of characters is searched for fastest.
    pattern = rf"[{first}](?<=(?={whole}|(?:{partial})\s*\Z).)"
    return re.compile(pattern if first else "(?!)", re.S)


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"


def _fields_of(value: Any) -> Any:
    """A dataclass or a pydantic model as a dict, and anything else as it is."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else value


def _as_json(value: Any, controls: re.Pattern[str]) -> Any:
    """A copy in JSON's types, so that a template reaches no object's methods. Text is marked."""
    value = _fields_of(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, str):
        require_text(value)
        return controls.sub(rf"\g<0>{TYPED}", str.__str__(value))
    if isinstance(value, Mapping):
        return {_as_json(key, controls): _as_json(item, controls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, controls) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise InputError(
        f"A chat template takes only text, numbers, lists and dicts; got a {type(value).__name__}."
    )


def _without_marks(marked: str) -> _Rendered:
    typed, replies, start = [], [], None
    for count, mark in enumerate(MARKS.finditer(marked)):
        place = mark.start() - count
        if mark[0] == TYPED:
            typed.append(place - 1)
        elif mark[0] == REPLY:
            start = place
        elif start is not None:
            replies.append((start, place))
            start = None
    return _Rendered(MARKS.sub("", marked), typed, replies)


def _past_end_token(text: str, stop: int, ends: Mapping[int, int]) -> int:
    """The end of the control token that follows `stop`, after any spaces. Without one, `stop`."""
    place = stop
    while place not in ends and text[place : place + 1].isspace():
        place += 1
    return ends.get(place, stop)
