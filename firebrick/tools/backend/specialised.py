"""A graph compiled for some ranges of its sizes, as one node of autograd's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firebrick.export.exclusion import exclusive
from firebrick.export.symbolic.formulas import value_at
from firebrick.export.torch_compat import backward_keeps_graph, is_transformed, version_of
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import Table
from firebrick.tools.backend.blocks import FEW_BLOCKS, MANY_BLOCKS
from firebrick.tools.backend.building import build_backward, build_forward
from firebrick.tools.backend.checking import EagerCall, Tensors, compare, observed
from firebrick.tools.backend.execution import FailedCheckError, Runner
from firebrick.tools.backend.interface import Interface
from firebrick.tools.backend.interpreter import Modes, apart_from_caller
from firebrick.tools.backend.stats import STATS
from firebrick.tools.backend.tracing import trace_joint
from firebrick.tools.backend.variables import Ranges, Values
from firebrick.tools.verification.observation import Observation
from firebrick.tools.verification.reference.eager import EagerError

_NO_KEY = torch.zeros(2, dtype=torch.int64, device="cpu")
_CHECKED_SIZES = 2  # code with free sizes is compared with eager in this many different calls

Given = tuple[int, ...]
"""The results that have a gradient in a backward pass. With none, it stands for the forward one."""


class _Call(NamedTuple):
    """What a backward pass needs to be checked, or to run in eager."""

    args: Sequence[Any]
    versions: list[int]
    key: Tensor


class Specialisation:
    """The constructor raises unless the forward pass compiles. `check` it before it runs.

    A backward pass is compiled when it is first needed. If that fails, `give_up` gets the reason.
    """

    def __init__(
        self,
        interface: Interface,
        args: Sequence[Any],
        values: Values,
        ranges: Ranges,
        give_up: Callable[[Exception], None],
    ) -> None:
        self.ranges, self._slots, self._give_up = ranges, ranges.slots, give_up
        self._interface, self._modes = interface, Modes.now()
        with apart_from_caller():
            self._joint = joint = trace_joint(interface, args, values, ranges, self._modes)
        if not self.takes(values):
            raise UnsupportedError("these sizes need a program of their own.")
        self.mutated, self._tensors = joint.mutated, joint.tensors
        inputs, results = dict(enumerate(joint.inputs)), dict(enumerate(joint.results))
        self._forward = Runner(build_forward(joint), inputs, results, FEW_BLOCKS)
        self._kept = self._forward.description["kept"]
        self._cloned = sorted(joint.unsaved.intersection(self._kept))
        self._versioned = [n for n in joint.tensors if not args[n].is_inference()]
        self._draws = bool(joint.inputs[len(joint.tensors)].node.users)
        self._backwards: dict[Given, Runner] = {}
        self._checked: dict[tuple[Given, tuple[bool, ...]], set[Table]] = {}
        self._trusted: set[tuple[Given, Table]] = set()
        STATS.programs += 1

    def takes(self, values: Values) -> bool:
        table = self._table(values)
        return self.ranges.takes(values) and all(value_at(x, table) for x in self._joint.needs)

    def supersedes(self, other: "Specialisation") -> bool:
        return self.ranges.covers(other.ranges) and not self._joint.needs

    def check(self, args: Sequence[Any], values: Values) -> None:
        """Raises VerificationError if it differs from eager, or EagerError if eager raises."""
        self._check(args, self._table(values), ())

    def run(self, args: Sequence[Any], values: Values) -> Sequence[Any]:
        """Raises FailedCheckError, and then has changed nothing."""
        joint, table = self._joint, self._table(values) if values else ()
        key = torch.randint(1 << 62, (2,), device="cpu") if self._draws else _NO_KEY
        if joint.cotangents:
            results = self._recorded(args, table, key)
        else:
            results = self._in_order(self._forward.run(self._inputs(args, key), table)[0])
        for place, number in enumerate(self.mutated, len(self._interface.orders)):
            with torch.set_grad_enabled(results[place].requires_grad):
                args[number].copy_(results[place])
        if joint.leaves_grad != self._modes.grad:
            torch.set_grad_enabled(joint.leaves_grad)
        return self._interface.outputs(args, results, values)

    def _recorded(self, args: Sequence[Any], table: Table, key: Tensor) -> Sequence[Tensor]:
        if not torch.is_grad_enabled():  # the graph itself enables them
            with torch.enable_grad():
                return self._recorded(args, table, key)
        if self.mutated:  # the backward pass reads their old values
            args = [x.clone() if n in self.mutated else x for n, x in enumerate(args)]
        call = _Call(args, self._versions(args), key)
        return Firebrick.apply((self, call, table), *map(args.__getitem__, self._joint.gradients))

    def forward(self, context: Any, call: _Call, table: Table) -> tuple[Tensor, ...]:
        inputs = self._inputs(call.args, call.key)
        results, frame = self._forward.run(inputs, table, None, True)
        context.owner, context.call, context.table = self, call, table
        for number in self._cloned:
            inputs[number] = inputs[number].clone()
        context.save_for_backward(frame, *map(inputs.__getitem__, self._kept))
        context.set_materialize_grads(False)
        if len(results) > len(self._joint.cotangents):
            flat = (each for n, each in results.items() if n not in self._joint.cotangents)
            context.mark_non_differentiable(*flat)
        return self._in_order(results)

    def backward(self, context: Any, all_cotangents: Sequence[Tensor | None]) -> Iterator[Any]:
        frame, *kept = context.saved_tensors
        call, table = context.call, context.table
        if not backward_keeps_graph():
            context.call = None
        cotangents = {n: each for n, each in enumerate(all_cotangents) if each is not None}
        gradients: Tensors | None = None if cotangents else {}
        if cotangents and (runner := self._backward(call, table, cotangents)):
            inputs = dict(zip(self._kept, kept, strict=True))
            try:
                gradients = self._gradients(runner, inputs, cotangents, table, frame)
                STATS.backward_calls += 1
            except FailedCheckError:
                pass  # eager raises torch's own error
        if gradients is None:
            gradients = self._in_eager(call, cotangents)
        return map(gradients.get, self._joint.gradients)

    def _backward(self, call: _Call, table: Table, cotangents: Tensors) -> Runner | None:
        """None if this pass has to run in eager."""
        given = tuple(cotangents)
        try:
            if torch.is_grad_enabled():
                raise UnsupportedError("its backward pass is itself differentiated.")
            if not all(map(is_plain, cotangents.values())):
                raise UnsupportedError("its backward pass gets a gradient that is no plain tensor.")
            if (given, table) not in self._trusted:
                self._check(call.args, table, given)
        except (EagerError, FailedCheckError):
            return None
        except Exception as error:
            self._give_up(error)
            return None
        return self._backwards[given]

    def _gradients(
        self,
        runner: Runner,
        inputs: dict[int, Tensor],
        cotangents: Tensors,
        table: Table,
        frame: Any,
    ) -> Tensors:
        for number, cotangent in cotangents.items():
            inputs[len(self._joint.inputs) + number] = cotangent
        return runner.run(inputs, table, frame)[0]

    def _in_eager(self, call: _Call, cotangents: Tensors) -> Tensors:
        if self._versions(call.args) != call.versions:
            raise RuntimeError(
                "This backward pass has to repeat its forward pass in eager torch, but an input "
                "of that has since been changed in place. Change a clone() of it, or change it "
                "after backward()."
            )
        STATS.eager_calls += 1
        with torch.autocast("cpu", enabled=False):
            return self._eager_call(call.args, call.key, cotangents).gradients()

    def _check(self, args: Sequence[Any], table: Table, given: Given) -> None:
        """Compiles the pass if need be, and compares it unless enough calls like this one have."""
        if (given, table) in self._trusted:
            return
        joint = self._joint
        path = tuple(bool(value_at(fact, table)) for fact in joint.doubts)
        with exclusive(), apart_from_caller():
            if given and given not in self._backwards:
                built = build_backward(joint, self._forward.description, given)
                ports = {len(joint.inputs) + n: port for n, port in joint.cotangents.items()}
                ports |= dict(enumerate(joint.inputs))
                self._backwards[given] = Runner(built, ports, joint.gradients, MANY_BLOCKS)
            if len(checked := self._checked.setdefault((given, path), set())) < _CHECKED_SIZES:
                self._compare(args, table, given)
                checked.add(table)
        self._trusted.add((given, table))

    def _compare(self, args: Sequence[Any], table: Table, given: Given) -> None:
        """The cotangents are random, since the caller's could hide a fault behind zeros."""
        generator, cotangents = torch.Generator().manual_seed(0), {}
        for number in given:
            port = self._joint.cotangents[number]
            shape = [int(value_at(size, table)) for size in port.shape]
            cotangents[number] = torch.randn(shape, dtype=port.dtype, generator=generator)
        key = torch.tensor([1, 2])
        compiled = partial(self._observed, key, cotangents, table)
        compare(self._eager_call(args, key, cotangents), compiled)

    def _observed(
        self, key: Tensor, cotangents: Tensors, table: Table, args: Sequence[Any]
    ) -> Observation:
        inputs = self._inputs(args, key)
        results, frame = self._forward.run(inputs, table, saves=True)
        if not cotangents:
            return observed(results, {})
        runner, by_number = self._backwards[tuple(cotangents)], dict(enumerate(inputs))
        return observed(results, self._gradients(runner, by_number, cotangents, table, frame))

    def _eager_call(self, args: Sequence[Any], key: Tensor, cotangents: Tensors) -> EagerCall:
        half = self._joint.half
        return EagerCall(self._interface, self._modes, self.mutated, half, args, key, cotangents)

    def _table(self, values: Values) -> Table:
        return tuple([values[number] for number in self._slots])

    def _inputs(self, args: Sequence[Any], key: Tensor) -> list[Tensor]:
        return [*map(args.__getitem__, self._tensors), key, *self._joint.constants]

    def _versions(self, args: Sequence[Any]) -> list[int]:
        return list(map(version_of, map(args.__getitem__, self._versioned)))

    @staticmethod
    def _in_order(results: Tensors) -> tuple[Tensor, ...]:
        return tuple(map(results.__getitem__, range(len(results))))


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are in the CPU's memory, and no other code would see ops on it."""
    is_dense = tensor.is_cpu and tensor.layout == torch.strided
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and not is_transformed(tensor)


class Firebrick(torch.autograd.Function):
    """Its name shows in a result's `grad_fn`, and in profiles."""

    @staticmethod
    def forward(context: Any, given: tuple[Specialisation, _Call, Table], *_: Tensor) -> Any:
        owner, call, table = given
        return owner.forward(context, call, table)

    @staticmethod
    @torch.compiler.disable  # a compiled function may call backward()
    def backward(context: Any, *cotangents: Tensor | None) -> Any:
        return None, *context.owner.backward(context, cotangents)
