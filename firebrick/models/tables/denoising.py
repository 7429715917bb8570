"""What the diffusion models of rows share. `forward` is one step of their samplers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.models.diffusion.layers import embedder, time_features
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update
from firebrick.models.tables.layers import mlp
from firebrick.runtime.tasks.noise import NoiseSchedule
from firebrick.runtime.tasks.tables.settings import Scaling

LIMIT = 5.0  # on a guess of clean values, which are normal scores
AVERAGING = 0.02  # a batch's share in the moments of the codes


@dataclass(frozen=True, kw_only=True)
class DenoisingOptions(TableOptions):
    sampling_steps: int
    embedding_width: int  # at which the row and its time are added
    widths: tuple[int, ...]


OptionsT = TypeVar("OptionsT", bound=DenoisingOptions)
TINY: dict[str, Any] = {
    "batch_size": 64,
    "sampling_steps": 20,
    "embedding_width": 16,
    "widths": (32,),
    "lr": 1e-2,
}


class Denoiser(nn.Module):
    def __init__(
        self, width: int, embedding: int, hidden: Sequence[int], activation: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.rows, self.time = nn.Linear(width, embedding), embedder(embedding, embedding)
        self.layers = mlp(embedding, hidden, width, activation)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """`time` is one for each row, or one for all."""
        features = time_features(time.to(x.dtype).flatten(), self.rows.out_features)
        return self.layers(self.rows(x) + self.time(features))


class Chain:
    """A DDPM's noising and ancestral sampler (Ho et al., 2020). Timesteps are [rows] or [1]."""

    def __init__(self, schedule: NoiseSchedule) -> None:
        self.betas = schedule.betas()
        self.kept = np.cumprod(1 - self.betas)
        self.kept_before = np.append(1, self.kept[:-1])

    def timesteps(self, rows: Tensor) -> Tensor:
        return torch.randint(len(self.betas), [len(rows)], device=rows.device)

    def timestep_of(self, step: Tensor) -> Tensor:
        return len(self.betas) - 1 - step.view(1)

    def at(self, timesteps: Tensor, like: Tensor, *columns: np.ndarray) -> tuple[Tensor, ...]:
        return like.new_tensor(np.stack(columns, 1))[timesteps].split(1, 1)

    def noised(self, clean: Tensor, timesteps: Tensor, noise: Tensor) -> Tensor:
        signal, spread = self.at(timesteps, clean, self.kept**0.5, (1 - self.kept) ** 0.5)
        return signal * clean + spread * noise

    def step_back(
        self, x: Tensor, timesteps: Tensor, guessed_noise: Tensor, noise: Tensor
    ) -> Tensor:
        betas, kept, before = self.betas, self.kept, self.kept_before
        signal, spread, of_clean, of_noisy, of_noise = self.at(
            timesteps,
            x,
            kept**0.5,
            (1 - kept) ** 0.5,
            betas * before**0.5 / (1 - kept),
            (1 - before) * (1 - betas) ** 0.5 / (1 - kept),
            (betas * (1 - before) / (1 - kept)) ** 0.5,
        )
        clean = ((x - spread * guessed_noise) / signal).clamp(-LIMIT, LIMIT)
        return of_clean * clean + of_noisy * x + of_noise * noise


class DenoisingModel(TableModel[OptionsT]):
    """The first `state` is standard normal. `forward` gives the next, and its rows."""

    scaling: ClassVar[Scaling] = "quantiles"
    anneal = True
    denoiser: Denoiser

    def make_denoiser(self, width: int, activation: Callable[[], nn.Module] = nn.ReLU) -> Denoiser:
        return Denoiser(width, self.options.embedding_width, self.options.widths, activation)

    def draws(self) -> dict[str, list[int]]:
        width = self.denoiser.rows.in_features
        return {"state": [width], "noise": [width]}

    def example_batch(self) -> dict[str, Tensor]:
        return super().example_batch() | {"step": torch.tensor(self.options.sampling_steps // 2)}


class LatentModel(DenoisingModel[OptionsT]):
    """First an autoencoder, and then diffusion over its codes, standardised."""

    autoencoder: nn.Module

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        self.moments = nn.BatchNorm1d(self.code_width(), momentum=AVERAGING, affine=False)

    @abstractmethod
    def code_width(self) -> int: ...

    @abstractmethod
    def encode(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def autoencoder_loss(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def denoising_error(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def step_back(self, state: Tensor, noise: Tensor, step: Tensor) -> Tensor: ...

    def phases(self) -> list[list[Update]]:
        return [
            [Update("autoencoder", type(self).autoencoder_loss, [self.autoencoder])],
            [Update("diffusion", type(self).diffusion_loss, [self.denoiser])],
        ]

    def centre_and_deviation(self) -> tuple[Tensor, Tensor]:
        assert self.moments.running_mean is not None and self.moments.running_var is not None
        return self.moments.running_mean, (self.moments.running_var + self.moments.eps).sqrt()

    def diffusion_loss(self, rows: Tensor) -> Tensor:
        with torch.no_grad():
            self.moments(codes := self.encode(rows))
        centre, deviation = self.centre_and_deviation()
        return self.denoising_error((codes - centre) / deviation)

    def forward(self, state: Tensor, noise: Tensor, step: Tensor) -> Results:
        state = self.step_back(state, noise, step.to(state.dtype))
        centre, deviation = self.centre_and_deviation()
        return {"state": state, "rows": self.decode(centre + deviation * state)}
