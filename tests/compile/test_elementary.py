"""The accuracy of elementary functions, in units in the last place, over each dtype's range."""

import itertools
from math import inf, nan, pi

import numpy as np
import pytest
import torch

from tests.support.compare import Functions

COUNT = 4096
SPECIAL = [0.0, -0.0, 1, -1, 0.5, 2, -2, 3, -3, 10, inf, -inf, nan, pi, pi / 2]

# Each function's reference, and its allowed error. numpy computes in long double where it can.
UNARY = {
    "exp": (np.exp, 2),
    "exp2": (np.exp2, 2),
    "expm1": (np.expm1, 4),
    "log": (np.log, 3),
    "log2": (np.log2, 4),
    "log1p": (np.log1p, 4),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "erf": (lambda x: torch.from_numpy(x.astype(np.float64)).erf().numpy(), 8),
    "sin": (np.sin, 4),
    "cos": (np.cos, 4),
    "tan": (np.tan, 6),
    "asin": (np.arcsin, 8),
    "acos": (np.arccos, 8),
    "atan": (np.arctan, 8),
    "sinh": (np.sinh, 6),
    "cosh": (np.cosh, 6),
    "tanh": (np.tanh, 4),
    "asinh": (np.arcsinh, 6),
    "acosh": (np.arccosh, 6),
    "atanh": (np.arctanh, 6),
    "round": (np.rint, 0),
}
BINARY = {
    "pow": (np.power, 12),
    "atan2": (np.arctan2, 8),
    "hypot": (np.hypot, 2),
    "fmod": (np.fmod, 0),
    "remainder": (np.remainder, 1),
}


def arguments(dtype):
    """Pairs of special values, then sizes from the whole range, from near 1, and in between."""
    rng, top = np.random.default_rng(0), np.finfo(dtype).maxexp
    reach = rng.choice([top - 3, 30, 10, 2], (2, COUNT))
    values = rng.choice([-1, 1], (2, COUNT)) * 2 ** rng.uniform(-reach, reach)
    values[0, -200:] = 1 + rng.normal(size=200) * 2 ** rng.uniform(-30, -3, 200)
    pairs = np.array(list(itertools.product(SPECIAL, SPECIAL))).T
    values[:, : pairs.shape[1]] = pairs
    return values.astype(dtype)


def everything(x, y):
    results = {name: getattr(torch, name)(x) for name in UNARY}
    results |= {name: getattr(torch, name)(x, y) for name in BINARY}
    return results | {"erfc": x.erfc(), "nextafter": x.nextafter(y), "frexp": tuple(x.frexp())}


@pytest.fixture(scope="module", params=[np.float32, np.float64])
def computed(request):
    x, y = arguments(request.param)
    functions = Functions({"all": (everything, x, y)}, gradients=False)
    return x, y, functions.model.methods["all"](x, y)


def assert_within(actual, exact, units):
    tiny = np.finfo(actual.dtype).tiny
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    # Results below the smallest normal number are flushed to zero.
    errors = np.where(abs(rounded) < tiny, 0, abs(actual - exact) / np.spacing(abs(rounded)))
    assert (abs(actual[abs(rounded) < tiny]) <= tiny).all()
    beyond = finite & ~(errors <= units)
    assert not beyond.any(), (errors[beyond], exact[beyond])
    zero = (exact == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(exact[zero]))


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_accuracy(computed, name):
    x, y, results = computed
    reference, units = (UNARY | BINARY)[name]
    operands = [each.astype(np.longdouble) for each in ((x,) if name in UNARY else (x, y))]
    with np.errstate(all="ignore"):
        exact = reference(*operands)
        if name in ("sin", "cos", "tan"):
            exact[abs(operands[0]) >= 2.0**128] = nan  # a documented limit
        if name == "remainder":  # where fmod is zero or is flushed to it, torch's rule keeps it
            rest = np.fmod(*operands)
            exact = np.where(abs(rest) < np.finfo(x.dtype).tiny, rest, exact)
        assert_within(results[name], exact, units)


def test_erfc_loses_only_what_squaring_its_argument_does(computed):
    x, _, results = computed
    exact = torch.from_numpy(x).double().erfc().numpy()
    with np.errstate(all="ignore"):
        assert_within(results["erfc"], exact, 16 + np.clip(np.nan_to_num(x), 0, 30) ** 2)


def test_functions_of_the_bits_are_exact(computed):
    x, y, results = computed
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results["nextafter"], np.nextafter(x, y))
    np.testing.assert_array_equal(results["frexp"], np.frexp(x))


def test_whole_powers_are_exact(computed):
    x, y, results = computed
    whole = np.isin(x, [2, -2, 3, -3, 10]) & np.isin(y, [1, 2, 3, 10])
    exact = x[whole].astype(np.int64) ** y[whole].astype(np.int64)
    np.testing.assert_array_equal(results["pow"][whole], exact.astype(x.dtype))
