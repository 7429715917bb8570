"""U-ViT: timestep, conditions and patches are all tokens, and long skips join the two halves."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from firebrick.models.diffusion.base import STABLE_DIFFUSION, Denoiser
from firebrick.models.diffusion.dit import XL
from firebrick.models.diffusion.layers import Attention, time_features
from firebrick.models.diffusion.stages import across_space
from firebrick.models.diffusion.tokens import SMALLEST, PatchOptions, images, patches
from firebrick.models.options import Count, require
from firebrick.models.sizes import Axes


@dataclass(frozen=True, kw_only=True)
class UViTOptions(PatchOptions):
    classes: Count
    text_length: int = 77
    text_width: Count = 0
    final_convolution: bool = True  # it smooths the seams between patches
    weight_decay: float = 0.03


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class UViT(Denoiser[UViTOptions]):
    """Bao et al., 2023, "All are Worth Words: A ViT Backbone for Diffusion Models",
    arXiv:2209.12152.
    """

    presets = {
        "paper": UViTOptions(**XL, **STABLE_DIFFUSION, layers=29, final_convolution=False),
        "tiny": UViTOptions(**SMALLEST, layers=3, classes=3),
    }

    def __init__(self, options: UViTOptions) -> None:
        super().__init__(options)
        require(options.layers % 2 == 1, f"layers is {options.layers}; a middle one makes it odd.")
        width, channels, (down, across) = (
            options.width,
            options.channels,
            options.grid(options.patch),
        )
        self.extras = 1 + bool(options.classes) + options.text_length * bool(options.text_width)
        self.patches = nn.Linear(options.patch_values, width)
        self.labels = nn.Embedding(options.classes + 1, width) if options.classes else None
        self.text = nn.Linear(options.text_width, width) if options.text_width else None
        self.positions = nn.Parameter(torch.empty(self.extras + down * across, width))
        self.layers = nn.ModuleList(Block(width, options.heads) for _ in range(options.layers))
        self.joins = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(options.layers // 2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, options.patch_values)
        self.last = across_space(channels, channels) if options.final_convolution else nn.Identity()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.positions, std=0.02)

    def free_axes(self) -> dict[str, Axes]:
        """Each token of the text and of the image has a learned position."""
        return {}

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        labels: Tensor | None = None,
        text: Tensor | None = None,
    ) -> Tensor:
        tokens = [self.labels(labels).unsqueeze(1)] if self.labels else []
        tokens.append(time_features(timestep, self.options.width).unsqueeze(1))
        tokens += [self.text(text)] if self.text else []
        tokens.append(self.patches(patches(sample, self.options.patch)))
        x, middle = torch.cat(tokens, 1) + self.positions, len(self.joins)
        skips: list[Tensor] = []
        for number, layer in enumerate(self.layers):
            if number > middle:
                x = self.joins[number - middle - 1](torch.cat([x, skips.pop()], -1))
            x = layer(x)
            if number < middle:
                skips.append(x)
        x = self.head(self.norm(x[:, self.extras :]))
        return self.last(images(x, sample, self.options.patch))
