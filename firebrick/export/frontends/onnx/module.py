"""The torch module that stands for an ONNX graph."""

import functools
import inspect
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from firebrick.export.frontends.onnx.graph import OnnxGraph
from firebrick.export.frontends.onnx.interpreter import Interpreter
from firebrick.export.frontends.onnx.values import Value
from firebrick.export.torch_compat import buffers_of, children_of, tree_map_only


class _Argument(inspect.Parameter):
    """A parameter with any name, since ONNX's, such as "input.1", need not be identifiers."""

    def __init__(self, name: str) -> None:
        super().__init__("argument", self.POSITIONAL_OR_KEYWORD)
        self._name = name


class OnnxModule(nn.Module):
    """Takes the graph's inputs, and returns its one output or a named tuple of several."""

    def __init__(self, graph: OnnxGraph, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._graph, self._places = graph, dict[str, list[str]]()
        forward: Any = functools.partial(OnnxModule._run, self)
        forward.__signature__ = inspect.Signature(list(map(_Argument, graph.inputs)))
        self.forward = forward
        self._places.update({name: self._register(name, tensor) for name, tensor in state.items()})

    def _run(self, /, *args: Tensor, **kwargs: Tensor) -> Any:
        given = inspect.signature(self.forward).bind(*args, **kwargs).arguments
        for name, (*path, last) in self._places.items():
            home: Any = self
            for part in path:
                home = children_of(home)[part]
            given[name] = buffers_of(home)[last]
        scope = {name: Value(tensor, frozenset([name])) for name, tensor in given.items()}
        values = Interpreter().run(self._graph, scope, [scope[name] for name in self._graph.inputs])
        results = tree_map_only(Tensor, torch.clone, [value.traced() for value in values])
        if len(results) == 1:
            return results[0]
        return namedtuple("Outputs", self._graph.outputs, rename=True)(*results)

    def _register(self, name: str, tensor: Tensor) -> list[str]:
        """Registers a buffer in nested modules, so that its state_dict key is its ONNX name.

        A part of the name that is already taken gains a "_". Returns the parts.
        """
        # torch's own register_buffer also forbids the names of Module's methods.
        home: Any = self
        *path, last = name.split(".")
        for at in range(len(path)):
            while not path[at] or path[at] in vars(home) or path[at] in buffers_of(home):
                path[at] += "_"
            home = children_of(home).setdefault(path[at], nn.Module())
        while not last or any(
            last in taken for taken in (vars(home), children_of(home), buffers_of(home))
        ):
            last += "_"
        buffers_of(home)[last] = tensor
        return [*path, last]
