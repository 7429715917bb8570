"""A speech recogniser: wav2vec 2.0's network on the raw waveform, with a CTC loss."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.encoder import post_norm_layers
from firebrick.models.options import Options, Share, require, split_evenly
from firebrick.models.sizes import Axes, free

Length = TypeVar("Length", int, Tensor)


@dataclass(frozen=True, kw_only=True)
class Wav2Vec2Options(Options):
    samples: int
    length: int  # the most labels in a transcript
    vocabulary: int  # 0 is the blank
    feature_width: int
    kernels: tuple[int, ...]
    strides: tuple[int, ...]
    width: int
    layers: int
    heads: int
    position_kernel: int
    position_groups: int
    dropout: Share = 0.1
    lr: float = 1e-4


class PositionalConvolution(nn.Module):
    """Wide and grouped. Each tap's weights are a direction and a norm, learned apart."""

    def __init__(self, width: int, size: int, groups: int) -> None:
        super().__init__()
        inputs, self.groups = split_evenly(width, groups, "position_groups"), groups
        self.direction = nn.Parameter(torch.empty(width, inputs, size))
        self.norm, self.bias = nn.Parameter(torch.empty(size)), nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        width, inputs, size = self.direction.shape
        nn.init.normal_(self.direction, std=2 / math.sqrt(size * width))
        nn.init.constant_(self.norm, 2 * math.sqrt(inputs / size))
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.direction * (self.norm * self.direction.square().sum((0, 1)).rsqrt())
        y = F.conv1d(x.mT, weight, self.bias, padding=len(self.norm) // 2, groups=self.groups)
        return F.gelu(y.mT[:, : x.shape[1]])


class Wav2Vec2CTC(ZooModel[Wav2Vec2Options]):
    """Baevski et al., 2020, "wav2vec 2.0: A Framework for Self-Supervised Learning of Speech
    Representations", arXiv:2006.11477, as it is fine-tuned. The loss is Graves et al.'s, of 2006.
    """

    presets = {
        "paper": Wav2Vec2Options(
            samples=80_000,
            length=100,
            vocabulary=32,
            feature_width=512,
            kernels=(10, 3, 3, 3, 3, 2, 2),
            strides=(5, 2, 2, 2, 2, 2, 2),
            width=768,
            layers=12,
            heads=12,
            position_kernel=128,
            position_groups=16,
            batch_size=2,
        ),
        "tiny": Wav2Vec2Options(
            samples=96,
            length=3,
            vocabulary=5,
            feature_width=16,
            kernels=(8, 3),
            strides=(4, 2),
            width=16,
            layers=1,
            heads=2,
            position_kernel=4,
            position_groups=2,
            batch_size=8,
            lr=5e-3,
        ),
    }

    def __init__(self, options: Wav2Vec2Options) -> None:
        super().__init__(options)
        features, width = options.feature_width, options.width
        require(
            len(options.kernels) == len(options.strides) > 0,
            f"kernels is {list(options.kernels)} and strides is {list(options.strides)}; give one "
            "of each for every convolution.",
        )
        require(options.vocabulary > 1, "vocabulary must be at least 2, since 0 is the blank.")
        frames = self.frames_in(options.samples)
        require(
            frames >= options.length,
            f"{options.samples} samples make {max(frames, 0)} frames, too few for a transcript "
            f"of length {options.length}.",
        )
        self.features = nn.Sequential()
        for n, (size, stride) in enumerate(zip(options.kernels, options.strides, strict=True)):
            self.features.append(
                nn.Conv1d(features if n else 1, features, size, stride, bias=False)
            )
            self.features.extend(
                [nn.GELU()] if n else [nn.GroupNorm(features, features), nn.GELU()]
            )
        self.feature_norm, self.project = nn.LayerNorm(features), nn.Linear(features, width)
        self.positions = PositionalConvolution(
            width, options.position_kernel, options.position_groups
        )
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(options.dropout)
        self.layers = post_norm_layers(options.layers, width, options.heads, options.dropout)
        self.head = nn.Linear(width, options.vocabulary)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in self.features:
            if isinstance(layer, nn.Conv1d):
                nn.init.kaiming_normal_(layer.weight)

    def frames_in(self, samples: Length) -> Length:
        for size, stride in zip(self.options.kernels, self.options.strides, strict=True):
            samples = (samples - size) // stride + 1
        return samples

    def forward(self, waveforms: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """Each frame's "logits", and how many of a row's "frames" lie within its length."""
        frames = self.frames_in(lengths)
        torch.ops.aten._assert_async.msg(
            ((frames > 0) & (lengths <= waveforms.shape[1])).all(),
            "lengths must give each waveform at least one frame, and no more samples than it has",
        )
        x = self.project(self.feature_norm(self.features(waveforms.unsqueeze(1)).mT))
        present = torch.arange(x.shape[1], device=x.device) < frames.unsqueeze(1)
        x = x * present.unsqueeze(2)
        x = self.drop(self.norm(x + self.positions(x)))
        for layer in self.layers:
            x = layer(x, present)
        return {"logits": self.head(x), "frames": frames}

    def loss(
        self, waveforms: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        logits, frames = self(waveforms, lengths).values()
        return F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), targets, frames, target_lengths)

    def free_axes(self) -> dict[str, Axes]:
        options, least = self.options, 1  # the samples that make one frame
        for size, stride in zip(options.kernels[::-1], options.strides[::-1], strict=True):
            least = (least - 1) * stride + size
        samples, length = free("samples", options.samples, least), free("length", options.length)
        return {"waveforms": {1: samples}, "targets": {1: length}}

    def example_batch(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each label sounds as a tone of its own pitch. Some rows end one label early."""
        options, rows = self.options, self.options.batch_size
        targets = torch.randint(1, options.vocabulary, (rows, options.length))
        counts = (options.length - torch.randint(2, (rows,))).clamp(min=1)
        lengths, time = counts * options.samples // options.length, torch.arange(options.samples)
        pitches = targets[:, time * options.length // options.samples] * 3 / options.vocabulary
        tones = torch.sin(pitches * time) + torch.randn(rows, options.samples) / 10
        return tones * (time < lengths.unsqueeze(1)), lengths, targets, counts

    def recipe(self) -> Recipe:
        inputs = self.example_batch()[:2]
        return Recipe(self, inputs, self.objective(Wav2Vec2CTC.loss), batch_axis=0)
