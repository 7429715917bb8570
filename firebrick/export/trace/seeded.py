"""Draws from a torch generator that the call itself seeds. They are the same in every call."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from firebrick.export.exclusion import exclusive
from firebrick.export.torch_compat import (
    FakeTensor,
    aten,
    no_dispatch_modes,
    no_function_modes,
    schema_of,
    tree_map_only,
)

ValueOf = Callable[[Tensor], Tensor | None]
"""Gives a traced tensor's values, if they are fixed."""


@contextmanager
def own_default_generator(generator: torch.Generator) -> Iterator[None]:
    """Makes `generator` the default for this thread to seed, save and restore, and no other's."""
    thread, shared = threading.get_ident(), torch.default_generator
    unseeded = generator.initial_seed()

    def current(_: Any = None) -> torch.Generator:
        return generator if threading.get_ident() == thread else shared

    class Current:
        def __getattr__(self, name: str) -> Any:
            return getattr(current(), name)

        def initial_seed(self) -> int:
            """The user's, from which a model may derive seeds of its own."""
            return shared.initial_seed() if (own := current().initial_seed()) == unseeded else own

    # Ops take only a true generator, so this name has to be looked up anew in each thread.
    class Torch(ModuleType):
        default_generator = property(current)

    with exclusive(), patch.object(torch.random, "default_generator", Current()):
        outer, torch.__class__ = torch.__class__, Torch
        try:
            yield
        finally:
            torch.__class__ = outer


class SeededDraws:
    """Draws for real, with torch's own kernels, and hands a trace the results as constants."""

    def __init__(self, generator: torch.Generator, value_of: ValueOf | None) -> None:
        self._generator, self._value_of = generator, value_of
        # The float64 reference widens every tensor, and must still draw what float32 draws.
        is_widened = torch.empty((), dtype=torch.float32).dtype == torch.float64
        self._narrows = is_widened and torch.get_default_dtype() != torch.float64

    def sample(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Where torch's kernel is a formula of plain noise, the parameters may depend on data."""
        tensors = [each for each in args if isinstance(each, Tensor)]
        if op is aten.native_dropout.default:
            x, p, train = args
            kept = torch.ones_like(x, dtype=torch.bool)
            if train is False:
                return x.clone(), kept
            self.draw(aten.bernoulli_.float, (kept, 1 - p), {})
            return x * (kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)), kept
        if op is aten.bernoulli.default:
            (p,) = args
            dtype = torch.promote_types(p.dtype, torch.float32)
            return (self.draw(aten.rand.default, (p.shape,), {"dtype": dtype}) < p).to(p.dtype)
        if op.overloadpacket is aten.normal and tensors:
            mean, std = (*args, 1.0)[:2]
            shape = torch.broadcast_shapes(*(each.shape for each in tensors))
            return self.draw(aten.randn.default, (shape,), {"dtype": tensors[0].dtype}) * std + mean
        return self.draw(op, args, kwargs)

    def draw(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an op whose parameters do not depend on data."""
        fills = schema_of(op).is_mutable
        if "rrelu" in op.__name__:
            raise NotImplementedError("rrelu cannot draw from a generator that the call has seeded")
        needs_only_shape = fills or "_like" in op.__name__ or op is aten.bernoulli.p
        blank = args[0] if needs_only_shape else None
        real = [each if each is blank else self.fixed(op, each) for each in args]
        with no_dispatch_modes(), no_function_modes():
            if blank is not None:
                real[0] = torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype)
            real, kwargs = tree_map_only((Tensor, torch.dtype), self._narrow, (real, kwargs))
            drawn = op.overloadpacket(*real, **kwargs, generator=self._generator)
        drawn = aten.lift_fresh_copy.default(drawn)
        return args[0].copy_(drawn) if fills else drawn

    def fixed(self, op: Any, value: Any) -> Any:
        if not isinstance(value, FakeTensor):
            return value
        if (fixed := self._value_of(value) if self._value_of else None) is None:
            raise NotImplementedError(
                f"{op.overloadpacket} draws from a generator that the call has seeded, with "
                "parameters that are not known until the brick runs. Draw without that generator."
            )
        return fixed

    def _narrow(self, value: Any) -> Any:
        if not self._narrows or getattr(value, "dtype", value) is not torch.float64:
            return value
        return value.float() if isinstance(value, Tensor) else torch.float32
