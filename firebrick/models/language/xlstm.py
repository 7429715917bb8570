"""xLSTM: exponential gates, on a matrix memory (mLSTM) or on scalar ones that mix (sLSTM)."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.blocks.carried import LOWEST, Carried, Pass
from firebrick.models.blocks.layers import (
    Block,
    BlockDiagonal,
    GatedMLP,
    HeadNorm,
    ShortConvolution,
    linear,
    round_up,
    soft_cap,
)
from firebrick.models.blocks.recurrences import LinearAttention, RunningPeak
from firebrick.models.language.base import TINY, LanguageModel, LanguageOptions, rms_norm
from firebrick.models.options import Count, require, split_evenly

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class XLSTMOptions(LanguageOptions):
    slstm_layers: tuple[Count, ...]
    heads: int = 4
    chunk: int = 64
    block: Literal["original", "7b"] = "original"


class MatrixMemory(nn.Module):
    """C = f C + i k vᵀ and n = f n + i k, read as Cᵀq / max(|n·q|, 1), then normalised by head."""

    def __init__(
        self, options: XLSTMOptions, inputs: int, keys: int, values: int, cap: float | None = None
    ) -> None:
        super().__init__()
        self.heads, self.cap = options.heads, cap
        key_width, value_width = split_evenly(keys, self.heads), split_evenly(values, self.heads)
        self.input_gate, self.forget_gate = (nn.Linear(inputs, self.heads) for _ in range(2))
        self.peak = RunningPeak(self.heads, start=0.0)
        self.attend = LinearAttention(self.heads, key_width, value_width + 1, options.chunk)
        self.norm = HeadNorm(self.heads, values, EPS, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.input_gate.weight)
        nn.init.normal_(self.input_gate.bias, std=0.1)
        nn.init.zeros_(self.forget_gate.weight)
        self.forget_gate.bias.copy_(torch.linspace(3, 6, self.heads))

    def forward(self, x: Tensor, query: Tensor, key: Tensor, value: Tensor, at: Pass) -> Tensor:
        query, key, value = (each.unflatten(-1, (self.heads, -1)) for each in (query, key, value))
        log_input = soft_cap(self.input_gate(x), self.cap)
        log_forget = F.logsigmoid(soft_cap(self.forget_gate(x), self.cap))
        before, peak = self.peak(log_forget, log_input, at)
        # With one more value, fixed at 1, the same memory holds n.
        both = self.attend(
            query * query.shape[-1] ** -0.5,
            key * (log_input - peak).exp().unsqueeze(-1),
            F.pad(value, (0, 1), value=1),
            (log_forget + before - peak).unsqueeze(-1),
            at,
        )
        divisor = torch.maximum(both[..., -1].abs(), (-peak).exp()) + EPS
        return self.norm((both[..., :-1] / divisor.unsqueeze(-1)).flatten(2))


class MLSTM(nn.Module):
    """The memory works in a space twice as wide, so the block needs no MLP."""

    def __init__(self, options: XLSTMOptions) -> None:
        super().__init__()
        width, inner = options.width, 2 * options.width
        self.up, self.gate = linear(width, inner), linear(width, inner)
        self.convolve, blocks = ShortConvolution(inner), split_evenly(inner, 4, "blocks of 4")
        self.query, self.key, self.value = (BlockDiagonal(inner, blocks) for _ in range(3))
        self.memory = MatrixMemory(options, 3 * inner, inner, inner)
        self.skip, self.out = nn.Parameter(torch.empty(inner)), linear(inner, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.skip)

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        local = F.silu(self.convolve(inner := self.up(x), at))
        parts = self.query(local), self.key(local), self.value(inner)
        y = self.memory(torch.cat(parts, -1), *parts, at) + self.skip * local
        return self.out(y * F.silu(self.gate(x)))


class MLSTM7B(nn.Module):
    """The mLSTM of xLSTM 7B (Beck et al., 2025, arXiv:2503.13427), laid out as attention is."""

    def __init__(self, options: XLSTMOptions) -> None:
        super().__init__()
        width = options.width
        self.query, self.key = linear(width, width // 2), linear(width, width // 2)
        self.value, self.gate, self.out = (linear(width, width) for _ in range(3))
        self.memory = MatrixMemory(options, width, width // 2, width, cap=15.0)

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        y = self.memory(x, self.query(x), self.key(x), self.value(x), at)
        return self.out(y * self.gate(x).sigmoid())


class SLSTM(nn.Module):
    """Each head's last output feeds its gates: input, forget, cell and output, in that order."""

    def __init__(self, options: XLSTMOptions) -> None:
        super().__init__()
        width, heads = options.width, options.heads
        size = split_evenly(width, heads)
        self.convolve = ShortConvolution(width)
        self.gates = nn.ModuleList(BlockDiagonal(width, heads) for _ in range(4))
        self.recurrent = nn.Parameter(torch.empty(heads, size, 4 * size))
        self.bias = nn.Parameter(torch.empty(heads, 4 * size))
        starts = 0.0, 0.0, 0.0, LOWEST
        self.state = nn.ModuleList(Carried(heads, size, start=start) for start in starts)
        self.norm = HeadNorm(heads, width, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.recurrent)
        size = self.recurrent.shape[1]
        self.bias.copy_(F.pad(torch.linspace(3, 6, size), (size, 2 * size)))

    def step(self, state: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        hidden, cell, normaliser, peak = state
        gates = x + torch.einsum("rhi,hio->rho", hidden, self.recurrent)
        log_input, forget, candidate, output = gates.chunk(4, -1)
        log_kept = F.logsigmoid(forget) + peak
        peak = torch.maximum(log_kept, log_input).detach()
        kept, added = (log_kept - peak).exp(), (log_input - peak).exp()
        cell, normaliser = kept * cell + added * candidate.tanh(), kept * normaliser + added
        hidden = output.sigmoid() * cell / normaliser
        return [hidden, cell, normaliser, peak], hidden

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        local, carried = F.silu(self.convolve(x, at)), cast(list[Carried], self.state)
        pairs = zip(self.gates, (local, local, x, x), strict=True)
        gates = [gate(source).unflatten(-1, (len(self.bias), -1)) for gate, source in pairs]
        start = [each.read(x, at) for each in carried]
        last, hidden = at.scan(self.step, start, torch.cat(gates, -1) + self.bias)
        for each, value in zip(carried, last, strict=True):
            each.write(value, at)
        return self.norm(hidden.flatten(2))


class XLSTM(LanguageModel[XLSTMOptions]):
    """Beck et al., 2024, "xLSTM: Extended Long Short-Term Memory", arXiv:2405.04517."""

    presets = {
        "paper": XLSTMOptions(
            vocabulary=50_304, width=1024, layers=48, slstm_layers=(3, 5, 7, 40, 42, 44)
        ),
        "tiny": XLSTMOptions(**TINY, layers=2, slstm_layers=(1,), heads=2, chunk=5),
    }

    def __init__(self, options: XLSTMOptions) -> None:
        require(
            set(options.slstm_layers) <= set(range(options.layers)),
            f"slstm_layers is {list(options.slstm_layers)}; there are {options.layers} layers.",
        )
        width, is_7b = options.width, options.block == "7b"
        norm = rms_norm(options, EPS) if is_7b else partial(nn.LayerNorm, width, bias=False)

        def block(layer: int) -> Block:
            if layer in options.slstm_layers:
                mlp = GatedMLP(width, round_up(1.3 * width, 64), F.gelu)
                return Block(norm, SLSTM(options), mlp)
            if is_7b:
                return Block(norm, MLSTM7B(options), GatedMLP(width, round_up(2.667 * width, 64)))
            return Block(norm, MLSTM(options))

        super().__init__(options, map(block, range(options.layers)), norm())
