"""Traces one decomposition on the values that an op was given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.torch_compat import tree_leaves, tree_unflatten
from firebrick.export.trace.tracer import functional, trace


@dataclass(eq=False)
class Parts:
    """A complex tensor, of which the graph holds only the real and the imaginary part."""

    real: fx.Node
    imaginary: fx.Node
    meta: dict[str, Any]
    whole: fx.Node | None = None


Value = fx.Node | Parts


def trace_decomposition(
    decomposition: Callable[..., Any], leaves: Sequence[Any], structure: Any, expected: Any
) -> fx.GraphModule | str | FreeSizeError:
    """The decomposition's graph, with results like `expected`, or the reason why it has none."""

    def run(*tensors: Tensor) -> list[Any]:
        supply = iter(tensors)
        filled = [next(supply) if isinstance(leaf, Value) else leaf for leaf in leaves]
        args, kwargs = _mutable(tree_unflatten(filled, structure))
        if (result := decomposition(*args, **kwargs)) is NotImplemented:
            raise NotImplementedError("")
        pairs = zip(tree_leaves(result), tree_leaves(expected), strict=False)
        return [_conformed(got, wanted) for got, wanted in pairs]

    try:
        with torch.no_grad():
            examples = [leaf.meta["val"] for leaf in leaves if isinstance(leaf, Value)]
            return functional(trace(run, examples))
    except FreeSizeError as error:
        return error.with_traceback(None)
    except NotImplementedError as error:
        return str(error).partition("\n")[0]
    except Exception as error:
        return f"its decomposition failed with {type(error).__name__}: {error}".partition("\n")[0]


def _mutable(value: Any) -> Any:
    """fx freezes lists, and some of torch's decompositions write to theirs."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_mutable, value))
    return (
        {key: _mutable(item) for key, item in value.items()} if isinstance(value, dict) else value
    )


def _conformed(got: Any, wanted: Any) -> Any:
    if not isinstance(wanted, Tensor):
        return None
    # Ops leave the results that nobody asked for empty or undefined, each in its own way.
    if got is None or wanted.numel() == 0:
        return torch.zeros(wanted.shape, dtype=wanted.dtype)
    if got.shape != wanted.shape:
        raise ValueError(f"it gave shape {list(got.shape)} in place of {list(wanted.shape)}")
    return got.to(wanted.dtype)
