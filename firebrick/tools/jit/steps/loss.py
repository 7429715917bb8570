"""The loss of a saved step: the user's function, run as far as one objective's backward passes."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.overrides import TorchFunctionMode

from firebrick.export.python_state.places import MISSING
from firebrick.export.torch_compat import FakeTensor
from firebrick.export.trace.floats import Number
from firebrick.tools.jit.cache import inlining
from firebrick.tools.jit.steps.mode import GET_GRAD, SET_GRAD
from firebrick.tools.jit.steps.tape import is_theirs
from firebrick.tools.jit.steps.updates import restorer
from firebrick.tools.jit.steps.variables import Variable


class Stop(BaseException):
    """It passes through the function's own handlers."""


class StepLoss:
    """`run(*batch)` calls the function. Its backward passes from `first` to `last` are the loss.

    The `followed` optimizers, schedulers and scalers do nothing meanwhile, and the `variables` are
    put back afterwards.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        names: Sequence[str],
        backwards: range,
        followed: Sequence[Any],
        variables: Sequence[Variable],
    ) -> None:
        self._run, self._backwards = run, backwards
        self._followed, self._variables = followed, variables
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in ("_", *names)])

    def __call__(self, model: nn.Module, /, *batch: Any) -> Tensor:
        buffers = [(each, each.detach().clone()) for each in model.buffers() if self._backwards[0]]

        def forget_writes() -> None:
            """An earlier objective makes the writes up to its own backward pass."""
            for buffer, old in buffers:
                buffer.data.copy_(old)

        with ExitStack() as stack:
            for each in self._followed:
                stack.enter_context(patch.dict(vars(each), _idle_methods(each)))
                for group in getattr(each, "param_groups", ()):
                    stack.callback(restorer(group))
            for variable in self._variables:
                stack.callback(_put_back, variable, variable.get())
            for p in model.parameters():
                stack.callback(p.requires_grad_, p.requires_grad)
            stack.enter_context(inlining())
            if len(self._backwards) > 1:
                # After a backward pass the function may overwrite what that needs, such as labels.
                copy = torch.autograd.graph.saved_tensors_hooks(_copied, lambda each: each)
                stack.enter_context(copy)
            with suppress(Stop), _Collecting(self._backwards, forget_writes) as mode:
                self._run(*batch)
        return sum(mode.losses[1:], mode.losses[0])


class _Collecting(TorchFunctionMode):
    def __init__(self, wanted: range, before_first: Callable[[], None]) -> None:
        super().__init__()
        self.losses: list[Tensor] = []
        self._wanted, self._before_first, self._count = wanted, before_first, 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (GET_GRAD, SET_GRAD):
            return None
        is_item = function is Tensor.item and is_theirs(sys._getframe(1))
        if is_item and isinstance(value := args[0].detach().reshape(()), FakeTensor):
            # Such a number is usually for a log, and so is left out of the brick.
            return Number(value.double() if value.is_floating_point() else value.long())
        if function not in (Tensor.backward, torch.autograd.backward):
            return function(*args, **(kwargs or {}))
        if self._count in self._wanted:
            self.losses.append((args[0] if isinstance(args[0], Tensor) else args[0][0]).clone())
        self._count += 1
        if self._count == self._wanted.start:
            self._before_first()
        if self._count == self._wanted.stop:
            raise Stop
        return None


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _idle_methods(owner: Any) -> dict[str, Any]:
    names = ("step", "unscale_", "update") if isinstance(owner, GradScaler) else ("step",)
    methods: dict[str, Any] = dict.fromkeys(names, lambda *args, **kwargs: None)
    return methods | {"scale": lambda outputs: outputs} if len(names) > 1 else methods


def _put_back(variable: Variable, old: Any) -> None:
    if old is not MISSING:
        variable.set(old)
    else:
        variable.place.write({k: v for k, v in variable.place.read().items() if k != variable.key})
