"""Free sizes for hosts that have only IREE: a module's own `predict`, and exported MLIR."""

import iree.runtime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick import Method, Objective, Recipe
from firebrick.compile.pipeline import compile_recipe
from firebrick.export.frontends.flexible import flexible
from firebrick.runtime.format.brick import write_brick
from tests.support.exported import Iree, Lambda, assert_close, without_python

R, N = Dim("rows", max=6), Dim("half", min=2, max=20)
SHAPES = {0: R, 1: 2 * N + 1}, {0: R, 1: N}
SIZES = [(6, 20), (1, 2), (3, 7), (2, 19)]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 3)

    def forward(self, ids, keep):
        x = self.embedding(ids)
        x = firebrick.scan(lambda h, row: ((h + row).tanh(),) * 2, x[:, 0], x.transpose(0, 1))[1]
        x = x.transpose(0, 1)
        x = F.scaled_dot_product_attention(x, x, x)[:, 1::2] * keep[..., None]
        return self.head(x.mean(1)), x[..., 0] > 0, x[:, 2:]


def batch(rows, half):
    return torch.randint(9, (rows, 2 * half + 1)), torch.rand(rows, half) < 0.7


def loss(model, ids, keep):
    return model(ids, keep)[0].square().mean()


def on_host(results):
    return [each.to_host() for each in results]


@pytest.fixture(scope="module")
def model():
    return Pooled()


@pytest.fixture(scope="module")
def predict(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    brick = compile_recipe(Recipe(model, batch(2, 3), dynamic_shapes=SHAPES), ["cpu"])
    write_brick(folder / "model.brick", brick)
    return lambda *inputs: without_python(folder / "model.brick", inputs, 3, folder)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    def totals(model, x, scale):
        return x.float().sum(), (x * scale).cumsum(0), x

    optimizer, many = torch.optim.SGD(model.parameters()), {0: Dim("many", max=100_000)}
    recipe = Recipe(
        model,
        batch(2, 3),
        Objective(loss, batch(2, 3), optimizer, dynamic_shapes=SHAPES),
        methods={
            "totals": Method(totals, (torch.ones(5).double(), 0.5), dynamic_shapes=(many, None))
        },
        dynamic_shapes=SHAPES,
    )
    folder = Iree(recipe, tmp_path_factory.mktemp("exported")).compile().folder
    module = iree.runtime.load_vm_flatbuffer_file(str(folder / "model.vmfb"), driver="local-sync")
    return lambda name, *inputs: on_host(module[name](*(x.detach().numpy() for x in inputs)))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_modules_predict_takes_any_sizes(model, predict, sizes):
    inputs = batch(*sizes)
    assert_close(predict(*inputs), model(*inputs))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_exported_functions_take_any_sizes(model, exported, sizes):
    inputs, weights = batch(*sizes), list(model.parameters())
    assert_close(exported("main", *inputs), model(*inputs))
    value = loss(model, *inputs)
    expected = [value, *torch.autograd.grad(value, weights)]
    assert_close(exported("gradients.train", *weights, *inputs), expected)


@pytest.mark.parametrize("count", [100_000, 1, 4096, 4097, 77_777])
def test_exported_long_sums_and_float64(exported, count):
    x, scale = torch.rand(count).double() + 1, torch.tensor(3.0).double()
    expected = x.sum().float(), (x * scale).cumsum(0), x
    assert_close(exported("method.totals", x, scale), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("ids", "keep", "own", "named"),
    [
        ((7, 5), (7, 2), "expected 6 but have 7", "axis 0 of ids must be rows"),
        ((2, 43), (2, 21), "expected 41 but have 43", "half is from 2 to 20"),
        ((2, 3), (2, 1), "expected 5 but have 3", "half is from 2 to 20"),
        ((2, 8), (2, 3), "expected 7 but have 8", r"axis 1 of ids must be 2\*half \+ 1"),
        ((2, 7), (3, 3), "expected 2 but have 3", "axis 0 of keep must be rows"),
        ((2, 7), (2, 4), "expected 3 but have 4", "axis 1 of keep must be half"),
        ((14,), (2, 3), "rank mismatch", "rank mismatch|must be"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(predict, exported, ids, keep, own, named):
    inputs = torch.zeros(ids, dtype=torch.int64), torch.ones(keep, dtype=torch.bool)
    with pytest.raises(RuntimeError, match=own):
        predict(*inputs)
    with pytest.raises(ValueError, match=named):
        exported("main", *inputs)


def test_an_export_narrows_the_axes_that_firebrick_freed(tmp_path):
    shapes = ({0: flexible("rows", 1, 9, 2), 1: flexible("length", 1, 9, 4)},)
    recipe = Recipe(
        Lambda(lambda x: x * torch.arange(4)), (torch.ones(2, 4),), dynamic_shapes=shapes
    )
    with pytest.warns(UserWarning, match="length fixed at 4"):
        module = Iree(recipe, tmp_path).compile()
    assert_close(module.run("main", [x := torch.randn(7, 4)], 1), recipe.model(x))
