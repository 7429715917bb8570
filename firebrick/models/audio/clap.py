"""CLAP: embeddings of sounds and of their captions, trained to find each other."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.export.symbolic import size_of
from firebrick.models.base import ZooModel
from firebrick.models.blocks.encoder import post_norm_layers
from firebrick.models.blocks.layers import relu_layers
from firebrick.models.blocks.swin import PatchMerging, swin_stage
from firebrick.models.options import Options, Share, require
from firebrick.models.sizes import Axes, free
from firebrick.models.vision.classifier import stripes

PADDING = 1  # RoBERTa's
FIRST_TEMPERATURE = 0.07
LARGEST_SCALE = 100
EXAMPLE_SOUNDS = 8


@dataclass(frozen=True, kw_only=True)
class CLAPOptions(Options):
    frames: int
    mels: int
    image_size: int  # the spectrogram is stretched and folded into a square of this side
    patch: int
    window: int
    audio_width: int  # of the first stage; each later one doubles it, and its heads
    audio_heads: int
    audio_depths: tuple[int, ...]
    vocabulary: int
    length: int
    text_width: int
    text_heads: int
    text_layers: int
    width: int
    dropout: Share = 0.1  # in the text encoder
    lr: float = 1e-4
    weight_decay: float = 0.0


class AudioEncoder(nn.Module):
    """HTS-AT (Chen et al., 2022, arXiv:2202.00874): Swin, on a spectrogram folded to a square."""

    def __init__(self, options: CLAPOptions) -> None:
        super().__init__()
        size, width, stages = options.image_size, options.audio_width, len(options.audio_depths)
        require(stages > 0, "audio_depths is empty; it needs the layers of each stage.")
        step = math.lcm(options.mels, options.patch << (stages - 1))
        require(size % step == 0, f"image_size is {size}; these options need a multiple of {step}.")
        self.size, self.frames = size, size**2 // options.mels
        require(
            options.frames <= self.frames,
            f"frames is {options.frames}; an image_size of {size} holds at most {self.frames}.",
        )
        self.mel_norm = nn.BatchNorm1d(options.mels)
        self.patches = nn.Conv2d(1, width, options.patch, stride=options.patch)
        self.patch_norm, self.stages = nn.LayerNorm(width), nn.Sequential()
        for n, depth in enumerate(options.audio_depths):
            side, heads = size // options.patch >> n, options.audio_heads << n
            self.stages.append(swin_stage(side, width << n, heads, depth, options.window))
            if n + 1 < stages:
                self.stages.append(PatchMerging(width << n))
        self.width = width << (stages - 1)
        self.norm = nn.LayerNorm(self.width)

    def forward(self, spectrograms: Tensor) -> Tensor:
        x = self.mel_norm(spectrograms.mT).unsqueeze(1)
        if size_of(x.shape[3]) != self.frames:  # a free length may reach it, and is then copied
            x = F.interpolate(x, (x.shape[2], self.frames), mode="bicubic", align_corners=True)
        square = x.unflatten(3, (-1, self.size)).transpose(2, 3).flatten(2, 3)
        x = self.patch_norm(self.patches(square).permute(0, 2, 3, 1))
        return self.norm(self.stages(x)).mean((1, 2))


class TextEncoder(nn.Module):
    """RoBERTa (Liu et al., 2019, arXiv:1907.11692), read at its first token."""

    def __init__(self, options: CLAPOptions) -> None:
        super().__init__()
        width, dropout = options.text_width, options.dropout
        self.words = nn.Embedding(options.vocabulary, width)
        self.positions = nn.Parameter(torch.empty(options.length, width))
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.layers = post_norm_layers(options.text_layers, width, options.text_heads, dropout)
        self.pool = nn.Linear(width, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.words.weight, std=0.02)
        nn.init.normal_(self.positions, std=0.02)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.drop(self.norm(self.words(input_ids) + self.positions[: input_ids.shape[1]]))
        for layer in self.layers:
            x = layer(x, input_ids != PADDING)
        return self.pool(x[:, 0]).tanh()


class CLAP(ZooModel[CLAPOptions]):
    """Wu et al., 2022, "Large-scale Contrastive Language-Audio Pretraining with Feature Fusion and
    Keyword-to-Caption Augmentation", arXiv:2211.06687.
    """

    least_rows = 2
    presets = {
        "paper": CLAPOptions(
            frames=1001,
            mels=64,
            image_size=256,
            patch=4,
            window=8,
            audio_width=96,
            audio_heads=4,
            audio_depths=(2, 2, 6, 2),
            vocabulary=50265,
            length=77,
            text_width=768,
            text_heads=12,
            text_layers=12,
            width=512,
            batch_size=8,
        ),
        "tiny": CLAPOptions(
            frames=30,
            mels=8,
            image_size=16,
            patch=4,
            window=2,
            audio_width=8,
            audio_heads=2,
            audio_depths=(2, 1),
            vocabulary=16,
            length=6,
            text_width=16,
            text_heads=2,
            text_layers=1,
            width=16,
            batch_size=8,
            lr=3e-3,
        ),
    }

    def __init__(self, options: CLAPOptions) -> None:
        super().__init__(options)
        require(options.vocabulary > 2, "vocabulary must be at least 3, since 1 is the padding.")
        require(options.batch_size > 1, "batch_size must be at least 2, for rows to be contrasted.")
        self.audio, self.text, width = AudioEncoder(options), TextEncoder(options), options.width
        self.audio_head, self.text_head = (
            relu_layers(inputs, width, width)[:-1]
            for inputs in (self.audio.width, options.text_width)
        )
        self.log_scale = nn.Parameter(torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_scale, -math.log(FIRST_TEMPERATURE))

    def forward(self, spectrograms: Tensor, input_ids: Tensor) -> dict[str, Tensor]:
        """Unit vectors, of log-mel [rows, frames, mels] and of right-padded [rows, length]."""
        return {
            "audio": F.normalize(self.audio_head(self.audio(spectrograms))),
            "text": F.normalize(self.text_head(self.text(input_ids))),
        }

    def loss(self, spectrograms: Tensor, input_ids: Tensor) -> Tensor:
        """Each sound must pick its caption from the batch, and each caption its sound."""
        audio, text = self(spectrograms, input_ids).values()
        logits = audio @ text.T * self.log_scale.exp().clamp(max=LARGEST_SCALE)
        own = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2

    def free_axes(self) -> dict[str, Axes]:
        frames, length = free("frames", self.options.frames), free("length", self.options.length)
        return {"spectrograms": {1: frames}, "input_ids": {1: length}}

    def example_batch(self) -> tuple[Tensor, Tensor]:
        """Each kind of sound has its own stripes, and a caption that repeats its own word."""
        options, rows = self.options, self.options.batch_size
        kinds = min(EXAMPLE_SOUNDS, options.vocabulary - 2)
        labels, lengths = torch.randint(kinds, (rows,)), torch.randint(options.length, (rows, 1))
        words = torch.where(torch.arange(options.length) <= lengths, labels[:, None] + 2, PADDING)
        return stripes(labels, kinds, options.frames, options.mels), words

    def recipe(self) -> Recipe:
        return Recipe(self, self.example_batch(), self.objective(CLAP.loss), batch_axis=0)
