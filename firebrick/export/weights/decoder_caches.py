"""The buffers in which Firebrick's decoders keep a sequence. A brick starts with them empty."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.ops.cached_attention import cached_attention
from firebrick.runtime.system.platform import OS

_NAMES = "_cache_buffers"


def register_cache(module: nn.Module, name: str, zeros: Tensor | None) -> None:
    """Registers a cache buffer. It stays out of the state_dict, and so out of saved files."""
    module.register_buffer(name, zeros, persistent=False)
    setattr(module, _NAMES, {name, *getattr(module, _NAMES, ())})


def cache_buffers(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        names = vars(module).get(_NAMES, ())
        yield from (each for name, each in module.named_buffers(recurse=False) if name in names)


def empty_caches(model: nn.Module) -> None:
    for buffer in cache_buffers(model):
        buffer.data = untouched(*buffer.shape, dtype=buffer.dtype)


@contextmanager
def caches_in(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Within this, the model's keys and values have that dtype."""
    caches = (each for each in model.modules() if isinstance(each, KeyValueCache))
    with ExitStack() as undo:
        for buffer in (x for each in caches for x in each.buffers() if not x.is_meta):
            undo.callback(setattr, buffer, "data", buffer.data)
            buffer.data = untouched(*buffer.shape, dtype=dtype)
        yield


def untouched(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Zeros that take memory only where they are written, in small pages."""
    pages, start = OS.reserve_addresses(size := math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(np.frombuffer(pages, np.uint8, size, start)).view(dtype).view(shape)


class KeyValueCache(nn.Module):
    """One attention's keys and values, of which a call touches only those that it uses.

    Queries, keys and values are [rows, heads, tokens, width], and there may be several times as
    many heads of queries. Positions and counts are tensors with no axes, which the caller checks.
    With a `window`, a query sees only that many keys, its own included.
    """

    keys: Tensor
    values: Tensor

    def __init__(
        self,
        rows: int,
        heads: int,
        capacity: int,
        width: int,
        value_width: int,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.capacity, self.window = capacity, window
        register_cache(self, "keys", untouched(rows, heads, capacity, width))
        register_cache(self, "values", untouched(rows, heads, capacity, value_width))

    @property
    def _computed(self) -> torch.dtype:
        return torch.promote_types(self.keys.dtype, torch.float32)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        position: Tensor,
        count: Tensor | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        by_distance: Tensor | None = None,
    ) -> Tensor:
        """Causal attention for new tokens at `position`, of which it stores the first `count`.

        `sinks` has a score for each head, which joins its softmax. `by_distance` has a row for
        each, which is added to a score at the distance from its key to its query.
        """
        key, value = key.to(self.keys.dtype), value.to(self.keys.dtype)
        count = torch.full_like(position, key.shape[2]) if count is None else count
        if (kept := self.keys.shape[2]) < self.capacity:
            problem = f"the check keeps only the first {kept} tokens of a cache"
            torch.ops.aten._assert_async.msg(position + count <= kept, problem)
        heads = self.keys.shape[1], -1
        extras = (
            x if x is None else x.to(self._computed).unflatten(0, heads)
            for x in (sinks, by_distance)
        )
        keys = key, value, count, self.keys, self.values, position
        result = self._attention(
            query, *keys, scale=scale, settings=(self.window, softcap, *extras)
        )
        self.store(key, value, position, count)
        return result

    def store(
        self, key: Tensor, value: Tensor, position: Tensor, count: Tensor | None = None
    ) -> None:
        """Writes the first `count` tokens at `position`. The default is all of them."""
        tokens, last = key.shape[2], self.keys.shape[2] - 1
        if isinstance(tokens, int) and tokens == 1:
            slots = position.clamp(0, last).reshape(1)
        else:
            steps = torch.arange(tokens)
            if count is not None:
                # Padding writes the last token again, since it may lie past the cache's end.
                steps = steps.minimum(count - 1).clamp(min=0)
                key, value = key.index_select(2, steps), value.index_select(2, steps)
            slots = (position + steps).clamp(0, last)
        self.keys.index_copy_(2, slots, key.to(self.keys.dtype))
        self.values.index_copy_(2, slots, value.to(self.values.dtype))

    def read(self, query: Tensor, length: Tensor, *, scale: float | None = None) -> Tensor:
        """Attention in which every query sees the first `length` tokens that were stored."""
        keys = self.keys, self.values, length, None, None, None
        return self._attention(query, *keys, scale=scale, settings=(None,) * 4)

    def _attention(
        self, query: Tensor, *keys: Tensor | None, scale: float | None, settings: tuple[object, ...]
    ) -> Tensor:
        grouped = query.to(self._computed).unflatten(1, (self.keys.shape[1], -1))
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        return cached_attention(grouped, *keys, scale, *settings).flatten(1, 2).to(query.dtype)
