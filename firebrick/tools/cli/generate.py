"""firebrick generate"""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.text.generation import TextStream
from firebrick.runtime.tasks.text.generator import TextGenerator
from firebrick.tools.cli import options
from firebrick.tools.cli.output import Outcome, count, discard, encodable, say

SUMMARY = "generate text with a language model's brick, or chat with it, without torch"
EXAMPLES = """examples:
  firebrick generate chat.brick "What is a kiln?"
  firebrick generate chat.brick --chat --temperature 0.7 --top-p 0.9
  firebrick generate gpt.brick "Once upon a time" --max-new-tokens 40"""

_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MOST_CHARACTERS = 1 << 26  # of stdin, which may never end
# Every control character but the tab and the newline, since a terminal would obey it.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENDINGS = {"length": "; cut off by --max-new-tokens", "context": "; the context is full"}

Message = dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("brick", metavar="BRICK")
    parser.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help="a message if the brick has a chat template, or else a text to continue (default, "
        "and for -: stdin)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--chat", action="store_true", help="converse, a line of stdin for each turn")
    form.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    parser.add_argument("--system", metavar="TEXT", help="the system's message")
    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=options.at_least(0), metavar="N", help="default: 256")
    add("--temperature", type=float, metavar="X", help="default: 0, for the likeliest token")
    add("--top-k", type=options.at_least(0), metavar="N", help="draw among the N likeliest tokens")
    add("--top-p", type=float, metavar="X", help="draw among the likeliest that add up to X")
    add("--min-p", type=float, metavar="X", help="draw among those at least X times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, discourages repeats")
    add("--seed", type=options.at_least(0), metavar="N", help="makes the draws repeatable")
    stops = parser.add_mutually_exclusive_group().add_argument
    stops("--stop", action="append", metavar="TEXT", help="end at this text; can be repeated")
    stops("--no-stop", action="store_const", const=(), dest="stop", help="go on past end tokens")
    options.add_serving_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.raw and arguments.system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out.")
    if sys.stdin is None and (arguments.chat or arguments.prompt in (None, "-")):
        raise InputError("stdin is closed, so there is no prompt to read.")
    settings = options.given_flags(arguments, *_SETTINGS, "seed", "stop")
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with options.serving(arguments) as model:
        generator = TextGenerator(model)
        if arguments.chat:
            out = sys.stderr if arguments.json else arguments.stdout
            return _converse(generator, system, arguments.prompt, settings, out)
        prompt: Any = _read_prompt() if arguments.prompt in (None, "-") else arguments.prompt
        if system or (generator.has_chat_template and not arguments.raw):
            prompt = [*system, {"role": "user", "content": prompt}]
        stream, pieces = generator.stream(prompt, **settings), list[str]()
        report = _show(stream, pieces, None if arguments.json else arguments.stdout)
    return Outcome("", {"text": "".join(pieces), **report})


def _read_prompt() -> str:
    if sys.stdin.isatty():
        say("Type the prompt, and end it with Ctrl-D.")
    text = _from_stdin(sys.stdin.read)
    if not text:
        raise InputError("There is no prompt. Give one after the brick, or on stdin.")
    return text.removesuffix("\n")


def _from_stdin(read: Any) -> str:
    try:
        text = read(_MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not text in {error.encoding}: {error.reason}.") from error
    if len(text) == _MOST_CHARACTERS:
        raise InputError(f"stdin has {_MOST_CHARACTERS} characters or more, which is too many.")
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")


def _converse(
    generator: TextGenerator,
    system: list[Message],
    first: str | None,
    settings: dict[str, Any],
    out: TextIO,
) -> Outcome:
    generator.stream([*system, {"role": "user", "content": ""}], **settings)  # to refuse early
    is_typed, turns, everything = sys.stdin.isatty(), list[Message](), list(system)
    if is_typed:
        say("Ctrl-C cuts a reply short, and Ctrl-D ends the conversation.")
    for line in _lines(first):
        message, pieces = {"role": "user", "content": line}, list[str]()
        try:
            generator.stream([*system, message], **settings)
        except InputError as error:
            if not is_typed:
                raise
            say(str(error))
            continue
        turns = _latest(generator, system, [*turns, message], settings.get("max_new_tokens", 256))
        try:
            if _show(generator.stream(system + turns, **settings), pieces, out)["reason"] is None:
                break
        except KeyboardInterrupt:
            if not is_typed:
                raise
        turns.append({"role": "assistant", "content": "".join(pieces)})
        everything += turns[-2:]
    return Outcome("", {"messages": everything})


def _lines(first: str | None) -> Iterator[str]:
    if first not in (None, "-"):
        yield first
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := _from_stdin(sys.stdin.readline)):
            return
        if line.strip():
            yield line.removesuffix("\n")


def _latest(
    generator: TextGenerator, system: list[Message], turns: list[Message], reply: int
) -> list[Message]:
    """Drops the earliest turns, until the context has room for a reply."""
    if generator.context is None:
        return turns
    most, first = generator.context - min(reply, generator.context // 4), 0
    while first < len(turns) - 1 and len(generator.encode(system + turns[first:])) > most:
        first += 2
    if first:
        say(f"The context is full, so the model forgets {count(first // 2, 'turn')}.")
    return turns[first:]


def _show(stream: TextStream, pieces: list[str], out: TextIO | None) -> dict[str, Any]:
    """Prints a reply as it comes, and adds it to `pieces`. Its reason is None if `out` closed."""
    start = time.perf_counter()
    first, early = start, 0
    try:
        for piece in stream:
            if not pieces:
                first, early = time.perf_counter(), len(stream.tokens)
            pieces.append(piece)
            if not _write(piece, out):
                break
    finally:
        _write("\n", out)
    end = time.perf_counter()
    if not pieces:
        first, early = end, len(stream.tokens)
    # The first piece also waits for the prompt, so the rate leaves it out if there are others.
    later = len(stream.tokens) - early
    rate = later / (end - first) if later else early / (end - start)
    say(
        f"{count(len(stream.tokens), 'token')} at {rate:.1f} tokens/s, the first after "
        f"{first - start:.2f} s{_ENDINGS.get(stream.reason or '', '')}."
    )
    timing = {"tokens_per_second": rate, "seconds_to_first_token": first - start}
    return {"tokens": stream.tokens, "reason": stream.reason, **timing}


def _write(text: str, out: TextIO | None) -> bool:
    """Returns False once the reader has gone, as head does."""
    if out is not None:
        visible = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
        try:
            print(encodable(visible, out), end="", file=out, flush=True)
        except OSError as error:
            discard(out)
            if not isinstance(error, BrokenPipeError):
                raise
            return False
    return True
