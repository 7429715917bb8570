"""VideoMAE: a video transformer that learns by filling in masked tubes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.encoder import Attention, PreNormLayer, sinusoids
from firebrick.models.blocks.layers import linear
from firebrick.models.options import Options, Share, require
from firebrick.models.sizes import Axes, free
from firebrick.models.vision.classifier import stripes

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class VideoMAEOptions(Options):
    image_size: int
    frames: int
    patch: int
    width: int
    layers: int
    heads: int
    decoder_width: int
    decoder_layers: int
    decoder_heads: int
    channels: int = 3
    tubelet: int = 2  # the frames in a token
    masked: Share = 0.9
    classes: int | None = None  # a classifier in the decoder's place
    lr: float = 1.5e-4
    weight_decay: float = 0.05


def transformer(count: int, width: int, heads: int) -> nn.Sequential:
    layers = (PreNormLayer(width, Attention(width, heads), eps=EPS) for _ in range(count))
    return nn.Sequential(*layers)


def take(x: Tensor, tokens: Tensor) -> Tensor:
    return x.gather(1, tokens.unsqueeze(2).expand(-1, -1, x.shape[2]))


class Decoder(nn.Module):
    def __init__(self, options: VideoMAEOptions) -> None:
        super().__init__()
        width = options.decoder_width
        self.narrow = linear(options.width, width)
        self.mask_token = nn.Parameter(torch.empty(width))
        self.layers = transformer(options.decoder_layers, width, options.decoder_heads)
        self.norm = nn.LayerNorm(width, EPS)
        self.head = nn.Linear(width, options.tubelet * options.patch**2 * options.channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.mask_token, std=0.02)

    def forward(self, codes: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        x = torch.cat([self.narrow(codes), self.mask_token.expand(*hidden.shape, -1)], 1)
        x = self.layers(x + sinusoids(x)[torch.cat([visible, hidden], 1)])
        return self.head(self.norm(x[:, visible.shape[1] :]))


class VideoMAE(ZooModel[VideoMAEOptions]):
    """Tong et al., 2022, "VideoMAE: Masked Autoencoders are Data-Efficient Learners for
    Self-Supervised Video Pre-Training", arXiv:2203.12602.

    A video is [rows, frames, channels, height, width].
    """

    example_rounds = 200
    presets = {
        "paper": VideoMAEOptions(
            image_size=224,
            frames=16,
            patch=16,
            width=768,
            layers=12,
            heads=12,
            decoder_width=384,
            decoder_layers=4,
            decoder_heads=6,
            batch_size=2,
        ),
        "tiny": VideoMAEOptions(
            image_size=8,
            frames=4,
            patch=4,
            width=32,
            layers=1,
            heads=2,
            decoder_width=16,
            decoder_layers=1,
            decoder_heads=2,
            masked=0.75,
            batch_size=8,
            lr=3e-3,
        ),
    }

    def __init__(self, options: VideoMAEOptions) -> None:
        super().__init__(options)
        size, patch, tubelet = options.image_size, options.patch, options.tubelet
        require(
            size % patch == options.frames % tubelet == 0,
            f"{options.frames} frames of side {size} do not divide into cubes of {tubelet} frames "
            f"and side {patch}.",
        )
        self.places = (size // patch) ** 2
        self.hidden_places = int(options.masked * self.places)
        require(
            bool(options.classes or self.hidden_places),
            f"masked is {options.masked}, which hides none of a frame's {self.places} patches.",
        )
        cube = (tubelet, patch, patch)
        self.cubes = nn.Conv3d(options.channels, options.width, cube, stride=cube)
        self.layers = transformer(options.layers, options.width, options.heads)
        self.norm = nn.LayerNorm(options.width, EPS)
        self.head = nn.Linear(options.width, options.classes) if options.classes else None
        self.decoder = None if options.classes else Decoder(options)

    def tokens(self, videos: Tensor) -> Tensor:
        x = self.cubes(videos.transpose(1, 2)).flatten(2).mT
        return x + sinusoids(x)

    def forward(self, videos: Tensor) -> Tensor:
        """A classifier's logits, or else the features of every token."""
        x = self.layers(self.tokens(videos))
        return self.head(self.norm(x.mean(1))) if self.head else self.norm(x)

    def tubes(self, videos: Tensor) -> tuple[Tensor, Tensor]:
        """Visible and hidden tokens. A place is hidden in all frames, so none gives it away."""
        order = torch.rand(len(videos), 1, self.places, device=videos.device).argsort(stable=True)
        times = torch.arange(videos.shape[1] // self.options.tubelet, device=videos.device)
        tokens, count = order + self.places * times.unsqueeze(1), self.hidden_places
        return tokens[..., count:].flatten(1), tokens[..., :count].flatten(1)

    def reconstruction_error(self, videos: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """Against the hidden cubes' pixels, standardised within each cube and channel."""
        assert self.decoder
        patch, tubelet = self.options.patch, self.options.tubelet
        cubes = videos.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))
        cubes = cubes.unflatten(1, (-1, tubelet)).permute(0, 1, 4, 6, 2, 5, 7, 3)
        pixels = take(cubes.flatten(4).flatten(1, 3), hidden).unflatten(2, (-1, videos.shape[2]))
        targets = (pixels - pixels.mean(2, keepdim=True)) / (pixels.std(2, keepdim=True) + EPS)
        codes = self.norm(self.layers(take(self.tokens(videos), visible)))
        return F.mse_loss(self.decoder(codes, visible, hidden), targets.flatten(2))

    def pretraining_loss(self, videos: Tensor) -> Tensor:
        return self.reconstruction_error(videos, *self.tubes(videos))

    def classification_loss(self, videos: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(videos), labels)

    def free_axes(self) -> dict[str, Axes]:
        """The sides are fixed, since a token's position would change with them."""
        return {"videos": {1: free("tubelets", self.options.frames, step=self.options.tubelet)}}

    def example_batch(self) -> tuple[Tensor, ...]:
        """Stripes. Without classes, every patch of a video has them in the same random phase."""
        options, size = self.options, self.options.image_size
        rows, shape = options.batch_size, (options.frames, options.channels, size, size)
        if options.classes:
            labels = torch.randint(options.classes, (rows,))
            return stripes(labels, options.classes, *shape), labels
        turns = torch.rand(rows, 1, 1, 1, 1) + torch.arange(size) / options.patch
        return (torch.cos(2 * math.pi * turns) + torch.randn(rows, *shape) / 5,)

    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = super().optimizer()
        optimizer.param_groups[0]["betas"] = (0.9, 0.999 if self.head else 0.95)
        return optimizer

    def recipe(self) -> Recipe:
        loss = VideoMAE.classification_loss if self.head else VideoMAE.pretraining_loss
        return Recipe(self, self.example_batch()[:1], self.objective(loss), batch_axis=0)
