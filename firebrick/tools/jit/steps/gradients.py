"""Follows each tensor's `.grad` through a step, so that it ends up as eager would leave it."""

import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from firebrick.export.torch_compat import FakeTensor, identity_of, storage_use_count, use_count_of
from firebrick.tools.jit.steps.state import Slot, State, untraced
from firebrick.tools.jit.steps.tape import Phase, Tape

_GRAD = operator.attrgetter("grad")
_TENSOR, _STORAGE = operator.attrgetter("tensor"), operator.attrgetter("storage_identity")


class _Spare:
    """The memory for a new gradient of one parameter."""

    __slots__ = ("storage", "storage_identity", "tensor")

    def __init__(self, parameter: Tensor) -> None:
        self.renew(parameter)

    def renew(self, parameter: Tensor) -> None:
        self.tensor = torch.empty_like(parameter)
        self.storage = self.tensor.untyped_storage()
        self.storage_identity = identity_of(self.storage)


class Spares(WeakIdKeyDictionary):
    """Eager makes a new `.grad` on each step. The last one's memory serves if nobody holds it."""


class NewGradients:
    """Finds the memory for the gradients that a step makes, and then makes them the `.grad`s."""

    def __init__(self, spares: Spares) -> None:
        self.parameters: list[Tensor] = []
        self._table, self._spares = spares, list[_Spare]()
        self._attached: list[bool] = []
        # How many users an unshared gradient has, while it is not and while it is a `.grad`.
        spare = _Spare(probe := torch.zeros(1))
        self._alone = [next(zip(*_users([spare]), strict=True))]
        probe.grad = spare.tensor
        self._alone.append(next(zip(*_users([spare]), strict=True)))
        self._usual: object = None  # the last state in which none was shared

    def take(self) -> list[Tensor]:
        parameters, spares = self.parameters, self._spares
        for p in parameters[len(spares) :]:
            spares.append(self._table.get(p) or self._table.setdefault(p, _Spare(p)))
        attached = list(map(operator.is_, map(_GRAD, parameters), map(_TENSOR, spares)))
        self._attached, users = attached, _users(spares)
        if (now := (attached, users, list(map(Tensor.is_contiguous, parameters)))) != self._usual:
            self._usual = now
            for position, own in enumerate(zip(*users, strict=True)):
                is_alike = _layout(spares[position].tensor) == _layout(parameters[position])
                if own != self._alone[attached[position]] or not is_alike:
                    spares[position].renew(parameters[position])
                    attached[position], self._usual = False, None
        return list(map(_TENSOR, spares))

    def attach(self) -> None:
        if not all(self._attached):
            for parameter, spare in zip(self.parameters, self._spares, strict=True):
                parameter.grad = spare.tensor

    def abandon(self) -> None:
        """After a failed run, which may have worked in the last step's gradients."""
        _clear(compress(self.parameters, self._attached))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()


def _users(spares: Sequence[_Spare]) -> tuple[list[int], ...]:
    """The references to each tensor from Python and from C++, and those to its memory."""
    return (
        list(map(sys.getrefcount, map(_TENSOR, spares))),
        list(map(use_count_of, map(_TENSOR, spares))),
        list(map(storage_use_count, map(_STORAGE, spares))),
    )


class Gradients:
    """A gradient from before the step joins the trace only if the function would see it."""

    def __init__(self, tape: Tape, state: State, spares: Spares) -> None:
        self._tape, self._state = tape, state
        self._seen: dict[Slot, Slot | None] = {}  # with the slot of the gradient that it had
        self._set: dict[Slot, None] = {}
        self._spent: set[Any] = set()  # autograd nodes that no later backward can pass
        self._retained: set[Any] = set()
        self._had: list[Tensor] = []
        self.old = state.add_source(tape.record(_gradients, self._had))
        with untraced():
            self.new, self._cleared = NewGradients(spares), list[Any]()
        # These come first, since an optimizer that runs in eager needs the gradients.
        tape.record(_clear, self._cleared, phase=Phase.LATE)
        tape.record(self.new.attach, phase=Phase.LATE)
        self.are_settled = False  # such an optimizer has taken them

    def read(self, slot: Slot) -> Tensor | None:
        if slot not in self._set and slot not in self._seen:
            with untraced():
                old = slot.real.grad if slot.real is not None else None
            self._seen[slot] = None if old is None else self._bring_in(slot, old)
        return slot.fake.grad

    def write(self, slot: Slot, gradient: Tensor | None) -> None:
        self._set[slot], slot.fake.grad = None, gradient

    def before_backward(self, roots: Iterable[Tensor], *, retains: bool, adds: bool) -> set[int]:
        """Returns the ids of the real tensors to whose gradients it adds."""
        reached = set()
        for node in _nodes_under(roots):
            if not hasattr(node, "variable"):
                (self._retained if retains else self._spent).add(node)
            elif adds and (slot := self._state.by_fake.get(id(node.variable))):
                self.read(slot)
                reached.add(id(slot.real))
        return reached

    def after_update(self) -> None:
        """A graph that was retained has lost the weights that it saved."""
        self._spent |= self._retained

    def require_finished(self, tensor: Tensor, what: str) -> None:
        """Refuses a tensor that leaves the function, if eager could run backward from it."""
        if tensor.requires_grad and self._spent.isdisjoint(_nodes_under([tensor])):
            self._tape.refuse(
                f"{what} needs a gradient, and a compiled step keeps no graph. Call backward() in "
                "the function, detach that tensor, or use torch.no_grad()."
            )

    def finish(self) -> None:
        tape, seen = self._tape, [slot.real for slot in self._seen]
        absent = [old is None for old in self._seen.values()]
        tape.expect(tape.record(_are_absent, seen), absent, "whether a .grad is None")
        source = self._state.add_source(tape.record(self.new.take, phase=Phase.EARLY))
        for slot in self._seen | self._set:
            old, final = self._seen.get(slot), slot.fake.grad
            if final is None:
                self._cleared += [slot.real] * (old is not None or slot not in self._seen)
            elif (
                final.requires_grad
                or final.layout != torch.strided
                or not isinstance(final, FakeTensor)
            ):
                tape.refuse(f"the gradient of {slot.name} is sparse, or has a graph.")
            elif old is None:
                added = self._state.add_slot(source, f"{slot.name}.grad", final.shape, final.dtype)
                added.final, added.is_new, added.is_steady = final, True, True
                self.new.parameters.append(slot.real)  # type: ignore[arg-type]
            elif final is not old.fake:
                old.final = final

    def _bring_in(self, slot: Slot, old: Tensor) -> Slot:
        if old.layout != torch.strided or old.requires_grad:
            self._tape.refuse(f"the gradient of {slot.name} is sparse, or has a graph.")
        added = self._state.add_slot(self.old, f"{slot.name}.grad", old.shape, old.dtype)
        self._had.append(slot.real)  # type: ignore[arg-type]
        slot.fake.grad = added.fake
        return added


def _nodes_under(roots: Iterable[Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield node


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return list(map(_GRAD, parameters))


def _are_absent(parameters: Sequence[Tensor]) -> list[bool]:
    return list(map(operator.is_, map(_GRAD, parameters), repeat(None)))


def _clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
