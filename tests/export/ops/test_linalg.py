"""Factorisations and solvers against eager torch: values, gradients and failures."""

import pytest
import torch
from torch import linalg

import firebrick
from tests.support.compare import Functions

torch.manual_seed(0)


def well_conditioned(*shape):
    u, _, vh = linalg.svd(torch.randn(shape), full_matrices=False)
    return ((u * torch.linspace(1, 2, u.shape[-1])) @ vh).contiguous()


def gaussian_likelihood(root, y):
    factor = linalg.cholesky(root @ root.mT)
    return (y * torch.cholesky_solve(y, factor)).sum() + factor.diagonal(0, -2, -1).log().sum()


def both_layouts(a):
    """torch's determinant factors a contiguous matrix and a transposed one differently."""
    return linalg.det(a), linalg.slogdet(a.mT).logabsdet


def singular_triples(a):
    u, values, vh = linalg.svd(a, full_matrices=False)
    return u**2, values, u @ vh


def eigenpairs(a):
    values, vectors = linalg.eigh(a + a.mT)
    return values, vectors**2


def triangular(a, b):
    return linalg.solve_triangular(a + 3 * torch.eye(4), b, upper=True, left=False)


def least_squares(a, b):
    fit = linalg.lstsq(a, b, driver="gels")
    return fit.solution, fit.residuals, fit.rank


def inverses_in_a_loop(matrices):
    return firebrick.scan(lambda total, a: (total + linalg.inv(a), None), matrices[0], matrices)[0]


SQUARE = well_conditioned(2, 4, 4)
CASES = Functions(
    {
        "cholesky": (gaussian_likelihood, SQUARE, torch.randn(2, 4, 1)),
        "solve": (linalg.solve, SQUARE, torch.randn(4)),
        "inverse": (linalg.inv, SQUARE),
        "determinants": (both_layouts, SQUARE),
        "lu": (lambda a: tuple(linalg.lu(a)), well_conditioned(5, 3)),
        "triangular": (triangular, SQUARE, torch.randn(3, 4)),
        "qr": (lambda a: tuple(linalg.qr(a)), well_conditioned(2, 5, 3)),
        "svd": (singular_triples, well_conditioned(2, 3, 5)),
        "eigh": (eigenpairs, torch.randn(5, 5)),
        "matrix_exp": (linalg.matrix_exp, torch.randn(3, 3) * torch.tensor([[[0.01]], [[1.5]]])),
    }
)

LOW_RANK = torch.randn(9, 2) @ torch.randn(2, 7)
SINGULAR = torch.tensor([[1.0, 2, 3, 4], [2, 4, 6, 8], [0, 1, 0, 1], [1, 0, 0, 0]]).expand(2, 4, 4)
VALUES = Functions(
    {
        "low_rank": (lambda a: (linalg.pinv(a), linalg.matrix_rank(a)), LOW_RANK),
        "repeated": (linalg.eigvalsh, torch.ones(6, 6) + torch.eye(6)),
        "least_squares": (least_squares, well_conditioned(2, 6, 3), torch.randn(2, 6)),
        "loop": (inverses_in_a_loop, SQUARE),
        "info": (lambda a: (linalg.inv_ex(a).info, linalg.cholesky_ex(a).info), SINGULAR),
        "cholesky": (linalg.cholesky, torch.eye(4).expand(2, 4, 4)),
    },
    gradients=False,
)


@pytest.mark.parametrize("name", list(CASES))
def test_values_and_gradients_equal_eager(name):
    CASES.check(name, atol=1e-4)


@pytest.mark.parametrize("name", list(VALUES))
def test_values_equal_eager(name):
    VALUES.check(name)


@pytest.mark.parametrize(
    ("functions", "name", "matrix", "problem"),
    [
        (CASES, "inverse", SINGULAR, "linalg.inv got a matrix that is singular"),
        (VALUES, "loop", SINGULAR, "singular"),
        (VALUES, "cholesky", SINGULAR, "not positive-definite"),
        (VALUES, "low_rank", LOW_RANK * torch.inf, "not finite"),
    ],
)
def test_a_bad_matrix_raises_as_in_eager(functions, name, matrix, problem):
    with pytest.raises(linalg.LinAlgError):
        functions.cases[name][0](matrix)
    with pytest.raises(firebrick.InputError, match=problem):
        functions.model.methods[name](matrix)


def test_a_larger_system_is_solved():
    system = (linalg.solve, well_conditioned(70, 70), torch.randn(70, 9))
    Functions({"solve": system}, gradients=False).check("solve")


def test_general_eigenvalues_are_refused_by_name():
    with pytest.raises(firebrick.UnsupportedError, match="linalg_eig"):
        Functions({"eig": (lambda a: linalg.eig(a)[0].abs(), SQUARE)}, gradients=False).check("eig")
