"""Gives torch's functions a stand-in for each real tensor, wherever the function found it.

The function itself goes on seeing its own tensors, so tests of identity and type still hold.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from firebrick.export.exclusion import in_this_thread
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import mapping_function_arguments, redispatch, version_of
from firebrick.export.trace.floats import FROM_DATA, call_with_numbers, holds_number
from firebrick.export.trace.seeded import ValueOf
from firebrick.export.trace.tracer import view_base, written_arguments
from firebrick.tools.jit.steps.events import Backward, Events
from firebrick.tools.jit.steps.gradients import Gradients
from firebrick.tools.jit.steps.numbers import Numbers, StepNumber
from firebrick.tools.jit.steps.state import Slot, State, untraced
from firebrick.tools.jit.steps.tape import Phase, is_theirs

GET_GRAD, SET_GRAD = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
CLIP = inspect.unwrap(nn.utils.clip_grad_norm_).__code__
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SIGNATURES = {
    each: inspect.signature(each)
    for each in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}
_HOOKING = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
# An integer is usually a size or an axis. To these it is a value.
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", *_COMPARISONS}
_ARITHMETIC |= {"mod", "floordiv", "remainder", "fill", "clamp", "where"}
_ARITHMETIC |= {prefix + name for name in _ARITHMETIC for prefix in "ri"}
# By function, the factor that must be a plain number, and the argument that it multiplies.
_FACTORS = {
    "add": ("alpha", 1),
    "sub": ("alpha", 1),
    "addcmul": ("value", 1),
    "addcdiv": ("value", 1),
}
_MOST_BACKWARDS, _MOST_LISTED = 64, 64


class StandIns(TorchFunctionMode):
    """It must be the innermost mode, so that the others see only stand-ins."""

    def __init__(
        self,
        state: State,
        gradients: Gradients,
        numbers: Numbers,
        value_of: ValueOf,
        events: Events,
    ) -> None:
        super().__init__()
        self._state, self._gradients, self._numbers = state, gradients, numbers
        self._tape, self._value_of, self._events = numbers.tape, value_of, events
        self._tests: dict[int, tuple[Tensor, Callable[[], Tensor], str]] = {}  # by the result's id
        self._reached: set[int] = set()
        self._backwards = self._depth = 0
        self.autocast: torch.dtype | None = None  # if any of the function runs under it

    @contextmanager
    def active(self) -> Iterator[None]:
        def zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
            self.zero_grad(list(module.parameters()), set_to_none)

        with (
            patch.object(nn.Module, "zero_grad", in_this_thread(zero_grad, nn.Module.zero_grad)),
            mapping_function_arguments(lambda each: self._swap(each, None)),
            self,
        ):
            yield

    def zero_grad(self, parameters: Iterable[Tensor], set_to_none: bool) -> None:
        """Torch's own looks at each gradient, and so would make the program depend on them."""
        parameters, set_to_none = list(parameters), bool(set_to_none)
        if self._gradients.are_settled:
            self._tape.record(_zero_grad, parameters, set_to_none, phase=Phase.LATE)
            return
        with self._events.during("zero_grad", parameters):
            for parameter in parameters:
                if set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.detach().zero_()

    def on_clip(self, frame: Any, event: str) -> None:
        """Notes a call of clip_grad_norm_, which is traced like any other Python."""
        if event == "call":
            self._clip = self._events.begin("clip", None)
            return
        given = frame.f_locals
        parameters = given["parameters"] if isinstance(given["parameters"], list) else []
        slots = (self._state.by_real.get(id(each)) for each in parameters)
        with untraced():
            clipped = {id(slot.real) for slot in slots if slot and slot.fake.grad is not None}
        numbers = (getattr(given[key], "sample", given[key]) for key in ("max_norm", "norm_type"))
        self._clip.subject = clipped, *numbers
        self._events.end(self._clip)

    def item(self, tensor: Tensor) -> Any:
        """A number that Python gets once the program has run, unless it is a constant."""
        tensor = self._state.stand_in(tensor)
        if tensor.is_complex() or self._value_of(tensor) is not None:
            with untraced():
                known = self._value_of(tensor)
            return tensor.detach().item() if known is None else _item_of(known)
        copy = tensor.detach().reshape(()).clone()
        return self._numbers.result(self._state.add_output(copy, as_list=True), copy)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, kwargs = args, kwargs or {}
        args = tuple([self._swap(each, function) for each in args])
        kwargs = {key: self._swap(each, function) for key, each in kwargs.items()}
        slot = self._state.by_fake.get(id(args[0])) if args else None
        if torch.is_autocast_enabled("cpu"):
            self.autocast = torch.get_autocast_dtype("cpu")
        if slot and (function == _SET_DATA or (function == SET_GRAD and args[1] is not None)):
            self._events.begin("assignment", f"{slot.name}.{function.__self__.__name__}")
        elif slot and function == SET_GRAD:
            self._events.begin("zero_grad", [slot.real])
        if slot and function in (GET_GRAD, SET_GRAD):
            self._require_unsettled()
            if function == GET_GRAD:
                return self._gradients.read(slot)
            return self._gradients.write(slot, args[1])
        if slot and function in _HOOKING:
            self._tape.refuse(f"it adds a hook to {slot.name}.")
        if function in _SIGNATURES:
            return self._differentiate(function, types, args, kwargs)
        if function in (Tensor.item, Tensor.tolist) and is_theirs(sys._getframe(1)):
            return self._listed(function, args[0])
        if function is Tensor.__bool__ and id(args[0]) in self._tests and not version_of(args[0]):
            return self._tested(*self._tests[id(args[0])][1:])
        if holds_number([args, *kwargs.values()]):
            result = call_with_numbers(function, *_without_factor(function, args, kwargs))
        else:
            result = function(*args, **kwargs)
        if slot and getattr(function, "__name__", "").strip("_") in _COMPARISONS:
            self._note_test(result, function, slot, args[1:])
        return given[0] if slot and result is args[0] else result

    def _note_test(self, result: Any, function: Any, slot: Slot, others: tuple[Any, ...]) -> None:
        """A branch on a counter in a buffer, as in AveragedModel, can be taken before the step."""
        fake, recorder = slot.fake, self._state.recorder
        is_counter = not fake.ndim and not fake.is_floating_point() and not slot.moves
        if is_counter and list(map(type, others)) == [int]:
            written = (x for node in recorder.graph.nodes for x in written_arguments(node))
            if recorder.node_of(fake) is slot.node and slot.node not in map(view_base, written):
                self._tests[id(result)] = result, partial(function, slot.real, *others), slot.name

    def _tested(self, test: Callable[[], Tensor], name: str) -> bool:
        with untraced():
            truth = bool(test())
        self._tape.expect(self._tape.record(bool, self._tape.record(test)), truth, name)
        return truth

    def _swap(self, value: Any, function: Any) -> Any:
        kind = type(value)
        if kind is StepNumber:
            takes_tensor = function is not None and _takes_tensor(function, value)
            return self._numbers.for_torch(value, takes_tensor=takes_tensor)
        if kind in (list, tuple):
            return kind([self._swap(each, function) for each in value])
        return self._state.stand_in(value) if issubclass(kind, Tensor) else value

    def _listed(self, function: Callable[..., Any], tensor: Tensor) -> Any:
        if function is Tensor.item or not tensor.ndim:
            return self.item(tensor)
        if is_symbolic(tensor) or tensor.numel() > _MOST_LISTED:
            return function(tensor)
        return [self._listed(function, row) for row in tensor]

    def _differentiate(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """The modes stay on, since a checkpoint runs the model again in the backward pass."""
        self._require_unsettled()
        given = _SIGNATURES[function].bind(*args, **kwargs).arguments
        roots = [args[0]] if isinstance(args[0], Tensor) else list(args[0])
        retains = bool(given.get("retain_graph") or given.get("create_graph"))
        adds = function is not torch.autograd.grad
        reached = self._gradients.before_backward(roots, retains=retains, adds=adds)
        # A backward pass inside another is torch's own next call, or a checkpoint's.
        with self._backward(roots, given) if adds and not self._depth else nullcontext(), self:
            self._reached.update(reached)
            return redispatch(function, types, args, kwargs)

    @contextmanager
    def _backward(self, roots: list[Tensor], given: dict[str, Any]) -> Iterator[None]:
        self._backwards += 1
        if self._backwards > _MOST_BACKWARDS:
            self._tape.refuse(
                f"it calls backward over {_MOST_BACKWARDS} times. Put jit on one step."
            )
        # The passes take the first output for the end of the forward pass.
        self._state.outputs[0] = roots[0].detach().sum()
        options = (given.get(name) for name in ("gradient", "grad_tensors", "inputs"))
        is_plain = len(roots) == 1 and all(each is None for each in options)
        root = self._state.recorder.node_of(roots[0]) if is_plain else None
        self._depth, self._reached = 1, set()
        with self._events.during("backward", Backward(root, self._reached)):
            yield
        self._depth = 0

    def _require_unsettled(self) -> None:
        if self._gradients.are_settled:
            self._tape.refuse(self._events.why_settled)


def _item_of(known: Tensor) -> Any:
    with untraced():
        return known.item()


def _takes_tensor(function: Any, number: StepNumber) -> bool:
    name = getattr(function, "__name__", "").strip("_")
    if isinstance(number.sample, float):
        return "dropout" not in name and "attention" not in name  # a tensor would draw otherwise
    return name in _ARITHMETIC or function in FROM_DATA


def _without_factor(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    key, position = _FACTORS.get(getattr(function, "__name__", "").rstrip("_"), ("", 0))
    if key not in kwargs or len(args) <= position:
        return args, kwargs
    rest = {name: value for name, value in kwargs.items() if name != key}
    return (*args[:position], args[position] * kwargs[key], *args[position + 1 :]), rest


def _zero_grad(parameters: list[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.zero_()
