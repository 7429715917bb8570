"""Traces with free sizes. The decomposed graph is run in torch, and compared with eager."""

import copy
import itertools
import math
import warnings
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import firebrick
from firebrick.compile.lowering.graph import is_primitive
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.export import export_recipe
from firebrick.export.symbolic.nodes import at_call
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.trace.rng import counter_randomness

ROWS, LENGTH = Dim("rows", max=6), Dim("length", max=20)
TEXT = {0: ROWS, 1: LENGTH}
KEY = torch.tensor([3, 4])
TABLE = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.tensor([0.5, 1.5, -1.0, 2.0]))

    def forward(self, x, *others):
        return self.function(x * self.scale, *others)


def loss_of(model, *inputs):
    results = model(*inputs)
    floats = [x for x in tree_leaves(results) if torch.is_tensor(x) and x.is_floating_point()]
    return sum(x.sin().sum() for x in floats), results


def exported(recipe, **options):
    found = export_recipe(recipe, is_primitive, diagnostics := Diagnostics(), **options)
    diagnostics.raise_if_any()
    return found


def trained(model, example, shapes):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    objective = firebrick.Objective(loss_of, example, optimizer, dynamic_shapes=shapes)
    return exported(firebrick.Recipe(model, train=objective))


def run(found, flat, inputs, call):
    values = {node: torch.tensor(found.tensors[name]) for name, node in flat.state.items()}
    values |= {flat.key: KEY} | dict(zip(flat.inputs, inputs, strict=True))
    for node in flat.graph.nodes:
        if node.op == "call_function":
            assert not {torch.SymFloat, torch.SymBool} & set(map(type, tree_leaves(node.args)))
            args, kwargs = at_call(fx.map_arg((node.args, node.kwargs), values.__getitem__), call)
            values[node] = node.target(*args, **kwargs)
            if torch.is_tensor(values[node]):
                assert values[node].shape == at_call(tuple(node.meta["val"].shape), call), (
                    node.target
                )
    return [values[n] for n in flat.outputs], {k: values[n] for k, n in flat.gradients.items()}


def assert_like_eager(model, inputs_at, shapes, example, calls):
    found = trained(model, inputs_at(*example), shapes)
    (flat,) = found.objectives["train"].gradient.programs
    for call in calls:
        inputs, eager = inputs_at(*call), copy.deepcopy(model)
        with counter_randomness(KEY), warnings.catch_warnings(action="ignore"):
            expected = loss_of(eager, *inputs)
            expected[0].backward()
        outputs, gradients = run(found, flat, inputs, call)
        for got, wanted in zip(outputs, tree_leaves(expected), strict=True):
            wanted = wanted if torch.is_tensor(wanted) else torch.tensor(wanted, dtype=got.dtype)
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
        for name, got in gradients.items():
            wanted = eager.get_parameter(name).grad
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)


def text(rows, length):
    return (torch.randn(rows, length, 4, generator=torch.Generator().manual_seed(length)),)


def refusal(function, example=(3, 8), inputs_at=text, shapes=(TEXT,)):
    with pytest.raises(FreeSizeError) as caught:
        exported(firebrick.Recipe(Scaled(function), inputs_at(*example), dynamic_shapes=shapes))
    return caught.value


