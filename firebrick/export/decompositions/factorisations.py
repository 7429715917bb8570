"""LU, Cholesky and QR, and the substitutions that use them, over any batch of float64 matrices.

Each is a loop over columns, where each iteration updates the whole matrix under a mask. Pivots and
signs follow LAPACK's conventions, so the factors are eager's.
"""

from typing import Any

import torch
from torch import Tensor

from firebrick.export.loops.scan import scan
from firebrick.export.torch_compat import aten


def lu(a: Tensor) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each was swapped with, counted from 1."""
    rows, columns = _positions(a)
    if not a.numel():
        return a, torch.zeros(*a.shape[:-2], min(a.shape[-2:]), dtype=torch.int32)

    def step(a: Tensor, k: Tensor) -> Any:
        column = _pick(a, columns == k, -1)
        chosen = torch.where(rows >= k, column.abs(), -1).argmax(-2, keepdim=True)
        row = _pick(a, rows == chosen, -2)
        pivot = _pick(row, columns == k, -1)
        factors = _swapped(column, k, chosen) / torch.where(pivot == 0, 1, pivot)
        a = _swapped(a, k, chosen)
        below = torch.where(columns > k, a - factors * row, torch.where(columns == k, factors, a))
        return torch.where(rows > k, below, a), chosen[..., 0, 0]

    a, pivots = scan(step, a, torch.arange(min(a.shape[-2:])))
    return a, (pivots.movedim(0, -1) + 1).int()


def row_order(pivots: Tensor, size: int) -> Tensor:
    """As a column, the row of the original matrix that each row of L @ U is."""
    inside = ((pivots >= 1) & (pivots <= size)).all()
    aten._assert_async.msg(inside, f"A pivot is not from 1 to {size}")
    order = torch.arange(size).expand(*pivots.shape[:-1], size).unsqueeze(-1)
    swaps = torch.arange(pivots.shape[-1]), pivots.movedim(-1, 0)[..., None, None].long() - 1
    return scan(lambda order, swap: (_swapped(order, *swap), None), order, swaps)[0]


def substitute(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """x with a @ x = b. Only the named triangle of `a` is read."""
    rows, _ = _positions(a)

    def step(b: Tensor, slices: tuple[Tensor, Tensor, Tensor]) -> Any:
        k, column, diagonal = slices
        solved = _pick(b, rows == k, -2)
        solved = solved if unit else solved / diagonal[..., None, None]
        waiting = rows < k if upper else rows > k
        others = torch.where(waiting, b - column.unsqueeze(-1) * solved, b)
        return torch.where(rows == k, solved, others), None

    columns = torch.arange(a.shape[-1]), a.movedim(-1, 0), a.diagonal(0, -2, -1).movedim(-1, 0)
    return scan(step, batched_like(b, a), columns, reverse=upper)[0]


def cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, from the lower triangle, and the squares of its diagonal."""
    rows, columns = _positions(a)

    def step(a: Tensor, k: Tensor) -> Any:
        column = _pick(a, columns == k, -1)
        square = _pick(column, rows == k, -2)
        factor = torch.where(rows >= k, column / square.sqrt(), 0)
        return a - factor * factor.mT, (factor[..., 0], square[..., 0, 0])

    _, (factor, squares) = scan(step, a, torch.arange(a.shape[-1]))
    return factor.movedim(0, -1), squares.movedim(0, -1)


def reflectors(a: Tensor) -> tuple[Tensor, Tensor]:
    """R with Householder's vectors below it, and their scales, as geqrf gives them."""
    rows, columns = _positions(a)

    def step(a: Tensor, k: Tensor) -> Any:
        column = _pick(a, columns == k, -1)
        head, rest = _pick(column, rows == k, -2), _pick(column * column, rows > k, -2)
        is_done = rest == 0
        diagonal = torch.where(is_done, head, -(head * head + rest).sqrt().copysign(head))
        scale = torch.where(is_done, 0, (diagonal - head) / diagonal)
        tail = column / torch.where(is_done, 1, head - diagonal)
        stored = torch.where(rows > k, tail, torch.where(rows == k, diagonal, column))
        earlier = torch.where(columns == k, stored, a)
        return torch.where(columns > k, _reflected(a, k, tail, scale), earlier), scale[..., 0, 0]

    a, scales = scan(step, a, torch.arange(min(a.shape[-2:])))
    return a, scales.movedim(0, -1)


def reflect(vectors: Tensor, scales: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    """Q @ b, for the Q that `reflectors` describes."""

    def step(b: Tensor, slices: tuple[Tensor, Tensor, Tensor]) -> Any:
        k, tail, scale = slices
        return _reflected(b, k, tail.unsqueeze(-1), scale[..., None, None]), None

    count = scales.shape[-1]
    columns = torch.arange(count), vectors[..., :count].movedim(-1, 0), scales.movedim(-1, 0)
    return scan(step, batched_like(b, vectors), columns, reverse=not transposed)[0]


def identity(rows: int, columns: int) -> Tensor:
    return (torch.arange(rows).unsqueeze(-1) == torch.arange(columns)).double()


def batched_like(b: Tensor, a: Tensor) -> Tensor:
    return b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])


def _reflected(b: Tensor, k: Tensor, tail: Tensor, scale: Tensor) -> Tensor:
    rows, _ = _positions(b)
    vector = torch.where(rows > k, tail, (rows == k).double())
    return b - vector * (scale * (vector * b).sum(-2, keepdim=True))


def _swapped(a: Tensor, first: Tensor, second: Tensor) -> Tensor:
    rows, _ = _positions(a)
    is_first, is_second = rows == first, rows == second
    others = torch.where(is_second, _pick(a, is_first, -2), a)
    return torch.where(is_first, _pick(a, is_second, -2), others)


def _positions(a: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(a.shape[-2]).unsqueeze(-1), torch.arange(a.shape[-1])


def _pick(a: Tensor, chosen: Tensor, dim: int) -> Tensor:
    """Unlike an index, a mask needs no check at run time."""
    return torch.where(chosen, a, 0).sum(dim, keepdim=True)
