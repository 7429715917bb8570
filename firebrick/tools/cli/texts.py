"""Files of texts and conversations, as the batches of `firebrick train`."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.format.assets import Assets
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.system.platform import OS
from firebrick.runtime.tasks.text.tokenizer import Tokenizer
from firebrick.runtime.tasks.text.training import TextObjective, TextRows, in_pieces
from firebrick.tools.cli.batches import Batch, Batches
from firebrick.tools.cli.feeds import Feed
from firebrick.tools.cli.output import count

SUFFIXES = (".jsonl", ".txt")


def are_texts(words: Sequence[str]) -> bool:
    """Whether the DATA arguments are files of text. They cannot be mixed with arrays."""
    others = [word for word in words if Path(word).suffix.lower() not in SUFFIXES]
    if others and len(others) < len(words):
        raise InputError(
            f"Files of text cannot be mixed with {others[0]}. Give only {' or '.join(SUFFIXES)} "
            "files, or only arrays."
        )
    return bool(words) and not others


def read_rows(brick: str, objective: str, *sets: Sequence[str]) -> list[TextRows | None]:
    """The rows of each set of files. The tokenizer is freed before training needs the memory."""
    opened = read_brick(brick)
    assets = Assets(opened.attachments)
    taken = TextObjective(opened.manifest, objective, assets, Tokenizer.of(assets))
    rows = [
        TextRows(taken, _examples(paths), ", ".join(paths)) if paths else None for paths in sets
    ]
    del taken
    OS.trim_heap()
    return rows


def _examples(paths: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """The example in each line that is not blank, after its place for an error to name."""
    for path in paths:
        is_json = Path(path).suffix.lower() == ".jsonl"
        for place, line in _lines(path):
            # Files that have been joined have a byte-order mark where each begins.
            if line := line.removeprefix("\ufeff").rstrip():
                yield place, _parsed(line, place) if is_json else line


def _lines(path: str) -> Iterator[tuple[str, str]]:
    """Bytes that are not text become lone surrogates, so that their line can be named."""
    with open(path, "rb") as file:
        encoding, number = json.detect_encoding(file.peek(4)[:4]), 0
        try:
            for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
                line.encode()
                yield f"{path}, line {number}", line
        except UnicodeError as error:
            where = "line" if isinstance(error, UnicodeEncodeError) else "after line"
            raise InputError(
                f"{path}, {where} {number}: this is not {encoding.upper().removesuffix('-SIG')}. "
                "Save the file as UTF-8."
            ) from error


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
        raise InputError(
            f"{place}: this is not JSON ({cause}). Each line must hold one whole example."
        ) from error


@dataclass(frozen=True)
class _TextFeed(Feed):
    texts: TextRows

    def arguments(self, rows: Any) -> dict[str, Any]:
        return self.texts.arrays(rows)


class TextBatches(Batches):
    """Batches of rows of like length, each padded only to its own longest."""

    def __init__(
        self, texts: TextRows, purpose: str, batch_size: int | None, ranks: int = 1
    ) -> None:
        self.purpose, self._ranks, self._texts = purpose, ranks, texts
        self.rows, self.rest, self.left_out, self.cut = len(texts), 0, texts.left_out, texts.cut
        self.batch_size = ranks * texts.checked_batch_size(batch_size, "--batch-size")
        self.fingerprint = {"text": texts.digest()}
        self.smallest = _TextFeed(
            texts.program, False, [], 0, [], self.rows, texts.row_counts, texts
        )

    def __len__(self) -> int:
        return -(-self.rows // self.batch_size)

    def in_order(self) -> list[Batch]:
        # Validation's order does not matter, so it takes the one with the least padding.
        order = np.arange(self.rows) if self.purpose == "training" else self._texts.by_length()
        return self._shared(in_pieces(order, self.batch_size))

    def shuffled(self, seed: int, epoch: int) -> list[Batch]:
        generator = np.random.RandomState([seed % 2**32, seed >> 32, epoch])
        return self._shared(self._texts.batches(self.batch_size, generator))

    def description(self, *, shuffled: bool) -> str:
        texts, batches = self._texts, count(len(self), "batch", "batches")
        text = f"{self.purpose.capitalize()} data: {count(self.rows, 'row')} with "
        text += f"{count(texts.learned, 'token')} to learn, in {batches}."
        return f"{text} {texts.shortfall() or 'No row was cut.'}"

    def _shared(self, batches: Sequence[np.ndarray]) -> list[Batch]:
        return [Batch(self.smallest, np.array_split(rows, self._ranks)) for rows in batches]
