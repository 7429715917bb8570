"""WGAN-GP: a convolutional generator, against a critic whose slope is held near one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.recipe import Example, Objective, Recipe
from firebrick.models.base import UNSEEN_BATCHES, ZooModel
from firebrick.models.blocks.adversarial import critic_loss
from firebrick.models.blocks.layers import linear
from firebrick.models.options import Options, require
from firebrick.runtime.model import Model

BETAS = (0.5, 0.9)
CRITIC_STEPS = 5


@dataclass(frozen=True, kw_only=True)
class WGANOptions(Options):
    image_size: int
    width: int  # next to the image; each layer further from it doubles that
    layers: int
    noise: int
    channels: int = 3
    penalty: float = 10.0
    lr: float = 1e-4
    weight_decay: float = 0.0
    clip_norm: float | None = None


class WGANGP(ZooModel[WGANOptions]):
    """Gulrajani et al., 2017, "Improved Training of Wasserstein GANs", arXiv:1704.00028.

    The critic has no batch norm, since the penalty is on each image's own gradient.
    """

    example_rounds = 100
    least_rows = 2
    presets = {
        "paper": WGANOptions(image_size=32, width=128, layers=3, noise=128, batch_size=64),
        "tiny": WGANOptions(
            image_size=8, width=4, layers=2, noise=4, channels=1, batch_size=8, lr=5e-3
        ),
    }

    def __init__(self, options: WGANOptions) -> None:
        super().__init__(options)
        side, odd = divmod(options.image_size, 2**options.layers)
        require(not odd, f"image_size {options.image_size} cannot halve {options.layers} times.")
        widths = [options.channels, *(options.width << n for n in range(options.layers))]
        features = widths[-1] * side**2
        self.generator = nn.Sequential(
            linear(options.noise, features),
            nn.BatchNorm1d(features),
            nn.Unflatten(1, (widths[-1], side, side)),
        )
        for number, (inputs, outputs) in enumerate(pairwise(widths[::-1]), 1):
            is_last = number == options.layers
            double = nn.ConvTranspose2d(inputs, outputs, 5, 2, 2, output_padding=1, bias=is_last)
            after = nn.Tanh() if is_last else nn.BatchNorm2d(outputs)
            self.generator.extend([nn.ReLU(), double, after])
        self.critic = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.critic.extend([nn.Conv2d(inputs, outputs, 5, 2, 2), nn.LeakyReLU(0.2)])
        self.critic.extend([nn.Flatten(), linear(features, 1)])  # a bias would cancel

    def forward(self, noise: Tensor) -> Tensor:
        """From standard normal [rows, noise] to images between -1 and 1."""
        return self.generator(noise)

    def fakes(self, rows: int) -> Tensor:
        return self(torch.randn(rows, self.options.noise))

    def critic_loss(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            fakes = self.fakes(len(images))
        return critic_loss(self.critic, images, fakes, self.options.penalty)

    def generator_loss(self) -> Tensor:
        return -self.critic(self.fakes(self.options.batch_size)).mean()

    def example_batch(self) -> tuple[Tensor]:
        """Stripes of any contrast."""
        options, size = self.options, self.options.image_size
        contrast = 0.4 + torch.rand(options.batch_size, options.channels, 1, 1) / 2
        return (contrast * torch.arange(size).cos().expand(size, size),)

    def example_batch_for(self, objective: str) -> Example:
        return self.example_batch() if objective == "critic" else ()

    def example_inputs(self) -> tuple[Tensor]:
        return (torch.randn(self.options.batch_size, self.options.noise),)

    def example_schedule(self, objectives: Sequence[str]) -> list[str]:
        return (["critic"] * CRITIC_STEPS + ["generator"]) * self.example_rounds

    def example_error(self, model: Model) -> float:
        """How far each pixel's sorted values are from those of real images."""
        real = [self.example_batch()[0].numpy() for _ in range(UNSEEN_BATCHES)]
        fake = [model.predict(*self.example_inputs()) for _ in range(UNSEEN_BATCHES)]
        return float(np.abs(np.sort(np.vstack(real), 0) - np.sort(np.vstack(fake), 0)).mean())

    def recipe(self) -> Recipe:
        options, train = self.options, {}
        for name, loss in ("critic", WGANGP.critic_loss), ("generator", WGANGP.generator_loss):
            parameters = self.get_submodule(name).parameters()
            adam = torch.optim.AdamW(
                parameters, options.lr, BETAS, weight_decay=options.weight_decay
            )
            train[name] = Objective(loss, self.example_batch_for(name), adam, options.clip_norm)
        return Recipe(self, self.example_inputs(), train, batch_axis=0)
