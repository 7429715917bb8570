"""ControlNet: a trainable copy of a locked U-Net's first half steers it by an image."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.diffusion.base import Denoiser
from firebrick.models.diffusion.layers import zero
from firebrick.models.diffusion.stages import Context, across_space
from firebrick.models.diffusion.unet import PAPER, SMALLEST, Descent, UNet, UNetOptions
from firebrick.models.options import require
from firebrick.models.sizes import Axes
from firebrick.runtime.tasks.diffusion import Condition


@dataclass(frozen=True, kw_only=True)
class ControlNetOptions(UNetOptions):
    hint_channels: int = 3
    hint_widths: tuple[int, ...] = (16, 32, 96, 256)  # each after the first halves the hint


class HintEncoder(nn.Module):
    """From the hint's resolution down to the sample's."""

    def __init__(self, options: ControlNetOptions) -> None:
        super().__init__()
        require(len(widths := options.hint_widths) > 0, "hint_widths is empty; give one or more.")
        self.conv_in = across_space(options.hint_channels, widths[0])
        self.blocks = nn.ModuleList()
        for inputs, outputs in itertools.pairwise(widths):
            self.blocks.extend([across_space(inputs, inputs), across_space(inputs, outputs, 2)])
        self.conv_out = across_space(widths[-1], options.widths[0])

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.conv_in, *self.blocks:
            x = F.silu(layer(x))
        return self.conv_out(x)


class Control(Descent):
    """It enters and leaves through convolutions that start at zero, so at first it does no harm."""

    def __init__(self, options: ControlNetOptions) -> None:
        super().__init__()
        skips = self.add_levels(options)
        self.controlnet_cond_embedding = HintEncoder(options)
        self.controlnet_down_blocks = nn.ModuleList(nn.Conv2d(n, n, 1) for n in skips)
        self.controlnet_mid_block = nn.Conv2d(skips[-1], skips[-1], 1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        entrance = self.controlnet_cond_embedding.conv_out
        zero(entrance, self.controlnet_down_blocks, self.controlnet_mid_block)

    def forward(self, sample: Tensor, hint: Tensor, context: Context) -> list[Tensor]:
        results = self.descend(self.conv_in(sample) + self.controlnet_cond_embedding(hint), context)
        exits = [*self.controlnet_down_blocks, self.controlnet_mid_block]
        return [layer(x) for layer, x in zip(exits, results, strict=True)]


class ControlNet(Denoiser[ControlNetOptions]):
    """Zhang et al., 2023, "Adding Conditional Control to Text-to-Image Diffusion Models",
    arXiv:2302.05543.
    """

    presets = {
        "paper": ControlNetOptions(
            **PAPER, image_size=64, text_width=768, lr=1e-5, condition_dropout=0.5
        ),
        "tiny": ControlNetOptions(
            **SMALLEST, widths=(16,), heads=2, hint_channels=1, hint_widths=(4, 4)
        ),
    }

    def __init__(self, options: ControlNetOptions) -> None:
        super().__init__(options)
        self.unet, self.controlnet = UNet(options).requires_grad_(False), Control(options)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts the copy from the locked U-Net. Call it again after loading that one's weights."""
        locked = dict(self.unet.named_parameters())
        for name, parameter in self.controlnet.named_parameters():
            if name in locked:
                parameter.copy_(locked[name])

    def conditions(self) -> dict[str, Condition]:
        options = self.options
        sides = [side << len(options.hint_widths) - 1 for side in options.grid()]
        hint = Condition(shape=[options.hint_channels, *sides], blank=None)
        return super().conditions() | {"hint": hint}

    def cell(self) -> int:
        return self.unet.cell()

    def free_axes(self) -> dict[str, Axes]:
        cell, halvings = self.cell(), len(self.options.hint_widths) - 1
        return super().free_axes() | {"hint": self.options.sample_axes(cell, cell << halvings)}

    def example_batch(self) -> dict[str, Tensor]:
        """The hint shows the sample's first channel."""
        batch = super().example_batch()
        shown = F.interpolate(batch["sample"][:, :1], batch["hint"].shape[2:])
        return batch | {"hint": shown + batch["hint"] / 10}

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        hint: Tensor,
        text: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        unet, control = self.unet, self.controlnet
        changes = control(sample, hint, Context(control.embed(timestep, labels), text))
        context = Context(unet.embed(timestep, labels), text)
        results = unet.descend(unet.conv_in(sample), context)
        return unet.ascend([x + dx for x, dx in zip(results, changes, strict=True)], context)
