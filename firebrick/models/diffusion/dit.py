"""DiT: a transformer over patches, whose norms and gates follow the timestep and the class."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from firebrick.models.diffusion.base import Denoiser
from firebrick.models.diffusion.layers import Attention, embedder, feed_forward, time_features
from firebrick.models.diffusion.tokens import (
    SMALLEST,
    TIME_FEATURES,
    Modulation,
    PatchOptions,
    corner,
    grid_positions,
    images,
    modulated,
    patches,
)
from firebrick.models.options import Count

XL: dict[str, Any] = {
    "batch_size": 8,
    "channels": 4,
    "image_size": 32,
    "classes": 1000,
    "width": 1152,
    "heads": 16,
}


@dataclass(frozen=True, kw_only=True)
class DiTOptions(PatchOptions):
    classes: Count


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation = Modulation(width, width, 6)
        self.attention, self.mlp = Attention(width, heads, bias=True), feed_forward(width)

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(conditions)
        x = x + gate * self.attention(modulated(x, shift, scale))
        return x + mlp_gate * self.mlp(modulated(x, mlp_shift, mlp_scale))


class DiT(Denoiser[DiTOptions]):
    """Peebles and Xie, 2023, "Scalable Diffusion Models with Transformers", arXiv:2212.09748."""

    presets = {
        "paper": DiTOptions(**XL, layers=28),
        "tiny": DiTOptions(**SMALLEST, layers=2, classes=3),
    }

    def __init__(self, options: DiTOptions) -> None:
        super().__init__(options)
        width, classes = options.width, options.classes
        self.positions = grid_positions(width, *options.grid(options.patch))
        self.patches = nn.Linear(options.patch_values, width)
        self.time = embedder(TIME_FEATURES, width)
        self.labels = nn.Embedding(classes + 1, width) if classes else None
        self.layers = nn.ModuleList(Block(width, options.heads) for _ in range(options.layers))
        self.modulation = Modulation(width, width, 2, zeroed=False)
        self.head = nn.Linear(width, options.patch_values)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.labels:
            nn.init.normal_(self.labels.weight, std=0.02)

    def cell(self) -> int:
        return self.options.patch

    def forward(self, sample: Tensor, timestep: Tensor, labels: Tensor | None = None) -> Tensor:
        conditions = self.time(time_features(timestep, TIME_FEATURES, spare=1))
        if self.labels:
            conditions = conditions + self.labels(labels)
        patch, positions = self.options.patch, sample.new_tensor(self.positions)
        x = self.patches(patches(sample, patch)) + corner(positions, sample, self.options)
        for layer in self.layers:
            x = layer(x, conditions)
        return images(self.head(modulated(x, *self.modulation(conditions))), sample, patch)
