"""Transforms a numeric column from its own units to a model's, and back."""

from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.tables.columns import MOST_DECIMALS, Column
from firebrick.runtime.tasks.tables.mixtures import Mixture, fit_mixture
from firebrick.runtime.tasks.tables.settings import TableSettings

MODE_WIDTH = 4  # deviations from a mode's mean, at which a scaled value is 1
FEWEST_ROWS = 5  # that any stored quantile rests on, but for the least and the greatest
SCORES = np.linspace(-4, 4, 257)
LEVELS = np.array([NormalDist().cdf(score) for score in SCORES])


@dataclass
class Scale:
    """The range becomes -1 to 1, then maybe normal scores, then maybe a mode and a place in it."""

    low: float
    high: float
    decimals: int | None
    quantiles: list[float] = field(default_factory=list)
    mixture: list[list[float]] = field(default_factory=list)

    @classmethod
    def found(cls, column: Column, cells: np.ndarray, settings: TableSettings) -> "Scale":
        if settings.is_private:
            assert column.low is not None and column.high is not None
            return cls(column.low, column.high, column.decimals)
        if not len(values := cells[~np.isnan(cells)]):
            raise InputError(f"Column {column.name!r} has no values.")
        low = float(values.min() if column.low is None else column.low)
        high = float(values.max() if column.high is None else column.high)
        decimals = _decimals(values) if column.decimals is None else column.decimals
        scale, generator = cls(low, high, decimals), np.random.default_rng(0)
        if settings.scaling in ("quantiles", "copula"):
            scale.quantiles = _quantiles(scale._ranged(values)).tolist()
        if settings.modes:
            mixture = fit_mixture(scale.encode(values, generator)[0], settings.modes)
            scale.mixture = [each.tolist() for each in mixture]
        return scale

    def encode(
        self, values: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scaled values, and their modes."""
        scaled = self._ranged(values)
        if self.quantiles:
            scaled = self._normal_scores(scaled, generator)
        if not self.mixture:
            return scaled, np.zeros(len(values), int)
        mixture = Mixture(*np.array(self.mixture))
        modes = mixture.draw_modes(scaled, generator)
        scaled = (scaled - mixture.means[modes]) / (MODE_WIDTH * mixture.deviations[modes])
        return scaled.clip(-0.99, 0.99), modes

    def decode(self, scaled: np.ndarray, mode_scores: np.ndarray | None) -> np.ndarray:
        if mode_scores is not None:
            _, means, deviations = np.array(self.mixture)
            modes = mode_scores[:, : len(means)].argmax(1)  # the brick has room for more
            scaled = means[modes] + MODE_WIDTH * deviations[modes] * scaled.clip(-1, 1)
        if self.quantiles:
            scaled = np.interp(scaled, SCORES, self.quantiles)
        values = (self._centre + self._radius * scaled.clip(-1, 1)).clip(self.low, self.high)
        return values if self.decimals is None else values.round(self.decimals) + 0.0

    @property
    def _centre(self) -> float:
        return self.low / 2 + self.high / 2

    @property
    def _radius(self) -> float:
        return self.high / 2 - self.low / 2

    def _ranged(self, values: np.ndarray) -> np.ndarray:
        return (values.clip(self.low, self.high) - self._centre) / (self._radius or 1)

    def _normal_scores(self, values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """A value that many rows share is spread over all its ranks, and so comes back exactly."""
        first = np.searchsorted(self.quantiles, values, "left").clip(max=len(LEVELS) - 1)
        last = np.searchsorted(self.quantiles, values, "right") - 1
        levels = LEVELS[first] + generator.random(len(values)) * (LEVELS[last] - LEVELS[first])
        spread = np.interp(levels, LEVELS, SCORES)
        return np.where(last > first, spread, np.interp(values, self.quantiles, SCORES))


def _quantiles(values: np.ndarray) -> np.ndarray:
    """The quantiles at `LEVELS`.

    The brick stores them, so a rare value enters only through a mean with its neighbours.
    """
    ordered = np.sort(values)
    counts = np.searchsorted(ordered, ordered, "right") - np.searchsorted(ordered, ordered, "left")
    is_known = counts >= FEWEST_ROWS
    blocks = np.arange(len(ordered) - len(ordered) % FEWEST_ROWS).reshape(-1, FEWEST_ROWS)
    blocks = blocks[~is_known[blocks].any(1)]
    centres = blocks[:, FEWEST_ROWS // 2]
    ordered[centres] = ordered[blocks].mean(1)
    is_known[centres] = is_known[[0, -1]] = True
    ranks = np.array([0, *LEVELS[1:-1], 1]) * (len(ordered) - 1)
    return np.interp(ranks, np.flatnonzero(is_known), ordered[is_known])


def _decimals(values: np.ndarray) -> int | None:
    if (values == values.round()).all():
        return 0
    fitting = (n for n in range(1, MOST_DECIMALS) if (values == values.round(n)).all())
    return next(fitting, None)
