"""The interpreter's values, which track the inputs they depend on. Constants are folded at once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from firebrick.export.torch_compat import no_dispatch_modes, no_function_modes, tree_map_only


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

    def traced(self) -> Any:
        return self.content if self.sources else tree_map_only(Tensor, _rebroadcast, self.content)


class NotFixedError(Exception):
    """A shape or setting had to be constant, but depends on these inputs or initializers."""

    def __init__(self, sources: frozenset[str]) -> None:
        super().__init__(sorted(sources))
        self.sources = sources


@contextmanager
def on_host() -> Iterator[None]:
    """Runs torch for real, unseen by whatever is tracing."""
    with no_function_modes(), no_dispatch_modes():
        yield


def sources_of(arguments: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(each.sources for each in arguments if isinstance(each, Value)))


def compute(function: Callable[..., Any], *arguments: Any) -> list[Value]:
    """Apply a torch function to Values and plain arguments. A tuple is several results."""
    sources = sources_of(arguments)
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
