"""The results of an op for which torch has no formula in free sizes, found by trying some calls.

Each size of a result must match one of a few formulas in all of them. The op's decomposition has
to give the same shapes, which confirms the match for every call.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.symbolic import shape_of, size_of, symint
from firebrick.export.symbolic.nodes import at_call
from firebrick.export.torch_compat import tree_leaves, tree_map_only
from firebrick.runtime import sizes

Call = dict[int, int]
_SCATTERED_CALLS = 4


def probed_result(op: Any, args: Any, kwargs: Any) -> Any:
    """Fake tensors like the op's results. None if it fails in some call, or no formula fits."""
    shapes = [shape_of(x.shape) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    given = [size_of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.SymInt)]
    free = list(dict.fromkeys(filter(sizes.is_free, itertools.chain(*shapes, given))))
    calls = list(_calls(sizes.dims_of(*free)))
    try:
        results = [op(*own, **named) for own, named in (_at((args, kwargs), c) for c in calls)]
    except Exception:
        return None
    found = [[x.shape for x in tree_leaves(each) if isinstance(x, Tensor)] for each in results]
    if len({tuple(map(len, each)) for each in found}) > 1:
        return None
    formulas = list(_formulas(free, shapes))

    def formula_for(values: Sequence[int]) -> int | None:
        fits = lambda size: [sizes.evaluate(size, c) for c in calls] == list(values)  # noqa: E731
        return next(filter(fits, (values[0], *formulas)), None)

    wanted = [list(map(formula_for, zip(*each, strict=True))) for each in zip(*found, strict=True)]
    if any(size is None for shape in wanted for size in shape):
        return None
    supply = iter(wanted)
    return tree_map_only(Tensor, lambda largest: _like(largest, next(supply)), results[0])


def _calls(dims: Sequence[sizes.Dim]) -> Iterator[Call]:
    """The bound comes first."""
    high, low = ({dim.slot: getattr(dim, end) for dim in dims} for end in ("high", "low"))
    yield from (high, low)
    for dim in dims:
        yield from (high | {dim.slot: dim.low}, low | {dim.slot: dim.high})
        yield from (high | {dim.slot: dim.high - 1}, low | {dim.slot: dim.low + 1})
    rng = random.Random(0)
    for _ in range(_SCATTERED_CALLS):
        yield {dim.slot: rng.randint(dim.low, dim.high) for dim in dims}


def _formulas(free: Sequence[int], shapes: Sequence[Sequence[int]]) -> Iterator[int]:
    yield from free
    yield from (math.prod(shape) for shape in shapes)
    yield from (sizes.minimum(*shape[-2:]) for shape in shapes if len(shape) > 1)  # a rank
    yield from (size + step for size in free for step in (-1, 1))
    yield from (size // 2 + 1 for size in free)  # the bins of a real signal's spectrum


def _at(arguments: Any, call: Any) -> Any:
    def tensor(x: Tensor) -> Tensor:
        shape, strides = at_call((list(x.shape), list(x.stride())), call)
        return torch.empty_strided(list(shape), list(strides), dtype=x.dtype)

    return at_call(tree_map_only(Tensor, tensor, arguments), call)


def _like(largest: Tensor, shape: Sequence[Any]) -> Tensor:
    """Dense, with its axes in the same order in memory."""
    steps = largest.stride()
    order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
    strides = dense_strides(shape, order)
    return torch.empty_strided(list(map(symint, shape)), strides, dtype=largest.dtype)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """`order` has the axes as they lie in memory, the outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = symint(step), step * (1 if shape[axis] == 0 else shape[axis])
    return strides
