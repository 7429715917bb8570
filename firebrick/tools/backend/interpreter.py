"""Runs a graph of dynamo's node by node, for a trace or for the comparison with eager."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import has_saved_tensors_hooks
from firebrick.runtime.errors import UnsupportedError

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Modes(NamedTuple):
    """The settings that a graph starts with. Dynamo's guards keep them the same in every call."""

    grad: bool
    autocast: bool
    dtype: torch.dtype

    @staticmethod
    def now() -> "Modes":
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return Modes(torch.is_grad_enabled(), *autocast)

    @contextmanager
    def active(self) -> Iterator[None]:
        autocast = torch.autocast("cpu", self.dtype, self.autocast, cache_enabled=False)
        with torch.set_grad_enabled(self.grad), autocast:
            yield


@contextmanager
def apart_from_caller() -> Iterator[None]:
    """For work that the caller's autograd must not notice, as a checkpoint around it would."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        hooks if has_saved_tensors_hooks() else nullcontext(),
    ):
        yield


class Interpreter(fx.Interpreter):
    """`floats` has what the `item` of some tensors gives, by their ids."""

    def __init__(
        self, module: fx.GraphModule, graph: fx.Graph, floats: dict[int, Any] | None = None
    ) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback, self.location, self.leaves_grad = False, SourceLocation(), False
        self._floats, self._entered = floats or {}, list[Any]()

    def results(self, args: Sequence[Any], modes: Modes) -> list[Any]:
        """Also sets `leaves_grad`, to whether the graph ends with gradients enabled."""
        with modes.active():
            try:
                results = self.run(*args)
                self.leaves_grad = torch.is_grad_enabled()
                if self._entered or Modes.now()[1:] != modes[1:]:
                    raise UnsupportedError("it ends with autocast or inference mode changed.")
            finally:
                while self._entered:
                    self._entered.pop().__exit__(None, None, None)
        return list(results)

    def run_node(self, node: fx.Node) -> Any:
        if frames := _FRAME.findall(node.meta.get("stack_trace") or ""):
            self.location = SourceLocation(frames[-1][0], int(frames[-1][1]))
        return super().run_node(node)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item" and id(args[0]) in self._floats:
            return self._floats[id(args[0])]
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], fx.GraphModule):
            args = list(map(self._for_subgraph, args))
        if getattr(target, "__name__", "") == "tag_activation_checkpoint":
            # The op itself rejects dispatch modes.
            return checkpoint(_run_subgraph, *args, use_reentrant=False)
        if "saved_for_backward_idx" in kwargs:
            # A custom Function marks what else it has saved for torch's tracer, and fails on ours.
            kwargs = {**kwargs, "saved_for_backward_idx": range(sys.maxsize)}
        if str(target).startswith("prims.fma"):  # dynamo writes addcmul_ so, for inductor's sake
            return args[0] * args[1] + args[2]
        if args and self._entered and args[0] is self._entered[-1]:
            self._entered.pop()
        result = target(*args, **kwargs)
        if isinstance(result, torch.autocast | torch.inference_mode):
            self._entered.append(result)
        return result

    def _for_subgraph(self, argument: Any) -> Any:
        """A fixed float becomes a constant tensor, whose item a trace can take anywhere."""
        value = self._floats.get(id(argument))
        return torch.tensor(value, dtype=torch.float64) if type(value) is float else argument


def _run_subgraph(module: fx.GraphModule, *args: Any) -> tuple[Any, ...]:
    return tuple(Interpreter(module, module.graph).results(args, Modes.now()))
