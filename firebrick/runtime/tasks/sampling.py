"""From noise to samples of any shape, by DDIM (Song et al., 2021) or Euler's method.

Both split the sample into its clean part and its noise, as the model sees them, and mix the two
again at the next level. They differ in the levels that they visit.
"""

import numbers
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.noise import NoiseSchedule

Sampler = Literal["ddim", "euler"]
Spacing = Literal["leading", "linspace", "trailing"]


class Move(NamedTuple):
    """One step of a sampler. It takes numpy or torch, so a compiled scan can make it too."""

    timestep: Any
    clean_from_sample: Any
    clean_from_prediction: Any
    noise_from_sample: Any
    noise_from_prediction: Any
    next_signal: Any
    kept_spread: Any
    fresh_spread: Any

    def apply(self, sample: Any, prediction: Any, fresh: Any, clip: float | None = None) -> Any:
        clean = self.clean_from_sample * sample + self.clean_from_prediction * prediction
        noise = self.noise_from_sample * sample + self.noise_from_prediction * prediction
        clean = clean if clip is None else clean.clip(-clip, clip)
        return self.next_signal * clean + self.kept_spread * noise + self.fresh_spread * fresh


def moves(schedule: NoiseSchedule, timesteps: np.ndarray, eta: float = 0.0) -> list[Move]:
    """The steps down through `timesteps` to a clean sample. With eta = 1 they are a DDPM's own."""
    signal, spread = schedule.levels(timesteps)
    next_signal, next_spread = np.append(signal[1:], 1), np.append(spread[1:], 0)
    of_clean, of_noise = schedule.target(signal, spread)
    inverse = np.stack(np.broadcast_arrays(of_noise, -spread, -of_clean, signal))
    inverse /= signal * of_noise - spread * of_clean
    fresh_share = eta**2 * (1 - (signal * next_spread / (next_signal * spread)) ** 2)
    spreads = next_spread * np.sqrt([1 - fresh_share, fresh_share])
    return [Move(*row) for row in np.vstack([timesteps, inverse, next_signal, spreads]).T.tolist()]


def timesteps_of(
    schedule: NoiseSchedule, steps: int, sampler: Sampler, spacing: Spacing
) -> np.ndarray:
    """The spacings are named as in Lin et al., 2024, arXiv:2305.08891."""
    total, left = schedule.timesteps, np.arange(steps, 0, -1)
    if steps > total:
        raise InputError(f"steps is {steps}, but the model has only {total} timesteps.")
    if schedule.is_flow:
        if spacing == "leading":
            raise InputError("A flow must start at its noise, which leading spacing leaves out.")
        shares = left / steps if spacing == "trailing" else np.linspace(1, 1 / total, steps)
        return total * schedule.shifted(shares)
    if spacing == "linspace":
        even = np.linspace(total - 1, 0, steps)
        return even.round() if sampler == "ddim" else even
    if spacing == "leading":
        return (left - 1.0) * (total // steps)
    return (left * total / steps).round() - 1


def denoise(
    predict: Callable[[np.ndarray, float], np.ndarray],
    noise: np.ndarray,
    schedule: NoiseSchedule,
    generator: np.random.Generator,
    *,
    steps: int,
    sampler: Sampler = "ddim",
    spacing: Spacing | None = None,
    eta: float = 0.0,
    clip: float | None = None,
) -> np.ndarray:
    """`predict(sample, timestep)` is the model, and `noise` is standard normal.

    `eta`, from 0 to 1, is how much noise is drawn anew from `generator` in each step. `clip` bounds
    each estimate of the clean sample.
    """
    spacing = spacing or ("linspace" if sampler == "euler" and not schedule.is_flow else "trailing")
    for name, value, kind in ("sampler", sampler, Sampler), ("spacing", spacing, Spacing):
        if value not in get_args(kind):
            raise InputError(f"{name} is {value!r}; it must be one of {get_args(kind)}.")
    if not isinstance(steps, numbers.Integral) or steps < 1:
        raise InputError(f"steps is {steps!r}; it must be an integer from 1 up.")
    if not isinstance(eta, numbers.Real) or not 0 <= eta <= 1:
        raise InputError(f"eta is {eta!r}; it must be a number from 0 to 1.")
    if clip is not None and not (isinstance(clip, numbers.Real) and clip > 0):
        raise InputError(f"clip is {clip!r}; it must be a number above 0, or None.")
    timesteps = timesteps_of(schedule, steps, sampler, spacing)
    sample = noise.astype(np.float64)
    if sampler == "euler" and spacing != "leading":
        sample *= schedule.levels(timesteps)[1][0]
    for move in moves(schedule, timesteps, eta):
        prediction = predict(sample.astype(np.float32), move.timestep).astype(np.float64)
        if not np.isfinite(prediction).all():
            raise InputError(
                f"The model's prediction at timestep {move.timestep:g} is not finite. Check its "
                "weights and its conditions, or sample with clip."
            )
        fresh = generator.standard_normal(sample.shape, np.float32) if eta else 0
        sample = move.apply(sample, prediction, fresh, clip)
    return sample.astype(np.float32)