def written(x):
    y = x.clone()
    y[:, 0] = 2.0
    y[len(x) - 1, :, 2] = 1 / len(x)
    y[:, 1:] += x[:, :-1]
    y[:, -3:, 1].mul_(3)
    y[:, ::2] = -y[:, ::2]
    return y


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(1) / x.shape[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient.unsqueeze(1).expand(ctx.shape) / ctx.shape[1]


def asking(x):
    rows, length, _ = x.shape
    assert length <= 512 and rows > 0, f"{length} is too long"
    if length > 16:
        f"a length of {length:d} is long"
    return x.cumsum(1) if length > 1 else x


def floats(x):
    n = x.shape[1]
    scales = n**-0.5, math.sqrt(n), sqrt(n), math.log(n), math.log(n, 2), 1.0 / n, n / 3, 0.9**n
    return [
        x * scale
        for scale in (*scales, np.sqrt(n), math.pow(n, 0.3), math.exp(-n), min(n / 8, 1.0))
    ]


def integers(x):
    n = x.shape[1]
    counts = min(n, 8), max(n, 3), max([n, 2, len(x)]), *divmod(n, 3), x.numel(), n**2, abs(n - 5)
    return [x * count for count in (*counts, math.ceil(n / 2), math.floor(n * 0.3), round(n / 2))]


WORKING = {
    "slices": lambda x: (x[:, 1:], x[:, :10], x[:, -3:], x[:, ::2], x[:, 2:-2:3], x[1:, :-1]),
    "slices at sizes": lambda x: (
        x + TABLE[: x.shape[1]],
        x + TABLE[-x.shape[1] :],
        x[:, x.shape[1] // 2 :],
        x[:, x.shape[1] - 3 :],
        x[:, : math.ceil(x.shape[1] / 3)],
        x[:, : len(x)],
    ),
    "selects": lambda x: (x[:, -1], x[0], x[:, x.shape[1] // 2], x + TABLE[x.shape[1]]),
    "shifts": lambda x: ((x[:, 1:] - x[:, :-1]).reshape(-1, 4), x[:, 1:].contiguous().view(-1)),
    "reshapes": lambda x: (
        x.view(len(x), -1),
        x.reshape(x.shape[1], len(x), 2, -1),
        x.transpose(0, 1).reshape(-1, 2),
        x.unflatten(2, (2, 2)).permute(0, 2, 1, 3).flatten(0, 1),
        x.unsqueeze(2).expand(-1, -1, 3, -1).flatten(1, 2),
        x.sum(2, keepdim=True).squeeze(-1),
    ),
    "writes": written,
    "padding": lambda x: torch.cat([x, x[:, :1].repeat(1, -x.shape[1] % 4, 1)], 1).view(-1, 16),
    "autocast": lambda x: x * (x.bfloat16() > len(x) / 8),
    "floats": floats,
    "integers": integers,
    "float": lambda x: x[:, : int(x.shape[1] * 0.75)] / float(x.shape[1]),
    "isinstance": lambda x: x * (2 if isinstance(len(x), int) else 3),
    "arguments": lambda x: (
        torch.add(x, x, alpha=1 / len(x)),
        x.clamp(max=len(x) / 4),
        x.masked_fill(x > len(x) / 8, 1 / len(x)),
        torch.where(x > 0, x, len(x) / 2),
        x.abs() ** (1 / len(x)),
        x.tanh() ** len(x),
        (len(x) / 2) - x,
        torch.arange(len(x)) * (1 / len(x)),
    ),
    "constructors": lambda x: (
        x * torch.tensor(len(x)),
        torch.tensor([len(x), 2]),
        torch.tensor(x.shape),
        torch.as_tensor(len(x) / 3),
        torch.full((len(x), 2), x.shape[1]),
        torch.full_like(x, 1 / len(x)),
        x.new_full((2,), len(x) ** 0.5),
    ),
    "outputs": lambda x: (x, len(x), x.shape[1] / 2),
    "draws": lambda x: F.dropout(x, 0.3) + torch.randn_like(x) + torch.randint(len(x), (4,)),
    "checkpoint": lambda x: checkpoint(lambda x: x.sin() / len(x) ** 0.5, x, use_reentrant=False),
    "function": Mean.apply,
    "causal flag": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1),
    "harmless branches": asking,
    "squeeze that broadcasts": lambda x: (x.sum((1, 2)).unsqueeze(1).squeeze() - x[:, 0, 0]).sum(),
}


@pytest.mark.parametrize("name", WORKING)
@pytest.mark.sampled(2)
def test_one_graph_serves_every_size(name):
    calls = itertools.product((1, 6), (1, 2, 3, 5, 11, 20))
    assert_like_eager(Scaled(WORKING[name]), text, (TEXT,), (3, 8), calls)


def test_the_example_may_have_sizes_of_one():
    assert_like_eager(Scaled(asking), text, (TEXT,), (1, 1), [(1, 1), (4, 9)])


def checking(x):
    torch._check(x.shape[1] <= 12)
    return x


def asserting(x):
    assert x.shape[1] <= 12
    return x


def catching(x):
    try:
        return x * int(x.shape[1])
    except Exception:
        return x


def halving(x):
    for _ in range(2):
        x = F.conv1d(x.mT, torch.ones(4, 4, 3), stride=2).mT
    return x


REFUSED = {
    "branch": (lambda x: x * 2 if x.shape[1] > 16 else x, {"length": (1, 16)}),
    "branch taken": (lambda x: x * 2 if x.shape[1] > 4 else x, {"length": (5, 20)}),
    "branch at one": (lambda x: x * 2 if x.shape[1] == 1 else x, {"length": (2, 20)}),
    "gradient at one": (lambda x: x.flip(2) if len(x) == 1 else x, {"rows": (2, 6)}),
    "branch at the bound": (lambda x: x * 2 if x.shape[1] == 20 else x, {"length": (1, 19)}),
    "int": (lambda x: x * int(x.shape[1]), {"length": (8, 8)}),
    "caught": (catching, {"length": (8, 8)}),
    "range": (lambda x: sum(x[:, i] for i in range(x.shape[1])), {"length": (8, 8)}),
    "iteration": (lambda x: sum(x), {"rows": (3, 3)}),
    "key": (lambda x: x * {3: 2}.get(x.shape[0], 1), {"rows": (3, 3)}),
    "view": (lambda x: x.view(3, -1, 4)[:, :, 0] + x[:, :, 0], {"rows": (3, 3)}),
    "broadcast": (lambda x: x + TABLE[:8], {"length": (8, 8)}),
    "short table": (lambda x: x + TABLE[:12][: x.shape[1]], {"length": (1, 12)}),
    "select": (lambda x: x[:, 5], {"length": (6, 20)}),
    "select from the end": (lambda x: x[:, -3], {"length": (3, 20)}),
    "narrow": (lambda x: x.narrow(1, 1, 4), {"length": (5, 20)}),
    "check": (checking, {"length": (1, 12)}),
    "assert": (asserting, {"length": (1, 12)}),
    "squeeze": (lambda x: x.squeeze(), {"rows": (2, 6), "length": (2, 20)}),
    "empty maximum": (lambda x: x[:, 2:].amax(1), {"length": (3, 20)}),
    "empty tensor": (lambda x: x[:, 1:].max(), {"length": (2, 20)}),
    "chunks": (lambda x: x.chunk(2, 1), {"length": (2, 20)}),
    "kernels": (halving, {"length": (7, 20)}),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.sampled(2)
def test_a_refusal_has_the_line_and_the_range_that_would_work(name):
    function, ranges = REFUSED[name]
    error = refusal(function)
    assert error.ranges == ranges
    assert error.location.file == __file__
    assert error.location.line in {line for *_, line in function.__code__.co_lines()}
    assert all(name in str(error) for name in ranges)
    assert f"{__file__}:{error.location.line}" in str(error)


def test_a_refusal_names_the_relation_that_would_work():
    assert "4 * Dim" in str(refusal(lambda x: x.view(len(x), -1, 4, 4)))
    assert "firebrick.scan" in str(refusal(REFUSED["range"][0]))
    both = ({0: ROWS}, {0: Dim("others", max=6)})
    error = refusal(torch.add, inputs_at=lambda *sizes: text(*sizes) * 2, shapes=both)
    assert "others in place of rows" in str(error)


def test_an_error_that_eager_has_too_is_not_blamed_on_sizes():
    recipe = firebrick.Recipe(Scaled(lambda x: x @ TABLE), text(1, 8), dynamic_shapes=(TEXT,))
    with pytest.raises(firebrick.BuildError, match="Tracing predict failed") as caught:
        exported(recipe)
    assert not isinstance(caught.value, FreeSizeError)


def test_derived_dims_keep_their_relation():
    n = Dim("n", max=5)
    model = Scaled(lambda x, y: x[:, 1:].reshape(len(x), -1, 2, 4).sum(2) * y[:, :-2])
    inputs_at = lambda n: (*text(2, 2 * n + 1), *text(2, n + 2))  # noqa: E731
    shapes = {"inputs0": {-2: 2 * n + 1}, "inputs1": (2, n + 2, Dim.STATIC)}
    assert_like_eager(model, inputs_at, shapes, (3,), [(1,), (5,)])


def test_batch_norm_builds_and_raises_on_one_row():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    rows = lambda count: (TABLE[:count],)  # noqa: E731
    assert_like_eager(model, rows, ({0: ROWS},), (4,), [(2,), (6,)])
    found = trained(model, rows(4), ({0: ROWS},))
    with pytest.raises(RuntimeError, match="1 value per channel"):
        run(found, found.objectives["train"].gradient.programs[0], rows(1), (1,))
    run(found, found.objectives["train"].evaluate.programs[0], rows(1), (1,))


def test_a_division_by_a_size_of_zero_raises_as_in_python():
    found = trained(Scaled(lambda x: x * (1 / (len(x) - 1))), text(3, 8), (TEXT,))
    (flat,) = found.objectives["train"].gradient.programs
    run(found, flat, text(2, 1), (2, 1))
    with pytest.raises(RuntimeError, match="division by zero"):
        run(found, flat, text(1, 2), (1, 2))


def test_a_buffer_cannot_take_a_free_shape():
    def remember(model, x):
        model.last = x[:, 0]

    model = nn.Module()
    model.register_buffer("last", torch.zeros(3, 4))
    method = firebrick.Method(remember, text(3, 8), dynamic_shapes=(TEXT,))
    with pytest.raises(FreeSizeError, match="buffer last") as caught:
        exported(firebrick.Recipe(model, methods={"remember": method}))
    assert caught.value.ranges == {"rows": (3, 3)}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, square: x * square[:, None], "[batch, 4, 4] [batch, 4]"),
        (lambda x, square: x + square, "[batch, 4, 4] [4, 4]"),
        (lambda x, square: x.view(4, 16), "[4, 4, 4] [4, 4]"),
    ],
)
def test_batch_axis_frees_the_rows_that_the_model_leaves_free(function, shapes):
    recipe = firebrick.Recipe(Scaled(function), (*text(4, 4), TABLE[:4]), batch_axis=0)
    (flat,) = exported(recipe, free_rows=True).predict.programs
    assert " ".join(str(list(node.meta["val"].shape)) for node in flat.inputs) == shapes


def test_each_example_of_shapes_has_its_own_dims():
    examples = firebrick.Shapes(({"x": torch.ones(2, 4)},), ({"x": torch.ones(3, 5, 4)},))
    model = nn.Module()
    model.forward = lambda batch: batch["x"] * 2
    found = exported(firebrick.Recipe(model, examples, dynamic_shapes=({"x": {0: ROWS}},)))
    assert [flat.dims for flat in found.predict.programs] == [
        [{"name": "rows", "min": 1, "max": 6, "example": example}] for example in (2, 3)
    ]


@pytest.mark.parametrize(
    ("shapes", "problem"),
    [
        (({0: Dim("rows")},), "has no max"),
        (({0: Dim.AUTO},), r"needs a torch.export.Dim"),
        (({0: "rows"},), r"needs a torch.export.Dim"),
        (({1: Dim("length", max=7)},), "has 8 at axis 1 of x"),
        (({1: 2 * LENGTH + 1},), "not a value of 2"),
        (({1: LENGTH - 2},), "can be negative"),
        (({0: LENGTH, 1: LENGTH},), "makes length 3 at axis 0 of x, and 8"),
        (({0: ROWS, 1: Dim("rows", max=9)},), "Two Dims are called rows"),
        (({3: ROWS},), "axis 3 of x, which has 3"),
        (({0: ROWS, -3: ROWS},), "twice"),
        (({0: 4},), "fixes axis 0 of x at 4"),
        (((ROWS, LENGTH),), "each of its 3 axes"),
        ((TEXT, TEXT), "has 2 entries"),
        (TEXT, "has the key 0"),
        (ROWS, "must be a tuple or dict"),
    ],
)
def test_bad_dynamic_shapes_are_named(shapes, problem):
    with pytest.raises(firebrick.BuildError, match=problem):
        exported(firebrick.Recipe(Scaled(abs), text(3, 8), dynamic_shapes=shapes))
