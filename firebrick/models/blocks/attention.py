"""Causal attention that can decode over a cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.weights.decoder_caches import KeyValueCache
from firebrick.models.blocks.carried import Carried, Pass
from firebrick.models.blocks.layers import linear
from firebrick.models.options import require, split_evenly
from firebrick.models.sizes import largest

ROTARY_BASE = 10_000


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [rows, time, channels] to [rows, head, time, width]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rotate(x: Tensor, positions: Tensor, channels: int) -> Tensor:
    """Rotary embedding (Su et al., 2021) of the first `channels`, whose two halves are paired."""
    exponents = torch.arange(0, channels, 2, dtype=x.dtype, device=x.device) / channels
    angles = positions.unsqueeze(1) * ROTARY_BASE**-exponents
    cos, sin = angles.cos(), angles.sin()
    first, second = x[..., :channels].chunk(2, -1)
    return torch.cat(
        [first * cos - second * sin, second * cos + first * sin, x[..., channels:]], -1
    )


class CausalAttention(nn.Module):
    """Attention without its projections. Decoding sees `span` tokens.

    If `sliding`, so does a whole pass, and the cache is a ring. Otherwise decoding ends there.
    `rotary` is the share of each head's channels that is rotated by position.
    """

    def __init__(
        self,
        heads: int,
        key_heads: int,
        head_width: int,
        span: int,
        *,
        sliding: bool = False,
        rotary: float = 0.0,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        require(heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads evenly.")
        self.heads, self.key_heads, self.head_width = heads, key_heads, head_width
        self.span, self.sliding, self.scale = span, sliding, scale
        self.rotated = int(head_width * rotary)
        require(
            self.rotated % 2 == 0,
            f"Heads of width {head_width} would rotate {self.rotated} channels; it must be even.",
        )
        self.cache: KeyValueCache | None = None
        if sliding:
            self.keys, self.values = (Carried(key_heads, span, head_width) for _ in range(2))

    def allocate(self, rows: int) -> None:
        if rows and not self.sliding:
            sizes = rows, self.key_heads, self.span, self.head_width, self.head_width
            self.cache = KeyValueCache(*sizes)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, at: Pass) -> Tensor:
        positions, mask = at.positions(query), None
        query = split_heads(query, self.heads)
        key, value = split_heads(key, self.key_heads), split_heads(value, self.key_heads)
        if self.rotated:
            query, key = (rotate(x, positions, self.rotated) for x in (query, key))
        if at.position is not None and self.cache:
            where = at.position, at.count
            return join_heads(self.cache.attend(query, key, value, *where, scale=self.scale))
        if at.position is not None and largest(len(positions)) > 1:
            key, value, mask = self._joined(key, value, positions, at)
        elif at.position is not None:
            slot = positions % self.span
            key = self.keys.value.index_copy_(2, slot, key.detach())
            value = self.values.value.index_copy_(2, slot, value.detach())
            mask = torch.arange(self.span, device=key.device) <= positions.unsqueeze(1)
            # The mask alone would not hide a slot that overflowed in an earlier sequence.
            key, value = key.where(mask.T, 0), value.where(mask.T, 0)
        elif self.sliding and largest(len(positions)) > self.span:
            ages = positions.unsqueeze(1) - positions
            mask = (ages >= 0) & (ages < self.span)
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
        )
        return join_heads(mixed)

    def _joined(
        self, key: Tensor, value: Tensor, positions: Tensor, at: Pass
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The ring's keys and values, then the new ones, and their mask. The ring keeps the new."""
        slots, start = torch.arange(self.span), positions[0]
        end = start + (len(positions) if at.count is None else at.count)
        # The position of the token in each slot, before and after. It is negative for none.
        before, after = (last - (last - slots) % self.span for last in (start - 1, end - 1))
        joined = []
        for carried, new in (self.keys, key), (self.values, value):
            old = carried.value.where((before >= 0).unsqueeze(1), 0)
            joined.append(torch.cat([old, new], 2))
            latest = new.index_select(2, (after - start).clamp(min=0))
            carried.write(latest.where((after >= start).unsqueeze(1), carried.value), at)
        held = torch.cat([before, positions])
        ages = positions.unsqueeze(1) - held
        return joined[0], joined[1], (held >= 0) & (ages >= 0) & (ages < self.span)


class SelfAttention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        key_heads: int,
        span: int,
        *,
        sliding: bool = False,
        rotary: float = 0.0,
        out_bias: bool = False,
    ) -> None:
        super().__init__()
        head_width = split_evenly(width, heads)
        self.query = linear(width, width)
        self.key, self.value = (linear(width, key_heads * head_width) for _ in range(2))
        self.attend = CausalAttention(
            heads, key_heads, head_width, span, sliding=sliding, rotary=rotary
        )
        self.out = nn.Linear(width, width, out_bias)

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        return self.out(self.attend(self.query(x), self.key(x), self.value(x), at))
