"""Text in and out of a language model's brick."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from firebrick.runtime.errors import ArgumentError, BrickError, InputError
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.tasks.loop import check_integer, take_steps
from firebrick.runtime.tasks.text.decoder import CachedDecoder, Decoder, UncachedDecoder
from firebrick.runtime.tasks.text.generation import Generation, Reply, Request, TextStream
from firebrick.runtime.tasks.text.pieces import Detokenizer
from firebrick.runtime.tasks.text.sampler import Sampling, not_finite, require_count
from firebrick.runtime.tasks.text.settings import (
    GENERATION_CONFIG,
    DecodingSettings,
    as_ids,
    json_of,
)
from firebrick.runtime.tasks.text.sources import (
    CachedEncoderDecoder,
    EncoderDecoder,
    UncachedEncoderDecoder,
)
from firebrick.runtime.tasks.text.tokenizer import Tokenizer
from firebrick.runtime.tasks.text.training import TextObjective, TextRows, TextSteps, usual_rate

if TYPE_CHECKING:  # it imports jinja2, which only conversations need
    from firebrick.runtime.tasks.text.chat import ChatFormat

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray
Stop = str | Iterable[str | int] | None

_PROMPTS = 'text, a list of messages such as {"role": "user", "content": "Hi"}, or token ids'


class TextGenerator:
    """Generates text with a language model's brick, without torch.

    A prompt is one of three things. A string is a text to continue, and no chat template is
    applied to it. A list of messages, such as `[{"role": "user", "content": "Hello"}]`, is a
    conversation to reply to. A list of token ids is taken as it is. In a string or a message, text
    that spells a control token stays text.

    For an encoder-decoder, the prompt is the source, and the reply is a new text. Whisper's prompt
    is an array of floats: log-mel features [mels, frames], or a waveform of up to 30 s at 16 kHz.

    A call reuses the model's cache for the tokens that its prompt shares with the last sequence.
    Any thread may call a generator. For calls in parallel, give each thread a `model.clone()`.

    Args:
        model: A loaded brick that `from_huggingface` made from a language model.

    Attributes:
        model: That model.
        context: The most tokens in a prompt and its reply together, or None if there is no limit.
        end_tokens: The ids of the tokens with which the checkpoint ends a reply.
        tokenizer: Has `encode(text)` and `decode(tokens)`. It is None if the checkpoint had none;
            prompts are then token ids.

    Raises:
        BrickError: The brick does not generate text.
        MissingExtraError: The brick has a tokenizer, and the `text` extra is not installed.
    """

    model: Model
    context: int | None
    end_tokens: tuple[int, ...]
    tokenizer: Tokenizer | None

    def __init__(self, model: Model) -> None:
        self._decoder = _decoder_for(model)
        self.model = model
        self.context = self._decoder.context if self._decoder.settings.context else None
        self.tokenizer = Tokenizer.of(model.assets)
        self._config = json_of(model.assets, GENERATION_CONFIG)
        self.end_tokens = tuple(as_ids(self._config.get("eos_token_id")))

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of messages."""
        return bool(self.tokenizer and self.tokenizer.config.get("chat_template"))

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = 256,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Stop = None,
        seed: int | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> Generation:
        """Continues a text, or replies to a conversation.

        A sampling setting that is None takes the checkpoint's value, or is off if that has none.

        Args:
            prompt: Text, messages or token ids.
            max_new_tokens: The most tokens to generate, or None for as many as the context holds.
            temperature: 0 takes the likeliest token. Above 0, it divides the logits for a draw.
            top_k: Draws among this many of the likeliest tokens. 0 is all of them.
            top_p: Draws among the fewest tokens whose probabilities add up to this.
            stop: Strings or token ids that end the reply, as the checkpoint's end tokens do. With
                None only those do, and with `()` nothing does.
            seed: Makes the draws repeatable.
            min_p: Draws among the tokens that are at least this likely, relative to the likeliest.
            repetition_penalty: Above 1, makes the tokens of the prompt and the reply less likely.
            language: For Whisper, the code of the spoken language, such as "fr". By default the
                model detects it.
            task: For Whisper, "transcribe" or "translate", which is into English.

        Returns:
            The new `text`, its `tokens`, and the `reason` why it ended.

        Raises:
            InputError: The prompt is empty, malformed or longer than the context, the chat
                template refuses it, or a setting is out of range.
            BrickError: The prompt needs a tokenizer or a chat template that the brick lacks.
            StateError: The model's logits are not finite.
        """
        settings = max_new_tokens, temperature, top_k, top_p, stop, seed
        request = self._request(
            *settings,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            language=language,
            task=task,
        )
        return self._reply(prompt, request).whole()

    def stream(self, prompt: Prompt, *args: Any, **settings: Any) -> TextStream:
        """Generates as `generate` does, and gives the text in pieces as it comes.

        No piece holds a part of a character or of a stop string.

        Args:
            prompt: Text, messages or token ids.
            *args: The settings of `generate`, in its order.
            **settings: The settings of `generate`, by name.

        Returns:
            An iterator of strings, which add up to `generate`'s text.

        Raises:
            InputError: As for `generate`. It is raised by this call, before the first piece.
            BrickError: The brick has no tokenizer, or no chat template for these messages.
        """
        self._require_tokenizer()
        return TextStream(self._reply(prompt, self._request(*args, **settings)))

    def generate_batch(
        self, prompts: Iterable[Prompt], *args: Any, **settings: Any
    ) -> list[Generation]:
        """Generates for each prompt what `generate` would, one after another.

        Args:
            prompts: Prompts of any kinds and lengths.
            *args: The settings of `generate`, in its order.
            **settings: The settings of `generate`, by name. Each prompt starts from the `seed`.

        Returns:
            A result for each prompt, in order.

        Raises:
            InputError: As for `generate`. All the prompts are checked before any is run.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError(
                f"prompts is a {type(prompts).__name__}; it must be a list of prompts."
            )
        request, replies = self._request(*args, **settings), []
        for number, prompt in enumerate(prompts):
            try:
                replies.append(self._reply(prompt, request))
            except InputError as error:
                raise InputError(f"In prompts[{number}]: {error}") from error
        return [reply.whole() for reply in replies]

    def fit(
        self,
        examples: Iterable[Any],
        steps: int = 100,
        *,
        batch_size: int | None = None,
        accumulate: int = 1,
        lr: float | None = None,
        seed: int = 0,
        anneal: bool = True,
    ) -> np.ndarray:
        """Fine-tunes the model on texts and conversations. It can generate again at once.

        All of a text is learned, and of a conversation only the assistant's turns, each with its
        end token. A warning counts the rows that were cut to the brick's `length`, and those that
        were left out for having nothing to learn.

        Args:
            examples: Each is a string, a list of messages, or a dict with "text", with "messages",
                or with a "prompt" as `generate` takes it and the "completion" to learn.
            steps: How many updates to make. All rows are used before any is used again.
            batch_size: The rows in a batch, which are of like length. By default, the most that
                the brick takes.
            accumulate: The batches in a step. Each counts by its tokens, as in one large batch.
            lr: The learning rate of this call. By default the model's own, or 1e-3 for an adapter
                that was given none.
            seed: With the model's step count, it decides the order of the rows.
            anneal: Whether the learning rate falls to zero along a cosine, and is then put back.

        Returns:
            Each step's loss, which is the mean over its tokens.

        Raises:
            InputError: An example is malformed, none has anything to learn, or a setting is out
                of range. Nothing has changed.
            BrickError: The brick was built without `train=True`, or lacks a tokenizer or a chat
                template that the examples need.
            StateError: Every step was skipped, as no gradient was finite.
        """
        if isinstance(examples, str | bytes | Mapping) or not isinstance(examples, Iterable):
            raise InputError(f"examples is a {type(examples).__name__}; it must be a list of them.")
        model = self.model
        if len(model.objectives) != 1:
            raise BrickError("This brick cannot be fitted. Build it with train=True, or --train.")
        check_integer("accumulate", accumulate, 1)
        described, (name,) = session_of(model).state.manifest, model.objectives
        if lr is None:
            lr = usual_rate(model.assets, model.objectives[name])
        elif model.is_scheduled:
            raise InputError("This brick follows its own schedule, so it takes no lr.")
        elif not (isinstance(lr, Real) and 0 <= lr < math.inf):
            raise InputError(f"lr is {lr!r}; it must be a finite number from 0 up.")
        objective = TextObjective(described, name, model.assets, self.tokenizer)
        placed = ((f"In examples[{number}]", each) for number, each in enumerate(examples))
        rows = TextRows(objective, placed, "examples")
        step = TextSteps(model, rows, rows.checked_batch_size(batch_size, "batch_size"), accumulate)
        if shortfall := rows.shortfall():
            warnings.warn(shortfall, stacklevel=2)
        return take_steps(model, step, steps, seed, anneal, lr)

    def perplexity(self, text: Prompt, *, stride: int | None = None) -> float:
        """Measures how well the model predicts a text: exp of the mean loss of a token.

        Every token but the first counts once. A text longer than the context is read in windows of
        the context's length, each of which scores the tokens that the one before did not reach.

        Args:
            text: Text, messages or token ids, of any length from two tokens up.
            stride: The number of tokens from one window to the next. By default, half the context.

        Returns:
            The perplexity, which is 1 at best.

        Raises:
            InputError: The text has under two tokens, or `stride` is not less than the context.
            StateError: The model's logits are not finite.
        """
        context = self._decoder.context
        stride = context // 2 if stride is None else stride
        require_count("stride", stride)
        if not 0 < stride < context:
            raise InputError(f"stride is {stride}; it must be from 1 to {context - 1}.")
        whole = {"add_generation_prompt": False} if _is_conversation(text) else {}
        if len(tokens := self._tokens(text, None, None, whole)) < 2:
            raise InputError(f"A perplexity needs at least 2 tokens; the text has {len(tokens)}.")
        total, start, scored = 0.0, 0, 1
        while scored < len(tokens):
            window = tokens[start : start + context], scored - start
            found = session_of(self.model).call(self._decoder.log_probabilities, window, {})
            total += found.sum(dtype=np.float64)
            start, scored = start + stride, scored + len(found)
        if math.isnan(total):
            raise not_finite("log-probabilities hold nan")
        with np.errstate(over="ignore"):
            return float(np.exp(-total / (len(tokens) - 1)))

    def encode(self, prompt: Prompt, /, template: str | None = None, **variables: Any) -> list[int]:
        """Gives the token ids of a prompt. Use it to count them, or to pass more to the template.

        Args:
            prompt: Text, messages or token ids.
            template: For messages, the name of one of the checkpoint's several chat templates.
            **variables: For messages, what else the template reads, such as `tools`, `documents`
                or `add_generation_prompt=False`.

        Returns:
            The ids, which are a prompt too.

        Raises:
            InputError: The prompt is malformed, or the chat template refuses it.
            BrickError: The prompt needs a tokenizer or a chat template that the brick lacks.
        """
        if (template or variables) and not _is_conversation(prompt):
            raise InputError("Only messages go through the chat template and take its variables.")
        return self._tokens(prompt, None, template, variables)

    @cached_property
    def _chat(self) -> "ChatFormat":
        from firebrick.runtime.tasks.text.chat import ChatFormat

        return ChatFormat(self._require_tokenizer())

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise BrickError(
                "This brick has no tokenizer, so it takes and gives only token ids. Build it from "
                "a checkpoint that has the tokenizer's files."
            )
        return self.tokenizer

    def _reply(self, prompt: Prompt, request: Request) -> Reply:
        if isinstance(self._decoder, EncoderDecoder) and not self._decoder.reads_tokens:
            sequence = self._decoder.begin_signal(prompt, request.language, request.task)
        elif (request.language, request.task) != (None, None):
            raise InputError("language and task are for a model of speech, such as Whisper.")
        else:
            sequence = self._decoder.begin(self._prompt_tokens(prompt))
        # A text's continuation keeps its first space, which some tokenizers drop from a new text.
        before = sequence.tokens if isinstance(prompt, str) else ()
        detokenizer = Detokenizer(self.tokenizer, before) if self.tokenizer else None
        return Reply(self._decoder, sequence, request, detokenizer)

    def _prompt_tokens(self, prompt: Prompt) -> list[int]:
        tokens = self._tokens(prompt, self._decoder.longest_prompt, None, {})
        if not tokens and isinstance(prompt, str):
            tokens = as_ids(self._config.get("bos_token_id"))
        if not tokens:
            raise InputError(f"The prompt is empty. It must be {_PROMPTS}.")
        return tokens

    def _tokens(
        self, prompt: Any, limit: int | None, template: str | None, variables: Mapping[str, Any]
    ) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._require_tokenizer().encode(prompt, limit=limit)
        elif _is_conversation(prompt):
            prompt = self._chat.encode_within(limit, prompt, template, variables)
        return self._ids(prompt)

    def _ids(self, given: Any) -> list[int]:
        try:
            ids = np.asarray(given)
        except ValueError:  # a ragged list
            ids = np.asarray(None)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(
                f"A prompt is {_PROMPTS}; this {type(given).__name__} is none of them. For several "
                "prompts, use generate_batch."
            )
        for wrong in ids[(ids < 0) | (ids >= self._decoder.vocabulary)][:1]:
            raise InputError(
                f"The token {wrong} is outside the model's vocabulary, which is from 0 to "
                f"{self._decoder.vocabulary - 1}."
            )
        return ids.tolist()

    def _request(
        self,
        max_new_tokens: int | None = 256,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Stop = None,
        seed: int | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        language: str | None = None,
        task: str | None = None,
        **unknown: Any,
    ) -> Request:
        for name in unknown:
            raise ArgumentError(f"There is no setting {name}; see help(TextGenerator.generate).")
        for name, count in {"max_new_tokens": max_new_tokens, "seed": seed}.items():
            if count is not None:
                require_count(name, count)
        sampling = Sampling.of(
            self._config,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        if not sampling.temperature and (top_k, top_p, min_p) != (None, None, None):
            warnings.warn("top_k, top_p and min_p do nothing at a temperature of 0.", stacklevel=3)
        return Request(
            max_new_tokens, sampling, seed, *self._stops(stop), self._config, language, task
        )

    def _stops(self, stop: Any) -> tuple[frozenset[int], list[str]]:
        """The tokens and the strings that end a reply."""
        if stop is None:
            return frozenset(self.end_tokens), []
        is_one = isinstance(stop, str | bytes) or not isinstance(stop, Iterable)
        given = [stop] if is_one else list(stop)
        tokens, strings = set(self.end_tokens if given else ()), []
        for each in given:
            if isinstance(each, Integral) and not isinstance(each, bool):
                tokens.update(self._ids([each]))
            elif isinstance(each, str) and each:
                # The text leaves special tokens out, so their spelling would never be found there.
                controls = self._require_tokenizer().controls().items()
                tokens.update(number for number, spelled in controls if spelled == each)
                strings.append(each)
            else:
                raise InputError(f"stop has {each!r}; it takes token ids and nonempty strings.")
        return frozenset(tokens), strings


def _decoder_for(model: Model) -> Decoder:
    if not isinstance(model, Model):
        raise BrickError(f"A task takes a model from firebrick.load; got a {type(model).__name__}.")
    if settings := DecodingSettings.of(model.assets):
        is_cached = "decode" in model.methods
        if settings.has_encoder:
            return (CachedEncoderDecoder if is_cached else UncachedEncoderDecoder)(model, settings)
        return (CachedDecoder if is_cached else UncachedDecoder)(model, settings)
    if {"prefill", "decode"} <= model.methods.keys():
        raise BrickError(
            "This brick has prefill and decode, but neither a tokenizer nor generation settings, "
            "as when Firebrick 0.1 built it. Build it again from its checkpoint."
        )
    raise BrickError(
        "This brick does not generate text. Build one from a language model, as in: "
        "firebrick build hf:HuggingFaceTB/SmolLM2-135M-Instruct -o chat.brick"
    )


def _is_conversation(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(prompt[0], Mapping) or hasattr(prompt[0], "role")
