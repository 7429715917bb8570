"""The autoencoder of latent diffusion, whose codes are held lightly to a normal distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Method, Recipe
from firebrick.models.base import ZooModel
from firebrick.models.diffusion.base import TINY, ImageOptions
from firebrick.models.diffusion.layers import Attention
from firebrick.models.diffusion.stages import Context, Residual, Stage, across_space, group_norm
from firebrick.models.options import require
from firebrick.models.sizes import Axes

PAPER: dict[str, Any] = {
    "batch_size": 1,
    "channels": 3,
    "image_size": 256,
    "widths": (128, 256, 512, 512),
    "latent_scale": 0.18215,
}
SMALLEST: dict[str, Any] = TINY | {"layers": 1, "groups": 2, "latent_channels": 2, "batch_size": 4}
MakeResidual = Callable[[int, int], nn.Module]


@dataclass(frozen=True, kw_only=True)
class VAEOptions(ImageOptions):
    widths: tuple[int, ...]  # of each level; the next one has half the resolution
    layers: int = 2
    groups: int = 32
    latent_channels: int = 4
    latent_scale: float = 1.0  # brings a trained model's codes to a deviation of 1
    kl_weight: float = 1e-6

    def residual(self, inputs: int, outputs: int) -> nn.Module:
        return Residual(inputs, outputs, self.groups, 1e-6)


class PlaceAttention(Attention):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__(width, heads=1, bias=True)
        self.group_norm = group_norm(groups, width, 1e-6)

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        return x + super().forward(self.group_norm(x).flatten(2).mT).mT.reshape(x.shape)


class Coder(nn.Module):
    """The encoder, or its mirror image, which has one more block in each level."""

    def __init__(self, options: VAEOptions, residual: MakeResidual, encodes: bool) -> None:
        super().__init__()
        widths, deepest = options.widths[:: 1 if encodes else -1], options.widths[-1]
        codes, levels, none = options.latent_channels, nn.ModuleList(), nn.ModuleList()
        self.conv_in = across_space(options.channels if encodes else codes, widths[0])
        for number, width in enumerate(widths):
            inputs = [widths[max(number - 1, 0)], *[width] * (options.layers - encodes)]
            levels.append(stage := Stage(residual(n, width) for n in inputs))
            if number < len(widths) - 1:
                stage.add_halving(width, centred=False) if encodes else stage.add_doubling(width)
        self.down_blocks, self.up_blocks = (levels, none) if encodes else (none, levels)
        middle = [residual(deepest, deepest) for _ in range(2)]
        self.mid_block = Stage(middle, [PlaceAttention(deepest, options.groups)])
        self.conv_norm_out = group_norm(options.groups, widths[-1], 1e-6)
        self.conv_out = across_space(widths[-1], 2 * codes if encodes else options.channels)

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        x = self.conv_in(x)
        for stage in *self.down_blocks, self.mid_block, *self.up_blocks:
            x = stage(x, Context(frames=frames))
        return self.conv_out(F.silu(self.conv_norm_out(x)))


OptionsT = TypeVar("OptionsT", bound=VAEOptions)


class VAE(ZooModel[OptionsT]):
    """Rombach et al., 2022, "High-Resolution Image Synthesis with Latent Diffusion Models",
    arXiv:2112.10752. The `paper` preset is Stable Diffusion's, which shrinks each side by 8.
    """

    presets = {"paper": VAEOptions(**PAPER), "tiny": VAEOptions(**SMALLEST, widths=(8, 8))}

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        require(len(options.widths) > 0, "widths is empty; give one for each level.")
        require(options.latent_scale > 0, "latent_scale is 0; it must be above that.")
        options.grid(2 ** (len(options.widths) - 1))
        self.encoder = Coder(options, options.residual, encodes=True)
        self.quant_conv = nn.Conv2d(2 * options.latent_channels, 2 * options.latent_channels, 1)
        self.add_decoder(options)

    def add_decoder(self, options: OptionsT) -> None:
        self.post_quant_conv = nn.Conv2d(options.latent_channels, options.latent_channels, 1)
        self.decoder = Coder(options, options.residual, encodes=False)

    def moments(self, sample: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(sample))

    def rebuild(self, codes: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(codes))

    def draw(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Codes from the posterior, and each one's divergence from the prior."""
        mean, log_variance = self.moments(sample).chunk(2, 1)
        log_variance = log_variance.clamp(-30, 20)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance) / 2
        return mean + (log_variance / 2).exp() * torch.randn_like(mean), divergence

    def forward(self, sample: Tensor) -> Tensor:
        """The reconstruction from the posterior's mean."""
        return self.rebuild(self.moments(sample).chunk(2, 1)[0])

    def encode(self, sample: Tensor) -> Tensor:
        return self.draw(sample)[0] * self.options.latent_scale

    def decode(self, latents: Tensor) -> Tensor:
        return self.rebuild(latents / self.options.latent_scale)

    def loss(self, sample: Tensor) -> Tensor:
        """Both terms are sums, divided by the number of the sample's values."""
        codes, divergence = self.draw(sample)
        penalty = self.options.kl_weight * divergence.sum() / sample.numel()
        return F.l1_loss(self.rebuild(codes), sample) + penalty

    def free_axes(self) -> dict[str, Axes]:
        cell, axes = 2 ** (len(self.options.widths) - 1), self.options.sample_axes
        return {"sample": axes(cell), "latents": axes(cell, scale=1)}

    def example_batch(self) -> tuple[Tensor]:
        return (self.options.waves(),)

    def recipe(self) -> Recipe:
        options, inputs = self.options, self.example_batch()
        sides = *options.sample_shape[1:-2], *options.grid(2 ** (len(options.widths) - 1))
        latents = torch.randn(options.batch_size, options.latent_channels, *sides)
        methods = {
            "encode": Method(type(self).encode, inputs),
            "decode": Method(type(self).decode, (latents * options.latent_scale,)),
        }
        return Recipe(self, inputs, self.objective(type(self).loss), methods=methods, batch_axis=0)
