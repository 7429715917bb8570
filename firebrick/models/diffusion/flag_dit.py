"""Flag-DiT: LLaMA's block as a flow model, with a gated view of the text and a token ending each
line of the image.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.blocks.attention import join_heads, split_heads
from firebrick.models.blocks.carried import Pass
from firebrick.models.blocks.layers import GatedMLP, linear, round_up
from firebrick.models.diffusion.base import TINY_TEXT, Denoiser
from firebrick.models.diffusion.layers import embedder, time_features
from firebrick.models.diffusion.tokens import (
    RECTIFIED_FLOW,
    SMALLEST,
    TIME_FEATURES,
    Modulation,
    PatchOptions,
    Rotation,
    angles,
    grid_of,
    images,
    modulated,
    patches,
)
from firebrick.models.options import split_evenly

WIDEST_CONDITIONS = 1024


@dataclass(frozen=True, kw_only=True)
class FlagDiTOptions(PatchOptions):
    text_length: int
    text_width: int
    mlp_width: int | None = None  # 8/3 of the width, rounded up to 256


class GatedAttention(nn.Module):
    """The same queries attend to the image and to the text. Each head's gate starts shut."""

    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.query, self.key = (
            nn.Sequential(linear(width, width), nn.LayerNorm(width)) for _ in range(2)
        )
        self.text_key = nn.Sequential(linear(text_width, width), nn.LayerNorm(width, bias=False))
        self.value, self.text_value = linear(width, width), linear(text_width, width)
        self.gate, self.out = nn.Parameter(torch.empty(heads)), linear(width, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gate)

    def forward(self, x: Tensor, text: Tensor, rotate: Rotation) -> Tensor:
        parts = (
            self.query(x),
            self.key(x),
            self.value(x),
            self.text_key(text),
            self.text_value(text),
        )
        query, key, value, *of_text = (split_heads(part, len(self.gate)) for part in parts)
        query = rotate(query)
        own = F.scaled_dot_product_attention(query, rotate(key), value)
        read = F.scaled_dot_product_attention(query, of_text[0], of_text[1])
        return self.out(join_heads(own + self.gate.tanh().view(-1, 1, 1) * read))


class Block(nn.Module):
    def __init__(self, options: FlagDiTOptions, condition_width: int) -> None:
        super().__init__()
        width = options.width
        self.modulation = Modulation(condition_width, width, 6)
        self.norm, self.text_norm, self.mlp_norm = (
            nn.RMSNorm(n, 1e-5) for n in (width, options.text_width, width)
        )
        self.attention = GatedAttention(width, options.heads, options.text_width)
        self.mlp = GatedMLP(width, options.mlp_width or round_up(8 * width // 3, 256))

    def forward(self, x: Tensor, text: Tensor, conditions: Tensor, rotate: Rotation) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(conditions)
        normed = modulated(x, shift, scale, self.norm)
        x = x + gate * self.attention(normed, self.text_norm(text), rotate)
        return x + mlp_gate * self.mlp(modulated(x, mlp_shift, mlp_scale, self.mlp_norm), Pass())


class FlagDiT(Denoiser[FlagDiTOptions]):
    """Gao et al., 2024, "Lumina-T2X: Transforming Text into Any Modality, Resolution, and Duration
    via Flow-based Large Diffusion Transformers", arXiv:2405.05945.
    """

    presets = {
        "paper": FlagDiTOptions(
            **RECTIFIED_FLOW,
            batch_size=1,
            channels=4,
            image_size=128,
            width=3072,
            layers=32,
            heads=32,
            text_length=128,
            text_width=4096,
        ),
        "tiny": FlagDiTOptions(**RECTIFIED_FLOW, **SMALLEST, **TINY_TEXT, layers=2, mlp_width=32),
    }

    def __init__(self, options: FlagDiTOptions) -> None:
        super().__init__(options)
        width, narrow = options.width, min(options.width, WIDEST_CONDITIONS)
        down, across = options.grid(options.patch)
        self.angles = angles(np.arange(down * (across + 1)), split_evenly(width, options.heads))
        self.patches = nn.Linear(options.patch_values, width)
        self.next_line = nn.Parameter(torch.empty(width))
        self.time = embedder(TIME_FEATURES, narrow)
        self.summary = nn.Sequential(
            nn.LayerNorm(options.text_width), nn.Linear(options.text_width, narrow)
        )
        self.layers = nn.ModuleList(Block(options, narrow) for _ in range(options.layers))
        self.modulation = Modulation(narrow, width, 2, zeroed=False)
        self.head = nn.Linear(width, options.patch_values)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.next_line, std=0.02)

    def cell(self) -> int:
        return self.options.patch

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        conditions = self.time(time_features(timestep, TIME_FEATURES)) + self.summary(text.mean(1))
        patch = self.options.patch
        lines = self.patches(patches(sample, patch)).unflatten(1, grid_of(sample, patch))
        lines = torch.cat([lines, self.next_line.expand_as(lines[:, :, :1])], 2)
        x = lines.flatten(1, 2)
        rotate = Rotation(self.angles, sample, lambda table: table[: x.shape[1]])
        for layer in self.layers:
            x = layer(x, text, conditions, rotate)
        x = x.view(lines.shape)[:, :, :-1].flatten(1, 2)
        return images(self.head(modulated(x, *self.modulation(conditions))), sample, patch)
