"""The forward process of a diffusion model, drawn inside the training step."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from firebrick.models.options import Share, require
from firebrick.runtime.tasks.noise import Curve, NoiseSchedule, Prediction


@dataclass(frozen=True, kw_only=True)
class NoiseOptions:
    """The fields of `NoiseSchedule`, and how training draws a flow's timesteps."""

    curve: Curve = "linear"
    timesteps: int = 1000
    first_beta: Share = 1e-4
    last_beta: Share = 0.02
    prediction: Prediction | None = None  # the velocity for a flow, and otherwise the noise
    shift: float = 1.0
    density: Literal["uniform", "logit-normal"] = "uniform"

    def schedule(self) -> NoiseSchedule:
        require(
            self.curve == "flow" or self.density == "uniform",
            f"density is {self.density!r}, which is for flows; choose 'uniform'.",
        )
        fields = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(NoiseSchedule)
        }
        fields["prediction"] = self.prediction or ("velocity" if self.curve == "flow" else "noise")
        return NoiseSchedule(**fields)


class Noised(NamedTuple):
    sample: Tensor
    timestep: Tensor
    target: Tensor


def noised(clean: Tensor, options: NoiseOptions) -> Noised:
    """Each row at a fresh timestep, with fresh noise."""
    schedule, rows = options.schedule(), len(clean)
    if schedule.is_flow:
        blank = clean.new_empty(rows)
        is_uniform = options.density == "uniform"
        share = torch.rand_like(blank) if is_uniform else torch.randn_like(blank).sigmoid()
        spread = schedule.shifted(share)
        signal, timestep = 1 - spread, spread * schedule.timesteps
    else:
        index = torch.randint(schedule.timesteps, (rows,), device=clean.device)
        levels = np.stack(schedule.levels(np.arange(schedule.timesteps)), 1)
        signal, spread = clean.new_tensor(levels)[index].unbind(1)
        timestep = index.to(clean.dtype)
    signal, spread, noise = by_row(signal, clean), by_row(spread, clean), torch.randn_like(clean)
    of_clean, of_noise = schedule.target(signal, spread)
    return Noised(signal * clean + spread * noise, timestep, of_clean * clean + of_noise * noise)


def by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 1))
