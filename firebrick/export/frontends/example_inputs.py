"""Makes up an example for a file that gives only its inputs' shapes and dtypes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.torch_compat import TorchDispatchMode, tree_leaves

# Values to try. The first of each suits most uses: an id, mask, length, divisor or probability.
_INTEGERS = (1, 0, 2, 4, 8, 16, 32, 64, 127)
_FLOAT_RANGES = ((0, 1), (1, 2), (-1, 0), (10, 100))
_VALID = (math.inf, 0)


def valid_example(run: Callable[..., Any], likes: Sequence[Tensor]) -> list[Tensor]:
    """Inputs like these, on which `run` neither raises nor gives NaN, or else the nearest found.

    It changes one input at a time, or all integers at once, and keeps what gets further.
    """
    integers = [at for at, like in enumerate(likes) if not _is_inexact(like)]
    changes = [dict.fromkeys(integers, number) for number in range(1, len(_INTEGERS))]
    changes += [
        {at: number}
        for at, like in enumerate(likes)
        for number in range(len(_FLOAT_RANGES if _is_inexact(like) else _INTEGERS))
    ]
    chosen = dict.fromkeys(range(len(likes)), 0)
    best, left = _progress(run, _inputs(likes, chosen)), len(changes)
    for change in itertools.cycle(changes):
        if best == _VALID or not left:
            break
        left -= 1
        other = chosen | change
        if other != chosen and (found := _progress(run, _inputs(likes, other))) > best:
            best, chosen, left = found, other, len(changes)
    return _inputs(likes, chosen)


def _inputs(likes: Sequence[Tensor], chosen: dict[int, int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def made(like: Tensor, number: int) -> Tensor:
        if not _is_inexact(like):
            return torch.full(like.shape, _INTEGERS[number], dtype=like.dtype)
        low, high = _FLOAT_RANGES[number]
        return low + (high - low) * torch.rand(like.shape, dtype=like.dtype, generator=generator)

    return list(map(made, likes, chosen.values()))


def _progress(run: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[float, int]:
    """Greater is better: the ops that ran before an error, then minus the result's NaNs."""
    try:
        with torch.no_grad(), _Counter() as counter:
            results = tree_leaves(run(*inputs))
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return counter.ops, 0
    return math.inf, -sum(int(x.isnan().sum()) for x in results if isinstance(x, Tensor))


def _is_inexact(like: Tensor) -> bool:
    return like.is_floating_point() or like.is_complex()


class _Counter(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        return op(*args, **(kwargs or {}))
