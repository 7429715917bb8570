"""medGAN: a generator of an autoencoder's codes, whose decoder makes them into rows."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from firebrick.models.blocks.adversarial import called_fake, called_real
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update
from firebrick.models.tables.layers import mlp, normalised


@dataclass(frozen=True, kw_only=True)
class MedGANOptions(TableOptions):
    latent: int
    generator_layers: int
    discriminator_widths: tuple[int, ...]
    discriminator_steps: int = 2
    weight_decay: float = 1e-3


class MedGAN(TableModel[MedGANOptions]):
    """Choi et al., 2017, "Generating Multi-label Discrete Patient Records using Generative
    Adversarial Networks", arXiv:1703.06490.
    """

    scaling = "range"
    presets = {
        "paper": MedGANOptions(
            batch_size=1000, latent=128, generator_layers=3, discriminator_widths=(256, 128)
        ),
        "tiny": MedGANOptions(
            batch_size=32, latent=8, generator_layers=1, discriminator_widths=(16,), lr=1e-2
        ),
    }

    def __init__(self, options: MedGANOptions) -> None:
        super().__init__(options)
        width, latent = self.slots.width, options.latent
        self.encoder, self.decoder = nn.Linear(width, latent), nn.Linear(latent, width)
        activations = [nn.ReLU()] * (options.generator_layers - 1) + [nn.Tanh()]
        self.generator = nn.ModuleList(normalised(latent, latent, each) for each in activations)
        self.discriminator = mlp(2 * width, options.discriminator_widths, 1)

    def phases(self) -> list[list[Update]]:
        autoencoder = Update("autoencoder", MedGAN.autoencoder_loss, [self.encoder, self.decoder])
        discriminator = Update("discriminator", MedGAN.discriminator_loss, [self.discriminator])
        generator = Update("generator", MedGAN.generator_loss, [self.generator, self.decoder])
        return [[autoencoder], [discriminator] * self.options.discriminator_steps + [generator]]

    def draws(self) -> dict[str, list[int]]:
        return {"noise": [self.options.latent], "gumbel": [self.slots.width]}

    def forward(self, noise: Tensor, gumbel: Tensor) -> Results:
        for layer in self.generator:
            noise = noise + layer(noise)
        return {"rows": self.slots.activated(self.decoder(noise), gumbel)}

    def judge(self, rows: Tensor) -> Tensor:
        """Minibatch averaging: the batch's mean gives away a generator that lacks variety."""
        return self.discriminator(torch.cat([rows, rows.mean(0).expand_as(rows)], 1))

    def autoencoder_loss(self, rows: Tensor) -> Tensor:
        numbers, logits = self.slots.split(self.decoder(self.encoder(rows).tanh()))
        return self.slots.reconstruction_loss(torch.cat([numbers.tanh(), logits], 1), rows)

    def discriminator_loss(self, rows: Tensor) -> Tensor:
        fake = self.fake_rows(beside=rows).detach()
        return called_real(self.judge(rows)) + called_fake(self.judge(fake))

    def generator_loss(self) -> Tensor:
        return called_real(self.judge(self.fake_rows()))
