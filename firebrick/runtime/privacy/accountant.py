"""The settings of DP-SGD (Abadi et al., 2016), and the budget that its steps spend."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real

import numpy as np

from firebrick.runtime.errors import InputError, needs_privacy_extra
from firebrick.runtime.privacy.witness import announce

Spending = Mapping[tuple[float, float], int]
"""How many steps were taken with each (noise multiplier, sample rate)."""

_FINEST_LOSS = 1e-4
_MOST_NOISE = 1e4


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """The settings of DP-SGD, for `Objective(privacy=...)` or to assign to `model.privacy`.

    Each example's gradient is clipped. Their sum gets Gaussian noise, and is divided by the
    expected batch size. Draw each batch with `sample`, and read the cost with `model.epsilon`.

    Args:
        noise_multiplier: The noise's standard deviation, as a multiple of `max_grad_norm`.
        max_grad_norm: The norm to which each example's gradient is clipped, over all parameters.
        sample_rate: An example's chance to be in a step, up to 1.
        expected_batch_size: What the noisy sum is divided by. By default, the built batch's rows.

    Raises:
        InputError: A setting is not a finite, positive number. `noise_multiplier` may be 0.
    """

    noise_multiplier: float
    max_grad_norm: float
    sample_rate: float
    expected_batch_size: float | None = None

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            if (value := getattr(self, name)) is None and name == "expected_batch_size":
                continue
            least = "at least 0" if name == "noise_multiplier" else "positive"
            is_number = isinstance(value, Real) and math.isfinite(value)
            if not is_number or value < 0 or (value == 0 and least == "positive"):
                raise InputError(f"{name} is {value!r}; it must be a finite number, {least}.")
            object.__setattr__(self, name, float(value))
        if self.sample_rate > 1:
            raise InputError(f"sample_rate is {self.sample_rate}; a probability is at most 1.")

    @classmethod
    def for_epsilon(
        cls,
        epsilon: float,
        *,
        delta: float,
        steps: int,
        max_grad_norm: float,
        sample_rate: float,
        expected_batch_size: float | None = None,
    ) -> "Privacy":
        """Find the least noise, to a thousandth, with which training stays within a budget.

        Args:
            epsilon: The most that the steps may spend.
            delta: The chance with which the guarantee may fail, between 0 and 1.
            steps: How many samples will be trained on.
            max_grad_norm: The norm to which each example's gradient is clipped.
            sample_rate: An example's chance to be in a step.
            expected_batch_size: What the noisy sum is divided by. By default, the built rows.

        Returns:
            Those settings, with the `noise_multiplier` that was found.

        Raises:
            InputError: An argument is out of range, or no noise up to 10,000 is enough.
            MissingExtraError: The `privacy` extra is not installed.
        """
        if not (isinstance(epsilon, Real) and 0 < float(epsilon) < math.inf):
            raise InputError(f"epsilon is {epsilon!r}; it must be a finite number, positive.")
        enough = cls(
            noise_multiplier=_MOST_NOISE,
            max_grad_norm=max_grad_norm,
            sample_rate=sample_rate,
            expected_batch_size=expected_batch_size,
        )
        if enough.epsilon(delta, steps) > epsilon:
            raise InputError(f"No noise_multiplier up to {_MOST_NOISE:g} gives epsilon {epsilon}.")
        too_little = 1e-2
        while enough.noise_multiplier > 1.001 * too_little:
            middle = math.sqrt(too_little * enough.noise_multiplier)
            if (tried := replace(enough, noise_multiplier=middle)).epsilon(delta, steps) > epsilon:
                too_little = middle
            else:
                enough = tried
        return enough

    def epsilon(self, delta: float, steps: int) -> float:
        """Work out what training with these settings would spend, on batches from `sample`.

        Args:
            delta: The chance with which the guarantee may fail, between 0 and 1.
            steps: How many samples would be trained on.

        Returns:
            An upper bound on epsilon, between data sets of which one has an example more.

        Raises:
            InputError: `delta` or `steps` is out of range.
            MissingExtraError: The `privacy` extra is not installed.
        """
        return epsilon_of(
            {(self.noise_multiplier, self.sample_rate): _count("steps", steps)}, delta
        )

    def sample(self, examples: int) -> np.ndarray:
        """Draw one step's batch: a Poisson sample, from the operating system's entropy.

        Give all of its rows, in this order, to one `train_step` or `accumulate`. Epsilon counts
        any other batch as if it held every example.

        Args:
            examples: How many the data set has.

        Returns:
            The sorted indices of the chosen ones. Their number varies, and may be 0.

        Raises:
            InputError: `examples` is not an integer from 0 up.
        """
        generator = np.random.default_rng()
        size = generator.binomial(_count("examples", examples), self.sample_rate)
        indices = np.sort(generator.choice(examples, size, replace=False))
        announce(self, indices)
        return indices


def epsilon_of(spending: Spending, delta: float) -> float:
    """An upper bound, between data sets of which one has an example more."""
    if not (isinstance(delta, Real) and 0 < float(delta) < 1):
        raise InputError(f"delta is {delta!r}; it must lie between 0 and 1.")
    with needs_privacy_extra("epsilon"):
        import dp_accounting as dp

    if not (spending := {settings: steps for settings, steps in spending.items() if steps}):
        return 0.0
    if not all(noise for noise, _ in spending):
        return math.inf
    event = dp.ComposedDpEvent(
        [
            dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
            for (noise, rate), steps in spending.items()
        ]
    )
    # Rényi's bound is quick and loose. It keeps the tight one's grid of losses from growing huge.
    loose = dp.rdp.RdpAccountant().compose(event).get_epsilon(delta)
    tight = dp.pld.PLDAccountant(value_discretization_interval=_FINEST_LOSS * max(1, loose))
    return float(min(loose, tight.compose(event).get_epsilon(delta)))


def _count(name: str, value: int) -> int:
    if not isinstance(value, Integral) or value < 0:
        raise InputError(f"{name} is {value!r}; it must be an integer, at least 0.")
    return int(value)
