"""What the diffusion transformers share: patches, their positions, and adaptive norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.diffusion.base import TINY, DiffusionOptions
from firebrick.models.diffusion.layers import zero
from firebrick.models.options import split_evenly

TIME_FEATURES = 256
SMALLEST: dict[str, Any] = TINY | {"width": 16, "heads": 2}
RECTIFIED_FLOW: dict[str, Any] = {"curve": "flow", "density": "logit-normal"}


@dataclass(frozen=True, kw_only=True)
class PatchOptions(DiffusionOptions):
    width: int
    layers: int
    heads: int
    patch: int = 2
    weight_decay: float = 0.0

    @property
    def patch_values(self) -> int:
        return self.channels * self.patch**2


def patches(images: Tensor, patch: int) -> Tensor:
    """[rows, token, channel * patch * patch], a line of the image at a time."""
    return F.pixel_unshuffle(images, patch).flatten(2).mT


def grid_of(images: Tensor, patch: int) -> tuple[int, int]:
    return images.shape[-2] // patch, images.shape[-1] // patch


def images(tokens: Tensor, like: Tensor, patch: int, channels_first: bool = False) -> Tensor:
    """The reverse of `patches`. Most models give a patch with its channels last."""
    if not channels_first:
        tokens = tokens.unflatten(2, (-1, like.shape[1])).mT.flatten(2)
    return F.pixel_shuffle(tokens.mT.unflatten(2, grid_of(like, patch)), patch)


def corner(table: Tensor, sample: Tensor, options: PatchOptions) -> Tensor:
    """The rows for the sample's patches, from a table that has one for each of the largest's."""
    down, across = grid_of(sample, options.patch)
    return table.unflatten(0, options.grid(options.patch))[:down, :across].flatten(0, 1)


def angles(positions: np.ndarray, channels: int) -> np.ndarray:
    """For each position, one for each pair of channels."""
    pairs = split_evenly(channels, 2, "heads")
    return np.outer(positions, 10_000.0 ** -(np.arange(pairs) / pairs))


def grid_positions(width: int, down: int, across: int, spacing: float = 1.0) -> np.ndarray:
    """Sines and cosines of each token's column, then of its line."""
    half = 2 * split_evenly(width, 4, "four parts of the position embedding")
    lines, columns = spacing * np.indices((down, across)).reshape(2, -1)
    waves = [wave(angles(axis, half)) for axis in (columns, lines) for wave in (np.sin, np.cos)]
    return np.hstack(waves)


class Rotation:
    """Rotary embedding of [rows, head, token, channel], with neighbouring channels paired.

    `angles` are those of the most tokens. From a table of those, `pick` takes this call's.
    """

    def __init__(self, angles: np.ndarray, like: Tensor, pick: Callable[[Tensor], Tensor]) -> None:
        self.cos, self.sin = (pick(like.new_tensor(wave(angles))) for wave in (np.cos, np.sin))

    def __call__(self, x: Tensor) -> Tensor:
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = even * self.cos - odd * self.sin, odd * self.cos + even * self.sin
        return torch.stack(turned, -1).flatten(-2)


class Modulation(nn.Module):
    """Shifts, scales and gates from the conditions. A block's start at zero, as in adaLN-Zero."""

    def __init__(self, inputs: int, width: int, count: int, zeroed: bool = True) -> None:
        super().__init__()
        self.count, self.zeroed, self.linear = count, zeroed, nn.Linear(inputs, count * width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.zeroed:
            zero(self.linear)

    def forward(self, conditions: Tensor) -> tuple[Tensor, ...]:
        return self.linear(F.silu(conditions)).unsqueeze(1).chunk(self.count, -1)


def modulated(x: Tensor, shift: Tensor, scale: Tensor, norm: nn.Module | None = None) -> Tensor:
    return (norm(x) if norm else F.layer_norm(x, x.shape[-1:], eps=1e-6)) * (1 + scale) + shift
