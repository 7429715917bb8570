"""The batches of a private objective, which are Poisson samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.tools.cli.batches import Batch, Batches, usable_feeds
from firebrick.tools.cli.data import Data
from firebrick.tools.cli.feeds import Feed
from firebrick.tools.cli.output import count


@dataclass
class _Draws(Sequence[Batch]):
    """Draws each sample only when it is used, since an unused one would still cost privacy."""

    plan: list[tuple[Feed, list[int]]]
    privacy: Privacy

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(_Draws(self.plan[index], self.privacy))
        feed, _ = self.plan[index]
        return Batch(feed, [self.privacy.sample(feed.rows)])


class Samples(Batches):
    """Poisson samples. An epoch has enough of them to take each row once on average."""

    is_private = True

    def __init__(self, entry: manifest.Entry, data: Data, privacy: Privacy) -> None:
        (feed, *_), _ = usable_feeds(entry, 0, data, "training")
        if not feed.rows:
            raise InputError("The training data has 0 rows.")
        self._privacy, self.rows, self.left_out = privacy, feed.rows, 0
        self.batch_size = round(privacy.sample_rate * feed.rows)
        # The fingerprint is saved, and a digest of the values would reveal whether a row is there.
        self.fingerprint = {"number of rows": str(feed.rows)}
        feed = replace(feed, split=[array.ndim > 0 for array in feed.arrays])
        self._plan, self.smallest = [(feed, [])] * round(1 / privacy.sample_rate), feed

    def in_order(self) -> list[Batch]:
        raise InputError("Private training samples its rows at random; leave out --no-shuffle.")

    def shuffled(self, seed: int, epoch: int) -> Any:
        return _Draws(self._plan, self._privacy)

    def description(self, *, shuffled: bool) -> str:
        privacy = self._privacy
        return (
            f"Training data: {count(self.rows, 'row')}, in {count(len(self), 'Poisson sample')} of "
            f"about {privacy.sample_rate * self.rows:.4g} an epoch. Each step divides by "
            f"{privacy.expected_batch_size:g}. The losses that are shown are not private."
        )
