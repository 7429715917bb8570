"""How much noise a diffusion model's input holds at each timestep, and what the model predicts."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from firebrick.runtime.errors import InputError

Curve = Literal["linear", "scaled-linear", "cosine", "flow"]
Prediction = Literal["noise", "velocity", "clean"]


@dataclass(frozen=True, kw_only=True)
class NoiseSchedule:
    """A noisy sample is `signal * clean + spread * noise`, with the `levels` of its timestep.

    A DDPM has the whole timesteps below `timesteps`. Its betas are linear (Ho et al., 2020), have
    linear square roots, or follow a cosine (Nichol and Dhariwal, 2021). A flow is a straight line
    from the clean sample, at 0, to the noise, at `timesteps`.
    """

    curve: Curve = "linear"
    timesteps: int = 1000
    first_beta: float = 1e-4
    last_beta: float = 0.02
    prediction: Prediction = "noise"
    shift: float = 1.0  # above 1, a flow spends more of its steps near the noise

    def __post_init__(self) -> None:
        for name, kind in ("curve", Curve), ("prediction", Prediction):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(f"{name} is {value!r}; it must be one of {get_args(kind)}.")
        if self.is_flow and self.prediction == "noise":
            raise InputError("A flow starts from pure noise, so its prediction cannot be 'noise'.")
        if not self.shift > 0 or (self.shift != 1 and not self.is_flow):
            raise InputError(f"shift is {self.shift}; it must be 1, or for a flow above 0.")
        if not 0 < self.first_beta <= self.last_beta < 1:
            raise InputError(
                f"first_beta is {self.first_beta} and last_beta {self.last_beta}; they must rise, "
                "from above 0 to below 1."
            )
        if not self.is_flow and np.prod(1 - self.betas()) < 1e-30:
            raise InputError(
                f"After {self.timesteps} timesteps with betas up to {self.last_beta}, less signal "
                "is left than float32 can recover. Lower one of the two."
            )

    @property
    def is_flow(self) -> bool:
        return self.curve == "flow"

    def betas(self) -> np.ndarray:
        """The share of its variance that each of a DDPM's timesteps gives to new noise."""
        if self.curve == "cosine":
            kept = np.cos((np.linspace(0, 1, self.timesteps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            return np.minimum(1 - kept[1:] / kept[:-1], 0.999)
        power = 2 if self.curve == "scaled-linear" else 1
        first, last = self.first_beta ** (1 / power), self.last_beta ** (1 / power)
        return np.linspace(first, last, self.timesteps) ** power

    def levels(self, timesteps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Signal and spread. Between a DDPM's timesteps, their ratio is interpolated."""
        if self.is_flow:
            return 1 - timesteps / self.timesteps, timesteps / self.timesteps
        kept = np.cumprod(1 - self.betas())
        ratio = np.interp(timesteps, np.arange(self.timesteps), np.sqrt((1 - kept) / kept))
        return 1 / np.hypot(1, ratio), ratio / np.hypot(1, ratio)

    def shifted(self, share: Any) -> Any:
        """A flow's spread, for a share of the way to the noise (Esser et al., 2024)."""
        return self.shift * share / (1 + (self.shift - 1) * share)

    def target(self, signal: Any, spread: Any) -> tuple[Any, Any]:
        """The weights of the clean sample and of the noise in what the model should predict."""
        if self.prediction == "velocity":
            return (-1, 1) if self.is_flow else (-spread, signal)
        return (0, 1) if self.prediction == "noise" else (1, 0)
