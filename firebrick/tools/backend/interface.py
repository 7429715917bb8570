"""What a graph of dynamo's takes and gives.

Compiled code makes only new tensors, its *results*. An output that shares memory with an input or
with another output is made afterwards, as a view, so that a later write reaches both.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firebrick.export.torch_compat import FakeTensor, base_of, identity_of, tree_leaves
from firebrick.export.trace.tracer import outputs, placeholders
from firebrick.runtime.errors import UnsupportedError
from firebrick.tools.backend.variables import Formula, Values, Variables, example_of, expression_of

Order = tuple[int, ...]
"""A tensor's axes, from the slowest in memory to the fastest."""
_Maker = Callable[[Sequence[Any], Sequence[Tensor], Values], Any]
"""Gives an output from a call's arguments, its results and its variables."""


def order_of(tensor: Tensor) -> Order:
    """An axis that is broadcast or has one element has no place in memory, and stays put."""
    shape, strides = (
        [each.node.hint if isinstance(each, torch.SymInt) else each for each in numbers]
        for numbers in (tensor.shape, tensor.stride())
    )
    placed = [axis for axis in range(tensor.ndim) if shape[axis] > 1 and strides[axis]]
    by_stride = iter(sorted(placed, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in placed else axis for axis in range(tensor.ndim))


def span_of(tensor: Tensor) -> int:
    """How many elements of memory lie from the tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


class Interface:
    """`core` is the graph with only its results as outputs. `orders` has their layouts."""

    def __init__(self, module: fx.GraphModule) -> None:
        graph, self._attributes = _with_attributes_as_inputs(module)
        self.module, inputs = module, placeholders(graph)
        self._kinds = [_kind(getattr(module, name)) for name in self._attributes]
        self.variables = Variables(inputs)
        self.arguments = [self._formulas(example_of(node)) for node in inputs]
        """For each, the formulas of a tensor's shape, or the one of an integer."""
        self._inputs, self._results = inputs, list[fx.Node]()
        self._sharing: dict[int, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            for each in tree_leaves(example_of(node)):
                if isinstance(each, Tensor):
                    self._sharing[_memory(each)].append(node)
        self._outputs = outputs(graph)
        self._makers = list(map(self._maker, self._outputs))
        is_tensor = [isinstance(example_of(node), Tensor) for node in self._results]
        self._are_results = self._outputs == self._results and all(is_tensor)
        self.orders = [
            order_of(value) if isinstance(value, Tensor) else ()
            for value in map(example_of, self._results)
        ]
        self.core, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self.core.graph_copy(graph, copies)
        self.core.output([copies[node] for node in self._results])
        for node in self.core.nodes:  # fake tensors would keep all of dynamo's trace alive
            node.meta = {"stack_trace": node.meta.get("stack_trace")}
        del self._inputs, self._results, self._sharing, self._outputs

    def completed(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Adds the tensors that the graph holds itself. None if one is no longer as it was."""
        if not self._attributes:
            return args
        held = [getattr(self.module, name) for name in self._attributes]
        return (*args, *held) if list(map(_kind, held)) == self._kinds else None

    def outputs(self, args: Sequence[Any], results: Sequence[Tensor], values: Values) -> Any:
        if self._are_results:
            return results[: len(self._makers)]
        return tuple([make(args, results, values) for make in self._makers])

    def _formulas(self, value: Any) -> list[Formula]:
        if isinstance(value, torch.SymInt | int):
            return [self.variables.formula(value)]
        if type(value) is not FakeTensor or value.layout != torch.strided or value.is_nested:
            raise UnsupportedError(f"it takes a {type(value).__name__} that is no plain tensor.")
        return list(map(self.variables.formula, value.shape))

    def _maker(self, node: Any) -> _Maker:
        if not isinstance(node, fx.Node):
            return lambda *_: copy.copy(node)
        if not isinstance(value := example_of(node), Tensor):
            number = self._result(node)
            return lambda _, results, __: results[number].item()
        if value.device.type != "cpu":
            raise UnsupportedError("it gives a tensor that is not on the CPU.")
        sharing = self._sharing[_memory(value)]
        inputs = [each for each in sharing if each.op == "placeholder"]
        if not inputs and len(set(sharing).intersection(self._outputs)) == 1:
            return partial(_of_results, self._result(node))
        if not inputs:
            source = sharing[0]
            _require_whole(example_of(source))
            whole = partial(_of_results, self._result(source))
        else:
            source = _viewed_input(node, inputs, sharing)
            whole = partial(_of_arguments, self._inputs.index(source))
        base = example_of(source)
        _require_plain_view(value, base, sharing)
        if value is base:
            return whole
        formula = self.variables.formula
        shape, strides = list(map(formula, value.shape)), list(map(formula, value.stride()))
        offset = formula(value.storage_offset() - base.storage_offset())
        return _View(whole, shape, strides, offset, value.requires_grad).make

    def _result(self, node: fx.Node) -> int:
        if node not in self._results:
            self._results.append(node)
        return self._results.index(node)


def _of_results(number: int, args: Sequence[Any], results: Sequence[Tensor], _: Values) -> Tensor:
    return results[number]


def _of_arguments(number: int, args: Sequence[Any], results: Sequence[Tensor], _: Values) -> Tensor:
    return args[number]


class _View(NamedTuple):
    whole: _Maker
    shape: list[Formula]
    strides: list[Formula]
    offset: Formula
    requires_grad: bool

    def make(self, args: Sequence[Any], results: Sequence[Tensor], values: Values) -> Tensor:
        base = self.whole(args, results, values)
        shape, strides = ([each(values) for each in own] for own in (self.shape, self.strides))
        offset = base.storage_offset() + self.offset(values)
        with torch.enable_grad():
            base = base if self.requires_grad else base.detach()
            return base.as_strided(shape, strides, offset)


def _memory(tensor: Tensor) -> int:
    return identity_of(tensor.untyped_storage())


def _viewed_input(node: fx.Node, inputs: Sequence[fx.Node], sharing: Sequence[fx.Node]) -> fx.Node:
    """Inputs that share memory in this call need not in the next, so it goes by the graph."""
    while node not in inputs:
        sources = [each for each in node.all_input_nodes if each in sharing]
        if len(sources) != 1:
            raise UnsupportedError("it gives a view of an input that shares memory with another.")
        (node,) = sources
    return node


def _require_whole(base: Any) -> None:
    is_whole = isinstance(base, Tensor) and expression_of(base.untyped_storage().nbytes()) == (
        expression_of(base.numel() * base.itemsize)
    )
    if not is_whole:
        raise UnsupportedError("its outputs share memory that no tensor of the graph covers.")


def _require_plain_view(view: Tensor, base: Tensor, sharing: Sequence[fx.Node]) -> None:
    """Strides must say all about the view: how it reads memory, and where its gradient goes."""
    if (view.dtype, view.is_conj(), view.is_neg()) != (base.dtype, base.is_conj(), base.is_neg()):
        raise UnsupportedError("an output views another tensor as another dtype, or conjugated.")
    # A node that runs a subgraph may be a custom autograd Function.
    sources = (each for node in sharing[1:] for each in node.all_input_nodes)
    is_custom = any(each.op == "get_attr" for each in sources)
    view_root, root = (each if base_of(each) is None else base_of(each) for each in (view, base))
    if view.requires_grad and (is_custom or view_root is not root or not base.requires_grad):
        raise UnsupportedError("an output views another tensor, and has a gradient of its own.")


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _with_attributes_as_inputs(module: fx.GraphModule) -> tuple[fx.Graph, list[str]]:
    """A tensor that is no input could change without compiled code seeing it."""
    for each in module.modules():
        if not isinstance(each, fx.GraphModule):
            raise UnsupportedError(f"dynamo has not traced into its {type(each).__name__}.")
        if each is not module and (names := list(_held_tensors(each))):
            raise UnsupportedError(f"a part of it uses {names[0]}, which is not an input.")
    graph, copies, held = fx.Graph(), dict[fx.Node, fx.Node](), _held_tensors(module)
    for node in placeholders(module.graph):
        copies[node] = graph.node_copy(node)
    for name, nodes in held.items():
        copies |= dict.fromkeys(nodes, lifted := graph.placeholder(name))
        lifted.meta = nodes[0].meta
    graph.output(graph.graph_copy(module.graph, copies))
    return graph, list(held)


def _held_tensors(module: fx.GraphModule) -> dict[str, list[fx.Node]]:
    found = defaultdict(list)
    for node in module.graph.find_nodes(op="get_attr"):
        if not isinstance(getattr(module, node.target), fx.GraphModule):
            found[node.target].append(node)
    return found
