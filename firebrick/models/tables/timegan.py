"""TimeGAN: a recurrent GAN in a learned latent space, also taught to predict its next step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.blocks.adversarial import called_fake, called_real
from firebrick.models.options import require
from firebrick.models.sizes import Axes, free
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update

GOOD_ENOUGH = 0.15  # a discriminator with a lower loss gets no gradient


@dataclass(frozen=True, kw_only=True)
class TimeGANOptions(TableOptions):
    length: int
    width: int
    layers: int


class Recurrent(nn.Module):
    def __init__(self, inputs: int, width: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, width, layers, batch_first=True)
        self.head = nn.Linear(width, outputs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot's, as the authors'. With torch's, little gets through the sigmoids."""
        for weight in self.parameters():
            (nn.init.xavier_uniform_ if weight.ndim > 1 else nn.init.zeros_)(weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0])


class TimeGAN(TableModel[TimeGANOptions]):
    """Yoon, Jarrett and van der Schaar, 2019, "Time-series Generative Adversarial Networks",
    NeurIPS 2019.
    """

    scaling = "range"
    batching = "windows"
    presets = {
        "paper": TimeGANOptions(batch_size=128, length=24, width=24, layers=3),
        "tiny": TimeGANOptions(batch_size=32, length=4, width=8, layers=1, lr=1e-2),
    }

    def __init__(self, options: TimeGANOptions) -> None:
        super().__init__(options)
        require(options.length > 1, "length is 1; a sequence needs 2 rows or more.")
        slots, width, layers = self.slots.width, options.width, options.layers
        self.embedder, self.generator = (Recurrent(slots, width, layers, width) for _ in range(2))
        self.recovery = Recurrent(width, width, layers, slots)
        self.supervisor = Recurrent(width, width, max(layers - 1, 1), width)
        self.discriminator = Recurrent(width, width, layers, 1)

    def phases(self) -> list[list[Update]]:
        autoencoder = [self.embedder, self.recovery]
        generator = Update("generator", TimeGAN.generator_loss, [self.generator, self.supervisor])
        embedder = Update("embedder", TimeGAN.embedder_loss, autoencoder)
        discriminator = Update("discriminator", TimeGAN.discriminator_loss, [self.discriminator])
        return [
            [Update("autoencoder", TimeGAN.autoencoder_loss, autoencoder)],
            [Update("supervisor", TimeGAN.supervisor_loss, [self.supervisor])],
            [generator, embedder, generator, embedder, discriminator],
        ]

    def draws(self) -> dict[str, list[int]]:
        return {"noise": [self.options.length, self.slots.width]}

    def free_axes(self) -> dict[str, Axes]:
        steps = {1: free("length", self.options.length, least=2)}
        return {"rows": steps, "noise": steps}

    def example_batch(self) -> dict[str, Tensor]:
        """Sequences that stay as they start."""
        batch = super().example_batch()
        return batch | {"rows": batch["rows"][:, None].repeat(1, self.options.length, 1)}

    def embed(self, rows: Tensor) -> Tensor:
        return self.embedder(rows).sigmoid()

    def recover(self, codes: Tensor) -> Tensor:
        numbers, choices = self.slots.split(self.recovery(codes).sigmoid())
        return torch.cat([2 * numbers - 1, choices], -1)

    def generate(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Codes before the supervisor, and after."""
        codes = self.generator(noise).sigmoid()
        return codes, self.supervisor(codes).sigmoid()

    def forward(self, noise: Tensor) -> Results:
        return {"rows": self.recover(self.generate(noise)[1])}

    def next_step_error(self, codes: Tensor) -> Tensor:
        return F.mse_loss(self.supervisor(codes).sigmoid()[:, :-1], codes[:, 1:])

    def recovery_error(self, codes: Tensor, rows: Tensor) -> Tensor:
        return 10 * F.mse_loss(self.recover(codes), rows).sqrt()

    def autoencoder_loss(self, rows: Tensor) -> Tensor:
        return self.recovery_error(self.embed(rows), rows)

    def supervisor_loss(self, rows: Tensor) -> Tensor:
        return self.next_step_error(self.embed(rows).detach())

    def embedder_loss(self, rows: Tensor) -> Tensor:
        codes = self.embed(rows)
        return self.recovery_error(codes, rows) + 0.1 * self.next_step_error(codes)

    def generator_loss(self, rows: Tensor) -> Tensor:
        codes = self.generate(torch.randn_like(rows))
        fooling = 2 * called_real(self.discriminator(torch.cat(codes)))
        moments = (_moments(self.recover(codes[1])) - _moments(rows)).abs().sum(0).mean()
        return fooling + 100 * self.supervisor_loss(rows).sqrt() + 100 * moments

    def discriminator_loss(self, rows: Tensor) -> Tensor:
        codes = torch.cat([self.embed(rows), *self.generate(torch.randn_like(rows))]).detach()
        real, fake = self.discriminator(codes).split([len(rows), 2 * len(rows)])
        loss = called_real(real) + 2 * called_fake(fake)
        return torch.where(loss > GOOD_ENOUGH, loss, loss.detach())


def _moments(rows: Tensor) -> Tensor:
    return torch.stack([rows.mean(0), (rows.var(0, correction=0) + 1e-6).sqrt()])
