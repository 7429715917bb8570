"""DP-SGD with free rows and lengths."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.execution.bound_program import BoundProgram
from firebrick.runtime.model import poison_arenas
from tests.support.compare import Functions
from tests.support.memory_models import fresh
from tests.support.per_example import assert_batches_as_a_loop
from tests.support.private_models import MODELS, ROWS, clipped_mean, labelled, norms, recipe

MOST = 12
FREE_ROWS, LENGTH = Dim("rows", max=MOST), Dim("length", min=2, max=30)
RAGGED = {
    "text": lambda rows, length: labelled(length, tokens=20)(rows),
    "lstm": lambda rows, length: labelled(length, 5)(rows),
    "tied": lambda rows, length: (torch.randint(12, (rows, length)),),
}


def sample(name, rows, length=5):
    return RAGGED[name](rows, length) if name in RAGGED else MODELS[name][2](rows)


@cache
def built(name):
    """The recipe, its brick, and a limit that clips about half of the examples."""
    shapes = [{0: FREE_ROWS} for _ in sample(name, 1)]
    shapes[0] |= {1: LENGTH} if name in RAGGED else {}
    weight = (lambda x, y: len(x)) if name == "text" else None
    made = recipe(name, dynamic_shapes=tuple(shapes), batch_weight=weight)
    limit = norms(made.model, made.train.loss, made.train.batch).quantile(0.5).item()
    return made, compile_recipe(made, ["cpu"]), limit


def loaded(name, noise=0.0, **options):
    _, brick, limit = built(name)
    model = fresh(brick, **options)
    model.privacy = replace(model.privacy, max_grad_norm=limit, noise_multiplier=noise)
    poison_arenas(model)
    return model


def step_of(model, batch):
    """The gradient that SGD at a rate of 1 would apply."""
    before, twin = model.state_dict(), model.clone()
    twin.train_step(*batch)
    return {name: before[name] - after for name, after in twin.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "rungs"),
    [
        ("text", []),
        ("text", ["micro-batch"]),
        *(pytest.param(name, [], marks=pytest.mark.slow) for name in MODELS if name != "text"),
    ],
)
def test_samples_of_any_size_equal_a_loop_over_the_examples(name, rungs):
    (made, _, limit), model = built(name), loaded(name, rungs=rungs)
    for rows, length in [(MOST, 30), (1, 2), (0, 4), (7, 11), (2 * MOST + 1, 3)]:
        batch = sample(name, rows, length)
        expected = clipped_mean(made.model, made.train.loss, batch, limit)
        for key, array in step_of(model, batch).items():
            np.testing.assert_allclose(array, expected[key], 1e-4, 4e-6, err_msg=key)


@pytest.mark.parametrize("rungs", [[], ["micro-batch"]])
@pytest.mark.parametrize("rows", [0, 1, 7, 2 * MOST + 1])
def test_every_sample_gets_the_noise_once(rows, rungs):
    batch = sample("text", rows, 5 * bool(rows))
    noisy, plain = (step_of(loaded("text", noise, rungs=rungs), batch) for noise in (2.0, 0.0))
    noise = np.concatenate([np.ravel(noisy[key] - plain[key]) for key in plain])
    assert noise.std() == pytest.approx(2 * built("text")[2] / ROWS, 0.12)  # 5.8 deviations


def test_a_sample_runs_at_its_own_rows_and_is_charged_once():
    model, (x, y) = loaded("text", noise=1.0), sample("text", 100)
    with mock.patch.object(
        BoundProgram, "fill", autospec=True, side_effect=BoundProgram.fill
    ) as fill:
        model.clone().train_step(x[:3], y[:3])
    assert [call.args[1][0].shape for call in fill.call_args_list] == [(3, 5)]
    for _ in range(20):
        rows = model.privacy.sample(len(x))
        model.train_step(x[rows], y[rows])
    with pytest.raises(firebrick.ShapeError, match="is 31, but length is at most 30"):
        model.train_step(*sample("text", 3, 31))
    assert model.epsilon(1e-5) == pytest.approx(model.privacy.epsilon(1e-5, 20))


def test_an_example_cannot_depend_on_the_number_of_rows():
    rows = Dim("rows", min=2, max=MOST)
    made = recipe("text", dynamic_shapes=({0: rows, 1: rows - 1}, {0: rows}))
    with pytest.raises(firebrick.BuildError, match="also sets another axis of x"):
        compile_recipe(made, ["cpu"])


def put(x, *, at, values):
    x = x.clone()
    x[at] = values
    return x


def whole(x):
    """Indices from 0 to 2, which differ by example."""
    return (x * 50).long() % 3


X, Y, Z = torch.rand(3, 4, 3, 5), torch.rand(2, 2), torch.rand(2)
IMAGE, KERNEL = torch.rand(2, 4, 6, 5), torch.rand(4, 2, 3, 2)
BATCHED = Functions(
    {
        "adjacent": (lambda x, y, z: x[:, whole(y), whole(z)], X, Y, Z),
        "apart": (lambda x, y, z: x[:, whole(y), :, whole(z)], X, Y, Z),
        "shared table": (lambda y, x: (x[:, whole(y)], x[:, whole(y), :, whole(y)]), Y, X),
        "put": (lambda x, y, z: put(x, at=np.s_[:, :, whole(y[0, :1])], values=z[0]), X, Y, Z),
        "select": (lambda y, x: x.index_select(2, whole(y[0])).gather(0, whole(x[:, :, :2])), Y, X),
        "scalars": (lambda z: (z[0].cumsum(0), z[1].sum(0), z[0].flip(0), z[1].sort()[0]), Z),
        "grouped": (
            lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], 2, (1, 0), (1, 2), 2),
            IMAGE,
            KERNEL,
        ),
        "transposed": (
            lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), (3, 0), (1, 2), 2, (1, 2)),
            IMAGE,
            KERNEL,
        ),
        "pools": (lambda x: (F.max_pool2d(x[0], 2), F.adaptive_max_pool2d(x, (4, 3))), IMAGE),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHED)
def test_indices_and_weights_that_differ_by_example_batch_as_a_loop(name):
    assert_batches_as_a_loop(BATCHED, name)
