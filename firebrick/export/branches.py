"""What happens when traced code needs a tensor's values: a branch, .item() or a mask."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from firebrick.export import primitives
from firebrick.export.origins import Origin
from firebrick.export.refusals import Refusals
from firebrick.export.tracing import current_tracer, op_name, written_arguments

aten = torch.ops.aten

_NEEDS_VALUE = (
    "Python needs a tensor's value here, as for `if`, .item() or int(), and that value is not "
    "known until the brick runs. Compute both sides and choose with torch.where, or keep the "
    "number a tensor."
)
_NEEDS_SHAPE = (
    "the size of its result depends on the data. Keep the full size and mask instead: for "
    "x[keep].mean(), write torch.where(keep, x, 0).sum() / keep.sum()."
)
_THRESHOLDS = {aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar}
# torch asks these only in order to raise, so the usual answer plus a run-time check will do.
_VALIDATIONS = {aten._is_all_true.default: True, aten._is_any_true.default: False}


class ValueGuard(TorchDispatchMode):
    """Supplies values that are fixed. Refuses the rest, but goes on, to find other refusals."""

    def __init__(self, refusals: Refusals, find_origin: Callable[[], Origin]) -> None:
        super().__init__()
        self._refusals, self._find_origin = refusals, find_origin
        self._tracer = current_tracer()
        self._known: dict[fx.Node, Any] = {}
        self._visited: set[fx.Node] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _VALIDATIONS:
            holds = (args[0] == _VALIDATIONS[op]).all()
            aten._assert_async.msg(holds, "A value failed torch's own validation")
            return torch.full((), _VALIDATIONS[op])
        if _needs_values(op, args):
            return self._from_values(op, args, kwargs)
        try:
            return op(*args, **kwargs)
        except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
            return self._from_values(op, args, kwargs)

    def value_of(self, tensor: Tensor) -> Tensor | None:
        """The tensor's values, if no input, weight or random draw can change them."""
        if not isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        with _disable_current_modes():
            for node in self._tracer.graph.nodes:
                if node not in self._visited:
                    self._visited.add(node)
                    self._evaluate(node)
        slot = get_proxy_slot(tensor, self._tracer, None)
        return self._known.get(slot.proxy.node) if slot else tensor.constant

    def _from_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.index.Tensor and (positions := self._fixed_positions(args[1])):
            return op(args[0], positions)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        values = {id(tensor): self.value_of(tensor) for tensor in tensors}
        if any(value is None for value in values.values()):
            is_shape = torch.Tag.dynamic_output_shape in op.tags
            origin = replace(self._find_origin(), op=op_name(op) if is_shape else "")
            self._refusals.add(origin, _NEEDS_SHAPE if is_shape else _NEEDS_VALUE)
        with _disable_current_modes():

            def real(tensor: Tensor) -> Tensor:
                value = values[id(tensor)]
                return torch.ones(tensor.shape, dtype=tensor.dtype) if value is None else value

            args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
            result = op(*args, **kwargs)
        return tree_map_only(Tensor, aten.lift_fresh_copy.default, result)

    def _fixed_positions(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """The same indices with every mask as positions, if the masks are fixed."""
        positions: list[Tensor | None] = []
        for index in indices:
            if index is None or not _is_mask(index):
                positions.append(index)
            elif (mask := self.value_of(index)) is None:
                return []
            else:
                with _disable_current_modes():
                    found = [axis.clone() for axis in mask.nonzero(as_tuple=True)]
                positions += map(aten.lift_fresh_copy.default, found)
        return positions

    def _evaluate(self, node: fx.Node) -> None:
        known, op = self._known, node.target
        if node.op == "get_attr":
            known[node] = operator.attrgetter(str(op))(self._tracer.root).detach().clone()
        elif not callable(op):
            return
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


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _needs_values(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(map(_is_mask, args[1]))
    return op in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)
