"""Chooses a token from logits, with transformers' filters in transformers' order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError, StateError

_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """The settings of one call. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        ranges = {
            "temperature": (lambda x: 0 <= x < math.inf, "a finite number from 0 up"),
            "top_p": (lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
            "min_p": (lambda x: 0 <= x <= 1, "a number from 0 to 1"),
            "repetition_penalty": (lambda x: 0 < x < math.inf, "a finite number above 0"),
        }
        for name, (holds, wanted) in ranges.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real) or not holds(value):
                raise InputError(f"{name} is {value!r}; it must be {wanted}.")

    @staticmethod
    def of(config: Mapping[str, Any], **given: Any) -> "Sampling":
        """Takes from the checkpoint's generation config each setting that is given as None."""
        own = config if config.get("do_sample") else {**config, "temperature": 0.0}
        if given["temperature"] == 0:  # no filter applies, so a bad one must not be an error
            own = {"repetition_penalty": config.get("repetition_penalty")}
        chosen = {name: own.get(name) if value is None else value for name, value in given.items()}
        return Sampling(**{name: value for name, value in chosen.items() if value is not None})


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
        raise InputError(f"{name} is {value!r}; it must be an integer from 0 up.")


class Sampler:
    """Draws one sequence's tokens."""

    def __init__(self, settings: Sampling, seed: int | None) -> None:
        self._settings = settings
        self._random = np.random.default_rng(seed) if settings.temperature else None

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise not_finite(f"logits hold {logits[best]}")
        if self._random is None:
            return best
        settings, top, tokens = self._settings, logits[best], None
        if 0 < settings.top_k < len(logits):
            kth = np.partition(logits, -settings.top_k)[-settings.top_k]
            tokens = np.flatnonzero(logits >= kth)
            logits = logits[tokens]
        scale = min(max(1 / float(settings.temperature), 1e-30), 1e30)  # so that float32 holds it
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - top) * scale)
        if least := max(settings.min_p, _least_in_nucleus(weights, settings.top_p)):
            weights *= weights >= least
        drawn = _place_of(weights, self._random.random())
        return drawn if tokens is None else int(tokens[drawn])


def not_finite(what: str) -> StateError:
    return StateError(
        f"The model's {what}. Its weights may have diverged in training, or its activations have "
        "overflowed a 16-bit precision."
    )


def _least_in_nucleus(weights: np.ndarray, share: float) -> float:
    """The least weight among the fewest that make up this share of the sum."""
    if share == 1:
        return 0.0
    total = float(weights.sum())
    # Those below this bound add up to less than the rest of the sum, so they need no sorting.
    likely = weights.compress(weights >= min((1 - share) * total / len(weights), 1))
    likely = np.sort(likely)[::-1]
    return float(likely[_place_of(likely, share * total / float(likely.sum()))])


def _place_of(weights: np.ndarray, share: float) -> int:
    """Where the running sum of the weights passes this share of their total.

    numpy's running sums are slow, so it finds a block first, and then a place in that.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, rest = _passing(blocks, share * blocks.sum(dtype=np.float64))
    start = block * _BLOCK
    return start + _passing(weights[start : start + _BLOCK], rest)[0]


def _passing(weights: np.ndarray, target: float) -> tuple[int, float]:
    """The weight in which the running sum passes `target`, and how far into it that is."""
    sums = weights.cumsum(dtype=np.float64)
    # Rounding may put the target past the end. The last weight that is not zero then takes it.
    place = int(min(sums.searchsorted(target, "right"), sums.searchsorted(sums[-1])))
    return place, target - (sums[place - 1] if place else 0.0)
