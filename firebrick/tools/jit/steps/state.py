"""The traced program's inputs and outputs, and how each step finds the real tensors behind them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from firebrick.export.torch_compat import (
    GRADIENT_HOOKS,
    FakeTensor,
    active_fake_mode,
    function_mode_count,
    no_dispatch_modes,
    no_function_modes,
    pop_function_mode,
    push_function_mode,
)
from firebrick.export.trace.gradient_hooks import GradientHooks
from firebrick.export.trace.recorder import current_tracer
from firebrick.tools.jit.steps.tape import OUTPUTS, Phase, Tape, Value

_REQUIRES_GRAD = attrgetter("requires_grad")


@dataclass(eq=False)
class Slot:
    """A tensor that lasts from step to step, and that the program reads or writes in place."""

    name: str
    fake: Tensor
    node: fx.Node
    real: Tensor | None = None  # in the traced call, if it exists before that
    moves: bool = False
    is_new: bool = False  # a gradient that the step makes afresh
    is_steady: bool = False  # nobody gives it another shape at the same address
    final: Tensor | None = None  # if it is not what `fake` holds at the end


@dataclass(eq=False)
class Source:
    """A list of tensors on the tape, with the slot for each."""

    value: Value
    slots: list[Slot] = field(default_factory=list)


class State:
    """Grows as the trace meets new tensors. Make it inside the trace."""

    def __init__(self, tape: Tape, names: Mapping[int, str]) -> None:
        self.tape, self._names = tape, names
        self.recorder, self._mode = current_tracer(), active_fake_mode()
        self._own: list[Tensor] = []
        self.sources = [Source(tape.record(_itself, self._own))]
        self.by_real: dict[int, Slot] = {}
        self.by_fake: dict[int, Slot] = {}
        self.located: dict[
            int, tuple[Tensor, Value, str]
        ] = {}  # those that are found anew each step
        self.getters: list[tuple[str, Callable[[], Tensor]]] = []
        self.moments: dict[Any, Slot] = {}
        self.inputs: list[tuple[Value, fx.Node]] = []
        self.outputs: list[Tensor] = [torch.zeros(())]  # the first is kept for the loss

    @property
    def slots(self) -> list[Slot]:
        return [slot for source in self.sources for slot in source.slots]

    def stand_in(self, real: Tensor) -> Tensor:
        if isinstance(real, FakeTensor):
            return real
        if id(real) not in self.by_real:
            with untraced():
                self.by_real[id(real)] = self._slot_for(real)
        return self.by_real[id(real)].fake

    def real(self, tensor: Any) -> Any:
        """The function's own tensor, if this is its stand-in."""
        slot = self.by_fake.get(id(tensor))
        return slot.real if slot and id(slot.real) in self.by_real else tensor

    def locate(self, get: Callable[[], Tensor], name: str, origin: Any = None) -> Tensor:
        """An alias of the tensor that `get` gives. It stands for whichever that is in each step."""
        value = self.tape.mark(self.tape.record(get), origin)
        self.tape.expect_type(value, Tensor, name)
        with untraced():
            tensor = get()
            alias = tensor.detach().requires_grad_(tensor.requires_grad)
        self.located[id(alias)] = alias, value, name
        self.getters.append((name, get))
        return alias

    def add_source(self, value: Value) -> Source:
        self.sources.append(Source(value))
        return self.sources[-1]

    def add_slot(self, source: Source, name: str, shape: Any, dtype: torch.dtype) -> Slot:
        source.slots.append(slot := Slot(name, *self._placeholder(shape, dtype)))
        return slot

    def add_input(self, array: Value, shape: Any, dtype: torch.dtype) -> Tensor:
        fake, node = self._placeholder(shape, dtype)
        self.inputs.append((array, node))
        return fake

    def add_output(self, tensor: Tensor, *, as_list: bool = False) -> Value:
        """The tensor as the function leaves it, or else its `tolist()`."""
        self.outputs.append(tensor)
        if as_list:
            return self.tape.record(_list_at, OUTPUTS, len(self.outputs) - 1)
        return self.tape.record(_tensor_at, OUTPUTS, len(self.outputs) - 1, tensor.dtype)

    def finish(self) -> None:
        """Records what the trace has assumed of the function's tensors, and done to their flags."""
        tape, own = self.tape, self._own
        with untraced():
            flags = _flags(own)
            tape.expect(tape.record(_flags, own), flags, "a tensor's requires_grad")
            trained = [each for each in own if each.requires_grad]
            for hooks_of in map(attrgetter, GRADIENT_HOOKS):
                hooks = [each and dict(each) for each in map(hooks_of, trained)]
                tape.expect(tape.record(_each, hooks_of, trained), hooks, "a gradient hook")
            for slot, flag in zip(self.sources[0].slots, flags, strict=True):
                if slot.fake.requires_grad != flag:
                    tape.record(Tensor.requires_grad_, slot.real, not flag, phase=Phase.LATE)

    def _slot_for(self, real: Tensor) -> Slot:
        _, value, name = self.located.get(id(real), (None, None, self._names.get(id(real), "")))
        name = name or f"a tensor of shape {list(real.shape)}"
        is_dense = real.is_cpu and real.layout == torch.strided and not real.is_nested
        if type(real) not in (Tensor, nn.Parameter) or not is_dense or real.is_quantized:
            self.tape.refuse(f"{name} is not a plain, dense tensor on the CPU.")
        if real.requires_grad and (value or not real.is_leaf):
            self.tape.refuse(f"{name} carries a gradient back out of the function. Detach it.")
        source = self.add_source(self.tape.record(_plain, value)) if value else self.sources[0]
        slot = self.add_slot(source, name, real.shape, real.dtype)
        slot.real, slot.moves, self.by_fake[id(slot.fake)] = real, bool(value), slot
        self._own += [] if value else [real]
        if real.requires_grad:
            GradientHooks.of(real).give_to(slot.fake.requires_grad_(), name)
        return slot

    def _placeholder(self, shape: Any, dtype: torch.dtype) -> tuple[Tensor, fx.Node]:
        with untraced():
            meta = torch.empty(shape, dtype=dtype, device="meta")
            fake = FakeTensor(self._mode, meta, torch.device("cpu"))
        with no_function_modes():
            self.recorder.add_input(fake)
        node = self.recorder.node_of(fake)
        assert node is not None
        return fake, node


@contextmanager
def untraced() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(function_mode_count()):
            stack.callback(push_function_mode, pop_function_mode())
        stack.enter_context(no_dispatch_modes())
        yield


def _itself(value: Any) -> Any:
    return value


def _each(function: Any, items: Sequence[Any]) -> list[Any]:
    return list(map(function, items))


def _flags(tensors: Sequence[Tensor]) -> list[bool]:
    return list(map(_REQUIRES_GRAD, tensors))


def _plain(tensor: Any) -> list[Tensor]:
    if type(tensor) is not Tensor or tensor.requires_grad:
        raise TypeError("it is not a plain tensor")
    return [tensor]


def _list_at(outputs: list[Any], index: int) -> Any:
    return outputs[index].tolist()


def _tensor_at(outputs: list[Any], index: int, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(outputs[index])
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
