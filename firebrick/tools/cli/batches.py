"""A data set cut into the batches that an objective was built for."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError
from firebrick.runtime.sizes import ceil_div
from firebrick.tools.cli.data import Data
from firebrick.tools.cli.feeds import Feed, feeds_for, freeing_rows
from firebrick.tools.cli.output import count


class Batch(NamedTuple):
    """A program, and the numbers of the rows that it takes on each rank."""

    feed: Feed
    shares: list[np.ndarray]

    @property
    def size(self) -> int:
        return sum(map(len, self.shares))


def usable_feeds(
    entry: manifest.Entry, axis: int, data: Data, purpose: str
) -> tuple[list[Feed], dict[str, str]]:
    """The feeds that suit the data, and the data's fingerprint."""
    try:
        feeds = feeds_for(entry, data, axis, "")
        return feeds, feeds[0].fingerprint()
    except InputError as error:
        raise InputError(f"The {purpose} data cannot be used. {error}") from error


def deal(rows: int, allowed: range, ranks: int = 1) -> list[int]:
    """The sizes of calls that take as many of the rows as they can, a call on each rank at a time.

    All but the last step's are the largest. If that would leave it too few rows, the steps before
    it give up some of theirs.
    """
    least, most, step = allowed[0], allowed[-1], allowed.step
    calls = ranks * min(ceil_div(rows, ranks * most), rows // (ranks * least))
    if (excess := calls * most - rows) <= 0:
        return [most] * calls
    cuts = ceil_div(excess, step)
    short = ranks * ceil_div(cuts, ranks * (len(allowed) - 1))
    return [most] * (calls - short) + [most - (cuts + n) // short * step for n in range(short)]


class Batches:
    """Cuts the data into batches of the largest size, and the rest into smaller ones.

    With several `ranks`, a batch has that many times the rows of a call. `batch_size` lowers the
    largest call. Training leaves out rows that no call takes, since padding would change the step.
    """

    is_private = False
    cut = 0  # rows that were shortened

    def __init__(
        self,
        entry: manifest.Entry,
        axis: int,
        data: Data,
        purpose: str,
        batch_size: int | None = None,
        ranks: int = 1,
    ) -> None:
        self.purpose, self._ranks = purpose, ranks
        feeds, self.fingerprint = usable_feeds(entry, axis, data, purpose)
        self.rows = self.rest = feeds[0].rows
        feeds = [feed for feed in feeds if feed.rows == self.rows]
        feeds = _limited(feeds, batch_size, purpose) if batch_size else feeds
        self._plan: list[tuple[Feed, list[int]]] = []  # each batch's program and shares
        for feed in feeds:
            calls = deal(self.rest, feed.batch_sizes, ranks)
            self._plan += [(feed, calls[at : at + ranks]) for at in range(0, len(calls), ranks)]
            self.rest -= sum(calls)
        self.smallest = feeds[-1]
        self.left_out = self.rest if purpose == "training" else 0
        if self.left_out == self.rows:
            is_fixed = self.smallest.has_fixed_rows
            raise InputError(
                f"The {purpose} data has {count(self.rows, 'row')}, but one batch of this brick "
                f"takes {'at least ' * (not is_fixed)}{self.smallest.batch_sizes[0]}"
                f"{f' on each of {ranks} ranks' * (ranks > 1)}. Give more data"
                f"{f', or {freeing_rows(self.smallest)}' * is_fixed}."
            )
        self.batch_size = sum(self._plan[0][1]) if self._plan else self.smallest.batch_size

    def __len__(self) -> int:
        return len(self._plan)

    def change_feeds(self, change: Callable[[Feed], Feed]) -> None:
        self._plan = [(change(feed), shares) for feed, shares in self._plan]
        self.smallest = change(self.smallest)

    def in_order(self) -> list[Batch]:
        return list(self._cut(np.arange(self.rows)))

    def shuffled(self, seed: int, epoch: int) -> list[Batch]:
        if self._plan[0][1] == [self.rows]:  # nothing shows that this axis really has rows
            return self.in_order()
        # Unlike Generator's, RandomState's stream is the same in every version of numpy.
        generator = np.random.RandomState([seed % 2**32, seed >> 32, epoch])
        return list(self._cut(generator.permutation(self.rows)))

    def description(self, *, shuffled: bool) -> str:
        sizes = [sum(shares) for _, shares in self._plan]
        sizes += [self.rest] * (self.rest > self.left_out)
        parts = [
            f"{count(number, 'batch', 'batches')} of {size}"
            for size, number in Counter(sizes).items()
        ]
        text = f"{self.purpose.capitalize()} data: {count(self.rows, 'row')}, "
        text += f"in {' and '.join(parts)}."
        if self._ranks > 1:
            text += f" Each is shared among {self._ranks} ranks."
        feed = self.smallest
        if self.left_out:
            which = "other rows in each epoch" if shuffled else "always the last rows"
            text += f" The partial batch of {count(self.left_out, 'row')} is left out ({which})."
            if feed.has_fixed_rows:
                text += f" To use every row, {freeing_rows(feed)}."
        pairs = zip(feed.program["inputs"], feed.split, strict=True)
        if any(feed.split) and (whole := [slot["name"] for slot, cut in pairs if not cut]):
            text += f" Every batch gets the same {', '.join(whole)}."
        return text

    def _cut(self, order: np.ndarray) -> Iterator[Batch]:
        start = 0
        for feed, shares in self._plan:
            ends = list(accumulate(shares, initial=start))
            yield Batch(feed, [order[first:last] for first, last in pairwise(ends)])
            start = ends[-1]


def _limited(feeds: list[Feed], most: int, purpose: str) -> list[Feed]:
    """The feeds, with no call of more rows than `most`. Training must have calls of that many."""
    allowed = [feed.batch_sizes for feed in feeds]
    if purpose == "training" and not any(most in each for each in allowed):
        taken = " or ".join(map(_in_words, allowed))
        is_fixed = all(feed.has_fixed_rows for feed in feeds)
        advice = f" For other sizes, {freeing_rows(feeds[0])}." * is_fixed
        raise InputError(f"--batch-size is {most}, but this brick takes {taken} rows.{advice}")
    return [
        replace(feed, batch_sizes=lower)
        for feed, each in zip(feeds, allowed, strict=True)
        if (lower := each[: bisect_right(each, most)])
    ] or feeds[-1:]


def _in_words(allowed: range) -> str:
    if len(allowed) == 1:
        return str(allowed[0])
    return f"{allowed[0]} to {allowed[-1]}" + f", in steps of {allowed.step}," * (allowed.step > 1)
