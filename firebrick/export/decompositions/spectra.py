"""Singular values, symmetric eigenvalues and functions of matrices. They compute in float64.

A singular vector or an eigenvector is defined only up to its sign, which may not be LAPACK's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.complex_table import decomposes_complex, joined, parts
from firebrick.export.decompositions.factorisations import batched_like, identity
from firebrick.export.decompositions.linear_systems import qr
from firebrick.export.decompositions.table import decomposes
from firebrick.export.loops.scan import scan
from firebrick.export.symbolic import size_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound

EPSILON = torch.finfo(torch.float64).eps
TAYLOR_TERMS = 18  # exact in float64 for a norm of at most 1
MAX_SQUARINGS = 32


def _orthogonalised(a: Tensor) -> tuple[Tensor, Tensor]:
    """a @ v with orthogonal columns, and v, by one-sided Jacobi rotations (Hestenes, 1958).

    In iteration r, column i meets column r - i, so n iterations pair every two columns once.
    """
    size, columns = a.shape[-1], torch.arange(a.shape[-1])

    def step(pair: tuple[Tensor, Tensor], iteration: Tensor) -> Any:
        a, v = pair
        partners = (iteration - columns + size) % size
        others = a.index_select(-1, partners)
        squares, products = (a * a).sum(-2, keepdim=True), (a * others).sum(-2, keepdim=True)
        # Both columns must get the very same angle, however their sums were rounded.
        overlap = products + products.index_select(-1, partners)
        other_squares = squares.index_select(-1, partners)
        gap = other_squares - squares
        tangent = overlap / (gap.abs() + (gap * gap + overlap * overlap).sqrt())
        tangent = torch.where(torch.where(gap == 0, columns > partners, gap < 0), -tangent, tangent)
        noise = EPSILON * (squares * other_squares).sqrt() + EPSILON**3
        tangent = torch.where((columns == partners) | (overlap.abs() <= noise), 0, tangent)
        cosine = (1 + tangent * tangent).rsqrt()
        a, v = a - tangent * others, v - tangent * v.index_select(-1, partners)
        return (a * cosine, v * cosine), None

    scale = a.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
    sweeps = 6 + 2 * math.ceil(math.log2(bound(size_of(size))))
    start = a / scale, batched_like(identity(size, size), a)
    (a, v), _ = scan(step, start, torch.arange(sweeps * size))
    # A loop cannot run until it converges, so make sure that it did.
    overlaps = ((a.mT @ a) * (1 - identity(size, size))).abs()
    converged = (overlaps <= 64 * EPSILON * a.shape[-2] * size).all()
    problem = "A matrix is not finite, or the search for its singular values or eigenvalues failed"
    aten._assert_async.msg(converged, problem)
    return a * scale, v


def _in_order(columns: Tensor, order: Tensor) -> Tensor:
    return columns.gather(-1, order.unsqueeze(-2).expand(columns.shape))


@decomposes(aten._linalg_svd.default)
def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **options: Any) -> Any:
    rows, columns = a.shape[-2:]
    if rows < columns:
        u, values, vh = _svd(a.mT, full_matrices)
        return vh.mT, values, u.mT
    if not columns:
        return batched_like(identity(rows, rows), a), a.sum(-2), a
    scaled, v = _orthogonalised(a.double())
    values, order = (scaled * scaled).sum(-2).sqrt().sort(descending=True)
    # Dividing by the values would leave no direction for one that is zero.
    q, r = qr(_in_order(scaled, order), "complete" if full_matrices else "reduced")
    flipped = torch.constant_pad_nd(r.diagonal(0, -2, -1), (0, q.shape[-1] - columns)) < 0
    return torch.where(flipped.unsqueeze(-2), -q, q), values, _in_order(v, order).mT


@decomposes(aten._linalg_eigh.default)
def _eigh(a: Tensor, triangle: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    lower = (a if triangle.upper() == "L" else a.mT).double()
    a = lower.tril() + lower.tril(-1).mT
    # Shifted until it is positive-definite, its singular vectors are its eigenvectors.
    shift = 2 * a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    _, v = _orthogonalised(a + shift * identity(*a.shape[-2:]))
    values, order = (v * (a @ v)).sum(-2).sort()
    return values, _in_order(v, order)


@decomposes(aten.linalg_pinv.atol_rtol_tensor)
def _pseudo_inverse(
    a: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    atol = torch.zeros((), dtype=torch.float64) if atol is None else atol
    if rtol is None:
        rtol = (atol <= 0).double() * (torch.finfo(a.dtype).eps * max(a.shape[-2:]))
    u, values, vh = _svd(a.tril() + a.tril(-1).mT if hermitian else a)
    smallest = torch.maximum(atol.unsqueeze(-1), rtol.unsqueeze(-1) * values[..., :1])
    return (vh.mT * torch.where(values > smallest, 1 / values, 0).unsqueeze(-2)) @ u.mT


@decomposes(aten.linalg_matrix_exp.default)
def _matrix_exp(a: Tensor) -> Tensor:
    """Taylor's series of a halved matrix, squared as often as it was halved."""
    a, one = a.double(), identity(*a.shape[-2:])
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = norm.log2().ceil().clamp(min=0)
    problem = f"matrix_exp got a matrix with a norm over 2 ** {MAX_SQUARINGS}"
    aten._assert_async.msg(~((halvings > MAX_SQUARINGS) & norm.isfinite()).any(), problem)
    small = a * 0.5**halvings
    divisors = torch.arange(TAYLOR_TERMS, 0, -1)
    grown, _ = scan(lambda x, k: ((small + small @ x) / k, None), torch.zeros_like(a), divisors)
    squaring = lambda x, k: (torch.where(k < halvings, x @ x, x), None)  # noqa: E731
    return scan(squaring, grown + one, torch.arange(MAX_SQUARINGS))[0]


@decomposes_complex(aten.linalg_matrix_exp.default)
def _complex_matrix_exp(z: Tensor) -> Tensor:
    """Real matrices of the form [[x, -y], [y, x]] add and multiply as x + iy does."""
    x, y = parts(z)
    blocks = torch.cat([torch.cat([x, -y], -1), torch.cat([y, x], -1)], -2)
    return joined(*blocks.matrix_exp()[..., : z.shape[-1]].chunk(2, -2))
