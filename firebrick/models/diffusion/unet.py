"""Stable Diffusion's U-Net: residual blocks that know the timestep, and attention to the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.diffusion.base import (
    STABLE_DIFFUSION,
    TINY,
    TINY_TEXT,
    Denoiser,
    DiffusionOptions,
)
from firebrick.models.diffusion.layers import Attention, embedder, feed_forward, time_features
from firebrick.models.diffusion.stages import Context, Residual, Stage, across_space, group_norm
from firebrick.models.options import Count, require, split_evenly

PAPER: dict[str, Any] = STABLE_DIFFUSION | {
    "batch_size": 1,
    "channels": 4,
    "widths": (320, 640, 1280, 1280),
    "attention_levels": (0, 1, 2),
}
SMALLEST: dict[str, Any] = TINY | TINY_TEXT | {"layers": 1, "groups": 2, "attention_levels": ()}


@dataclass(frozen=True, kw_only=True)
class UNetOptions(DiffusionOptions):
    widths: tuple[int, ...]  # of each level; the next one has half the resolution
    attention_levels: tuple[Count, ...]  # the middle always has attention
    layers: int = 2
    groups: int = 32
    heads: int = 8
    head_width: int | None = None  # in place of heads
    linear_projections: bool = False  # the same sums as 1 x 1 convolutions, stored as matrices
    text_length: int = 77
    text_width: Count = 0
    classes: Count = 0

    def heads_of(self, width: int) -> int:
        return split_evenly(width, self.head_width, "head_width") if self.head_width else self.heads


class TransformerBlock(nn.Module):
    """Attention to the tokens themselves, then to a source if there is one, then an MLP."""

    def __init__(self, width: int, heads: int, source_width: int) -> None:
        super().__init__()
        self.norm1, self.attn1 = nn.LayerNorm(width), Attention(width, heads)
        self.attn2 = Attention(width, heads, source_width) if source_width else None
        self.norm2 = nn.LayerNorm(width) if source_width else nn.Identity()
        self.norm3, self.ff = nn.LayerNorm(width), feed_forward(width, gated=True)

    def forward(self, x: Tensor, source: Tensor | None) -> Tensor:
        x = x + self.attn1(self.norm1(x))
        if self.attn2:
            x = x + self.attn2(self.norm2(x), source)
        return x + self.ff(self.norm3(x))


class SpatialTransformer(nn.Module):
    """Each place in the image is a token."""

    def __init__(self, width: int, options: UNetOptions) -> None:
        super().__init__()
        self.norm = group_norm(options.groups, width, 1e-6)
        self.proj_in, self.proj_out = (
            nn.Linear(width, width) if options.linear_projections else nn.Conv2d(width, width, 1)
            for _ in range(2)
        )
        block = TransformerBlock(width, options.heads_of(width), options.text_width)
        self.transformer_blocks = nn.ModuleList([block])

    def forward(self, x: Tensor, context: Context) -> Tensor:
        first, last = self.proj_in, self.proj_out
        tokens = F.linear(self.norm(x).flatten(2).mT, first.weight.flatten(1), first.bias)
        tokens = self.transformer_blocks[0](tokens, context.text)
        return x + F.linear(tokens, last.weight.flatten(1), last.bias).mT.reshape(x.shape)


class Level(Stage):
    def __init__(
        self, options: UNetOptions, inputs: Sequence[int], width: int, attentions: int
    ) -> None:
        super().__init__(
            (Residual(n, width, options.groups, 1e-5, 4 * options.widths[0]) for n in inputs),
            (SpatialTransformer(width, options) for _ in range(attentions)),
        )


class Descent(nn.Module):
    """A U-Net down to its middle. `add_levels` gives it its layers."""

    def add_levels(self, options: UNetOptions, level: type[Level] = Level) -> list[int]:
        """Returns the widths of the skip connections."""
        widths, count, attending = options.widths, options.layers, options.attention_levels
        require(len(widths) > 0, "widths is empty; give one for each level.")
        require(
            all(number < len(widths) for number in attending),
            f"attention_levels is {list(attending)}; the levels are 0 to {len(widths) - 1}.",
        )
        options.grid(2 ** (len(widths) - 1))
        time_width, classes = 4 * widths[0], options.classes
        self.time_embedding = embedder(widths[0], time_width)
        self.class_embedding = nn.Embedding(classes + 1, time_width) if classes else None
        self.conv_in = across_space(options.channels, widths[0])
        self.down_blocks: Any = nn.ModuleList()
        skips = [widths[0]]
        for number, width in enumerate(widths):
            inputs = [skips[-1], *[width] * (count - 1)]
            self.down_blocks.append(
                stage := level(options, inputs, width, count * (number in attending))
            )
            skips += [width] * count
            if number < len(widths) - 1:
                stage.add_halving(width, centred=True)
                skips.append(width)
        self.mid_block = level(options, [widths[-1]] * 2, widths[-1], 1)
        return skips

    def embed(self, timestep: Tensor, labels: Tensor | None) -> Tensor:
        time = self.time_embedding(time_features(timestep, self.conv_in.out_channels))
        return F.silu(time + self.class_embedding(labels) if self.class_embedding else time)

    def descend(self, x: Tensor, context: Context) -> list[Tensor]:
        """The skip connections, and last the middle's result."""
        results = [x]
        for level in self.down_blocks:
            for number in range(len(level.resnets)):
                results.append(level.layer(number, results[-1], context))
            if level.downsamplers:
                results.append(level.downsamplers(results[-1]))
        return [*results, self.mid_block(results[-1], context)]


OptionsT = TypeVar("OptionsT", bound=UNetOptions)


class UNet(Denoiser[OptionsT], Descent):
    """Rombach et al., 2022, "High-Resolution Image Synthesis with Latent Diffusion Models",
    arXiv:2112.10752. The `paper` preset is Stable Diffusion 1.5's.
    """

    presets = {
        "paper": UNetOptions(**PAPER, image_size=64, text_width=768),
        "tiny": UNetOptions(**SMALLEST, widths=(8, 8), heads=2),
    }

    def __init__(self, options: OptionsT, level: type[Level] = Level) -> None:
        super().__init__(options)
        skips, arriving = self.add_levels(options, level), options.widths[-1]
        self.up_blocks: Any = nn.ModuleList()
        for number, width in reversed(list(enumerate(options.widths))):
            inputs = [below + skips.pop() for below in (arriving, *[width] * options.layers)]
            attentions = len(inputs) * (number in options.attention_levels)
            self.up_blocks.append(stage := level(options, inputs, width, attentions))
            if number:
                stage.add_doubling(width)
            arriving = width
        self.conv_norm_out = group_norm(options.groups, arriving, 1e-5)
        self.conv_out = across_space(arriving, options.channels)

    def cell(self) -> int:
        return 2 ** (len(self.options.widths) - 1)

    def ascend(self, results: list[Tensor], context: Context) -> Tensor:
        *skips, x = results
        for level in self.up_blocks:
            for number in range(len(level.resnets)):
                x = level.layer(number, torch.cat([x, skips.pop()], 1), context)
            x = level.upsamplers(x)
        return self.conv_out(F.silu(self.conv_norm_out(x)))

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        text: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        context = Context(self.embed(timestep, labels), text)
        return self.ascend(self.descend(self.conv_in(sample), context), context)
