"""FinDiff: Gaussian diffusion of the numbers beside small embeddings of the labels."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.tables.base import Results, Update
from firebrick.models.tables.denoising import TINY, Chain, DenoisingModel, DenoisingOptions
from firebrick.models.tables.slots import Slots, SlotVectors
from firebrick.runtime.tasks.noise import NoiseSchedule

BETA_STEPS = 500  # the paper's betas are for this many timesteps, and scale to other numbers


@dataclass(frozen=True, kw_only=True)
class FinDiffOptions(DenoisingOptions):
    label_width: int = 2
    learn_labels: bool = False  # learned ones drift together, which makes the noise easy to guess


class FinDiff(DenoisingModel[FinDiffOptions]):
    """Sattarov, Schreyer and Borth, 2023, "FinDiff: Diffusion Models for Financial Tabular Data
    Generation", arXiv:2309.01472.
    """

    presets = {
        "paper": FinDiffOptions(
            batch_size=512, sampling_steps=500, embedding_width=64, widths=(1024,) * 4, lr=1e-4
        ),
        "tiny": FinDiffOptions(**TINY),
    }

    def __init__(self, options: FinDiffOptions) -> None:
        super().__init__(options)
        steps, slots = options.sampling_steps, self.slots
        first, last = (min(beta * BETA_STEPS / steps, 0.999) for beta in (1e-4, 0.02))
        self.chain = Chain(NoiseSchedule(timesteps=steps, first_beta=first, last_beta=last))
        self.labels = SlotVectors(Slots(0, slots.sizes), options.label_width, deviation=1.0)
        self.labels.requires_grad_(options.learn_labels)
        width = slots.numbers + len(slots.sizes) * options.label_width
        self.denoiser = self.make_denoiser(width, partial(nn.LeakyReLU, 0.4))

    def phases(self) -> list[list[Update]]:
        return [[Update("diffusion", FinDiff.loss, [self])]]

    def loss(self, rows: Tensor) -> Tensor:
        numbers, choices = self.slots.split(rows)
        clean = torch.cat([numbers, self.labels.tokens(choices).flatten(1)], 1)
        timesteps, noise = self.chain.timesteps(rows), torch.randn_like(clean)
        noisy = self.chain.noised(clean, timesteps, noise)
        return F.mse_loss(self.denoiser(noisy, timesteps), noise)

    def forward(self, state: Tensor, noise: Tensor, step: Tensor) -> Results:
        timestep = self.chain.timestep_of(step)
        state = self.chain.step_back(state, timestep, self.denoiser(state, timestep), noise)
        numbers, embedded = self.slots.split(state)
        tokens = embedded.unflatten(1, (len(self.slots.sizes), self.options.label_width))
        nearness = 2 * self.labels.scores(tokens) - self.labels.weight.square().sum(1)
        return {"state": state, "rows": torch.cat([numbers, nearness], 1)}
