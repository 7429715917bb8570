import pytest
import torch
from support import Functions

from firebrick.export.scan import scan


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def recurrence(xs, h, w, **options):
    def body(h, x):
        h = torch.tanh(h @ w + x)
        return h, h * 2

    return scan(body, h, xs, **options)


def trees(a, b):
    def body(carry, x):
        total, count = carry["total"] + x[0] * x[1]["b"], carry["count"] + 1
        return {"total": total, "count": count, "none": None}, [total / count, None, count]

    init = {"total": torch.zeros(3), "count": 0, "none": None}
    carry, (means, _, counts) = scan(body, init, (a, {"b": b}))
    return carry["total"], carry["count"], means, counts


def swapped(a, b):
    return scan(lambda c, _: ((c[1], c[0] * 0.5 + c[1]), c[0]), (a, b), None, length=7)


def transposed(a, xs):
    return scan(lambda c, x: (c.T + x, c), a, xs)


def dependent_closures(xs, w):
    derived = w.sin()
    return scan(lambda c, x: (c * derived + x * w, derived), xs[0], xs)


def nested(xs, w):
    def outer(c, row):
        scale = c.sum().cos()
        return scan(lambda h, x: (torch.tanh(h * w * scale + x), h), c, row, reverse=True)

    return scan(outer, torch.zeros(3), xs)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x.round() * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale * 0.5, gradient * x * 3


rounded = Rounded.apply


def custom_function(xs, w):
    derived = w.cos()
    return scan(lambda c, x: (rounded(c + x, derived) * w, c.detach() * x), w, xs)


def in_place(xs, c):
    def body(c, x):
        c += x
        c[0] = x[1] * 2
        return c, x.mul_(3)

    return *scan(body, c, xs), xs + c


def rebound_closure(xs, a, b):
    for w in (a, b):
        _, xs = scan(lambda c, x: (c * w + x, c), xs[0], xs)  # noqa: B023
    return xs


def changed_afterwards(xs, b):
    shift = b * 1
    result = scan(lambda c, x: (torch.sin(c + shift + x), c), b, xs)
    shift.add_(5)
    return *result, shift


def penalty(xs, h, w):
    last, ys = recurrence(xs, h, w)
    slopes = torch.autograd.grad(ys.sum() + last.square().sum(), [xs, w], create_graph=True)
    return [slope.square() for slope in slopes]


def custom_penalty(xs, w):
    (slope,) = torch.autograd.grad(custom_function(xs, w)[0].sum(), xs, create_graph=True)
    return slope


def nested_penalty(xs, w):
    return torch.autograd.grad(nested(xs, w)[1].square().sum(), xs, create_graph=True)


def descent(x, w):
    def body(x, _):
        (slope,) = torch.autograd.grad((x * w).sin().sum(), x, create_graph=True)
        return x - 0.1 * slope, None

    return scan(body, x, None, length=4)[0]


def lookups(table, indices):
    return scan(lambda c, i: (c * 0.5 + table[i[None]][0], c.argmax()), table[0], indices)


def constants(xs):
    weights = torch.tensor([1.0, 2.0, 3.0])
    return scan(lambda c, x: (c * torch.tensor([0.5, 0.1, 0.2]) + x * weights, c), weights, xs)


def viewed_closure(xs, w):
    turned = w.permute(2, 0, 1)

    def body(c, x):
        c[0] = turned.permute(1, 2, 0).view(-1)[5]
        return c + x, c

    return scan(body, xs[0], xs)


def dead_end(xs, w):
    """Eager sends no gradient through the second carry, whose slope is infinite."""
    (last, _), _ = scan(
        lambda c, x: ((c[0] + x, (c[1] * c[0] * w * 0).sqrt()), None), (xs[0], w), xs
    )
    return last


RECURRENCE = randn(6, 2, 3), randn(2, 3), randn(3, 3)
CASES = Functions(
    {
        "recurrence": (recurrence, *RECURRENCE),
        "reverse": (lambda *a: recurrence(*a, reverse=True), *RECURRENCE),
        "dim": (lambda *a: recurrence(*a, dim=-2), randn(2, 5, 3), *RECURRENCE[1:]),
        "one_turn": (recurrence, randn(1, 2, 3), *RECURRENCE[1:]),
        "no_turn": (recurrence, randn(0, 2, 3), *RECURRENCE[1:]),
        "no_rows": (recurrence, randn(4, 0, 3), randn(0, 3), randn(3, 3)),
        "no_carry": (lambda xs: scan(lambda c, x: (c, x.softmax(0)), None, xs)[1], randn(4, 5)),
        "trees": (trees, randn(5, 3), randn(5)),
        "swapped": (swapped, randn(4), randn(4) + 1),
        "transposed": (transposed, randn(9, 9), randn(3, 9, 9)),
        "dependent_closures": (dependent_closures, randn(5, 3), randn(3)),
        "nested": (nested, randn(4, 5, 3), randn(3)),
        "custom_function": (custom_function, randn(5, 3), randn(3)),
        "in_place": (in_place, randn(5, 3), randn(3)),
        "rebound_closure": (rebound_closure, randn(5, 3), randn(3), randn(3) / 2),
        "changed_afterwards": (changed_afterwards, randn(5, 3), randn(3)),
        "penalty": (penalty, *(x.double() for x in RECURRENCE)),
        "custom_penalty": (custom_penalty, randn(5, 3), randn(3)),
        "nested_penalty": (nested_penalty, randn(3, 2, 3), randn(3)),
        "descent": (descent, randn(3), randn(3) + 1),
        "lookups": (lookups, randn(5, 3), torch.tensor([4, 0, 4, -1, 2])),
        "constants": (constants, randn(5, 3)),
        "viewed_closure": (viewed_closure, randn(5, 3), randn(2, 3, 4)),
        "dead_end": (dead_end, randn(5, 3), randn(3)),
    }
)


@pytest.mark.parametrize("name", list(CASES))
def test_values_and_gradients_match_eager(name):
    CASES.check(name)
