"""Runs a step for the check's sake, lists all that it leaves, and then takes it back."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.optim import Optimizer

from firebrick.export.python_state.places import SCALARS
from firebrick.tools.jit.steps.example import Example
from firebrick.tools.jit.steps.structure import flatten
from firebrick.tools.jit.steps.trace import Trace
from firebrick.tools.jit.steps.updates import restorer


class Rehearsal:
    """`trace` says which tensors and variables a call like `example` changes."""

    def __init__(self, trace: Trace, example: Example) -> None:
        self.reach, self._trace, state = example.reach(), trace, trace.context.state
        self._own: list[tuple[str, Any]] = [(x.name, x.real) for x in state.sources[0].slots]
        self._written: list[tuple[str, Any]] = [
            (x.name, x.real) for x in trace.changed if not x.moves
        ]
        self._eager = list(dict.fromkeys(trace.context.events.eager))
        self._given: list[tuple[str, Any]] = []
        self._starts: dict[int, Tensor] = {}

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for _, tensor in self._own if tensor.requires_grad]

    @contextmanager
    def undone(self, disturb: Callable[[Tensor], Any] | None = None) -> Iterator[None]:
        """`disturb` changes each trained tensor in place, for this run only."""
        reach, trained = self.reach, self.trained if disturb else []
        tensors = [tensor for _, tensor in self._written] + trained
        tensors += [get() for _, get in self._trace.context.state.getters]
        tensors += [tensor.grad for _, tensor in self._own if tensor.grad is not None]
        with ExitStack() as stack:
            stack.callback(reach.snapshot.restore)
            stack.callback(reach.behind_the_tape().restore)
            for generator in reach.generators:
                stack.callback(generator.set_state, generator.get_state())
            for _, tensor in self._own:
                stack.callback(_give_gradient, tensor, tensor.grad)
            for table in self._tables():
                stack.callback(restorer(table))
                tensors += [each for each in table.values() if isinstance(each, Tensor)]
            for owner in self._eager:
                stack.enter_context(patch.dict(vars(owner), step=partial(self._instead, owner)))
            self._given, saved = [], {}
            for tensor in {id(each): each for each in tensors}.values():
                saved[id(tensor)] = tensor.detach().clone()
                stack.callback(_put_back, tensor, tensor.data, saved[id(tensor)])
            for tensor in trained if disturb else ():
                saved[id(tensor)] = disturb(tensor.data).clone()  # type: ignore[misc]
            self._starts = {id(tensor): saved[id(tensor)] for _, tensor in self._written}
            stack.callback(self._starts.clear)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            yield

    def observed(self, result: Any) -> Iterator[tuple[str, Any, Tensor | None]]:
        """Each value that the call has left, with a distinct name and, if written, its start."""
        counts: dict[str, int] = {}
        for name, value in self._values(result):
            counts[name] = counts.get(name, 0) + 1
            yield (
                name + f" ({counts[name]})" * (counts[name] > 1),
                value,
                self._starts.get(id(value)),
            )

    def _tables(self) -> Iterator[dict[Any, Any]]:
        stepped = {id(x.subject) for x in self._trace.context.events if x.kind == "step"}
        for optimizer in self.reach.of_type(Optimizer):
            yield from optimizer.param_groups
            if id(optimizer) in stepped and optimizer not in self._eager:
                yield from (vars(optimizer), optimizer.state, *optimizer.state.values())

    def _instead(self, owner: Any, *args: Any, **kwargs: Any) -> None:
        """Nothing is known of what such a step changes, so it is not made. Its inputs are noted."""
        groups = getattr(owner, "param_groups", ())
        given = [*args, *kwargs.values(), *(group.get("lr") for group in groups)]
        for value in (*given, *(p.grad for group in groups for p in group["params"])):
            copy = value.detach().clone() if isinstance(value, Tensor) else value
            self._given.append((f"an input of {type(owner).__name__}.step", copy))

    def _values(self, result: Any) -> Iterator[tuple[str, Any]]:
        trace, reach = self._trace, self.reach
        yield "the form of its result", flatten(result, leaves := list[Any]())
        yield from (("its result", leaf) for leaf in leaves)
        yield from (*self._written, *self._given)
        yield from ((name, get()) for name, get in trace.context.state.getters)
        yield from ((variable.name, variable.get()) for variable in trace.written)
        for name, tensor in self._own:
            yield f"{name}.grad", tensor.grad
            yield f"{name}.requires_grad", tensor.requires_grad
        for generator in reach.generators:
            yield "the random numbers that it draws", generator.get_state().numpy().tobytes()
        for owner, _ in reach.followed:
            kind = type(owner).__name__
            if not isinstance(owner, Optimizer):
                items = vars(owner).items()
                yield from ((f"{kind}.{k}", v) for k, v in items if isinstance(v, SCALARS))
                continue
            for group in owner.param_groups:
                yield from ((f"{kind}'s {k}", v) for k, v in group.items() if k != "params")
                for p in group["params"] if owner not in self._eager else ():
                    name, items = (
                        reach.names.get(id(p), "a parameter"),
                        owner.state.get(p, {}).items(),
                    )
                    yield from (
                        (f"{key} of {name}", _alike(v)) for key, v in items if v is not None
                    )


def _alike(value: Any) -> Any:
    """A step may leave a plain number where at other times it leaves a tensor of rank 0."""
    is_scalar = isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex()
    return float(value) if is_scalar or type(value) is int else value


def _give_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    """torch rejects one that is left from before `.data` got another shape or dtype."""
    if gradient is None or (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient
    else:
        own, gradient.data = gradient.data, tensor.data
        tensor.grad, gradient.data = gradient, own


def _put_back(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    data.copy_(values)
    tensor.data = data
