"""Layers of both the U-Nets and the transformers, named so that diffusers' checkpoints load."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.blocks.attention import join_heads, split_heads
from firebrick.models.blocks.layers import linear
from firebrick.models.options import split_evenly


def time_features(timestep: Tensor, width: int, spare: int = 0) -> Tensor:
    """Cosines, then sines. With a `spare` of 1, the slowest frequency is exactly 1e-4."""
    half = split_evenly(width, 2, "two halves of the time embedding")
    steps = torch.arange(half, dtype=timestep.dtype, device=timestep.device)
    angles = timestep.unsqueeze(1) * torch.exp(-math.log(10_000) * steps / (half - spare))
    return torch.cat([angles.cos(), angles.sin()], 1)


def embedder(inputs: int, width: int) -> nn.Sequential:
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    return nn.Sequential(OrderedDict(linear_1=first, act=nn.SiLU(), linear_2=second))


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    return join_heads(F.scaled_dot_product_attention(query, key, value))


class Attention(nn.Module):
    """Every token sees every token of the source, which is by default the sequence itself."""

    _keys_to_ignore_on_load_unexpected = (r"^to_k\.bias$",)

    def __init__(self, width: int, heads: int, source_width: int = 0, bias: bool = False) -> None:
        super().__init__()
        split_evenly(width, heads)
        self.heads, self.to_q = heads, nn.Linear(width, width, bias)
        self.to_k = linear(source_width or width, width)  # the softmax would cancel a bias
        self.to_v = nn.Linear(source_width or width, width, bias)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor, source: Tensor | None = None) -> Tensor:
        source = x if source is None else source
        return self.to_out(attend(self.to_q(x), self.to_k(source), self.to_v(source), self.heads))


class Expansion(nn.Module):
    def __init__(self, width: int, gated: bool) -> None:
        super().__init__()
        self.gated, self.proj = gated, nn.Linear(width, (8 if gated else 4) * width)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gated:
            return F.gelu(self.proj(x), approximate="tanh")
        value, gate = self.proj(x).chunk(2, -1)
        return value * F.gelu(gate)


def feed_forward(width: int, gated: bool = False) -> nn.Sequential:
    """Four times as wide inside, with GELU or GeGLU."""
    layers = OrderedDict({"0": Expansion(width, gated), "2": nn.Linear(4 * width, width)})
    return nn.Sequential(OrderedDict(net=nn.Sequential(layers)))


def zero(*layers: nn.Module) -> None:
    for layer in layers:
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
