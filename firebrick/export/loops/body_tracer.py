"""One iteration of a loop, run once under a recorder of its own.

The tensors of that run keep their autograd graph. The backward loop's body is recorded by
differentiating that graph, so the user's Python runs once and autograd's own rules apply.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from firebrick.export.loops import primitive
from firebrick.export.loops.body_codec import dims_in, encode
from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import (
    FakeTensor,
    active_fake_mode,
    aten,
    function_mode_count,
    has_saved_tensors_hooks,
    in_forward_mode,
    in_func_transform,
    mapping_function_arguments,
    no_dispatch_modes,
    no_function_modes,
    pop_function_mode,
    push_function_mode,
    tree_map_only,
)
from firebrick.export.trace.recorder import Recorder, current_tracer, is_tracing
from firebrick.export.trace.tracer import view_base, written_arguments

_CHECKS = {aten._assert_async.default, aten._assert_async.msg}


def is_recording() -> bool:
    """Whether a scan can be recorded as one op. Otherwise it is unrolled.

    It cannot under vmap or torch.func.grad, whose tensors wrap the recorded ones, nor in forward
    mode, for which the op has no rule.
    """
    is_forward = in_forward_mode()
    return is_tracing() and not (in_func_transform() or is_forward)


class Iteration:
    """Maps `carry` and `x` to `new_carry` and `y`. It may use the values of its `parent`."""

    def __init__(self, parent: "Iteration | None" = None) -> None:
        self.carry: list[Tensor] = []
        self.x: list[Tensor] = []
        self.new_carry: list[Tensor] = []
        self.y: list[Tensor] = []
        self.closed: dict[int, tuple[Tensor, Tensor]] = dict(parent.closed) if parent else {}
        """By id, the tensors from outside that need gradients, and the leaves that replace them."""
        self._recorder = Recorder(current_tracer().find_location)
        self.recorders: list[Recorder] = [*(parent.recorders if parent else []), self._recorder]
        self.copies: dict[int, Tensor] = dict(parent.copies) if parent else {}

    def input(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        fake_mode = active_fake_mode()
        with _unrecorded():
            meta = torch.empty(shape, dtype=dtype, device="meta")
            tensor = FakeTensor(fake_mode, meta, torch.device("cpu"))
            self._recorder.add_input(tensor)
            return tensor.requires_grad_(torch.is_grad_enabled() and is_differentiable(tensor))

    @contextmanager
    def recording(self) -> Iterator[None]:
        # A checkpoint around the loop could not recompute what the body saves, so bypass its hooks.
        has_hooks = has_saved_tensors_hooks()
        keeping = saved_tensors_hooks(Tensor.detach, lambda x: x) if has_hooks else nullcontext()
        with self._recorder, keeping:
            yield
        for node in self._recorder.graph.nodes:
            for base in map(view_base, written_arguments(node)):
                # A direct write has rebound the tensor to its own node, in this iteration's graph.
                source = self._source(base)
                is_rebound = base.op == "get_attr" and source.graph is base.graph
                if source.op == "get_attr" or is_rebound:
                    raise NotImplementedError(
                        f"the body of this scan writes to a tensor from outside it, such as a "
                        f"buffer, at {node.meta['location'].brief}. Carry the value through the "
                        "loop, and write it afterwards."
                    )

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Ends the autograd graph of what runs inside at the iteration's own leaves."""
        with mapping_function_arguments(_through_iterations), _innermost(_Leaves()):
            _open.iterations.append(self)
            try:
                yield
            finally:
                _open.iterations.pop()
        with _unrecorded():
            inputs = [*self.carry, *self.x, *(leaf for _, leaf in self.closed.values())]
            if any(leaf.grad is not None for leaf in inputs):
                raise NotImplementedError(
                    "the body of this scan calls backward(). Use torch.autograd.grad, or return "
                    "the loss in y and call backward after the loop."
                )

    def leaf_for(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.closed:
            with _unrecorded():
                self.closed[id(tensor)] = tensor, tensor.detach().requires_grad_()
        return self.closed[id(tensor)][1]

    def leaves_behind(self, result: Tensor) -> set[int]:
        """The ids of the leaves to which a gradient of `result` flows."""
        if result.grad_fn is None:
            return {id(result)} if result.requires_grad else set()
        seen, waiting, found = set[Any](), [result.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions if following]
                if (leaf := getattr(node, "variable", None)) is not None:
                    if not self.owns(leaf):
                        raise NotImplementedError(
                            "the body of this scan uses a tensor that needs a gradient in a way "
                            "that Firebrick cannot follow. Pass it in the carry. If it goes to a "
                            "custom autograd Function, call that as MyFunction.apply(...)."
                        )
                    found.add(id(leaf))
        return found

    def loop(
        self, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
    ) -> list[Tensor]:
        """Add the op that repeats this iteration to the trace around it."""
        results = [self._node(tensor) for tensor in (*self.new_carry, *self.y)]
        nodes = [node for recorder in self.recorders for node in recorder.graph.nodes]
        aliases = {node: self._source(node) for node in nodes if node.op == "get_attr"}
        needed = set(results)
        for node in reversed(nodes):
            is_check = node.target in _CHECKS and node.graph is self._recorder.graph
            if node in needed or is_check or written_arguments(node):
                needed.update([node, *(aliases.get(n, n) for n in node.all_input_nodes)])
        used = {n: x for n, x in zip(map(self._node, self.x), xs, strict=True) if n in needed}
        closed = [node for node in nodes if node in needed and node.op == "get_attr"]
        calls = [node for node in nodes if node in needed and node.op == "call_function"]
        inputs = [*map(self._node, self.carry), *used, *closed]
        values = [self._copy(node.meta["val"]) for node in closed]
        # Complex tensors pass in and out of the body as pairs of reals.
        arguments = [list(map(_as_pairs, part)) for part in (carry, used.values(), values)]
        pairs = fx.Graph()
        for number, node in enumerate(inputs):
            if node.meta["val"].is_complex():
                inputs[number] = pairs.placeholder("pairs")
                inputs[number].meta["val"] = _pairs_like(node.meta["val"])
                whole = _call(pairs, aten.view_as_complex.default, inputs[number], node.meta["val"])
                aliases = {n: whole if s is node else s for n, s in aliases.items()} | {node: whole}
                calls.insert(0, whole)
        for number, node in enumerate(results):
            if (example := node.meta["val"]).is_complex():
                results[number] = _call(
                    pairs, aten.view_as_real.default, node, _pairs_like(example)
                )
                calls.append(results[number])
        body = encode(inputs, calls, results, aliases)
        found = primitive.scan(body, *arguments, length, reverse, dims_in(body))
        return [
            torch.view_as_complex(result).clone() if own.is_complex() else result
            for result, own in zip(found, (*self.new_carry, *self.y), strict=True)
        ]

    def owns(self, tensor: Tensor) -> bool:
        nodes = (recorder.node_of(tensor) for recorder in self.recorders)
        return any(node is not None and node.op != "get_attr" for node in nodes) or any(
            tensor is leaf for _, leaf in self.closed.values()
        )

    def _node(self, tensor: Tensor) -> fx.Node:
        nodes: Iterable[Any] = (recorder.node_of(tensor) for recorder in reversed(self.recorders))
        return self._source(next(filter(None, nodes)))

    def _source(self, node: fx.Node) -> fx.Node:
        """Resolves a constant node to the parent iteration's node that computed it, if any."""
        if node.op != "get_attr":
            return node
        found = (recorder.node_of(node.meta["val"]) for recorder in self.recorders)
        return next(filter(None, found), node)

    def _copy(self, value: Any) -> Tensor:
        """Copies a closed-over tensor: backward runs the body again, and needs its old values."""
        if not isinstance(value, Tensor):
            raise NotImplementedError(f"the body of a scan cannot use a {type(value).__name__}")
        if id(value) not in self.copies:
            outside = next((t for t, leaf in self.closed.values() if leaf is value), value)
            self.copies[id(value)] = outside.clone()
        return self.copies[id(value)]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _pairs_like(z: Tensor) -> Tensor:
    with _unrecorded():
        like = torch.empty_strided(z.shape, z.stride(), dtype=z.dtype, device="meta")
        return torch.view_as_real(torch.empty_like(like))


def _call(graph: fx.Graph, op: Any, argument: fx.Node, example: Tensor) -> fx.Node:
    node = graph.call_function(op, (argument,))
    node.meta.update(val=example, location=SourceLocation())
    return node


class _OpenIterations(threading.local):
    def __init__(self) -> None:
        self.iterations: list[Iteration] = []


_open = _OpenIterations()


def _through_iterations(value: Any) -> Any:
    """Replaces a tensor from outside by a leaf of each scan that it enters, outermost first."""
    with no_function_modes():
        if not isinstance(value, FakeTensor) or not value.requires_grad:
            return value
        owners = [
            number for number, iteration in enumerate(_open.iterations) if iteration.owns(value)
        ]
    for iteration in _open.iterations[max(owners, default=-1) + 1 :]:
        value = iteration.leaf_for(value)
    return value


class _Leaves(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, _through_iterations, (args, kwargs or {}))
        return function(*args, **kwargs)


@contextmanager
def _innermost(mode: TorchFunctionMode) -> Iterator[None]:
    """Enters `mode` below the others, so that it sees the traced tensors that they swap in."""

    def below_others(change: Any) -> None:
        others = [pop_function_mode() for _ in range(count)]
        change()
        for other in reversed(others):
            push_function_mode(other)

    count = function_mode_count()
    below_others(lambda: push_function_mode(mode))
    try:
        yield
    finally:
        below_others(pop_function_mode)


@contextmanager
def _unrecorded() -> Iterator[None]:
    with no_function_modes(), no_dispatch_modes():
        yield
