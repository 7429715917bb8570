"""A record of the ops of an eager run, to compare with a captured graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import TorchDispatchMode, tree_leaves
from firebrick.export.trace.recorder import op_name


@dataclass
class LoggedOp:
    location: SourceLocation
    summary: Any


class OpLog(TorchDispatchMode):
    """Keeps `summarise(number, result, inputs)` for each op that computes something."""

    def __init__(self, summarise: Callable[[int, Tensor, list[Tensor]], Any]) -> None:
        super().__init__()
        self.ops: list[LoggedOp] = []
        self.first_use: dict[str, SourceLocation] = {}
        """Where each tensor of the state is first used."""
        self._summarise = summarise

    def watch(
        self, find_location: Callable[[], SourceLocation], state: Mapping[str, Tensor]
    ) -> "OpLog":
        self._find_location = find_location
        self._names = {tensor.data_ptr(): name for name, tensor in state.items()}
        return self

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        location = replace(self._find_location(), op=op_name(op))
        result = op(*args, **(kwargs or {}))
        if op.is_view or "empty" in op.__name__:
            return result
        inputs, results = _dense_tensors((args, kwargs)), _dense_tensors(result)
        for name in filter(None, (self._names.get(tensor.data_ptr()) for tensor in inputs)):
            self.first_use.setdefault(name, location)
        if results:
            self.ops.append(LoggedOp(location, self._summarise(len(self.ops), results[0], inputs)))
        return result


def _dense_tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]
