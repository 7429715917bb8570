"""Reports go to stdout, and everything else to stderr."""

import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TextIO

from tqdm import tqdm

from firebrick.runtime.errors import InputError
from firebrick.runtime.system.files import PathLike, check_target


class Status(IntEnum):
    OK = 0
    FAILED_CHECK = 1
    BAD_INPUT = 2
    FAULT = 3
    INTERRUPTED = 130


@dataclass(frozen=True)
class Outcome:
    """A verb's report, for people and for `--json`."""

    text: str
    data: dict[str, Any]
    status: int = Status.OK
    is_printed: bool = True


def say(message: str) -> None:
    """Writes a line to stderr. A log that is full or closed does not stop the work."""
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Redirects a stream that has failed, since Python would flush it and fail again at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def encodable(text: str, stream: TextIO) -> str:
    """Windows writes pipes in a code page that lacks most characters, and a text may have any."""
    encoding = stream.encoding or "utf-8"
    try:
        text.encode(encoding, stream.errors or "strict")
    except UnicodeEncodeError:
        return text.encode(encoding, "backslashreplace").decode(encoding)
    return text


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def same_file(first: PathLike, second: PathLike) -> bool:
    a, b = Path(first), Path(second)
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def check_output(path: PathLike, inputs: Iterable[PathLike], advice: str = "") -> None:
    """Fail before any long work if `path` cannot be written, or is one of the inputs."""
    folder = check_target(path).parent
    try:
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {path} in {folder}: {error.strerror}.") from error
    if any(same_file(path, other) for other in inputs):
        raise InputError(f"{path} is an input of this command. Write to another file{advice}.")
