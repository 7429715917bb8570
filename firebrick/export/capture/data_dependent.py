"""Handles traced code that needs a tensor's values: a branch, .item() or a boolean mask."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode, resolve_name

from firebrick.export.decompositions.table import decompositions_for, is_overridden
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.ops import primitives
from firebrick.export.overrides.table import caller
from firebrick.export.source_location import SourceLocation, is_model_code
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    TorchDispatchMode,
    UnsupportedOperatorException,
    aten,
    is_zero_tensor,
    no_dispatch_modes,
    no_function_modes,
    tree_leaves,
    tree_map_only,
)
from firebrick.export.trace.recorder import current_tracer, op_name
from firebrick.export.trace.scalar_indices import ScalarIndices
from firebrick.export.trace.tracer import written_arguments

_NEEDS_VALUE = (
    "Python needs a tensor's value here, as for `if`, .item() or int(), and that value is not "
    "known until the brick runs. Compute both sides and choose with torch.where, or keep the "
    "number a tensor. A float among the example's arguments is such a value too."
)
_NEEDS_SHAPE = (
    "the size of its result depends on the data. Keep the full size and mask instead: for "
    "x[keep].mean(), write torch.where(keep, x, 0).sum() / keep.sum()."
)
_LEAVES_TORCH = (
    "a tensor's values leave torch here, and they are not known until the brick runs. Do this "
    "step with torch's ops, or outside the model."
)
_NO_ADDRESS = (
    "a tensor's memory is used by its address, and a tensor has none until the brick runs. Do this "
    "step with torch's ops, or make it a custom op and use firebrick.register_decomposition."
)
_NO_KERNEL = (
    "this op cannot be traced. Give it a decomposition into torch's ops with "
    "firebrick.register_decomposition."
)
_NO_FAKE = UnsupportedOperatorException
_EXITS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_THRESHOLDS = {aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar}
# torch calls these only to decide whether to raise, so the trace assumes the usual answer and adds
# a run-time check.
_VALIDATIONS = {aten._is_all_true.default: True, aten._is_any_true.default: False}


@contextmanager
def guarding_values(
    diagnostics: Diagnostics, find_location: Callable[[], SourceLocation]
) -> Iterator[Callable[[Tensor], Tensor | None]]:
    """Intercepts ops that need values. Yields a function that gives a constant tensor's values."""
    guard = _ValueGuard(diagnostics, find_location)
    indices = ScalarIndices(lambda index: guard.value_of(index) is not None)
    with guard, _FunctionGuard(guard), indices:
        yield guard.value_of
    indices.finish()


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or "this is not implemented"


class _FunctionGuard(TorchFunctionMode):
    """Handles what the dispatcher never sees: a conversion out of torch, or a failed override."""

    def __init__(self, guard: "_ValueGuard") -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _EXITS:
            # The model's own tensors become their stand-ins on the way down.
            tensor = args[0].detach()
            return self._guard.from_values(function, (tensor, *args[1:]), kwargs, _LEAVES_TORCH)
        if function is Tensor.apply_:
            tensor, change = args
            changed = self._guard.from_values(
                lambda x: x.clone().apply_(change), (tensor.detach(),), {}, _LEAVES_TORCH
            )
            return tensor.copy_(changed)
        is_address = function is Tensor.data_ptr and isinstance(args[0], FakeTensor)
        if is_address and is_model_code(caller().co_filename):
            raise NotImplementedError(_NO_ADDRESS)
        try:
            return function(*args, **kwargs)
        except NotImplementedError as error:
            name = resolve_name(function) or ""
            return self._guard.made_up(function, args, kwargs, first_line(error), name)


