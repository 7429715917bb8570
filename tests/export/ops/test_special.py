"""Special functions against eager torch, and decompositions that users register."""

import math

import pytest
import torch
from torch import special
from torch.distributions import Beta, kl_divergence

import firebrick
from tests.support.compare import Functions

torch.manual_seed(0)

# Both sides of every point at which the method changes, and the ends of each domain.
SIZES = [1e-20, 1e-3, 0.3, 1, 1.46, 1.99, 2, 3.9, 4.1, 8.3, 9.9, 10.1, 19.9, 20.1, 26.5, 70.2]
LINE = torch.tensor([0, math.nan, *SIZES, *(-size for size in SIZES)])
POSITIVE = torch.tensor(SIZES[1:])
TAILS = torch.tensor([0, 1e-30, 1e-7, 0.01, 0.3, 0.5, 0.7, 1 - 1e-7, 1, 1.5])
GRID = torch.tensor([0, 0.01, 0.7, 1.9, 2.1, 9, 30, 990, 1000])
DEGREES = torch.tensor([[-1.0], [0], [1], [2.5], [9]])


def each(names, x):
    return lambda x: [getattr(special, name)(x) for name in names.split()], x


VALUES = Functions(
    {
        "gamma": each("gammaln digamma", LINE),
        "polygamma": (lambda x: [torch.polygamma(n, x) for n in (1, 4)], POSITIVE - 2.55),
        "zeta": (special.zeta, torch.tensor([[0.5], [1], [1.1], [3], [20]]), GRID - 1.2),
        "incomplete": (lambda a, x: (a.igamma(x), a.igammac(x)), GRID[:, None], GRID),
        "error": each("erfcx log_ndtr", LINE),
        "inverse_error": each("ndtri erfinv", torch.cat([TAILS, -TAILS])),
        "first_kind": each("bessel_j0 bessel_j1 i0 i1e spherical_bessel_j0 airy_ai", LINE),
        "second_kind": each(
            "bessel_y0 bessel_y1 modified_bessel_k0 scaled_modified_bessel_k1", LINE
        ),
        "legendre": (special.legendre_polynomial_p, POSITIVE[:7] - 1, DEGREES),
        "chebyshev": (lambda x: special.shifted_chebyshev_polynomial_v(x, 300), TAILS[:-1]),
    },
    gradients=False,
)
TRAINED = Functions(
    {
        "beta": (lambda a, b: kl_divergence(Beta(a, b), Beta(b, a + 1)), POSITIVE[1:6], GRID[2:7]),
        "von_mises": (lambda x: special.i0e(x).log() + x, POSITIVE),
    }
)


@pytest.mark.parametrize("name", list(VALUES))
def test_each_value_is_that_of_float64_eager(name):
    function, inputs = VALUES.cases[name]
    exact = function(*(x.double() for x in inputs))
    actual = VALUES.model.methods[name](*inputs)
    if isinstance(exact, torch.Tensor):
        actual, exact = [actual], [exact]
    for got, wanted in zip(actual, exact, strict=True):
        torch.testing.assert_close(
            torch.from_numpy(got), wanted.float(), rtol=1e-6, atol=1e-30, equal_nan=True
        )


@pytest.mark.parametrize("name", list(TRAINED))
def test_values_and_gradients_equal_eager(name):
    TRAINED.check(name)


def test_float64_keeps_its_digits():
    names = "gammaln digamma ndtri erfcx i1 modified_bessel_k1"
    cases = {"double": each(names, torch.tensor([1e-9, 0.3, 0.9, 2.5, 21.5], dtype=torch.float64))}
    Functions(cases, gradients=False).check("double", rtol=1e-12, atol=0)


def test_a_degree_beyond_the_loop_raises():
    with pytest.raises(firebrick.InputError, match="degree is over 256"):
        VALUES.model.methods["legendre"](POSITIVE[:7], DEGREES + 300)


@torch.library.custom_op("firebrick_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3)


@torch.library.custom_op("firebrick_tests::cube_backward", mutates_args=())
def cube_backward(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(gradient.numpy(force=True) * 3 * x.numpy(force=True) ** 2)


cube.register_fake(torch.empty_like)
cube_backward.register_fake(lambda gradient, x: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, gradient: cube_backward(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_op_compiles_once_it_and_its_backward_have_decompositions():
    cases = {"cube": (lambda x: cube(x.sin()), torch.randn(3, 5))}
    with pytest.raises(firebrick.UnsupportedError, match=r"(?s)tests.cube:.*tests.cube_backward:"):
        Functions(cases).check("cube")
    firebrick.register_decomposition(cube)(lambda x: x * x * x)
    firebrick.register_decomposition(torch.ops.firebrick_tests.cube_backward)(
        lambda gradient, x: 3 * gradient * x * x
    )
    Functions(cases).check("cube")
