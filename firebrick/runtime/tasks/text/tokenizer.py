"""A checkpoint's tokenizer. Text that spells a control token, such as <|im_end|>, stays text."""

import bisect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from firebrick.runtime.errors import InputError, needs_text_extra
from firebrick.runtime.system.platform import OS
from firebrick.runtime.tasks.text.settings import TOKENIZER, TOKENIZER_CONFIG, json_of

# A text up to this long is tokenized whole, even if it is plainly over its limit.
_COUNTED_CHARACTERS = 1 << 17
# transformers' clean_up_tokenization_spaces takes the spaces out of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Token(NamedTuple):
    """A token, and the characters that it came from."""

    id: int
    start: int
    stop: int


class Tokenizer:
    """Turns text into token ids and back, as transformers does for the checkpoint.

    Attributes:
        special_tokens: The tokens that have a role, such as {"eos_token": "</s>"}.
        config: The settings in the brick's tokenizer_config.json.
    """

    def __init__(self, assets: Mapping[str, bytes]) -> None:
        with needs_text_extra("A brick's tokenizer"):
            import tokenizers

        self._backend = tokenizers.Tokenizer.from_buffer(assets[TOKENIZER])
        OS.trim_heap()  # parsing leaves as much garbage as the tokenizer takes
        self._backend.no_padding()
        self._backend.no_truncation()
        self.config = json_of(assets, TOKENIZER_CONFIG)
        self.special_tokens: dict[str, str] = {
            name: value
            for name, value in self.config.items()
            if name.endswith("_token") and isinstance(value, str)
        }
        # Other decoders give a token's text by the one before it, as when they drop a first space.
        self.looks_back = not isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        self._added = self._backend.get_added_tokens_decoder()
        self._special = {number for number, token in self._added.items() if token.special}
        self._controls = self._special - {self.config.get("unknown_id")}

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> "Tokenizer | None":
        return cls(assets) if TOKENIZER in assets else None

    def encode(self, text: str, *, control: bool = False, limit: int | None = None) -> list[int]:
        """Tokenizes a text, and adds what the checkpoint puts around one, such as a start token.

        Args:
            text: Any text.
            control: Whether a special token that is spelled in the text counts as that token.
            limit: A text with far more tokens than this is refused without being read to its end.

        Returns:
            The token ids.

        Raises:
            InputError: `text` is not valid Unicode text, or is far over `limit`.
        """
        require_text(text)
        self.refuse_if_huge(text, limit)
        encoding = self._backend.encode(text)
        inner = (n for n, row in zip(encoding.ids, encoding.sequence_ids, strict=True) if row == 0)
        if control or self._controls.isdisjoint(inner):
            return encoding.ids
        return [token.id for token in self._respelled(text, encoding, self._controls, _always)]

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of these token ids, without the special tokens."""
        return self.cleaned(self.joined(tokens))

    def id_of(self, token: str) -> int | None:
        """Returns the id of an entry of the vocabulary, or None if there is no such entry."""
        return self._backend.token_to_id(token)

    def joined(self, tokens: Sequence[int]) -> str:
        """As `decode`, but before the spaces are cleaned up."""
        return self._backend.decode(tokens)

    def cleaned(self, text: str) -> str:
        for spaced in _SPACED if self.cleans_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    @cached_property
    def cleans_spaces(self) -> bool:
        return self.config.get("clean_up_tokenization_spaces", False)

    def has_text(self, token: int) -> bool:
        """Special tokens have none. Nor have the ids with which a model pads its vocabulary."""
        return token not in self._special and self._backend.id_to_token(token) is not None

    def controls(self, template: str = "") -> dict[int, str]:
        """The special tokens by id, and the other added tokens that this chat template names."""
        return {
            number: token.content
            for number, token in self._added.items()
            if number in self._controls or (token.content.strip() and token.content in template)
            if number != self.config.get("unknown_id")
        }

    def encode_rendered(
        self, text: str, typed: Sequence[int], controls: Mapping[int, str], limit: int | None
    ) -> list[Token]:
        """Tokenizes a template's output. No control token covers a character listed in `typed`."""

        def is_typed(token: Token) -> bool:
            # A normalizer can make a control token from other characters, which no template does.
            is_exact = text[token.start : token.stop].strip() == controls[token.id].strip()
            before = bisect.bisect_left(typed, token.start)
            return not is_exact or before < bisect.bisect_left(typed, token.stop)

        self.refuse_if_huge(text, limit)
        encoding = self._backend.encode(text, add_special_tokens=False)
        return self._respelled(text, encoding, controls, is_typed)

    def refuse_if_huge(self, text: str, limit: int | None) -> None:
        """Raises InputError if a long text's start alone has far more tokens than `limit`."""
        size = _COUNTED_CHARACTERS
        while limit is not None and size < len(text):
            # A cut changes only the tokens next to it, so twice the limit leaves no doubt.
            if (
                count := len(self._backend.encode(text[:size].encode(errors="replace").decode()))
            ) > 2 * limit:
                raise InputError(
                    f"The prompt has {len(text)} characters, and {count} tokens in the first "
                    f"{size} of them, but this brick takes at most {limit} tokens. Shorten it."
                )
            size *= 2

    def _respelled(
        self, text: str, encoding: Any, controls: Collection[int], is_typed: Callable[[Token], bool]
    ) -> list[Token]:
        """The encoding's tokens, with ordinary ones in place of the typed control tokens.

        All the text between two true control tokens is tokenized again, as it would be if the typed
        ones were not in the vocabulary.
        """
        done: list[Token] = []
        stretch: list[Token] = []
        start, is_spoiled = 0, False
        rows = zip(encoding.ids, encoding.offsets, encoding.sequence_ids, strict=True)
        for number, offsets, row in rows:
            token = Token(number, *offsets)
            if row is None:  # the tokenizer put it before or after the text
                token = Token(number, *[len(text) if stretch else start] * 2)
            elif number not in controls or is_typed(token):
                stretch.append(token)
                is_spoiled |= number in controls
                continue
            done += self._spelled(text, start, token.start, controls) if is_spoiled else stretch
            done.append(token)
            stretch, start, is_spoiled = [], token.stop, False
        done += self._spelled(text, start, len(text), controls) if is_spoiled else stretch
        return done

    def _spelled(
        self, text: str, start: int, stop: int, controls: Collection[int]
    ) -> Iterator[Token]:
        encoding = self._plain.encode(text[start:stop])
        for number, (first, last) in zip(encoding.ids, encoding.offsets, strict=True):
            numbers = [number]
            if number in controls:  # it is an ordinary piece too, as in SentencePiece's models
                letters = map(self._backend.model.tokenize, self._added[number].content)
                numbers = [each.id for found in letters for each in found]
            yield from (Token(each, start + first, start + last) for each in numbers)

    @cached_property
    def _plain(self) -> Any:
        """The tokenizer without its added tokens. The two share their vocabulary's memory."""
        plain = type(self._backend)(self._backend.model)
        plain.normalizer = self._backend.normalizer
        plain.pre_tokenizer = self._backend.pre_tokenizer
        return plain


def require_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"Expected text, and got a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: character {error.start} is the lone surrogate "
            f"{text[error.start]!a}. It may have been read in the wrong encoding."
        ) from None


def _always(token: Token) -> bool:
    return True
