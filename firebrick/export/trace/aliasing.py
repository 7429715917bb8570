"""Which tensors share memory. A call may change that for itself, and a brick's state cannot."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import identity_of
from firebrick.export.trace.fake_cache import is_fake
from firebrick.export.trace.recorder import current_tracer

_ASSIGN_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SAME_MEMORY = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class DataAssignments(TorchFunctionMode):
    """Follows `tensor.data = value`, which is no op: the tensor takes the value's memory."""

    def __init__(self, arguments: Collection[Tensor]) -> None:
        super().__init__()
        self._arguments = set(map(id, arguments))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function != _ASSIGN_DATA:
            return function(*args, **(kwargs or {}))
        tensor, value, recorder = args[0], args[1].detach(), current_tracer()
        own, new = recorder.node_of(tensor), recorder.node_of(value)
        is_ours = own and own.op != "get_attr" and id(tensor) not in self._arguments
        if is_ours and new and is_fake(tensor) and is_fake(value):
            tensor.data, tensor.constant = value, None
            return recorder.rebind(tensor, _source(new))
        # It belongs to the caller, so the trace must show a write, to be judged like any other.
        if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
            raise NotImplementedError("assigning to .data changes a tensor's shape or dtype")
        tensor.data.copy_(value)
        return None


def _source(node: fx.Node) -> fx.Node:
    """Skips detaches, so that a tensor that gets its own data back counts as unchanged."""
    while node.target in _SAME_MEMORY and node.all_input_nodes[0].op != "get_attr":
        node = node.all_input_nodes[0]
    return node


@dataclass
class Sharing:
    """What all the calls of a recipe do to the state's memory, by the names of its tensors."""

    tied: set[tuple[str, str]] = field(default_factory=set)  # left over the same memory
    trained: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # in place
    rebound: set[str] = field(default_factory=set)  # replaced in their module by another tensor
    held: set[str] = field(default_factory=set)  # used other than through their module

    def add_ties(self, state: Mapping[str, Tensor]) -> None:
        """`state` is as a traced call leaves it."""
        by_memory: dict[int, list[str]] = {}
        for name, tensor in state.items():
            if is_fake(tensor):
                by_memory.setdefault(identity_of(tensor.untyped_storage()), []).append(name)
            else:
                self.tied.add((name, "a tensor outside the state"))
        for names in by_memory.values():
            pairs = itertools.combinations(names, 2)
            self.tied |= {(a, b) for a, b in pairs if _overlap(state[a], state[b])}

    def problems(self) -> Iterator[tuple[str, ...]]:
        """A message with a field for each name, and then those names."""
        for pair in sorted(self.tied):
            if (self.trained | self.written) & set(pair):
                yield (
                    "a call leaves {} and {} over the same memory, which is then trained or "
                    "written in place; a brick would change only one of them. Assign a clone(), "
                    "use copy_(), or tie them before building.",
                    *pair,
                )
        for name in sorted(self.rebound & self.trained):
            yield (
                "a call binds {} to another tensor, while the optimizer goes on training the old "
                "one. Write it with copy_(), or bind it before building.",
                name,
            )
        for name in sorted(self.rebound & self.held):
            yield (
                "a call binds {} to a new tensor, while a closure or another attribute goes on "
                "using the old one. Write it with copy_(), or keep a clone() in the other place.",
                name,
            )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage share an element. It compares addresses, not values."""
    if is_symbolic((first, second)):
        return True
    start = np.zeros(1, np.uint8)

    def addresses(x: Tensor) -> np.ndarray:
        offset = int(x.storage_offset()) * x.itemsize
        first_byte = np.lib.stride_tricks.as_strided(start, (2,), (offset,))[1:]
        strides = [stride * x.itemsize for stride in x.stride()]
        return np.lib.stride_tricks.as_strided(first_byte, (*x.shape, x.itemsize), (*strides, 1))

    return np.shares_memory(addresses(first), addresses(second))
