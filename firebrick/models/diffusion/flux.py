"""FLUX.1: MM-DiT's blocks, then blocks with one set of weights for both streams, all with rotary
positions along three axes.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.diffusion.base import TINY_TEXT, Denoiser
from firebrick.models.diffusion.joint import Conditions, Heads, JointBlock, JointOptions, mix
from firebrick.models.diffusion.tokens import (
    RECTIFIED_FLOW,
    SMALLEST,
    Modulation,
    Rotation,
    angles,
    corner,
    images,
    modulated,
    patches,
)
from firebrick.models.options import Count, require, split_evenly
from firebrick.runtime.tasks.diffusion import Condition


@dataclass(frozen=True, kw_only=True)
class FluxOptions(JointOptions):
    single_layers: int
    axes: tuple[Count, ...] | None = None  # a head's channels for time, line and column; 2:7:7
    distilled: bool = False  # takes its guidance as an input, as FLUX.1 [dev] does


class SingleBlock(nn.Module):
    """Attention and the MLP side by side, behind one norm and one gate."""

    def __init__(self, options: FluxOptions) -> None:
        super().__init__()
        width = options.width
        self.norm, self.attn = Modulation(width, width, 3), Heads(options)
        self.proj_mlp, self.proj_out = nn.Linear(width, 4 * width), nn.Linear(5 * width, width)

    def forward(self, x: Tensor, conditions: Tensor, rotate: Rotation) -> Tensor:
        shift, scale, gate = self.norm(conditions)
        normed = modulated(x, shift, scale)
        hidden = F.gelu(self.proj_mlp(normed), approximate="tanh")
        read = mix(*self.attn.project(normed), rotate)
        return x + gate * self.proj_out(torch.cat([read, hidden], -1))


def token_angles(options: FluxOptions) -> np.ndarray:
    """All of the text lies at the origin."""
    head_width = split_evenly(options.width, options.heads)
    side = 2 * (7 * head_width // 32)
    axes = options.axes or (head_width - 2 * side, side, side)
    require(
        len(axes) == 3 and sum(axes) == head_width and all(n > 0 and n % 2 == 0 for n in axes),
        f"axes is {list(axes)}; it must be three even numbers from 2 up that add up to a head's "
        f"width, {head_width}.",
    )
    places = np.indices((1, *options.grid(options.patch))).reshape(3, -1)
    places = np.pad(places, [(0, 0), (options.text_length, 0)])
    return np.hstack([angles(along, n) for along, n in zip(places, axes, strict=True)])


class Flux(Denoiser[FluxOptions]):
    """Black Forest Labs, 2025, "FLUX.1 Kontext: Flow Matching for In-Context Image Generation and
    Editing in Latent Space", arXiv:2506.15742. The `paper` preset is FLUX.1 [schnell]'s.
    """

    presets = {
        "paper": FluxOptions(
            **RECTIFIED_FLOW,
            batch_size=1,
            channels=16,
            image_size=128,
            width=3072,
            layers=19,
            single_layers=38,
            heads=24,
            text_length=256,
            text_width=4096,
            pooled_width=768,
        ),
        "tiny": FluxOptions(
            **RECTIFIED_FLOW,
            **SMALLEST,
            **TINY_TEXT,
            pooled_width=6,
            layers=1,
            single_layers=1,
        ),
    }

    def __init__(self, options: FluxOptions) -> None:
        super().__init__(options)
        width, self.angles = options.width, token_angles(options)
        self.time_text_embed = Conditions(options, options.distilled)
        self.x_embedder = nn.Linear(options.patch_values, width)
        self.context_embedder = nn.Linear(options.text_width, width)
        self.transformer_blocks = nn.ModuleList(JointBlock(options) for _ in range(options.layers))
        self.single_transformer_blocks = nn.ModuleList(
            SingleBlock(options) for _ in range(options.single_layers)
        )
        self.norm_out = Modulation(width, width, 2, zeroed=False)
        self.proj_out = nn.Linear(width, options.patch_values)

    def cell(self) -> int:
        return self.options.patch

    def conditions(self) -> dict[str, Condition]:
        guidance = {"distilled_guidance": Condition(shape=[], blank=None)}
        return super().conditions() | (guidance if self.options.distilled else {})

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        text: Tensor,
        pooled: Tensor,
        distilled_guidance: Tensor | None = None,
    ) -> Tensor:
        conditions = self.time_text_embed(timestep, pooled, distilled_guidance)
        x, text = self.x_embedder(patches(sample, self.options.patch)), self.context_embedder(text)
        options, length = self.options, text.shape[1]

        def pick(table: Tensor) -> Tensor:
            of_image = corner(table[options.text_length :], sample, options)
            return torch.cat([table[:length], of_image])

        rotate = Rotation(self.angles, sample, pick)
        for block in self.transformer_blocks:
            x, text = block(x, text, conditions, rotate)
        x = torch.cat([text, x], 1)
        for block in self.single_transformer_blocks:
            x = block(x, conditions, rotate)
        scale, shift = self.norm_out(conditions)
        x = self.proj_out(modulated(x[:, length:], shift, scale))
        return images(x, sample, options.patch, channels_first=True)
