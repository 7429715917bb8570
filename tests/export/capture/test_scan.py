from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import firebrick
from firebrick import scan
from firebrick.compile.pipeline import compile_recipe
from tests.support.compare import Functions, compiled, with_gradients
from tests.support.per_example import assert_batches_as_a_loop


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


def delayed(xs, w):
    """The inputs reach the result only by way of every carry, one iteration for each."""
    last, _ = scan(lambda c, x: ((*c[1:], x * w), None), tuple(torch.zeros(4, 3)), xs)
    return last[0]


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
    return scan(lambda c, i: (c * 0.5 + table[i], c.argmax()), table[0], indices)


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


def rotations(xs, angle):
    turn = torch.polar(torch.full((3,), 0.9), angle)
    last, ys = scan(lambda z, x: (z * turn.conj() + x, z.conj()), turn, torch.complex(xs, xs * xs))
    return last.abs(), ys.imag


def checkpointed(xs, w):
    def body(c, x):
        return checkpoint(lambda c: (c * w + x).sin(), c, use_reentrant=False), c

    return checkpoint(lambda xs: scan(body, w, xs.cos()), xs, use_reentrant=False)


def mapped(xs, w):
    def one(row):
        return scan(lambda c, x: (c * w + x, None), w, row)[0]

    inside = scan(lambda c, x: (c + torch.vmap(torch.func.grad(torch.sin))(x * w), c), w, xs)
    return torch.vmap(one)(xs), inside


RECURRENCE = randn(6, 2, 3), randn(2, 3), randn(3, 3)
CASES = Functions(
    {
        "recurrence": (recurrence, *RECURRENCE),
        "reverse": (lambda *a: recurrence(*a, reverse=True), *RECURRENCE),
        "dim": (lambda *a: recurrence(*a, dim=-2), randn(2, 5, 3), *RECURRENCE[1:]),
        "one_iteration": (recurrence, randn(1, 2, 3), *RECURRENCE[1:]),
        "no_iteration": (recurrence, randn(0, 2, 3), *RECURRENCE[1:]),
        "no_rows": (recurrence, randn(4, 0, 3), randn(0, 3), randn(3, 3)),
        "no_carry": (lambda xs: scan(lambda c, x: (c, x.softmax(0)), None, xs)[1], randn(4, 5)),
        "trees": (trees, randn(5, 3), randn(5)),
        "swapped": (swapped, randn(4), randn(4) + 1),
        "delayed": (delayed, randn(6, 3), randn(3)),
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
        "complex": (rotations, randn(5, 3), randn(3)),
        "checkpointed": (checkpointed, randn(5, 3), randn(3)),
        "mapped": (mapped, randn(2, 3), randn(3)),
        "dead_end": (dead_end, randn(5, 3), randn(3)),
    }
)


@pytest.mark.parametrize("name", list(CASES))
def test_values_and_gradients_match_eager(name):
    CASES.check(name)


def test_eager_is_the_plain_loop():
    xs = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    last, ys = scan(lambda c, x: (c + x, c + x), torch.zeros(2), xs, dim=1, reverse=True)
    assert last.tolist() == [6, 15]
    assert ys.tolist() == [[6, 5, 3], [15, 11, 6]]
    last, ys = scan(lambda c, x: (c + 1, x.long()), 3, torch.zeros(0, 2))
    assert (last, ys.shape, ys.dtype) == (3, (0, 2), torch.int64)


def test_an_index_out_of_range_in_any_iteration_raises():
    with pytest.raises(IndexError, match=r"test_scan\.py"):
        CASES.model.methods["lookups"](randn(5, 3), torch.tensor([0, 0, 5, 0, 0]))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.held = [self.linear.bias]
        self.linear.weight.register_hook(lambda gradient: gradient * 2)

    def forward(self, xs):
        def inner(c, _):
            return c + torch.rand(3), None

        def body(carry, x):
            h = checkpoint(nn.functional.dropout, self.linear(carry[0]) + x, use_reentrant=False)
            noise, _ = scan(inner, torch.zeros(3), None, length=2)
            return (torch.tanh(h + self.held[0]), carry[1] * self.unused), noise

        (h, _), noise = scan(body, (xs[0], xs[0]), xs)
        return h.square().sum() + torch.rand(()), noise


