"""torch.linalg's factorisations, solvers and determinants. They compute in float64."""

from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions import factorisations
from firebrick.export.decompositions.factorisations import batched_like, identity, substitute
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten
from firebrick.export.trace.recorder import EXPANDED_AT_ONCE


def _check(info: Tensor, name: str, is_matrix: bool = True) -> None:
    fault = "not positive-definite" if "cholesky" in name else "singular"
    aten._assert_async.msg((info == 0).all(), f"{name} got a matrix that is {fault}")


EXPANDED_AT_ONCE[aten._linalg_check_errors.default] = _check


def _first_failure(failed: Tensor, name: str, check_errors: bool) -> Tensor:
    """LAPACK's info: the first such position, counted from 1, or 0."""
    size = failed.shape[-1]
    first = torch.where(failed, torch.arange(1, size + 1), size + 1)
    info = (first.amin(-1) % (size + 1) if size else first.sum(-1)).int()
    if check_errors:
        _check(info, name)
    return info


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


@decomposes(aten.linalg_lu_factor_ex.default)
def _lu_factor(
    a: Tensor, pivot: bool = True, check_errors: bool = False, name: str = "linalg.lu_factor_ex"
) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise NotImplementedError("LU without pivoting is not supported, as in torch on a CPU")
    lu, pivots = factorisations.lu(a.double())
    return lu, pivots, _first_failure(_diagonal(lu) == 0, name, check_errors)


@decomposes(aten.lu_unpack.default)
def _lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, unpack_pivots: bool = True) -> Any:
    rows, rank = lu.shape[-2], min(lu.shape[-2:])
    permutation = None
    if unpack_pivots:
        permutation = (factorisations.row_order(pivots, rows) == torch.arange(rows)).mT
    return permutation, lu[..., :rank].tril(-1) + identity(rows, rank), lu[..., :rank, :].triu()


@decomposes(aten.linalg_lu.default)
def _lu(a: Tensor, pivot: bool = True) -> Any:
    return _lu_unpack(*_lu_factor(a, pivot)[:2])


@decomposes(aten.linalg_lu_solve.default)
def _lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    lu, b = lu.double(), batched_like(b.double(), lu)
    order = factorisations.row_order(pivots, lu.shape[-1]).expand(b.shape)
    if not adjoint:
        return substitute(
            lu, substitute(lu, b.gather(-2, order), upper=False, unit=True), upper=True
        )
    x = substitute(lu.mT, substitute(lu.mT, b, upper=False), upper=True, unit=True)
    return x.scatter(-2, order, x)


@decomposes(aten._linalg_solve_ex.default)
def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = _lu_factor(a, check_errors=check_errors, name="linalg.solve_ex")
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _lu_solve(lu, pivots, b.unsqueeze(-1), left).squeeze(-1), lu, pivots, info
    return _lu_solve(lu, pivots, b, left), lu, pivots, info


@decomposes(aten.linalg_inv_ex.default)
def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = _lu_factor(a, check_errors=check_errors, name="linalg.inv_ex")
    return _lu_solve(lu, pivots, identity(*a.shape[-2:])), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """torch factors the transpose of a contiguous matrix, and its backward pass relies on that."""
    lu, pivots, _ = aten.linalg_lu_factor_ex(a.mT if a.is_contiguous() else a)
    diagonal = _diagonal(lu).to(torch.promote_types(a.dtype, torch.float64))
    return torch.where(pivots == torch.arange(1, a.shape[-1] + 1), diagonal, -diagonal), lu, pivots


def _determinant(a: Tensor) -> Any:
    factors, lu, pivots = _signed_diagonal(a)
    return factors.prod(-1).to(a.dtype), lu, pivots


def _log_determinant(a: Tensor) -> Any:
    factors, lu, pivots = _signed_diagonal(a)
    size = factors.abs().log().sum(-1)
    return factors.sgn().prod(-1).to(a.dtype), size.to(a.dtype.to_real()), lu, pivots


EXPANDED_AT_ONCE[aten._linalg_det.default] = _determinant
EXPANDED_AT_ONCE[aten._linalg_slogdet.default] = _log_determinant


@decomposes(aten.linalg_solve_triangular.default)
def _solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    return substitute(a.double(), b.double(), upper=upper, unit=unitriangular)


@decomposes(aten.triangular_solve.default)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = _solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unitriangular)
    return x, batched_like(a, b)


@decomposes(aten.linalg_cholesky_ex.default)
def _cholesky_ex(a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    factor, squares = factorisations.cholesky((a.mT if upper else a).double())
    info = _first_failure(~(squares > 0), "linalg.cholesky_ex", check_errors)
    return factor.mT if upper else factor, info


@decomposes(aten.cholesky.default)
def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_ex(a, upper, check_errors=True)[0]


@decomposes(aten.cholesky_solve.default, aten._cholesky_solve_helper.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = (factor.mT if upper else factor).double()
    return substitute(lower.mT, substitute(lower, b.double(), upper=False), upper=True)


@decomposes(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _first_failure(_diagonal(factor) == 0, "cholesky_inverse", check_errors=True)
    return _cholesky_solve(identity(*factor.shape[-2:]), factor, upper)


@decomposes(aten.geqrf.default)
def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    return factorisations.reflectors(a.double())


@decomposes(aten.linalg_householder_product.default)
def _householder_product(vectors: Tensor, scales: Tensor) -> Tensor:
    return _ormqr(vectors, scales, identity(*vectors.shape[-2:]))


@decomposes(aten.ormqr.default)
def _ormqr(
    vectors: Tensor, scales: Tensor, b: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return _ormqr(vectors, scales, b.mT, transpose=not transpose).mT
    return factorisations.reflect(
        vectors.double(), scales.double(), b.double(), transposed=transpose
    )


@decomposes(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    vectors, scales = _geqrf(a)
    kept = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    return _ormqr(vectors, scales, identity(a.shape[-2], kept)), vectors[..., :kept, :].triu()
