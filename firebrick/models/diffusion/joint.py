"""What MM-DiT and FLUX share: text and image have their own weights, and attend as one sequence."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.blocks.attention import join_heads, split_heads
from firebrick.models.diffusion.layers import embedder, feed_forward, time_features
from firebrick.models.diffusion.tokens import (
    TIME_FEATURES,
    Modulation,
    PatchOptions,
    Rotation,
    modulated,
)
from firebrick.models.options import split_evenly


@dataclass(frozen=True, kw_only=True)
class JointOptions(PatchOptions):
    text_length: int
    text_width: int
    pooled_width: int  # of one vector that sums the text up
    query_key_norm: bool = True

    def head_norm(self) -> nn.Module:
        head_width = split_evenly(self.width, self.heads)
        return nn.RMSNorm(head_width, 1e-6) if self.query_key_norm else nn.Identity()


class Conditions(nn.Module):
    def __init__(self, options: JointOptions, distilled: bool = False) -> None:
        super().__init__()
        self.timestep_embedder = embedder(TIME_FEATURES, options.width)
        self.guidance_embedder = embedder(TIME_FEATURES, options.width) if distilled else None
        self.text_embedder = embedder(options.pooled_width, options.width)

    def forward(self, timestep: Tensor, pooled: Tensor, guidance: Tensor | None = None) -> Tensor:
        total = self.timestep_embedder(time_features(timestep, TIME_FEATURES))
        if self.guidance_embedder and guidance is not None:
            total = total + self.guidance_embedder(time_features(1000 * guidance, TIME_FEATURES))
        return total + self.text_embedder(pooled)


class Heads(nn.Module):
    """The queries, keys and values of one stream."""

    def __init__(self, options: JointOptions) -> None:
        super().__init__()
        self.heads, width = options.heads, options.width
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = options.head_norm(), options.head_norm()

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (
            split_heads(f(x), self.heads) for f in (self.to_q, self.to_k, self.to_v)
        )
        return self.norm_q(query), self.norm_k(key), value


def mix(query: Tensor, key: Tensor, value: Tensor, rotate: Rotation | None) -> Tensor:
    query, key = (rotate(query), rotate(key)) if rotate else (query, key)
    return join_heads(F.scaled_dot_product_attention(query, key, value))


class JointAttention(Heads):
    """The text comes first. Unless it `goes_on` to another block, it needs no queries."""

    def __init__(self, options: JointOptions, goes_on: bool) -> None:
        super().__init__(options)
        width, self.goes_on = options.width, goes_on
        self.add_k_proj, self.add_v_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.norm_added_k, self.to_out = options.head_norm(), nn.Sequential(nn.Linear(width, width))
        if goes_on:
            self.add_q_proj, self.to_add_out = nn.Linear(width, width), nn.Linear(width, width)
            self.norm_added_q = options.head_norm()
        else:
            self._keys_to_ignore_on_load_unexpected = (r"^(add_q_proj|norm_added_q)\.",)

    def forward(self, x: Tensor, text: Tensor, rotate: Rotation | None) -> tuple[Tensor, Tensor]:
        query, key, value = self.project(x)
        key = torch.cat([self.norm_added_k(split_heads(self.add_k_proj(text), self.heads)), key], 2)
        value = torch.cat([split_heads(self.add_v_proj(text), self.heads), value], 2)
        if not self.goes_on:
            return self.to_out(mix(query, key, value, rotate)), text
        text_query = self.norm_added_q(split_heads(self.add_q_proj(text), self.heads))
        mixed, length = mix(torch.cat([text_query, query], 2), key, value, rotate), text.shape[1]
        return self.to_out(mixed[:, length:]), self.to_add_out(mixed[:, :length])


class JointBlock(nn.Module):
    def __init__(self, options: JointOptions, goes_on: bool = True) -> None:
        super().__init__()
        width = options.width
        self.norm1 = Modulation(width, width, 6)
        self.norm1_context = Modulation(width, width, 6 if goes_on else 2)
        self.attn, self.ff = JointAttention(options, goes_on), feed_forward(width)
        self.ff_context = feed_forward(width) if goes_on else None

    def forward(
        self, x: Tensor, text: Tensor, conditions: Tensor, rotate: Rotation | None = None
    ) -> tuple[Tensor, Tensor]:
        shift, scale, *later = self.norm1(conditions)
        text_shift, text_scale, *text_later = self.norm1_context(conditions)
        if not self.ff_context:  # as in the head, the scale is stored first
            text_shift, text_scale = text_scale, text_shift
        normed = modulated(x, shift, scale), modulated(text, text_shift, text_scale)
        read, text_read = self.attn(*normed, rotate)
        if self.ff_context:
            text = _updated(text, text_read, self.ff_context, text_later)
        return _updated(x, read, self.ff, later), text


def _updated(x: Tensor, read: Tensor, mlp: nn.Module, modulation: list[Tensor]) -> Tensor:
    gate, shift, scale, mlp_gate = modulation
    x = x + gate * read
    return x + mlp_gate * mlp(modulated(x, shift, scale))
