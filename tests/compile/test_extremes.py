"""Values near the ends of float32's range, and tensors with no elements."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import Functions

torch.manual_seed(0)
X = torch.randn(4, 48)

# Each with the scales at which eager torch is still accurate.
SPREADS = {
    "std": (lambda x: x.std(-1), 1e-30, 1e-22, 1e25, 1e37),
    "std and mean of columns": (lambda x: torch.std_mean(x, 0, correction=0), 1e-25, 1e30),
    "var": (lambda x: torch.var_mean(x, keepdim=True), 1e-18, 1e19),
    "norm": (lambda x: x.norm(dim=1), 1e-20),
    "fourth norm": (lambda x: torch.linalg.vector_norm(x, 4), 1e-10),
    "distances": (lambda x: (torch.cdist(x[:2], x[2:]), F.pdist(x)), 1e-20),
    "normalize": (lambda x: F.normalize(x, eps=1e-30), 1e-20),
    "hypot": (lambda x: (x.hypot(x.flip(0)), torch.complex(x, x.flip(0)).abs()), 1e-30, 1e30),
}
SCALED = Functions({name: (case[0], X) for name, case in SPREADS.items()}, gradients=False)


def assert_as_eager(name, x):
    function = SPREADS[name][0]
    actual, expected = SCALED.model.methods[name](x), function(x)
    actual = torch.utils._pytree.tree_map(torch.from_numpy, actual)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "scale"), [(name, scale) for name, case in SPREADS.items() for scale in (1, *case[1:])]
)
def test_a_spread_is_right_where_its_squares_do_not_fit(name, scale):
    assert_as_eager(name, X * scale)


@pytest.mark.parametrize("x", [X / 100 + 1e4, torch.full_like(X, 0.1), X * 0])
def test_the_rounding_of_a_mean_is_no_part_of_the_spread(x):
    assert_as_eager("std", x)


def empty(function, *shapes):
    return function, *map(torch.randn, shapes)


EMPTY = Functions(
    {
        "conv1d": empty(F.conv1d, (0, 3, 9), (4, 3, 3), (4,)),
        "grouped": empty(lambda x, w: F.conv2d(x, w, groups=2), (0, 4, 5, 5), (6, 2, 3, 3)),
        "transposed": empty(F.conv_transpose3d, (0, 2, 3, 3, 3), (2, 4, 2, 2, 2), (4,)),
        "no channels": empty(F.conv2d, (1, 0, 5, 5), (1, 0, 2, 3), (1,)),
        "linear": empty(F.linear, (0, 3), (4, 3), (4,)),
        "group norm": empty(lambda x, w: F.group_norm(x, 2, w, w), (0, 4, 3), (4,)),
        "losses": empty(lambda x: (F.mse_loss(x, x * 2), F.huber_loss(x, x * 2)), (0, 3)),
        "resize": empty(lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"), (0, 2, 4)),
        "spreads": empty(lambda x: (x.norm(dim=0), x.var(0)), (0, 3)),
    }
)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", EMPTY)
def test_values_and_gradients_of_empty_tensors(name):
    EMPTY.check(name)
