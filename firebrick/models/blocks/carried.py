"""State that a layer carries from one decoded token to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from firebrick.export.loops.scan import scan
from firebrick.export.torch_compat import tree_leaves, tree_map
from firebrick.export.weights.decoder_caches import register_cache

LOWEST = -1e30
"""Starts a running maximum. Unlike -inf, it can be subtracted from itself."""


@dataclass
class Pass:
    """One trip through the layers: over a whole sequence, or over the tokens from `position` on."""

    position: Tensor | None = None
    count: Tensor | None = None
    """If given, the tokens after this many are padding, which must not reach a state."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a layer leaves for later ones, or for the loss."""

    def positions(self, x: Tensor) -> Tensor:
        steps = torch.arange(x.shape[1], device=x.device)
        return steps if self.position is None else steps + self.position

    def scan(self, body: Callable[[Any, Any], Any], start: Any, xs: Any) -> tuple[Any, Any]:
        """A scan along time, whose carry passes through the padding unchanged."""
        if (count := self.count) is None:
            return scan(body, start, xs, dim=1)

        def step(old: Any, now: Any) -> tuple[Any, Any]:
            new, y = body(old, now[0])
            return tree_map(partial(torch.where, now[1][0] < count), new, old), y

        steps = torch.arange(tree_leaves(xs)[0].shape[1]).unsqueeze(0)
        return scan(step, start, (xs, steps), dim=1)

    def without_padding(self, x: Tensor) -> Tensor:
        """`x`, which has time on axis 1, with zeros for the padding."""
        if self.count is None:
            return x
        return x.movedim(1, -1).where(torch.arange(x.shape[1]) < self.count, 0).movedim(-1, 1)


class Carried(nn.Module):
    """A tensor for each row. Only decoding uses the buffer, which is not in the state_dict."""

    value: Tensor

    def __init__(self, *shape: int, start: float = 0.0) -> None:
        super().__init__()
        self.shape, self.start = shape, start
        self.allocate(0)

    def allocate(self, rows: int) -> None:
        value = torch.zeros(rows, *self.shape) if rows else None
        register_cache(self, "value", value)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.value)

    def read(self, like: Tensor, at: Pass) -> Tensor:
        fresh = like.new_full((len(like), *self.shape), self.start)
        return fresh if at.position is None else torch.where(at.position == 0, fresh, self.value)

    def write(self, value: Tensor, at: Pass) -> None:
        if at.position is not None:
            self.value.copy_(value.detach())

    def scan(self, body: Callable[..., tuple[Tensor, Any]], xs: Sequence[Tensor], at: Pass) -> Any:
        """The stacked ys of `state, y = body(state, *x)` along time."""
        last, ys = at.scan(lambda state, x: body(state, *x), self.read(xs[0], at), xs)
        self.write(last, at)
        return ys

    def prepend(self, x: Tensor, at: Pass) -> Tensor:
        """`x` after the steps that came before it, as many as the state holds."""
        joined = torch.cat([self.read(x, at), x], 1)
        if at.count is None:
            self.write(joined[:, x.shape[1] :], at)
        else:
            self.write(joined.index_select(1, at.count + torch.arange(self.shape[0])), at)
        return joined
