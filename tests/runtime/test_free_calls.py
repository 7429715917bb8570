"""Calls whose sizes are free: how they are matched, and what a misfit is told."""

import copy
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.execution import shapes
from firebrick.runtime.execution.bound_program import BoundProgram
from firebrick.runtime.format.brick import write_brick
from firebrick.runtime.model import poison_arenas
from tests.support.compare import everything
from tests.support.free_models import LONGEST, MOST_ROWS, free_recipe, free_tagger, ragged
from tests.support.memory_models import fresh

N, PAIRS = Dim("n", min=2, max=9), Dim("pairs", min=2, max=4)


@cache
def odd_brick():
    """Its predict takes an even number of rows, from 4."""
    odd = firebrick.Method(
        lambda _, x, y: x[:, 1::2] * y,
        (torch.ones(3, 7), torch.ones(3)),
        dynamic_shapes=({1: 2 * N + 1}, {0: N}),
    )
    recipe = firebrick.Recipe(
        nn.Tanh(),
        (torch.ones(4, 2),),
        methods={"odd": odd},
        batch_axis=0,
        dynamic_shapes=({0: 2 * PAIRS},),
    )
    return compile_recipe(recipe, ["cpu"])


@pytest.fixture
def filled(monkeypatch):
    """The shape of the first input of each run."""
    found, fill = [], BoundProgram.fill

    def noting(self, arrays, *more):
        found.append(arrays[0].shape)
        fill(self, arrays, *more)

    monkeypatch.setattr(BoundProgram, "fill", noting)
    return found


def test_derived_sizes_are_solved_and_the_caches_stay_small(monkeypatch):
    monkeypatch.setattr(shapes, "KEPT_SHAPES", 2)
    model, rng = fresh(odd_brick()), np.random.default_rng(0)
    for n in [9, 2, 5, 3, 9, 2]:
        x, y = rng.random((3, 2 * n + 1), "f4"), rng.random(n, "f4")
        np.testing.assert_array_equal(model.methods["odd"](x, y), x[:, 1::2] * y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((3, 21), (10,), "axis 1 of x is 21, but 2*n + 1 is at most 19. Nothing was cut short"),
        ((3, 3), (1,), "axis 1 of x is 3, but 2*n + 1 is at least 5"),
        ((3, 8), (4,), "is 8, which is not of the form 2*n + 1, as 7 and 9 are"),
        ((3, 7), (4,), "of x is 7, and that of axis 0 of y is 4. They are 2*n + 1 and n, so the"),
        ((1, 7), (3,), "axis 0 of x is 1, but it is fixed at 3. Build with dynamic_shapes="),
        ((7,), (3,), "x has 1 axes, and must have 2"),
    ],
)
def test_a_misfit_is_told_both_values(x, y, message):
    with pytest.raises(firebrick.ShapeError) as caught:
        fresh(odd_brick()).methods["odd"](np.ones(x), np.ones(y))
    assert message in str(caught.value)
    assert "x: float32[3, 2*n + 1], y: float32[n] (n from 2 to 9)" in str(caught.value)


def test_a_batch_that_does_not_fit_changes_nothing():
    model = free_tagger()
    model.train_step(*ragged(2, 3))
    before, (tokens, tags) = everything(model), ragged(3, 5)
    for batch, message in [
        (ragged(MOST_ROWS + 1, 2), "is 65, but rows is at most 64"),
        (ragged(1, LONGEST + 1), "is 513, but length is at most 512"),
        ((tokens[:0], tags[:0]), "is 0, but rows is at least 1"),
        ((tokens, tags[:, :1]), "tokens is 5, and that of axis 1 of tags is 1. Both are length"),
    ]:
        for call in (model.train_step, model.accumulate, model.evaluate, model.gradients):
            with pytest.raises(firebrick.ShapeError, match=message):
                call(*batch)
    with pytest.raises(firebrick.ShapeError, match="is 513, but length is at most 512"):
        model.predict(ragged(MOST_ROWS + 1, LONGEST + 1)[0])
    assert everything(model) == before and model.step_count == 1


def test_predict_takes_any_rows_and_pads_none(filled):
    model, module = free_tagger(), free_recipe().model.eval()
    poison_arenas(model)
    for rows, length in [(0, 4), (1, 1), (5, 7), (2 * MOST_ROWS + 3, 2)]:
        tokens = ragged(rows, length)[0]
        np.testing.assert_allclose(model.predict(tokens), module(tokens).detach(), 1e-4, 1e-4)
    assert filled == [(1, 1), (5, 7), (64, 2), (64, 2), (3, 2)]


def test_predict_pads_only_to_the_next_rows_that_a_program_takes(filled):
    model = fresh(odd_brick())
    for rows in (1, 5, 17):
        x = np.random.default_rng(rows).random((rows, 2), "f4")
        np.testing.assert_allclose(model.predict(x), np.tanh(x), 1e-5)
    assert [rows for rows, _ in filled] == [4, 6, 8, 8, 4]


def test_only_a_large_call_wakes_the_pool_and_the_bits_are_the_same():
    alone, pooled = free_tagger(1), free_tagger(3)
    for sizes, is_pooled in [((1, 5), False), ((32, 90), True), ((2, 3), False), ((9, 200), True)]:
        with mock.patch.object(BoundProgram, "check", autospec=True) as check:
            steps = [model.train_step(*ragged(*sizes)) for model in (alone, pooled)]
        assert bool(check.call_args.args[0].threaded) == is_pooled
        assert steps[0].loss == steps[1].loss
    assert everything(alone) == everything(pooled)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("dims", 0, "max"), 10, "uses a size that it does not have"),
        (("dims", 0, "min"), 0, "has an empty range"),
        (("inputs", 1, "sizes"), [[[2, ["dim", "n", 2, 9, 0]]]], "has two shapes"),
        (("inputs", 1, "sizes"), [[[-1, ["dim", "n", 2, 9, 0]], [11]]], "which gives no Dim"),
        (("inputs", 1, "sizes"), ["n"], "has a size that is no formula"),
        (("schedule", "sizes"), 1 << 30, "has an extent outside its scratch"),
    ],
)
def test_a_file_whose_sizes_do_not_fit_is_refused(place, value, message, tmp_path):
    part = described = copy.deepcopy(odd_brick().manifest)
    for key in ("methods", "odd", "programs", 0, *place[:-1]):
        part = part[key]
    part[place[-1]] = value
    write_brick(tmp_path / "a.brick", replace(odd_brick(), manifest=described))
    with pytest.raises(firebrick.BrickError, match=message):
        firebrick.load(tmp_path / "a.brick")
