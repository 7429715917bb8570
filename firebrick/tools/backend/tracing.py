"""Traces a graph of dynamo's and its backward pass together, with Firebrick's own overrides."""

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from firebrick.compile.ir.affine import inverse
from firebrick.compile.lowering.graph import is_primitive
from firebrick.export.capture.data_dependent import guarding_values
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.ops.autocast import PRECISIONS
from firebrick.export.overrides.table import traceable
from firebrick.export.passes.decompose import Decomposer
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import shape_of, size_of, symint
from firebrick.export.symbolic.formulas import Formula
from firebrick.export.symbolic.questions import Inquiry, inquiring
from firebrick.export.torch_compat import running_autograd_node
from firebrick.export.trace import tracer
from firebrick.export.trace.fake_cache import sharing_results
from firebrick.export.trace.floats import Number, numbers_as_floats
from firebrick.export.trace.recorder import current_tracer
from firebrick.export.trace.rng import counter_randomness
from firebrick.export.trace.size_numbers import sizes_as_numbers, tensor_of
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import FreeDim
from firebrick.runtime.sizes import is_free
from firebrick.tools.backend.interface import Interface, Order, order_of
from firebrick.tools.backend.interpreter import Interpreter, Modes
from firebrick.tools.backend.variables import Ranges, Values

# A smaller input is copied, which takes less time than binding code to a new address.
_LEAST_BOUND_BYTES = 1 << 20
_BOUND_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8}


class Port(NamedTuple):
    """A tensor as torch sees it. The graph's `node` is the same with its axes in `order`."""

    node: fx.Node
    dtype: torch.dtype
    order: Order
    is_bound: bool = False  # code reads this input where torch keeps it

    @property
    def shape(self) -> list[int]:
        stored = shape_of(self.node.meta["val"].shape)
        return [stored[axis] for axis in inverse(self.order)]


@dataclass
class Joint:
    """Both passes of a graph, in primitive ops."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    inputs: list[Port] = field(default_factory=list)  # the tensors, the random key, the constants
    results: list[Port] = field(default_factory=list)  # then the new values of `mutated`
    cotangents: dict[int, Port] = field(default_factory=dict)  # by the number of the result
    gradients: dict[int, Port] = field(default_factory=dict)  # by the number of the argument
    tensors: list[int] = field(default_factory=list)  # the arguments that are tensors
    mutated: list[int] = field(default_factory=list)
    # Inputs that autograd would not save, so that the caller may write to them before `backward`.
    unsaved: set[int] = field(default_factory=set)
    constants: list[Tensor] = field(default_factory=list)
    dims: list[FreeDim] = field(default_factory=list)
    # What the trace took for granted of the sizes: facts that must hold, and ones that ops asked.
    needs: list[Formula] = field(default_factory=list)
    doubts: list[Formula] = field(default_factory=list)
    half: str | None = None
    leaves_grad: bool = False


@sharing_results()
def trace_joint(
    interface: Interface, args: Sequence[Any], values: Values, ranges: Ranges, modes: Modes
) -> Joint:
    """Raises a BuildError, or torch's own error, if the graph cannot be traced for these ranges."""
    detours = False, False
    while True:
        run = _Run(interface, args, values, ranges, modes)
        with (
            inquiring(run.joint.dims, [values[n] for n in ranges.slots]) as inquiry,
            warnings.catch_warnings(action="ignore"),  # dynamo has given the ones that hold
        ):
            inquiry.converts, inquiry.in_plain_ops = detours
            try:
                return run.traced(inquiry)
            except Exception:
                if detours == (inquiry.converts, inquiry.in_plain_ops):
                    raise
                detours = inquiry.converts, inquiry.in_plain_ops


