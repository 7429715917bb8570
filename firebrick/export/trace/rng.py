"""Replaces torch's random ops by draws from the counter-based generator.

Capture and the eager reference both run under this mode, so they draw the same numbers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from firebrick.export.ops import primitives
from firebrick.export.ops.autocast import FLOATS_16_BIT
from firebrick.export.python_state.places import state_of
from firebrick.export.torch_compat import (
    TorchDispatchMode,
    aten,
    dispatch_modes,
    identity_of,
    no_dispatch_modes,
)
from firebrick.export.trace import rejection
from firebrick.export.trace.seeded import SeededDraws, ValueOf, own_default_generator

_SITE_SEED = 0x51735
_DEVICE = torch.ops.prim.device.default

_Place = tuple[Tensor, int, tuple[int, ...]]
"""A draw's key, its site, and its shape in a whole batch."""


class Draws:
    """A call's random numbers. Each op that draws is a site, and sites are numbered in order."""

    def __init__(self, key: Tensor) -> None:
        self._key, self._sites = key, itertools.count()
        self.generator = torch.Generator().manual_seed(_SITE_SEED)  # the call's default one
        self.seeded: list[int] = []  # a hash of the generator's state, for each seeded draw
        self._places: dict[int, _Place] = {}
        self.shapes: list[Sequence[int]] = []  # of the draws so far
        self._piece: tuple[Tensor, int, Tensor | int] | None = None
        self._wholes: Iterator[Sequence[int]] = iter(())

    def as_piece(
        self, start: Tensor, length: int, total: Tensor | int, wholes: Sequence[Sequence[int]]
    ) -> None:
        """Draw a piece's part of what a batch draws: `length` from `start`, out of `total`.

        `wholes` are the draws' shapes for other rows, and so show which axis of each has rows.
        """
        self._piece, self._wholes = (start, length, total), iter(wholes)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        key, site, whole = place = self._place(shape)
        if whole == tuple(shape):
            return primitives.uniform(key, site, list(shape))
        return primitives.as_uniform(self._bits(shape, place))

    def positive(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """In (0, 1), for logarithms."""
        steps = primitives.top_bits(self._bits(shape), 23)
        return (steps.int().to(_working(dtype)) + 0.5) / 2**23

    def normal(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        radius = torch.sqrt(-2 * torch.log(self.positive(shape, dtype)))
        return radius * torch.cos(2 * math.pi * self.uniform(shape).to(radius.dtype))

    def integers(self, shape: Sequence[int]) -> Tensor:
        return primitives.top_bits(self._bits(shape), 63)

    def iteration_keys(self, length: int) -> Tensor:
        """A key for each iteration of a loop."""
        return self._bits([length]).unsqueeze(1).expand(length, 2)

    @contextmanager
    def keyed(self, key: Tensor) -> Iterator[None]:
        """Numbers the sites afresh, so that a body draws alike whether it is traced or repeated."""
        outer = self._key, self._sites, self._places
        self._key, self._sites, self._places = key, itertools.count(), {}
        try:
            yield
        finally:
            outer[2].update(self._places)
            self._key, self._sites, self._places = outer

    def _bits(self, shape: Sequence[int], place: _Place | None = None) -> Tensor:
        key, site, whole = place or self._place(shape)
        return primitives.random_bits(key, site, self._numbers(tuple(shape), whole, key))

    def _numbers(self, shape: tuple[int, ...], whole: tuple[int, ...], key: Tensor) -> Tensor:
        """Each element's number in the whole batch's draw."""
        if self._piece is None or shape == whole or len(shape) != len(whole):
            return primitives.numbered(shape, key)
        axis = next(axis for axis, size in enumerate(shape) if size != whole[axis])
        outer = primitives.numbered([*shape[:axis], *[1] * len(shape[axis:])], key)
        start, length, total = self._piece
        first = (outer * total + start) * (math.prod(shape[axis:]) // length)
        return first + primitives.numbered(shape[axis:], key)

    def _place(self, shape: Sequence[int]) -> _Place:
        # Checkpointing rewinds torch's generator to repeat a draw, so a site follows from it.
        with no_dispatch_modes():
            ticket = int(torch.randint(2**62, (), generator=self.generator))
        if ticket not in self._places:
            self.shapes.append(tuple(shape))
            self._places[ticket] = self._key, next(self._sites), tuple(next(self._wholes, shape))
        return self._places[ticket]


def _working(dtype: torch.dtype | None) -> torch.dtype:
    is_double = (dtype or torch.get_default_dtype()) == torch.float64
    return torch.float64 if is_double else torch.float32


def _real(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and dtype.is_complex:
        raise NotImplementedError("complex random numbers are not supported")
    return values.to(dtype or torch.get_default_dtype())


def _randint(draws: Draws, *args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    *bounds, shape = args
    low, high = (0, *bounds)[-2:]
    return _integers(draws, shape, low, high).to(dtype or torch.int64)


def _integers(draws: Draws, shape: Sequence[int], low: Any, high: Any) -> Tensor:
    if isinstance(high, Tensor):
        aten._assert_async.msg(high > low, "A range of random integers is empty")
        return draws.integers(shape) % (high.long() - low) + low
    if high <= low:
        raise ValueError(f"random integers from {low} to {high} need low < high")
    if high - low > 2**63:
        raise NotImplementedError("random integers can span at most 2**63 values")
    bits = draws.integers(shape)
    return (bits if high - low == 2**63 else bits % (high - low)) + low


def _random(draws: Draws, x: Tensor, *bounds: int | None, **_: Any) -> Tensor:
    """The default upper bound is the end of the range of integers that the dtype holds exactly."""
    low, high = (0, 0, None, *bounds)[-2:] if len(bounds) != 1 else (0, *bounds)
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    return x.copy_(_integers(draws, x.shape, low, high))


def _rrelu(
    draws: Draws,
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    **_: Any,
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * noise.copy_(torch.where(x <= 0, draws.uniform(x.shape) * (upper - lower) + lower, 1))


def _dirichlet(draws: Draws, concentration: Tensor, **_: Any) -> Tensor:
    parts = rejection.gamma(draws.positive, draws.normal, concentration.double())
    limits = torch.finfo(concentration.dtype)
    shares = (parts / parts.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


def _bernoulli(draws: Draws, x: Tensor, p: Any = None, **_: Any) -> Tensor:
    if isinstance(p := x if p is None else p, Tensor):
        aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "A probability is not from 0 to 1")
    return (draws.uniform(x.shape) < p).to(x.dtype)


def _normal(draws: Draws, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = torch.broadcast_shapes(*(each.shape for each in tensors)) if tensors else size
    dtype = tensors[0].dtype if tensors else options.get("dtype")
    if isinstance(std, Tensor):
        aten._assert_async.msg((std >= 0).all(), "A standard deviation is negative or NaN")
    return _real(draws.normal(shape, dtype), dtype) * std + mean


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
    return lambda draws, x, *args, **_: x.copy_(_real(make(draws, x, *args), x.dtype))


def _rand(draws: Draws, shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    values = draws.uniform(shape)
    if (dtype := dtype or torch.get_default_dtype()) in FLOATS_16_BIT:
        steps = 2 / torch.finfo(dtype).eps  # rounding to the nearest 16-bit float could give 1
        values = (values * steps).floor() / steps
    return _real(values, dtype)


def _randn(draws: Draws, shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _real(draws.normal(shape, dtype), dtype)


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
    aten.poisson: lambda draws, rate, **_: rejection.poisson(draws.positive, rate),
    aten.binomial: lambda draws, count, p, **_: rejection.binomial(draws.positive, count, p),
    aten._standard_gamma: lambda draws, x, **_: rejection.gamma(draws.positive, draws.normal, x),
    aten._sample_dirichlet: _dirichlet,
    aten.rrelu_with_noise: _rrelu,
    aten.rrelu_with_noise_: lambda draws, x, *args, **_: x.copy_(_rrelu(draws, x, *args)),
    aten.random_: _random,
    aten.cauchy_: _fills(
        lambda draws, x, median=0, sigma=1: (
            torch.tan(math.pi * (draws.positive(x.shape, torch.float64) - 0.5)) * sigma + median
        )
    ),
    aten.log_normal_: _fills(
        lambda draws, x, mean=1, std=2: torch.exp(draws.normal(x.shape, x.dtype) * std + mean)
    ),
    aten.geometric_: _fills(
        lambda draws, x, p: torch.ceil(
            draws.positive(x.shape, torch.float64).log() / math.log1p(-p)
        )
    ),
    aten.bernoulli_: lambda draws, x, p=0.5, **_: x.copy_(_bernoulli(draws, x, p)),
    aten.uniform_: _fills(lambda draws, x, a=0, b=1: _rand(draws, x.shape, x.dtype) * (b - a) + a),
    aten.normal_: _fills(
        lambda draws, x, mean=0, std=1: draws.normal(x.shape, x.dtype) * std + mean
    ),
    aten.exponential_: _fills(
        lambda draws, x, rate=1: -torch.log(draws.positive(x.shape, x.dtype)) / rate
    ),
}


class _CounterRandomness(TorchDispatchMode):
    def __init__(self, draws: Draws, value_of: ValueOf | None) -> None:
        super().__init__()
        self.draws, self._value_of = draws, value_of

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE:  # asked several times for each op, and the modes below need not hear it
            return args[0].device
        kwargs = kwargs or {}
        sampler = SAMPLERS.get(op.overloadpacket)
        # What is left alone here has no lowering, and is refused by name.
        if sampler is None or "out" in kwargs:
            return op(*args, **kwargs)
        given = kwargs.pop("generator", None)
        if args and isinstance(args[-1], torch.Generator):
            *args, given = args
        is_default = given is None or identity_of(given) == identity_of(torch.default_generator)
        generator: Any = self.draws.generator if is_default else given
        if generator.initial_seed() == _SITE_SEED:
            if identity_of(generator) != identity_of(self.draws.generator):
                raise NotImplementedError("it draws from a copy of torch's default generator")
            return sampler(self.draws, *args, **kwargs)
        self.draws.seeded.append(hash(state_of(generator)))
        return SeededDraws(generator, self._value_of).sample(op, args, kwargs)


@contextmanager
def counter_randomness(key: Tensor, value_of: ValueOf | None = None) -> Iterator[Draws]:
    """`key` holds the seed and the call counter. torch's own generator is never touched."""
    draws = Draws(key)
    with own_default_generator(draws.generator), _CounterRandomness(draws, value_of):
        yield draws
    if draws.generator.initial_seed() != _SITE_SEED:
        raise NotImplementedError(
            "the model seeds torch's generator, and leaves it so for all later draws. Seed it "
            "within torch.random.fork_rng(), draw from a torch.Generator, or use load(seed=...)."
        )


def current_draws() -> Draws | None:
    modes = reversed(dispatch_modes())
    return next((mode.draws for mode in modes if isinstance(mode, _CounterRandomness)), None)
