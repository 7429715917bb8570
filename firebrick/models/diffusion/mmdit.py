"""MM-DiT, the transformer of Stable Diffusion 3."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from firebrick.models.diffusion.base import TINY_TEXT, Denoiser
from firebrick.models.diffusion.joint import Conditions, JointBlock, JointOptions
from firebrick.models.diffusion.tokens import (
    RECTIFIED_FLOW,
    SMALLEST,
    Modulation,
    grid_of,
    grid_positions,
    images,
    modulated,
)
from firebrick.models.options import require


@dataclass(frozen=True, kw_only=True)
class MMDiTOptions(JointOptions):
    position_grid: int = 192  # the side of the table, from whose middle the positions are cut


class PatchEmbedding(nn.Module):
    pos_embed: Tensor

    def __init__(self, options: MMDiTOptions) -> None:
        super().__init__()
        self.side, self.grid = options.position_grid, options.grid(options.patch)
        require(
            max(self.grid) <= self.side,
            f"The image is {max(self.grid)} patches long; raise position_grid from {self.side}.",
        )
        self.proj = nn.Conv2d(options.channels, options.width, options.patch, options.patch)
        self.register_buffer("pos_embed", torch.empty(1, self.side**2, options.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.pos_embed.is_meta:
            side, width = self.side, self.proj.out_channels
            table = grid_positions(width, side, side, spacing=self.grid[0] / side)
            self.pos_embed.copy_(torch.from_numpy(table).float().unsqueeze(0))

    def forward(self, sample: Tensor) -> Tensor:
        grid = grid_of(sample, self.proj.stride[0])
        lines, columns = (slice((self.side - n) // 2, (self.side - n) // 2 + n) for n in grid)
        positions = self.pos_embed.view(self.side, self.side, -1)[lines, columns]
        return self.proj(sample).flatten(2).mT + positions.flatten(0, 1)


class MMDiT(Denoiser[MMDiTOptions]):
    """Esser et al., 2024, "Scaling Rectified Flow Transformers for High-Resolution Image
    Synthesis", arXiv:2403.03206. The `paper` preset is Stable Diffusion 3 Medium's.
    """

    presets = {
        "paper": MMDiTOptions(
            **RECTIFIED_FLOW,
            shift=3.0,
            batch_size=1,
            channels=16,
            image_size=128,
            width=1536,
            layers=24,
            heads=24,
            text_length=154,
            text_width=4096,
            pooled_width=2048,
            query_key_norm=False,
        ),
        "tiny": MMDiTOptions(
            **RECTIFIED_FLOW, **SMALLEST, **TINY_TEXT, layers=2, pooled_width=6, position_grid=16
        ),
    }

    def __init__(self, options: MMDiTOptions) -> None:
        super().__init__(options)
        width, layers = options.width, options.layers
        self.pos_embed, self.time_text_embed = PatchEmbedding(options), Conditions(options)
        self.context_embedder = nn.Linear(options.text_width, width)
        self.transformer_blocks = nn.ModuleList(
            JointBlock(options, goes_on=number < layers - 1) for number in range(layers)
        )
        self.norm_out = Modulation(width, width, 2, zeroed=False)
        self.proj_out = nn.Linear(width, options.patch_values)

    def cell(self) -> int:
        return self.options.patch

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor, pooled: Tensor) -> Tensor:
        conditions = self.time_text_embed(timestep, pooled)
        x, text = self.pos_embed(sample), self.context_embedder(text)
        for block in self.transformer_blocks:
            x, text = block(x, text, conditions)
        scale, shift = self.norm_out(conditions)
        return images(self.proj_out(modulated(x, shift, scale)), sample, self.options.patch)
