"""The interpreter's values, which track the inputs they depend on. Constants are folded at once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.symbolic import is_symbolic
from firebrick.export.symbolic.formulas import Formula
from firebrick.export.symbolic.nodes import symbolic
from firebrick.export.torch_compat import no_dispatch_modes, no_function_modes, tree_map_only
from firebrick.export.trace.size_numbers import tensor_of
from firebrick.runtime.sizes import Size

FREE_SIZES = frozenset([""])
"""The source of whatever depends on a call's sizes. No input or initializer has this name."""


@dataclass(frozen=True)
class Value:
    """A tensor, or a list of them for an ONNX sequence."""

    content: Any
    sources: frozenset[str] = frozenset()  # the graph's inputs and state that reach it

    def numbers(self) -> list[Any]:
        if self.sources:
            raise NotFixedError(self.sources)
        with on_host():
            return self.content.reshape(-1).tolist()

    def elements(self) -> np.ndarray:
        """Its values as Python objects, in its shape. A bool is 0 or 1."""
        numbers = [int(x) if isinstance(x, bool) else x for x in self.numbers()]
        return np.array(numbers, object).reshape(self.content.shape)

    def traced(self) -> Any:
        return self.content if self.sources else tree_map_only(Tensor, _rebroadcast, self.content)


@dataclass(frozen=True, kw_only=True)
class Formulas(Value):
    """A small tensor that is computed from free sizes. `content` has only its shape and dtype."""

    formulas: np.ndarray

    def numbers(self) -> list[Any]:
        return [symbolic(x, float if isinstance(x, Formula) else int) for x in self.formulas.flat]

    def elements(self) -> np.ndarray:
        return self.formulas

    def traced(self) -> Tensor:
        elements = [tensor_of(x).to(self.content.dtype) for x in self.formulas.flat]
        return (torch.stack(elements) if elements[1:] else elements[0]).reshape(self.content.shape)


def value_of(elements: np.ndarray, dtype: torch.dtype) -> Value:
    """A constant, unless one of the elements differs between calls."""
    with on_host():
        if any(isinstance(x, Size | Formula) for x in elements.flat):
            return Formulas(torch.zeros(elements.shape, dtype=dtype), FREE_SIZES, formulas=elements)
        return Value(torch.tensor(list(elements.flat), dtype=dtype).reshape(elements.shape))


class NotFixedError(NotImplementedError):
    """A shape or setting had to be constant, but depends on these inputs or initializers."""

    def __init__(self, sources: frozenset[str]) -> None:
        names = ", ".join(repr(name) if name else "the free sizes" for name in sorted(sources))
        super().__init__(f"a shape or setting is computed from {names}, and must be known earlier")
        self.sources = sources


@contextmanager
def on_host() -> Iterator[None]:
    """Runs torch for real, unseen by whatever is tracing."""
    with no_function_modes(), no_dispatch_modes():
        yield


def on_host_unless_free(*numbers: Any) -> AbstractContextManager[None]:
    """For a table that is computed from sizes. If those are fixed, it becomes a constant."""
    return nullcontext() if is_symbolic(numbers) else on_host()


def sources_of(arguments: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(each.sources for each in arguments if isinstance(each, Value)))


def compute(function: Callable[..., Any], *arguments: Any) -> list[Value]:
    """Apply a torch function to Values and plain arguments. A tuple is several results."""
    sources = sources_of(arguments)
    if is_symbolic([each for each in arguments if not isinstance(each, Tensor)]):
        sources |= FREE_SIZES
    if sources:
        results = function(*(a.traced() if isinstance(a, Value) else a for a in arguments))
    else:
        with on_host():
            results = function(*(a.content if isinstance(a, Value) else a for a in arguments))
    return [Value(each, sources) for each in (results if isinstance(results, tuple) else [results])]


def _rebroadcast(constant: Tensor) -> Tensor:
    """Repeats the broadcast under the trace, so that the brick stores each element once."""
    if 0 not in constant.stride():
        return constant
    with on_host():
        distinct = constant[tuple(slice(None if step else 1) for step in constant.stride())].clone()
    return distinct.expand(constant.shape)
