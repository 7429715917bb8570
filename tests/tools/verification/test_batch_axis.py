"""With `batch_axis`, any number of rows gives what eager gives, or the build fails."""

import numpy as np
import pytest
import torch

import firebrick
from tests.support.correct_models import Function


def built(function, example, folder):
    recipe = firebrick.Recipe(Function(function), example, batch_axis=0)
    return firebrick.load(firebrick.build(recipe, folder / "model.brick"))


MIXING = {
    "one row": (lambda x: x - x.mean(), torch.linspace(0, 1, 3)[None]),
    "equal rows": (lambda x: x / (1 + x.max()), torch.zeros(4, 3)),
    "the number of rows": (lambda x: x / len(x), torch.linspace(0, 1, 12).view(4, 3)),
    "a branch on one row": (lambda x: x if len(x) == 1 else -x, torch.eye(4)),
    "a fixed size": (lambda x: x.view(4, 3).cumsum(0), torch.ones(4, 3)),
    "beside a draw": (lambda x: x.softmax(0) + torch.randn_like(x) + x, torch.ones(1, 3)),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_affect_each_other_fail_the_build(name, tmp_path):
    function, example = MIXING[name]
    with pytest.raises(firebrick.VerificationError, match="drop batch_axis") as caught:
        built(function, (example,), tmp_path)
    assert caught.value.report.finding.blame == "recipe"


def test_a_model_for_one_size_alone_serves_any(tmp_path):
    model, x = (
        built(lambda x: x.view(4, 3).sin(), (torch.randn(4, 3),), tmp_path),
        torch.randn(6, 3),
    )
    np.testing.assert_allclose(model.predict(x), x.sin(), rtol=1e-5)


def test_every_row_gets_a_draw_of_its_own(tmp_path):
    model = built(lambda x: x + torch.randn_like(x), (torch.zeros(2, 3),), tmp_path)
    drawn = model.predict(np.zeros((2001, 3)))
    assert len(np.unique(drawn, axis=0)) == 2001
    assert drawn.std() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(model.predict(np.zeros((2001, 3))), drawn)


def test_a_draw_that_the_rows_share_is_the_same_for_all(tmp_path):
    model = built(lambda x: x + torch.randn(3), (torch.zeros(3, 3),), tmp_path)
    drawn = model.predict(np.zeros((8, 3)))
    assert drawn.all() and len(np.unique(drawn, axis=0)) == 1


def test_an_input_that_is_only_by_chance_as_long_as_the_batch_is_shared(tmp_path):
    def function(matrix, x, offsets, shift):
        return x @ matrix + offsets[:, None] + shift

    matrix, shift = torch.randn(3, 3), torch.randn(3)
    model = built(function, (matrix, torch.randn(3, 3), torch.randn(3), shift), tmp_path)
    for rows in (1, 3, 7):
        inputs = matrix, torch.randn(rows, 3), torch.randn(rows), shift
        np.testing.assert_allclose(model.predict(*inputs), function(*inputs), atol=1e-5)
    with pytest.raises(firebrick.ShapeError):
        model.predict(matrix, torch.randn(7, 3), torch.randn(3), shift)


def test_rows_that_cannot_be_made_to_differ_are_inconclusive(tmp_path):
    table = torch.randn(1, 3)
    with pytest.warns(UserWarning, match="rows of predict were all alike"):
        built(lambda ids, scale: table[ids] * scale, (torch.zeros(2, dtype=int), 0.5), tmp_path)
