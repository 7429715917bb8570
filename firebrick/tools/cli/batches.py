"""A data set cut into the batches that an objective was built for."""

from collections.abc import Callable, Iterator

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError
from firebrick.tools.cli.data import Data
from firebrick.tools.cli.feeds import Feed, feeds_for
from firebrick.tools.cli.output import count

Batch = tuple[Feed, np.ndarray]
"""A program, and the numbers of the rows that it takes."""


def usable_feeds(
    entry: manifest.Entry, axis: int, data: Data, purpose: str
) -> tuple[list[Feed], dict[str, str]]:
    """The feeds that suit the data, and the data's fingerprint."""
    try:
        feeds = feeds_for(entry, data, axis, "")
        return feeds, feeds[0].fingerprint()
    except InputError as error:
        raise InputError(f"The {purpose} data cannot be used. {error}") from error


class Batches:
    """Cuts the data into batches of the largest built size, and the rest into smaller built sizes.

    With several `ranks`, a batch has that many times the built rows. Training leaves out the rows
    that fill no batch, since padding would change the step.
    """

    is_private = False

    def __init__(
        self, entry: manifest.Entry, axis: int, data: Data, purpose: str, ranks: int = 1
    ) -> None:
        self.purpose, self._ranks = purpose, ranks
        feeds, self.fingerprint = usable_feeds(entry, axis, data, purpose)
        self.rows = self.rest = feeds[0].rows
        self._plan: list[Feed] = []
        for feed in (feed for feed in feeds if feed.rows == self.rows):
            number, self.rest = divmod(self.rest, ranks * feed.batch_size)
            self._plan += [feed] * number
            self.smallest = feed
        self.left_out = self.rest if purpose == "training" else 0
        if self.left_out == self.rows:
            raise InputError(
                f"The {purpose} data has {count(self.rows, 'row')}, but one batch of this brick "
                f"takes {feeds[-1].batch_size}{f' on each of {ranks} ranks' * (ranks > 1)}. "
                "Give more data, or build with a smaller batch."
            )
        self.batch_size = ranks * (self._plan or [self.smallest])[0].batch_size

    def __len__(self) -> int:
        return len(self._plan)

    def change_feeds(self, change: Callable[[Feed], Feed]) -> None:
        self._plan, self.smallest = list(map(change, self._plan)), change(self.smallest)

    def in_order(self) -> list[Batch]:
        return list(self._cut(np.arange(self.rows)))

    def shuffled(self, seed: int, epoch: int) -> list[Batch]:
        # Unlike Generator's, RandomState's stream is the same in every version of numpy.
        generator = np.random.RandomState([seed % 2**32, seed >> 32, epoch])
        return list(self._cut(generator.permutation(self.rows)))

    def description(self, *, shuffled: bool) -> str:
        sizes = [self._ranks * feed.batch_size for feed in self._plan]
        sizes += [self.rest] * (self.rest > self.left_out)
        parts = [
            f"{count(sizes.count(size), 'batch', 'batches')} of {size}"
            for size in dict.fromkeys(sizes)
        ]
        text = f"{self.purpose.capitalize()} data: {count(self.rows, 'row')}, "
        text += f"in {' and '.join(parts)}."
        if self._ranks > 1:
            text += f" Each is shared among {self._ranks} ranks."
        if self.left_out:
            which = "other rows in each epoch" if shuffled else "always the last rows"
            text += f" The partial batch of {count(self.left_out, 'row')} is left out ({which})."
        feed = self.smallest
        pairs = zip(feed.program["inputs"], feed.split, strict=True)
        if any(feed.split) and (whole := [slot["name"] for slot, cut in pairs if not cut]):
            text += f" Every batch gets the same {', '.join(whole)}."
        return text

    def _cut(self, order: np.ndarray) -> Iterator[Batch]:
        start = 0
        for feed in self._plan:
            stop = start + self._ranks * feed.batch_size
            yield feed, order[start:stop]
            start = stop