def test_modules_train_and_each_iteration_draws_afresh(tmp_path):
    module, xs = Noisy(), randn(6, 3)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, weight_decay=0.1)
    recipe = firebrick.Recipe(module, train=firebrick.Objective(Noisy.forward, (xs,), optimizer))
    with firebrick.load(firebrick.build(recipe, tmp_path / "model.brick")) as model:
        assert set(model.gradients(xs).gradients) == {"linear.weight", "linear.bias"}
        noise = [model.train_step(xs).aux for _ in range(2)]
    assert len({*noise[0].flat, *noise[1].flat}) == 36


def method(function, *inputs, module=None):
    methods = {"run": firebrick.Method(function, inputs)}
    return compiled(firebrick.Recipe(module or nn.Identity(), methods=methods))


def test_the_module_does_not_grow_with_the_length():
    def size(length):
        inputs = torch.ones(length, 2, 3), *RECURRENCE[1:]
        run = firebrick.Method(lambda _, *a: with_gradients(recurrence)(*a), inputs)
        brick = compile_recipe(firebrick.Recipe(nn.Identity(), methods={"run": run}), ["cpu"])
        return sum(module.size for module in brick.attachments.values())

    assert size(100_000) < 1.5 * size(100)


@torch.library.custom_op("scan_tests::powers", mutates_args=())
def powers(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x**n * torch.tensor([1.0, 2.0, 3.0]) for n in range(5)])


powers.register_fake(lambda x: x.new_empty(5, 3))


@firebrick.register_decomposition(powers)
def powers_by_scan(x):
    factors = torch.tensor([1.0, 2.0, 3.0])
    return scan(lambda c, _: (c * x, c * factors), torch.ones(3), None, length=5)[1]


def test_a_decomposition_may_scan_even_in_a_body():
    def run(_, xs):
        return scan(lambda c, x: (c + powers(x), None), torch.zeros(5, 3), xs)[0]

    xs = randn(4, 3)
    torch.testing.assert_close(torch.from_numpy(method(run, xs).methods["run"](xs)), run(None, xs))


@torch.library.custom_op("scan_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def unknown_op(norm, c, x):
    return opaque(c) + x, None


def branch(norm, c, x):
    return (c if x.sum() > 0 else x), None


def whole_buffer_written(norm, c, x):
    return c + norm.running_mean.add_(x[0]), None


def written_buffer(norm, c, x):
    norm.running_mean[0] += x.sum()
    return c, None


def statistics(norm, c, x):
    return nn.functional.batch_norm(x, norm.running_mean, norm.running_var, training=True), None


def own_backward(norm, c, x):
    with torch.enable_grad():
        (norm.weight * x).sum().backward()
    return c, None


def rebound_buffer(norm, c, x):
    norm.running_mean = norm.running_mean + x[0]
    return c, None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (unknown_op, r"scan_tests.opaque(.|\n)*return opaque\(c\) \+ x"),
        (branch, r"needs a tensor's value(.|\n)*if x.sum\(\) > 0"),
        (written_buffer, r"writes to a tensor from outside it, such as a buffer, at test_scan.py"),
        (whole_buffer_written, "writes to a tensor from outside it"),
        (statistics, "writes to a tensor from outside it"),
        (own_backward, "calls backward"),
        (rebound_buffer, "kept from the body of a scan"),
    ],
)
def test_what_a_body_cannot_do_is_refused(body, message):
    def run(norm, xs):
        return scan(partial(body, norm), xs[0], xs)[0]

    with pytest.raises(firebrick.UnsupportedError, match=message):
        method(run, randn(4, 2, 3), module=nn.BatchNorm1d(3))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (lambda c, x: (torch.cat([c, x]), x), {}, r"carry from float32\[3\] into float32\[6\]"),
        (lambda c, x: (c.long(), x), {}, r"carry from float32\[3\] into int64\[3\]"),
        (lambda c, x: ((c, c), x), {}, r"carry\[0\], carry\[1\] in place of carry"),
        (lambda c, x: c, {}, "must return the pair"),
        (lambda c, x: (c, "x"), {}, "a str as y"),
        (lambda c, x: (c, x), {"length": 5}, "5 from length, 3 from xs"),
        (lambda c, x: (c, x), {"dim": 2}, r"xs has shape \[3, 3\]"),
        (lambda c, x: (c, x.sum()), {"dim": 1}, r"cannot stack y of shape \[\]"),
    ],
)
def test_misuse_is_explained(body, options, message, traced):
    def run(_, xs):
        return scan(body, xs[0], xs, **options)

    with pytest.raises(firebrick.ArgumentError, match=message):
        method(run, randn(3, 3)) if traced else run(None, randn(3, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(CASES, name)