class _ValueGuard(TorchDispatchMode):
    """Supplies the values of constant tensors.

    For any other it adds a diagnostic and continues on made-up values, so that one trace finds
    every problem.
    """

    def __init__(
        self, diagnostics: Diagnostics, find_location: Callable[[], SourceLocation]
    ) -> None:
        super().__init__()
        self._diagnostics, self._find_location = diagnostics, find_location
        self._known: dict[fx.Node, Any] = {}
        self._visited: set[fx.Node] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _VALIDATIONS:
            holds = (args[0] == _VALIDATIONS[op]).all()
            aten._assert_async.msg(holds, "A value failed torch's own validation")
            return torch.full((), _VALIDATIONS[op])
        if _needs_values(op, args):
            return self._data_dependent(op, args, kwargs)
        if any(type(x) is Tensor and _is_sparse(x) for x in args):
            self._stop_at_sparse(op)
        if any(map(_lacks_memory, args)):
            raise NotImplementedError(_NO_ADDRESS)
        try:
            return op(*args, **kwargs)
        except (DynamicOutputShapeException, DataDependentOutputException):
            return self._data_dependent(op, args, kwargs)
        except RuntimeError as error:
            if any(map(_is_sparse, args)) or "sparse" in op_name(op):
                self._stop_at_sparse(op)
            # A custom op without a fake implementation fails in several ways.
            if op.namespace == "aten" and not isinstance(error, _NO_FAKE):
                raise
        if is_overridden(op):
            with self:
                return decompositions_for(op)[0](*args, **kwargs)
        return self.made_up(op, args, kwargs, _NO_KERNEL, op_name(op))

    def value_of(self, tensor: Tensor) -> Tensor | None:
        """The tensor's values, if no input, weight or random draw can change them."""
        if not isinstance(tensor, FakeTensor):
            return tensor
        tracer = current_tracer()
        with _real_tensors():
            for node in tracer.graph.nodes:
                if node not in self._visited:
                    self._visited.add(node)
                    self._evaluate(node, tracer.root)
        found = tracer.node_of(tensor)
        return self._known.get(found) if found else tensor.constant

    def from_values(self, op: Any, args: Any, kwargs: Any, reason: str, name: str = "") -> Any:
        """Runs `op` on real values if they are constant, or else reports it with `reason`."""
        values = {id(tensor): self.value_of(tensor) for tensor in _tensors((args, kwargs))}
        if any(value is None for value in values.values()):
            return self.made_up(op, args, kwargs, reason, name)
        return _run_real(op, args, kwargs, lambda tensor: values[id(tensor)])

    def made_up(self, op: Any, args: Any, kwargs: Any, reason: str, name: str) -> Any:
        """Adds a diagnostic for `op`, and returns a dummy result so that tracing can continue."""
        self._diagnostics.add(replace(self._find_location(), op=name), reason)
        for tensor in _tensors((args, kwargs)):
            # Keep the inputs alive. As dead code, their own diagnostics would go unseen.
            aten._assert_async.msg((tensor == tensor).all(), "unreachable")
        result = _run_real(op, args, kwargs, lambda t: torch.ones(t.shape, dtype=t.dtype))
        self._visited.update(filter(None, map(current_tracer().node_of, _tensors(result))))
        return result

    def _stop_at_sparse(self, op: Any) -> NoReturn:
        """Adds a diagnostic and ends the trace, since a sparse result cannot be made up."""
        reason = "this op is not supported for sparse tensors"
        self._diagnostics.add(self._find_location().of(op_name(op)), reason)
        raise RuntimeError(reason)

    def _data_dependent(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.index.Tensor and (positions := self._fixed_positions(args[1])):
            return op(args[0], positions)
        if torch.Tag.dynamic_output_shape in op.tags or op.namespace != "aten":
            return self.from_values(op, args, kwargs, _NEEDS_SHAPE, op_name(op))
        return self.from_values(op, args, kwargs, _NEEDS_VALUE)

    def _fixed_positions(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """The same indices with every mask as positions, if the masks are fixed."""
        positions: list[Tensor | None] = []
        for index in indices:
            if index is None or not _is_mask(index):
                positions.append(index)
            elif (mask := self.value_of(index)) is None:
                return []
            else:
                with no_dispatch_modes():
                    found = [axis.clone() for axis in mask.nonzero(as_tuple=True)]
                positions += map(aten.lift_fresh_copy.default, found)
        return positions

    def _evaluate(self, node: fx.Node, root: torch.nn.Module) -> None:
        known, op = self._known, node.target
        if node.op == "get_attr":
            value = operator.attrgetter(str(op))(root)
            # A fake one comes from outside the body of a scan.
            if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
                known[node] = value.detach().clone()
        elif not callable(op):
            return
        elif is_symbolic((*node.args, *node.kwargs.values(), node.meta.get("val"))):
            pass
        elif op in _THRESHOLDS and self._is_plain_uniform(node.all_input_nodes[0]):
            lowest, highest = op(torch.tensor([0, 1 - 2.0**-primitives.UNIFORM_BITS]), node.args[1])
            if lowest == highest:
                known[node] = lowest.expand(node.meta["val"].shape).clone()
        elif all(source in known for source in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
                known[node] = op(*args, **kwargs)
        if node not in known:
            for written in filter(known.__contains__, written_arguments(node)):
                self._forget_aliases(known[written])

    def _forget_aliases(self, tensor: Tensor) -> None:
        for node, value in list(self._known.items()):
            parts = (part for part in tree_leaves(value) if isinstance(part, Tensor))
            if any(part.untyped_storage() is tensor.untyped_storage() for part in parts):
                del self._known[node]

    @staticmethod
    def _is_plain_uniform(node: fx.Node) -> bool:
        untouched = all(user.target in _THRESHOLDS for user in node.users)
        return node.target is primitives.uniform and untouched


@contextmanager
def _real_tensors() -> Iterator[None]:
    with no_dispatch_modes(), no_function_modes():
        yield


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run_real(op: Any, args: Any, kwargs: Any, real: Callable[[Tensor], Any]) -> Any:
    with _real_tensors():
        args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
        result = op(*args, **kwargs)
    return tree_map_only(Tensor, aten.lift_fresh_copy.default, result)


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def _lacks_memory(value: Any) -> bool:
    """Whether a plain tensor has a null pointer, as a traced one does after passing DLPack."""
    is_plain = type(value) is Tensor and value.is_cpu and not is_zero_tensor(value)
    return (
        is_plain
        and value.numel() > 0
        and value.data_ptr() == value.storage_offset() * value.itemsize
    )


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _needs_values(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(map(_is_mask, args[1]))
    return op in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)
