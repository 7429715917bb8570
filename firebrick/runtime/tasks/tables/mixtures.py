"""A number's modes: a variational Gaussian mixture with a Dirichlet process prior.

The updates are those of Blei and Jordan, 2006, "Variational Inference for Dirichlet Process
Mixtures", with a normal-gamma prior at the data's own mean and variance.
"""

from typing import NamedTuple

import numpy as np

CONCENTRATION = 1e-3
LEAST_WEIGHT = 5e-3
MOST_POINTS = 2000  # quantiles stand in for a longer column
ITERATIONS = 100


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    deviations: np.ndarray

    def draw_modes(self, values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """For each value, a mode by the chance that the value came from it."""
        distances = (values[:, None] - self.means) / self.deviations
        scores = np.log(self.weights / self.deviations) - distances**2 / 2
        return (scores + generator.gumbel(size=scores.shape)).argmax(1)


def fit_mixture(values: np.ndarray, most_modes: int) -> Mixture:
    count = min(len(values), MOST_POINTS)
    points = np.sort(values)[(2 * np.arange(count) + 1) * len(values) // (2 * count), None]
    centre, spread = values.mean(), max(values.var(), 1e-24)
    shares = _clusters(points, most_modes)
    for _ in range(ITERATIONS):
        masses = shares * len(values) / count
        sizes = masses.sum(0)
        beliefs = sizes + 1  # the prior counts as one value
        means = ((masses * points).sum(0) + centre) / beliefs
        squares = (masses * (points - means) ** 2).sum(0) + (means - centre) ** 2 + spread
        later = sizes[::-1].cumsum()[::-1] - sizes + CONCENTRATION
        whole = _digamma(beliefs + later)
        log_weights = (
            _digamma(beliefs) - whole + np.append(0, (_digamma(later) - whole).cumsum()[:-1])
        )
        log_precisions = _digamma(beliefs / 2) - np.log(squares / 2)
        distances = (points - means) ** 2 * beliefs / squares + 1 / beliefs
        scores = log_weights + (log_precisions - distances) / 2
        shares = np.exp(scores - scores.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
    weights = sizes / sizes.sum()
    kept = weights >= min(LEAST_WEIGHT, weights.max())
    return Mixture(weights[kept], means[kept], np.sqrt(squares / beliefs)[kept])


def _clusters(points: np.ndarray, most: int) -> np.ndarray:
    """Each point's cluster by k-means, one-hot."""
    distinct = np.unique(points)
    count = min(most, len(distinct))
    centres = distinct[(2 * np.arange(count) + 1) * len(distinct) // (2 * count)]
    for _ in range(ITERATIONS):
        members = np.eye(count)[np.abs(points - centres).argmin(1)]
        sizes = members.sum(0)
        centres = np.where(sizes, (members * points).sum(0) / np.maximum(sizes, 1), centres)
    return members


def _digamma(x: np.ndarray) -> np.ndarray:
    """The asymptotic series, six steps further up where it is good to 1e-8."""
    steps, far = (1 / (x + np.arange(6)[:, None])).sum(0), x + 6
    return (
        np.log(far) - 1 / (2 * far) - (1 / 12 - (1 / 120 - far**-2 / 252) / far**2) / far**2 - steps
    )
