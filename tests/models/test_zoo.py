"""The invariants that every model of the zoo keeps. `make test` builds a spread of them."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import firebrick
from firebrick.models.language.base import LanguageModel
from tests.support.compare import everything
from tests.support.zoo import CASES, call, recipe_of

SPREAD = {"nbeats/interpretable", "hawk", "wgan-gp"}
pytestmark = pytest.mark.filterwarnings("error:The model is built with")  # a narrowed size


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=[] if case in SPREAD else pytest.mark.slow) for case in CASES],
)
def built(request, tmp_path_factory):
    recipe, path = recipe_of(request.param), tmp_path_factory.mktemp("zoo") / "model.brick"
    firebrick.build(recipe, path, check=False, golden=False)
    fresh, trained = (firebrick.load(path, threads=1) for _ in range(2))
    torch.manual_seed(0)
    train(trained, recipe, recipe.model.example_schedule(list(recipe.objectives)))
    return SimpleNamespace(recipe=recipe, path=path, fresh=fresh, trained=trained)


def train(model, recipe, schedule=None):
    """By default, one step of each objective."""
    for name in schedule or recipe.objectives:
        batch = recipe.model.example_batch_for(name)
        assert not call(model.objectives[name].train_step, batch).skipped


def new_inputs(recipe):
    if (inputs := recipe.model.example_inputs()) is not None:
        return inputs
    batch = recipe.model.example_batch()
    if isinstance(batch, Mapping):
        return {name: batch[name] for name in recipe.inputs}
    return batch[: len(recipe.inputs)]


def outputs(model, inputs):
    return np.concatenate([leaf.ravel() for leaf in tree_leaves(call(model.predict, inputs))])


def test_verify_passes(built):
    report = firebrick.verify(built.path, built.recipe, threads=1)
    assert report.ok and not report.doubts, report.summary()
    assert not report.without_gradient


def test_the_error_falls_on_unseen_batches(built):
    def error(model):
        torch.manual_seed(1)
        return built.recipe.model.example_error(model.clone())

    before, after = error(built.fresh), error(built.trained)
    assert after < before - 0.2 * abs(before)


def test_every_parameter_gets_a_gradient(built):
    """After training, since a weight that starts at zero hides those before it."""
    module, sizes = built.recipe.model, {}
    for objective, trainer in built.trained.objectives.items():
        gradients = call(trainer.gradients, module.example_batch_for(objective)).gradients
        for name, gradient in gradients.items():
            sizes[name] = sizes.get(name, 0) + np.abs(gradient).max()
    assert sizes.keys() == {name for name, p in module.named_parameters() if p.requires_grad}
    assert [name for name, size in sizes.items() if not 0 < size < np.inf] == []


def test_different_inputs_give_different_outputs(built):
    first, second = new_inputs(built.recipe), new_inputs(built.recipe)
    for model in built.fresh, built.trained:
        a, b = outputs(model, first), outputs(model, second)
        assert np.abs(a - b).max() > 1e-2 * a.std()


def test_predict_repeats(built):
    first = outputs(built.trained, built.recipe.inputs)
    outputs(built.trained, new_inputs(built.recipe))
    np.testing.assert_array_equal(outputs(built.trained, built.recipe.inputs), first)


def test_a_clone_is_equal_and_independent(built):
    model, inputs = built.trained, built.recipe.inputs
    clone, before = model.clone(), everything(model)
    np.testing.assert_array_equal(outputs(clone, inputs), outputs(model, inputs))
    train(clone, built.recipe)
    assert everything(model) == before != everything(clone)


def test_saving_and_loading_change_nothing(built, tmp_path):
    model, inputs = built.trained.clone(), built.recipe.inputs
    model.save(tmp_path / "saved.brick")
    loaded = firebrick.load(tmp_path / "saved.brick", threads=1)
    np.testing.assert_array_equal(outputs(loaded, inputs), outputs(model, inputs))
    for each in model, loaded:
        for trainer in each.objectives.values():  # a private step's noise never repeats
            if trainer.privacy:
                trainer.privacy = replace(trainer.privacy, noise_multiplier=0)
        torch.manual_seed(1)
        train(each, built.recipe)
    assert everything(loaded) == everything(model)
    assert loaded.metadata == built.recipe.metadata


def test_decoding_matches_the_whole_pass(built):
    if not isinstance(built.recipe.model, LanguageModel):
        pytest.skip("not a language model")
    model, rows = built.trained.clone(), built.recipe.model.options.decode_rows
    for _ in range(2):  # the second sequence starts over the first one's state
        tokens = new_inputs(built.recipe)[0][:rows]
        steps = [model.methods["decode"](token, n) for n, token in enumerate(tokens.split(1, 1))]
        np.testing.assert_allclose(np.stack(steps, 1), model.predict(tokens), 1e-4, 1e-4)
    np.testing.assert_allclose(np.stack(steps[:5], 1), model.predict(tokens[:, :5]), 1e-4, 1e-4)
    model.methods["prefill"](tokens[:, :6], 0, 4)
    model.methods["score"](tokens[:, 4:7], 4, tokens[:, 5:8])
    last = model.methods["prefill"](tokens[:, 7:], 7, tokens.shape[1] - 7)
    np.testing.assert_allclose(last, steps[-1], 1e-4, 1e-4)
    with pytest.raises(firebrick.InputError, match="one more than in the last call"):
        model.methods["decode"](tokens[:, :1], 3)
    if rows == 1:
        found = firebrick.TextGenerator(model.clone()).generate(tokens[0, :7].tolist(), 5).tokens
        whole = torch.tensor([[*tokens[0, :7], *found]])
        assert found == model.predict(whole)[0, 6:-1].argmax(1).tolist()
    if hasattr(built.recipe.model.options, "context"):
        with pytest.raises(IndexError):
            model.methods["decode"](tokens[:, :1], tokens.shape[1])