class _Run:
    def __init__(
        self,
        interface: Interface,
        args: Sequence[Any],
        values: Values,
        ranges: Ranges,
        modes: Modes,
    ) -> None:
        self._interface, self._args, self._ranges, self._modes = interface, args, ranges, modes
        self._diagnostics, self._floats = Diagnostics(), dict[int, Any]()
        self._interpreter = Interpreter(interface.module, interface.core)
        self.joint = Joint(dims=ranges.dims(values))
        self.joint.tensors = [n for n, each in enumerate(args) if isinstance(each, Tensor)]
        self._values = ranges.symbolic(values)
        self._orders = {number: order_of(args[number]) for number in self.joint.tensors}
        self._outputs: list[tuple[torch.dtype, Order]] = []
        self._differentiable: list[int] = []
        self._differentiated: list[int] = []

    def traced(self, inquiry: Inquiry) -> Joint:
        self._inquiry, examples = inquiry, []
        for number, order in self._orders.items():
            formulas = self._interface.arguments[number]
            shape = [symint(formulas[axis](self._values)) for axis in order]
            examples.append(torch.empty(shape, dtype=self._args[number].dtype, device="meta"))
        try:
            module = tracer.trace(
                self._run, [*examples, torch.zeros(2, dtype=torch.int64)], self._locate
            )
        except Exception as error:
            if inquiry.refusal:
                raise inquiry.refusal from error
            self._diagnostics.raise_if_any()  # after one, the trace ran on made-up values
            raise
        if inquiry.refusal:
            raise inquiry.refusal
        self.joint.needs, self.joint.doubts = list(inquiry.branches), list(inquiry.doubts)
        with inquiring(self.joint.dims):
            self._decompose(tracer.functional(module))
        self._diagnostics.raise_if_any()
        return self.joint

    def _locate(self) -> SourceLocation:
        in_backward = running_autograd_node() is not None
        return SourceLocation(backward=True) if in_backward else self._interpreter.location

    def _run(self, *fakes: Tensor) -> list[Tensor]:
        *stored, key = fakes
        leaves = {n: self._leaf(n, x) for n, x in zip(self.joint.tensors, stored, strict=True)}
        args = [self._argument(number, leaves.get(number)) for number in range(len(self._args))]
        floats = self._float_arguments(args)
        self._interpreter = Interpreter(self._interface.module, self._interface.core, floats)
        with (
            traceable(nn.Module()),
            guarding_values(self._diagnostics, self._locate) as value_of,
            counter_randomness(key, value_of),
            sizes_as_numbers(self._inquiry, []),
            numbers_as_floats() if Number in map(type, floats.values()) else nullcontext(),
        ):
            results = self._forward(args)
            count = len(current_tracer().graph.nodes)
            gradients = self._backward(results, leaves)
        self._find_unsaved(list(current_tracer().graph.nodes)[count:])
        return [*results, *gradients]

    def _leaf(self, number: int, stored: Tensor) -> Tensor:
        tensor = _permuted(stored, inverse(self._orders[number]))
        leaf = tensor if tensor is stored else tensor.detach()
        return leaf.requires_grad_(self._args[number].requires_grad)

    def _argument(self, number: int, leaf: Tensor | None) -> Any:
        if leaf is None:
            return symint(self._interface.arguments[number][0](self._values))
        # Autograd allows no write to a leaf.
        is_activation = leaf.requires_grad and not isinstance(self._args[number], nn.Parameter)
        return leaf.clone() if is_activation else leaf

    def _float_arguments(self, args: Sequence[Any]) -> dict[int, Any]:
        floats = {}
        for variable, (low, high, _) in zip(self._interface.variables, self._ranges, strict=True):
            if variable.is_float:
                tensor = args[variable.argument]
                floats[id(tensor)] = Number(tensor) if low < high else low
        return floats

    def _forward(self, args: Sequence[Any]) -> list[Tensor]:
        joint, recorder = self.joint, current_tracer()
        tensors = {number: args[number] for number in joint.tensors}
        before = {n: (_layout(x), x.grad_fn, recorder.node_of(x)) for n, x in tensors.items()}
        self._memories = {n: tracer.view_base(node) for n, (*_, node) in before.items() if node}
        results = list(map(_as_tensor, self._interpreter.results(args, self._modes)))
        joint.leaves_grad, orders = self._interpreter.leaves_grad, list(self._interface.orders)
        writes = (each for node in recorder.graph.nodes for each in tracer.written_arguments(node))
        written = set(map(tracer.view_base, writes))
        for number, (layout, history, _) in before.items():
            if _layout(tensor := tensors[number]) != layout:
                raise UnsupportedError("it changes the shape or the strides of an input.")
            if self._memories[number] in written:
                joint.mutated.append(number)
                results.append(tensor.detach() if tensor.grad_fn is history else tensor)
                orders.append(self._orders[number])
        self._outputs = [(each.dtype, order) for each, order in zip(results, orders, strict=True)]
        return list(map(_permuted, results, orders))

    def _backward(self, results: Sequence[Tensor], leaves: dict[int, Tensor]) -> list[Tensor]:
        self._differentiable = [n for n, each in enumerate(results) if each.requires_grad]
        if not (roots := [results[number] for number in self._differentiable]):
            return []
        # Only now are their shapes known, so these inputs come in the middle of the graph.
        cotangents = [torch.empty(each.shape, dtype=each.dtype) for each in roots]
        for each in cotangents:
            current_tracer().add_input(each)
        wanted = {number: leaf for number, leaf in leaves.items() if leaf.requires_grad}
        found = torch.autograd.grad(roots, list(wanted.values()), cotangents, allow_unused=True)
        gradients = {n: each for n, each in zip(wanted, found, strict=True) if each is not None}
        self._differentiated = list(gradients)
        return [_permuted(each, self._orders[number]) for number, each in gradients.items()]

    def _find_unsaved(self, backward: Sequence[fx.Node]) -> None:
        read = {tracer.view_base(each) for node in backward for each in node.all_input_nodes}
        for place, number in enumerate(self.joint.tensors):
            is_weight = isinstance(self._args[number], nn.Parameter)
            if not is_weight and self._memories[number] not in read:
                self.joint.unsaved.add(place)

    def _decompose(self, module: fx.GraphModule) -> None:
        joint, decomposer = self.joint, Decomposer(is_primitive, {}, self._diagnostics)
        given = tracer.placeholders(module.graph)
        sources = [decomposer.placeholder(node.meta["val"]) for node in given]
        decomposer.finish(decomposer.inline(module, sources))
        joint.graph, ends, starts = (
            decomposer.graph,
            tracer.outputs(decomposer.graph),
            iter(sources),
        )
        for number in joint.tensors:
            real = self._args[number]
            is_weight = isinstance(real, nn.Parameter)
            joint.inputs.append(_input(next(starts), real.dtype, self._orders[number], is_weight))
        joint.inputs.append(Port(next(starts), torch.int64, (0,)))
        for node, constant in decomposer.constants.items():
            if node.users:
                joint.constants.append(constant.clone(memory_format=torch.contiguous_format))
                joint.inputs.append(_input(node, constant.dtype, tuple(range(constant.ndim)), True))
        joint.results = [Port(node, *kind) for node, kind in zip(ends, self._outputs, strict=False)]
        for number in self._differentiable:
            joint.cotangents[number] = _input(next(starts), *self._outputs[number], False)
        for number, node in zip(self._differentiated, ends[len(joint.results) :], strict=True):
            joint.gradients[number] = Port(node, self._args[number].dtype, self._orders[number])
        halves = decomposer.dtypes_16_bit
        joint.half = next((name for name, half in PRECISIONS.items() if half in halves), None)


def _input(node: fx.Node, dtype: torch.dtype, order: Order, is_weight: bool) -> Port:
    count = math.prod(shape_of(node.meta["val"].shape))
    is_bound = dtype in _BOUND_DTYPES and not is_free(count) and count > 0
    is_bound = is_bound and (is_weight or count * dtype.itemsize >= _LEAST_BOUND_BYTES)
    return Port(node, dtype, order, is_bound)


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else tensor.permute(*order)


def _layout(tensor: Tensor) -> Any:
    return shape_of(tensor.shape), shape_of(tensor.stride())


def _as_tensor(result: Any) -> Tensor:
    if type(result) is Number:
        return result.tensor
    return result if isinstance(result, Tensor) else tensor_of(size_of(result))
