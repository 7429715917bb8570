"""Turns tokens into pieces of text as they come. No piece has to be taken back."""

import re
from collections.abc import Sequence

from firebrick.runtime.tasks.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
_PARTIAL_TOKENS = 3  # an incomplete character has at most three bytes
# The clean-up replaces a space and up to three more characters, so it never spans such a cut.
_CLEANABLE = re.compile(r".*[^ ]{3}", re.S)


class Detokenizer:
    """Decodes only the last few tokens at each step, so that a long text takes linear time.

    A token's text can depend on the one before it, so the window starts with some whose text has
    been given already.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """`before` are the tokens of a text that the new ones continue."""
        self._tokenizer = tokenizer
        self._given = list(filter(tokenizer.has_text, before[-_PARTIAL_TOKENS - 1 :]))
        self._waiting: list[int] = []
        self._uncleaned = ""

    def add(self, token: int) -> str:
        if not self._tokenizer.has_text(token):
            return ""
        self._waiting.append(token)
        text = self._text_of(self._waiting)
        if not text.endswith(_INCOMPLETE):
            self._given, self._waiting = self._waiting, []
        else:
            text = self._take_invalid(text)
        return self._cleaned(text) if self._tokenizer.cleans_spaces else text

    def finish(self) -> str:
        """The text that was held back."""
        return self._tokenizer.cleaned(self._uncleaned + self._text_of(self._waiting))

    def _text_of(self, tokens: list[int]) -> str:
        joined = self._tokenizer.joined
        if not self._tokenizer.looks_back:
            return joined(tokens)
        given, whole = joined(self._given), joined(self._given + tokens)
        # With byte fallback, one invalid byte spoils the whole characters in front of it.
        return whole[len(given) :] if whole.startswith(given) else joined(tokens)

    def _take_invalid(self, text: str) -> str:
        """Takes the waiting tokens that no later one can change, since bytes may never be valid."""
        head, tail = self._waiting[:-_PARTIAL_TOKENS], self._waiting[-_PARTIAL_TOKENS:]
        if len(head) <= _PARTIAL_TOKENS:
            return ""
        settled = self._text_of(head)
        if settled + self._tokenizer.joined(tail) != text:  # a character lies across the cut
            return ""
        self._given, self._waiting = head, tail
        return settled

    def _cleaned(self, text: str) -> str:
        held = self._uncleaned + text
        found = _CLEANABLE.match(held, max(len(self._uncleaned) - 2, 0))
        cut = found.end() if found else 0
        self._uncleaned = held[cut:]
        return self._tokenizer.cleaned(held[:cut])


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self.held, self.is_found = strings, "", False

    def add(self, text: str) -> str:
        if not self._strings:
            return text
        text = self.held + text
        if places := [place for each in self._strings if (place := text.find(each)) >= 0]:
            self.held, self.is_found = "", True
            return text[: min(places)]
        cut = min(_start_of_partial(text, each) for each in self._strings)
        self.held = text[cut:]
        return text[:cut]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that `stop` starts with."""
    place = text.find(stop[0], max(len(text) - len(stop), 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return place if place >= 0 else len(text)
