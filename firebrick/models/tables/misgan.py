"""MisGAN: learns whole rows from incomplete ones, by also learning which cells go missing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from firebrick.models.blocks.adversarial import critic_loss
from firebrick.models.options import Share
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update
from firebrick.models.tables.layers import mlp

MASK_TEMPERATURE = 0.66


@dataclass(frozen=True, kw_only=True)
class MisGANOptions(TableOptions):
    latent: int
    generator_widths: tuple[int, ...]
    critic_widths: tuple[int, ...]
    critic_steps: int = 5
    penalty: float = 10.0
    coupling: float = 0.2  # how much the rows' critic teaches the generator of masks
    lr: float = 1e-4
    betas: tuple[Share, ...] = (0.5, 0.9)


class MisGAN(TableModel[MisGANOptions]):
    """Li, Jiang and Marlin, 2019, "MisGAN: Learning from Incomplete Data with Generative
    Adversarial Networks", arXiv:1902.09599.
    """

    scaling = "range"
    batching = "masked"
    presets = {
        "paper": MisGANOptions(
            batch_size=64, latent=128, generator_widths=(256, 512), critic_widths=(512, 256, 128)
        ),
        "tiny": MisGANOptions(
            batch_size=32, latent=4, generator_widths=(16,), critic_widths=(16,), lr=1e-2
        ),
    }

    def __init__(self, options: MisGANOptions) -> None:
        super().__init__(options)
        widths = self.slots.width, len(self.settings.columns)
        self.generator, self.mask_generator = (
            mlp(options.latent, options.generator_widths, width) for width in widths
        )
        self.critic, self.mask_critic = (
            mlp(width, options.critic_widths, 1, bias=False) for width in widths
        )

    def phases(self) -> list[list[Update]]:
        critics = Update("critics", MisGAN.critics_loss, [self.critic, self.mask_critic])
        generators = [self.generator, self.mask_generator]
        last = Update("generators", MisGAN.generators_loss, generators)
        return [[critics] * self.options.critic_steps + [last]]

    def draws(self) -> dict[str, list[int]]:
        return {"noise": [self.options.latent], "gumbel": [self.slots.width]}

    def example_batch(self) -> dict[str, Tensor]:
        observed = torch.rand(self.options.batch_size, len(self.settings.columns)) < 0.8
        return super().example_batch() | {"observed": observed.float()}

    def forward(self, noise: Tensor, gumbel: Tensor) -> Results:
        return {"rows": self.slots.activated(self.generator(noise), gumbel)}

    def fake_masks(self, fake: Tensor) -> Tensor:
        noise = torch.randn_like(fake.new_empty(len(fake), self.options.latent))
        return (self.mask_generator(noise) / MASK_TEMPERATURE).sigmoid()

    def masked(self, rows: Tensor, masks: Tensor) -> Tensor:
        """A missing cell's slots are zero."""
        return rows * (masks @ rows.new_tensor(np.eye(masks.shape[1])[:, self.settings.owners]))

    def critics_loss(self, rows: Tensor, observed: Tensor) -> Tensor:
        with torch.no_grad():
            masks = self.fake_masks(fake := self.fake_rows(beside=rows))
        real, fake, penalty = (
            self.masked(rows, observed),
            self.masked(fake, masks),
            self.options.penalty,
        )
        of_masks = critic_loss(self.mask_critic, observed, masks, penalty)
        return critic_loss(self.critic, real, fake, penalty) + of_masks

    def generators_loss(self) -> Tensor:
        masks = self.fake_masks(fake := self.fake_rows())
        weakened = masks.detach() + self.options.coupling * (masks - masks.detach())
        return -self.critic(self.masked(fake, weakened)).mean() - self.mask_critic(masks).mean()
