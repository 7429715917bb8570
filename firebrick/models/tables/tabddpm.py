"""TabDDPM: Gaussian diffusion of the numbers, and multinomial diffusion of each category."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.models.tables.base import Results, Update
from firebrick.models.tables.denoising import TINY, Chain, DenoisingModel, DenoisingOptions
from firebrick.models.tables.slots import gumbel_like
from firebrick.runtime.tasks.noise import NoiseSchedule


class TabDDPM(DenoisingModel[DenoisingOptions]):
    """Kotelnikov et al., 2023, "TabDDPM: Modelling Tabular Data with Diffusion Models",
    arXiv:2209.15421.

    In the state, a group's highest slot is its label, so normal draws start each label evenly.
    """

    presets = {
        "paper": DenoisingOptions(
            batch_size=4096,
            sampling_steps=1000,
            embedding_width=128,
            widths=(512, 1024, 1024, 512),
            lr=2e-3,
        ),
        "tiny": DenoisingOptions(**TINY),
    }

    def __init__(self, options: DenoisingOptions) -> None:
        super().__init__(options)
        self.chain = Chain(NoiseSchedule(curve="cosine", timesteps=options.sampling_steps))
        self.denoiser = self.make_denoiser(self.slots.width)

    def phases(self) -> list[list[Update]]:
        return [[Update("diffusion", TabDDPM.loss, [self])]]

    def draws(self) -> dict[str, list[int]]:
        return super().draws() | {"gumbel": [self.slots.width]}

    def blurred(self, chances: Tensor, timesteps: Tensor, kept: np.ndarray) -> Tensor:
        """Log chances, after each label is kept, or else drawn evenly."""
        stay, move = self.chain.at(timesteps, chances, kept, 1 - kept)
        sizes = chances.new_tensor(np.repeat(self.slots.sizes, self.slots.sizes))
        return (stay * chances + move / sizes + 1e-12).log()

    def posterior(self, clean: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """Log chances of the labels a timestep before `noisy` (Hoogeboom et al., 2021)."""
        likelihood = self.blurred(noisy, timesteps, 1 - self.chain.betas)
        prior = self.blurred(clean, timesteps, self.chain.kept_before)
        return self.slots.log_softmax(likelihood + prior)

    def guesses(self, numbers: Tensor, choices: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers' noise, and the labels' posterior."""
        noise, logits = self.slots.split(self.denoiser(torch.cat([numbers, choices], 1), timesteps))
        return noise, self.posterior(self.slots.log_softmax(logits).exp(), choices, timesteps)

    def loss(self, rows: Tensor) -> Tensor:
        slots, timesteps = self.slots, self.chain.timesteps(rows)
        numbers, clean = slots.split(rows)
        noise = torch.randn_like(numbers)
        noisy = slots.highest(self.blurred(clean, timesteps, self.chain.kept) + gumbel_like(clean))
        guess, guessed = self.guesses(
            self.chain.noised(numbers, timesteps, noise), noisy, timesteps
        )
        truth = self.posterior(clean, noisy, timesteps)
        divergence = F.kl_div(guessed, truth, reduction="batchmean", log_target=True)
        return slots.number_error(guess, noise) + divergence / max(len(slots.sizes), 1)

    def forward(self, state: Tensor, noise: Tensor, gumbel: Tensor, step: Tensor) -> Results:
        split, timestep = self.slots.split, self.chain.timestep_of(step)
        numbers, scores = split(state)
        guess, posterior = self.guesses(numbers, self.slots.highest(scores), timestep)
        numbers = self.chain.step_back(numbers, timestep, guess, split(noise)[0])
        state = torch.cat([numbers, posterior + split(gumbel)[1]], 1)
        return {"state": state, "rows": state}
