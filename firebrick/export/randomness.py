"""Replaces torch's random ops by draws from the counter-based generator.

Capture and the eager reference both run under this mode, so they draw the same numbers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from firebrick.export import primitives

aten = torch.ops.aten
_SITE_SEED = 0x51735


class Draws:
    """Numbers the places that draw, in order."""

    def __init__(self, key: Tensor) -> None:
        self._key = key
        self._sites: dict[int, int] = {}

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return primitives.uniform(self._key, self._site(), list(shape))

    def positive(self, shape: Sequence[int]) -> Tensor:
        """In (0, 1), for logarithms."""
        steps = primitives.top_bits(primitives.random_bits(self._key, self._site(), shape), 23)
        return (steps.int().float() + 0.5) / 2**23

    def normal(self, shape: Sequence[int]) -> Tensor:
        radius = torch.sqrt(-2 * torch.log(self.positive(shape)))
        return radius * torch.cos(2 * math.pi * self.uniform(shape))

    def integers(self, shape: Sequence[int]) -> Tensor:
        return primitives.top_bits(primitives.random_bits(self._key, self._site(), shape), 62)

    def _site(self) -> int:
        # Checkpointing rewinds torch's generator to repeat a draw, so a site follows from it.
        with _disable_current_modes():
            ticket = int(torch.randint(2**62, ()))
        return self._sites.setdefault(ticket, len(self._sites))


def _float(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and dtype.is_complex:
        raise NotImplementedError("complex random numbers are not supported")
    return values.to(dtype or torch.get_default_dtype())


def _randint(draws: Draws, *args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    low, high, shape = args if len(args) == 3 else (0, *args)
    return (draws.integers(shape) % (high - low) + low).to(dtype or torch.int64)


def _bernoulli(draws: Draws, x: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (draws.uniform(x.shape) < (x if p is None else p)).to(x.dtype)


def _normal(draws: Draws, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = torch.broadcast_shapes(*(each.shape for each in tensors)) if tensors else size
    dtype = tensors[0].dtype if tensors else options.get("dtype")
    return _float(draws.normal(shape), dtype) * std + mean


def _dropout(draws: Draws, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = draws.uniform(x.shape) < 1 - p
    return x * (kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)), kept


def _multinomial(
    draws: Draws, weights: Tensor, count: int, replacement: bool = False, **_: Any
) -> Tensor:
    valid = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
    aten._assert_async.msg(valid, "Probabilities are negative, not finite or all zero")
    # A race of exponential clocks: each category finishes first as often as its weight says.
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / -torch.log(draws.positive(weights.shape))
    if replacement or count == 1:
        return speeds.argmax(-1, keepdim=not replacement)
    return speeds.topk(count).indices


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(draws: Draws, x: Tensor, *args: Any, dtype: Any = None, **_: Any) -> Tensor:
        return make(draws, *args, x.shape, dtype=dtype or x.dtype)

    return like


def _fills(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda draws, x, *args, **_: x.copy_(make(draws, x.shape, *args))


def _rand(draws: Draws, shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _float(draws.uniform(shape), dtype)


def _randn(draws: Draws, shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _float(draws.normal(shape), dtype)


SAMPLERS: dict[Any, Callable[..., Any]] = {
    aten.rand: _rand,
    aten.rand_like: _like(_rand),
    aten.randn: _randn,
    aten.randn_like: _like(_randn),
    aten.randint: _randint,
    aten.randint_like: _like(_randint),
    aten.randperm: lambda draws, n, dtype=None, **_: (
        draws.integers([n]).argsort(stable=True).to(dtype or torch.int64)
    ),
    aten.bernoulli: _bernoulli,
    aten.normal: _normal,
    aten.native_dropout: _dropout,
    aten.multinomial: _multinomial,
    aten.bernoulli_: _fills(lambda draws, shape, p=0.5: draws.uniform(shape) < p),
    aten.uniform_: _fills(lambda draws, shape, a=0, b=1: draws.uniform(shape) * (b - a) + a),
    aten.normal_: _fills(lambda draws, shape, mean=0, std=1: draws.normal(shape) * std + mean),
    aten.exponential_: _fills(
        lambda draws, shape, rate=1: -torch.log(draws.positive(shape)) / rate
    ),
}


class _CounterRandomness(TorchDispatchMode):
    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._draws = Draws(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sampler = SAMPLERS.get(op.overloadpacket)
        # What is left alone here has no lowering, and is refused by name.
        if sampler is None or kwargs.get("generator") is not None or "out" in kwargs:
            return op(*args, **kwargs)
        return sampler(self._draws, *args, **kwargs)


@contextmanager
def counter_randomness(key: Tensor) -> Iterator[None]:
    """`key` holds the seed and the call counter. torch's own generator is left as it was."""
    with _disable_current_modes():
        saved = torch.default_generator.get_state()
    torch.default_generator.manual_seed(_SITE_SEED)
    try:
        with _CounterRandomness(key):
            yield
        if torch.default_generator.initial_seed() != _SITE_SEED:
            raise NotImplementedError("the model seeds torch's generator; use load(seed=...)")
    finally:
        with _disable_current_modes():
            torch.default_generator.set_state(saved)
