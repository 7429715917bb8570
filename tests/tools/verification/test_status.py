"""A check that could show nothing tries harder, and otherwise does not say `verified`."""

import pytest
import torch
from torch import nn

import firebrick
from firebrick.export.decompositions import table
from firebrick.runtime.format.brick import read_brick
from tests.support.compare import batch, mse


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(5, 3)

    def forward(self, x):
        return self.function(self.layer, x)


def status_of(recipe, path):
    return read_brick(firebrick.build(recipe, path)).manifest["verification"]


def cancelling(layer, x):
    """float32 keeps almost nothing of the result, and each order of summing keeps another."""
    terms = torch.stack([layer(x) * 3e6 * (-1) ** n + layer(x) / (n + 1) for n in range(16)], -1)
    return terms.sum(-1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda layer, x: (layer(x), (-1 - layer(x).abs()).log()), r"only NaN .* output\[1\]"),
        (lambda layer, x: (layer(x) - 100).relu() + layer.bias, "same on every batch"),
        (lambda layer, x: (layer(x) - 100).relu() + torch.randn(3), "same on every batch"),
        (cancelling, "almost anything would pass"),
    ],
    ids=["NaN", "constant", "noise alone", "tolerance"],
)
def test_a_blind_check_is_inconclusive(function, reason, tmp_path):
    recipe, path = firebrick.Recipe(Function(function), batch(0)[:1]), tmp_path / "model.brick"
    with pytest.warns(UserWarning, match=reason):
        assert status_of(recipe, path) == "inconclusive"
    report = firebrick.verify(path, recipe)
    assert report.doubts and "INCONCLUSIVE" in str(report)
    assert status_of(path, tmp_path / "retargeted.brick") == "inconclusive"


def test_gradients_that_are_always_zero_are_inconclusive(tmp_path):
    module = Function(lambda layer, x: layer(x).round())
    objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(module.parameters()))
    with pytest.warns(UserWarning, match="Every gradient of train is zero"):
        assert (
            status_of(firebrick.Recipe(module, train=objective), tmp_path / "a") == "inconclusive"
        )


def test_a_sampler_and_a_masked_output_are_no_cause_for_doubt(tmp_path):
    def sample(model, x):
        return model.layer(torch.randn_like(x))

    def masked(model, x, allowed):
        return model.layer(x).masked_fill(~allowed, -torch.inf)

    x, module = batch(0)[0], Function(lambda layer, x: layer(torch.randn(len(x), 5)))
    methods = {
        "sample": firebrick.Method(sample, (x,)),
        "masked": firebrick.Method(masked, (x, torch.rand(len(x), 3) < 0.7)),
    }
    assert status_of(firebrick.Recipe(module, (x,), methods=methods), tmp_path / "a") == "verified"


def test_a_statistic_that_is_zero_but_for_rounding_is_no_cause_for_doubt(tmp_path):
    module = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(module.parameters()))
    assert status_of(firebrick.Recipe(module, train=objective), tmp_path / "a") == "verified"


def example_of_nan():
    return firebrick.Recipe(Function(lambda layer, x: layer(x.log().tanh())), (-torch.rand(8, 5),))


def head_of_zeros():
    module = Function(lambda layer, x: layer(x.tanh()))
    nn.init.zeros_(module.layer.weight)
    return firebrick.Recipe(module, batch(0)[:1])


@pytest.mark.parametrize("make", [example_of_nan, head_of_zeros])
def test_other_batches_and_weights_show_what_the_example_hides(make, tmp_path, monkeypatch):
    assert status_of(make(), tmp_path / "right.brick") == "verified"
    monkeypatch.setattr(table, "_USERS", {})
    firebrick.register_decomposition(torch.ops.aten.tanh)(lambda x: x.sin())
    with pytest.raises(firebrick.VerificationError, match=r"First bad op: aten\.tanh"):
        firebrick.build(make(), tmp_path / "wrong.brick")
