"""Steps of changing size, on every rung, against eager torch."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.export.trace.rng import counter_randomness
from firebrick.runtime.model import poison_arenas
from tests.runtime.test_distributed import RANKS, mpirun
from tests.support.compare import GPU, assert_same_weights, compiled, eager_step, everything
from tests.support.free_models import free_recipe, free_tagger, ragged
from tests.support.memory_models import fresh, tagging_loss, tagging_weight

SIZES = [(3, 5), (1, 1), (13, 33), (64, 2), (2, 70), (3, 5)]


def assert_trains_as_eager(model, recipe, sizes=SIZES, tolerance=1e-4):
    poison_arenas(model)
    for counter, size in enumerate(sizes, 1):
        step, batch, aux = model.train_step(*ragged(*size)), ragged(*size), {}

        def loss(module, *batch, aux=aux, counter=counter):
            with counter_randomness(torch.tensor([0, counter])):
                value, more = tagging_loss(module, *batch)
            aux.update(more)
            return value

        expected = eager_step(recipe.model, recipe.train.optimizer, batch, 0.5, loss)
        np.testing.assert_allclose([step.loss, step.grad_norm], expected, tolerance)
        np.testing.assert_allclose(
            step.aux["best"], aux["best"].detach(), tolerance, 10 * tolerance
        )
    assert_same_weights(model, recipe.model, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rungs": ["micro-batch"]},
        {"rungs": ["recompute", "micro-batch", "page"]},
        {"rungs": ["recompute", "page"], "optimizer_in_backward": "two-pass"},
    ],
    ids=str,
)
def test_steps_of_changing_size_equal_eager(options):
    assert_trains_as_eager(free_tagger(**options), free_recipe())


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, Dim("rows", min=3, max=20)], ids=["fixed", "from 3"])
def test_pieces_keep_the_length_free_and_the_rows_in_range(rows, tmp_path):
    recipe = free_recipe(rows, depth=1)
    path = firebrick.build(recipe, tmp_path / "a.brick", check=False, golden=False)
    counts = [8] * 3 if rows == 8 else [3, 5, 20, 11]
    sizes = list(zip(counts, [7, 1, 40, 3], strict=False))
    assert_trains_as_eager(firebrick.load(path, rungs=["micro-batch"]), recipe, sizes)


@pytest.mark.slow
@pytest.mark.parametrize("rungs", [[], ["micro-batch"], ["recompute", "page"]], ids=str)
def test_a_gpu_trains_on_changing_sizes(rungs):
    recipe = free_recipe(length=Dim("length", max=70), depth=1)
    model = fresh(compile_recipe(recipe, [GPU]), rungs=rungs)
    assert_trains_as_eager(model, recipe)
    tokens = ragged(70, 3)[0]
    expected = recipe.model.eval()(tokens).detach()
    np.testing.assert_allclose(model.predict(tokens), expected, 1e-3, 1e-3)


@pytest.mark.slow
def test_a_scaled_loss_follows_float32_over_changing_sizes():
    half, full = compiled(free_recipe(precision="fp16")), free_tagger()
    half.loss_scale = 2.0**40
    assert half.train_step(*ragged(2, 9)).skipped and half.loss_scale == 2.0**39
    full.accumulate(*ragged(2, 9))  # so that both have drawn once
    full.zero_grad()
    half.loss_scale = 64
    for size in SIZES:
        steps = [model.train_step(*ragged(*size)) for model in (half, full)]
        np.testing.assert_allclose(*([each.loss, each.grad_norm] for each in steps), 2e-2)


def test_batches_of_different_sizes_accumulate_by_their_weights():
    model, module = free_tagger(), free_recipe().model
    batches = [ragged(*size) for size in SIZES[:4]]
    weights = torch.stack([tagging_weight(module, *batch) for batch in batches])
    for counter, (batch, share) in enumerate(zip(batches, weights / weights.sum(), strict=True), 1):
        model.accumulate(*batch)
        with counter_randomness(torch.tensor([0, counter])):
            (tagging_loss(module, *batch)[0] * share).backward()
    norm = nn.utils.get_total_norm([p.grad for p in module.parameters()])
    assert model.apply_gradients(1 / 4).grad_norm == pytest.approx(norm.item(), 1e-5)


def test_clones_and_saved_models_go_on_bit_for_bit(tmp_path):
    model = free_tagger()
    model.train_step(*ragged(5, 9))
    model.accumulate(*ragged(2, 30))
    model.save(tmp_path / "a.brick")
    models = [model, model.clone(), firebrick.load(tmp_path / "a.brick")]
    for size in SIZES[:3]:
        assert len({each.train_step(*ragged(*size)).grad_norm for each in models}) == 1
    assert everything(models[0]) == everything(models[1]) == everything(models[2])


@pytest.mark.slow
def test_ranks_with_unequal_batches_take_the_step_of_the_joined_batch(tmp_path):
    recipe = free_recipe(dropout=0.0)
    firebrick.build(recipe, tmp_path / "free.brick", check=False, golden=False)
    steps = [[(1, 3), (40, 60)], [(64, 100), (5, 2)], [(2, 7), (3, 7)]]
    steps = [[ragged(*size) for size in step] for step in steps]
    for rank in range(2):
        np.savez(tmp_path / f"free{rank}.npz", *(x for step in steps for x in step[rank]))
    done = mpirun(tmp_path, RANKS, "ragged")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"ragged{n}.json").read_text()) for n in range(2))
    for step, here, there in zip(steps, first, second, strict=False):
        # The tagger sees each token alone, so ragged batches join as one long row.
        joined = [torch.cat([x.flatten() for x in pair])[None] for pair in zip(*step, strict=True)]
        expected = eager_step(
            recipe.model, recipe.train.optimizer, joined, 0.5, lambda *x: tagging_loss(*x)[0]
        )
        assert here[:2] == there[:2] == pytest.approx(expected, 1e-4)
    assert first[0][2] == second[1][2] == [] and second[0][2] and "micro-batch" in first[1][2]
    assert first[3].startswith("RankError") and second[3].startswith("ShapeError")
    assert first[4] is second[4] is None


@pytest.mark.slow
def test_rows_that_affect_each_other_are_not_split_though_the_example_has_one(tmp_path):
    module = nn.Linear(3, 3)
    objective = firebrick.Objective(
        lambda model, x: F.log_softmax(model(x), 0).square().mean(),
        (torch.randn(1, 3),),
        torch.optim.SGD(module.parameters()),
        batch_weight=len,
        dynamic_shapes=({0: Dim("rows", max=16)},),
    )
    for changes, reason in [
        ({}, "rows affect each other"),
        ({"dynamic_shapes": ({0: 2 * Dim("n", max=8) - 1},)}, "not a Dim itself"),
    ]:
        recipe = firebrick.Recipe(module, train=replace(objective, **changes))
        path = firebrick.build(recipe, tmp_path / "a.brick", check=False, golden=False)
        with pytest.raises(firebrick.InputError, match=reason):
            firebrick.load(path, rungs=["micro-batch"])
