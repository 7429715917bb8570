"""Linear recurrences, with a vector or a matrix as their state."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.blocks.carried import LOWEST, Carried, Pass
from firebrick.models.sizes import largest


class RunningPeak(Carried):
    """m = max(m + log_decay, log_input), by which exponential gates are scaled to stay finite.

    Gives m before and after each step. Scaling changes no result, so m takes no gradient.
    """

    def __init__(self, *shape: int, start: float = LOWEST) -> None:
        super().__init__(*shape, start=start)

    def forward(self, log_decay: Tensor, log_input: Tensor, at: Pass) -> tuple[Tensor, Tensor]:
        def step(peak: Tensor, decay: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
            return torch.maximum(peak + decay, new), peak

        log_decay, log_input = log_decay.detach(), log_input.detach()
        before = self.scan(step, (log_decay, log_input), at)
        return before, torch.maximum(before + log_decay, log_input)


class DiagonalRecurrence(Carried):
    """h = decay * h + x. Gives h after each step, or with `before`, as each step finds it."""

    def forward(self, decay: Tensor, x: Tensor, at: Pass, before: bool = False) -> Tensor:
        def step(old: Tensor, decay: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            new = decay * old + x
            return new, old if before else new

        return self.scan(step, (decay, x), at)


class LinearAttention(nn.Module):
    """S = exp(log_decay) * S + key ⊗ value, read by each query. All are [rows, time, head, width].

    `log_decay` has one number for each head or for each channel of the keys. With `before`, a query
    reads the state from before its own step.

    Steps within a chunk attend to each other, and the scan passes the state between chunks, so
    training keeps one state for each chunk (Dao and Gu, 2024; Yang et al., 2024).
    """

    def __init__(self, heads: int, key_width: int, value_width: int, chunk: int) -> None:
        super().__init__()
        self.chunk, self.state = chunk, DiagonalRecurrence(heads, key_width, value_width)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        at: Pass,
        before: bool = False,
    ) -> Tensor:
        length = value.shape[1]
        size = min(self.chunk, largest(length))
        key, value, log_decay = map(at.without_padding, (key, value, log_decay))
        # Padding neither decays the state nor adds to it. Axes: [rows, chunk, head, step, :].
        query, key, value, log_decay = (
            F.pad(x, (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size)).transpose(2, 3)
            for x in (query, key, value, log_decay)
        )
        written = log_decay.cumsum(-2)
        read, whole = written - log_decay if before else written, written[..., -1:, :]
        additions = (key * (whole - written).exp()).mT @ value
        states = self.state(whole.exp().mT, additions, Pass(at.position), before=True)

        steps = torch.arange(size, device=key.device)
        hidden = steps[:, None, None] < steps[:, None] + before
        decays = (read.unsqueeze(-2) - written.unsqueeze(-3)).masked_fill(hidden, -math.inf).exp()
        if log_decay.shape[-1] == 1:
            scores = query @ key.mT * decays.squeeze(-1)
        else:
            scores = (query.unsqueeze(-2) * key.unsqueeze(-3) * decays).sum(-1)
        result = scores @ value + (query * read.exp()) @ states
        return result.transpose(2, 3).flatten(1, 2)[:, :length]


class DeltaRule(Carried):
    """S = decay * S - erase ⊗ (probe · S) + key ⊗ value, read by each query after its step.

    All are [rows, time, head, width]. The shape of the state is (heads, key width, value width).
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        probe: Tensor,
        erase: Tensor,
        at: Pass,
    ) -> Tensor:
        def step(state: Tensor, value: Tensor, *columns: Tensor) -> tuple[Tensor, Tensor]:
            query, key, decay, probe, erase = columns
            state = decay * state - erase * (probe * state).sum(-2, keepdim=True) + key * value
            return state, (query * state).sum(-2)

        columns = (x.unsqueeze(-1) for x in (query, key, decay, probe, erase))
        return self.scan(step, (value.unsqueeze(-2), *columns), at)
