"""Random numbers from torch's own generators. Each step draws them before its program runs.

The same ops draw in the same order as in eager torch, so the numbers are eager's, and the
generators end up where eager would leave them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.ops.autocast import is_half
from firebrick.export.symbolic.formulas import value_at
from firebrick.export.symbolic.nodes import SYMBOLIC, size_of
from firebrick.export.torch_compat import (
    TorchDispatchMode,
    aten,
    identity_of,
    no_dispatch_modes,
    schema_of,
    tree_map_only,
)
from firebrick.export.trace.rng import SAMPLERS
from firebrick.export.trace.seeded import SeededDraws, ValueOf, own_default_generator
from firebrick.tools.jit.steps.effects import unwatched
from firebrick.tools.jit.steps.tape import SIZES, UNDO, Tape, Undo, Value

_TICKET_SEED = 0x71C7
_DEVICE = torch.ops.prim.device.default

AddInput = Callable[[Value, Any, torch.dtype], Tensor]
"""Makes an array on the tape, of this shape and dtype, an input of the program."""


@contextmanager
def drawing_on_host(
    tape: Tape, add_input: AddInput, value_of: ValueOf, known: Sequence[torch.Generator]
) -> Iterator[None]:
    """`known` are the generators that last from step to step, the default one first."""
    tickets = torch.Generator().manual_seed(_TICKET_SEED)
    drawn: dict[int, Tensor] = {}

    def draws_from(given: torch.Generator | None) -> SeededDraws:
        identity = identity_of(given or tickets)
        lasting = {identity_of(each): each for each in known} | {identity_of(tickets): known[0]}
        if identity in lasting:
            return _HostDraws(lasting[identity], value_of, tape, add_input, tickets, drawn)
        tape.refuse("it draws from a generator that it makes itself, or that cannot be found.")

    with own_default_generator(tickets), _Drawing(draws_from):
        yield
    if tickets.initial_seed() != _TICKET_SEED:
        tape.refuse("it seeds torch's generator.")


class _Drawing(TorchDispatchMode):
    def __init__(self, draws_from: Callable[[Any], SeededDraws]) -> None:
        super().__init__()
        self._draws_from = draws_from

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE:
            return args[0].device
        kwargs = kwargs or {}
        with unwatched():
            if op.overloadpacket not in SAMPLERS or "out" in kwargs:
                return op(*args, **kwargs)
            given = kwargs.pop("generator", None)
            if args and isinstance(args[-1], torch.Generator):
                *args, given = args
            return self._draws_from(given).sample(op, args, kwargs)


class _HostDraws(SeededDraws):
    def __init__(
        self,
        generator: torch.Generator,
        value_of: ValueOf,
        tape: Tape,
        add_input: AddInput,
        tickets: torch.Generator,
        drawn: dict[int, Tensor],
    ) -> None:
        super().__init__(generator, value_of)
        self._source, self._tape, self._add_input = generator, tape, add_input
        self._tickets, self._drawn = tickets, drawn

    def sample(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.bernoulli_.Tensor:
            x, p = args
            return x.copy_(self.sample(aten.bernoulli.default, [p.expand(x.shape)], {}))
        if op is aten.multinomial.default and (args[1] == 1 or not any(args[2:])):
            # As in torch: a race of exponential clocks, which the largest weight wins most often.
            weights, count = args[:2]
            valid = ((weights >= 0) & weights.isfinite()).all() & (weights.sum(-1) > 0).all()
            aten._assert_async.msg(valid, "Probabilities are negative, not finite or all zero")
            speeds = weights / self.draw(aten.exponential_.default, [torch.empty_like(weights)], {})
            return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
        return super().sample(op, args, kwargs)

    def draw(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        fills = schema_of(op).is_mutable
        blank = args[0] if fills or "_like" in op.__name__ or op is aten.bernoulli.p else None
        if any(isinstance(x, Tensor) for x in args[blank is not None :]):
            self._tape.refuse(f"{op.overloadpacket} takes a tensor, so it cannot be drawn ahead.")
        like = op.overloadpacket(*args, **kwargs) if blank is None else blank
        dtype = kwargs.get("dtype") or like.dtype
        # Checkpointing rewinds the default generator to repeat a draw, which gets the same ticket.
        with no_dispatch_modes():
            ticket = int(torch.randint(2**62, (), generator=self._tickets))
        if ticket not in self._drawn:
            # A mask is drawn alike in any dtype, and is smallest as bools.
            stored = torch.bool if op.overloadpacket in (aten.bernoulli, aten.bernoulli_) else dtype
            layout = None if blank is None else (list(blank.shape), list(blank.stride()))
            own = stored if stored is torch.bool or blank is None else blank.dtype
            draw = _Draw(op, self._source, own, (layout, args[blank is not None :], kwargs))
            array = self._tape.record(draw, SIZES, UNDO)
            self._drawn[ticket] = self._add_input(array, like.shape, stored)
        drawn = self._drawn[ticket]
        return args[0].copy_(drawn) if fills else drawn.to(dtype, copy=True)


class _Size:
    def __init__(self, size: Any) -> None:
        self.formula, self.kind = size_of(size), size.node.pytype


class _Draw:
    """One op's draw. Its arguments may hold free sizes."""

    def __init__(self, op: Any, generator: torch.Generator, dtype: torch.dtype, given: Any) -> None:
        self._op, self._generator, self._dtype = op.overloadpacket, generator, dtype
        self._given = tree_map_only(SYMBOLIC, _Size, given)
        self._table = self._sized = None

    def __call__(self, table: Any, undo: Undo) -> np.ndarray:
        if table != self._table:
            at = lambda size: size.kind(value_at(size.formula, table))  # noqa: E731
            self._table, self._sized = table, tree_map_only(_Size, at, self._given)
        layout, args, kwargs = self._sized  # type: ignore[misc]
        undo.append(partial(self._generator.set_state, self._generator.get_state()))
        blank = [] if layout is None else [torch.empty_strided(*layout, dtype=self._dtype)]  # type: ignore[has-type]
        drawn = self._op(*blank, *args, **kwargs, generator=self._generator)  # type: ignore[has-type]
        return (drawn.float() if is_half(drawn) else drawn).numpy()
