"""Rows that a selection never reads are left out, and the results stay eager's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.events import observing
from firebrick.compile.ir.costs import operations
from firebrick.compile.passes import unread_rows
from firebrick.compile.pipeline import plan_recipe
from firebrick.runtime.sizes import bound
from tests.support.compare import compiled

WIDTH = 8
# Each takes a block's result, and some must keep all of its rows.
HEADS = {
    "first": lambda h: h[:, 0],
    "last": lambda h: h[:, -1],
    "middle of one sequence": lambda h: h[:1].sin()[:, 1],
    "one sequence": lambda h: h[1],
    "one channel": lambda h: h[..., 3],
    "two tokens": lambda h: h[:, 0] * h[:, 1],
    "a token and the mean": lambda h: h[:, 0] + h.mean(1),
    "mixed along the tokens": lambda h: h.softmax(1)[:, 0],
    "transposed": lambda h: (h.transpose(1, 2) @ h)[:, 0],
    "zeros that do not stay so": lambda h: torch.zeros_like(h).select_scatter(h[:, 1], 1, 0).exp(),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.narrow(F.gelu(self.wide(x))))


class Heads(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.blocks = nn.ModuleDict({name: Block() for name in names})

    def forward(self, x):
        return [HEADS[name](block(x + x.mean(1, True))) for name, block in self.blocks.items()]


def loss(model, x):
    return sum(each.cos().sum() for each in model(x))


def recipe_of(names, **options):
    torch.manual_seed(0)
    net, x = Heads(names), torch.randn(3, 6, WIDTH)
    objective = firebrick.Objective(loss, (x,), torch.optim.SGD(net.parameters()), **options)
    return firebrick.Recipe(net, train=objective)


FREE = {"dynamic_shapes": ({0: torch.export.Dim("rows", max=5), 1: torch.export.Dim("n", max=9)},)}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(unread_rows, "LEAST_SAVING", 0)


@pytest.mark.parametrize(
    ("names", "options", "shapes"),
    [(list(HEADS), {}, [(3, 6)]), (["first", "last"], FREE, [(1, 1), (2, 7), (5, 9)])],
)
def test_the_loss_and_the_gradients_equal_eager(names, options, shapes):
    recipe = recipe_of(names, **options)
    model, net = compiled(recipe), recipe.model
    for shape in shapes:
        x = torch.randn(*shape, WIDTH)
        net.zero_grad()
        (expected := loss(net, x)).backward()
        found = model.gradients(x)
        assert found.loss == pytest.approx(expected.item(), rel=1e-5)
        for name, weight in net.named_parameters():
            np.testing.assert_allclose(found.gradients[name], weight.grad, 1e-4, 2e-5, err_msg=name)


@pytest.mark.parametrize(("options", "tokens"), [({}, 6), (FREE, 9)])
def test_a_block_that_is_read_at_one_token_multiplies_only_that(options, tokens):
    work = {}

    def count(event):
        if event.subject == "gradient.train" and event.name in ("dce", "unread-rows"):
            work[event.name] = sum(bound(operations(each)) for each in event.result.main)

    with observing(count):
        plan_recipe(recipe_of(["first", "last"], **options))
    assert work["dce"] == tokens * work["unread-rows"]
