"""What the zoo's page says of single models' bricks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import firebrick
from tests.support.zoo import recipe_of

pytestmark = pytest.mark.slow


@pytest.fixture
def load(tmp_path):
    def built(recipe, **changes):
        path = firebrick.build(replace(recipe, **changes), tmp_path / "a.brick", golden=False)
        return firebrick.load(path, threads=1)

    return built


def test_word2vec_draws_only_words_that_occur(load):
    model, counts = load(recipe_of("word2vec")), np.zeros(32)
    words, contexts = np.arange(32), np.zeros(32, int)
    model.load_state_dict({"counts": counts}, strict=False)
    with pytest.raises(firebrick.InputError, match="not all 0"):
        model.train_step(words, contexts)
    counts[[7, 31]] = 3, 5
    model.load_state_dict({"counts": counts}, strict=False)
    touched = model.gradients(words, contexts).gradients["contexts.weight"].any(1)
    assert touched.nonzero()[0].tolist() == [0, 7, 31]


def test_a_state_fits_a_videomae_classifier_and_an_fno_of_another_grid(load):
    for name, options in ("videomae", {"classes": 4}), ("fno", {"grid": [9, 12]}):
        state, recipe = recipe_of(name, seed=1).model.state_dict(), recipe_of(name, **options)
        model = load(recipe, train=None)
        model.load_state_dict(state, strict=name == "fno")
        missing = recipe.model.load_state_dict(state, strict=False).missing_keys
        assert set(missing) <= {"head.weight", "head.bias"}
        expected = recipe.model.eval()(*recipe.inputs).detach()
        np.testing.assert_allclose(model.predict(*recipe.inputs), expected, 1e-4, 1e-5)


def test_graphsage_takes_a_graph_without_edges_and_refuses_unknown_nodes(load):
    recipe = recipe_of("graphsage")
    model, (features, edges, queries, labels) = load(recipe), recipe.train.batch
    assert not model.train_step(features, torch.full_like(edges, -1), queries, labels).skipped
    with pytest.raises(firebrick.InputError, match="edges names a node"):
        model.train_step(features, edges.index_fill(0, torch.tensor(5), 32), queries, labels)
    with pytest.raises(IndexError):
        model.predict(features, edges, queries - 32)


def test_ctc_asr_learns_to_transcribe_and_refuses_wrong_lengths(load):
    recipe = recipe_of("ctc-asr")
    model = load(recipe)
    for _ in range(400):
        model.train_step(*recipe.model.example_batch())
    waveforms, lengths, targets, counts = recipe.model.example_batch()
    heard = model.predict(waveforms, lengths)
    for logits, frames, target, count in zip(*heard.values(), targets, counts, strict=True):
        path = torch.tensor(logits[:frames].argmax(1)).unique_consecutive()
        assert path[path != 0].tolist() == target[:count].tolist()
    for wrong in 0, 97:
        with pytest.raises(firebrick.InputError, match="lengths must give"):
            model.predict(waveforms, torch.full_like(lengths, wrong))
