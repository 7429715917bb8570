"""`firebrick.scan` as a user of torch.compile would write it.

torch.compile unrolls a Python loop, so its compile time grows with the loop's length. Here it
compiles a few iterations as one function, which a Python loop then calls.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import firebrick

Body = Callable[[Any, Any], tuple[Any, torch.Tensor]]
Scan = Callable[..., tuple[Any, torch.Tensor]]


def replace_scan(replacement: Scan) -> ExitStack:
    """The zoo's imported models call `replacement` for `scan`, until the result is closed."""
    patches = ExitStack()
    for name, module in list(sys.modules.items()):
        if name.startswith("firebrick.models.") and vars(module).get("scan") is firebrick.scan:
            patches.enter_context(mock.patch.object(module, "scan", replacement))
    return patches


def compiled_scan(unroll: int, compiler: Callable[[Scan], Scan]) -> Scan:
    """A scan that compiles `unroll` iterations at a time. Loops up to that length stay inline."""
    compiled = compiler(_loop)

    @torch.compiler.disable(recursive=False)
    def in_pieces(body: Body, carry: Any, leaves: Any, structure: Any, dim: int) -> Any:
        ys = []
        for piece in zip(*[leaf.split(unroll, dim) for leaf in leaves], strict=True):
            carry, y = compiled(body, carry, piece, structure, dim)
            ys.append(y)
        return carry, torch.cat(ys, dim)

    def scan(body: Body, init: Any, xs: Any, *, dim: int = 0) -> tuple[Any, torch.Tensor]:
        leaves, structure = tree_flatten(xs)
        run = _loop if leaves[0].shape[dim] <= unroll else in_pieces
        return run(body, init, leaves, structure, dim)

    return scan


def _loop(body: Body, carry: Any, leaves: Any, structure: Any, dim: int) -> Any:
    ys = []
    for x in zip(*[leaf.unbind(dim) for leaf in leaves], strict=True):
        carry, y = body(carry, tree_unflatten(x, structure))
        ys.append(y)
    return carry, torch.stack(ys, dim)
