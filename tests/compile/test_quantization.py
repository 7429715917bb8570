"""int8 weights, and training that simulates them, against torch's fake quantisation."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import firebrick
from firebrick.export import replica
from tests.support.cli import refusal, report
from tests.support.compare import compiled, everything, mse


class Layers(nn.Module):
    """One of each layout of weight, a tied one, and one too small to be worth it."""

    def __init__(self):
        super().__init__()
        self.table, self.turned = nn.Embedding(70, 24), Conv1D(48, 24)
        self.conv, self.back = nn.Conv1d(48, 20, 3), nn.ConvTranspose1d(20, 24, 3)
        self.small, self.head = nn.Linear(24, 24), nn.Linear(24, 70)
        self.head.weight = self.table.weight
        nn.init.normal_(self.turned.weight, std=0.3)
        self.conv.weight.data[3] = self.turned.weight.data[5] = 0

    def forward(self, ids):
        x = self.back(self.conv(self.turned(self.table(ids)).mT).tanh()).mT
        return self.head(self.small(x))


AXES = {"table.weight": 0, "turned.weight": 1, "conv.weight": 0, "back.weight": 1}


def ids(number, rows=3):
    return torch.randint(70, (rows, 6), generator=torch.Generator().manual_seed(number))


def example(number):
    return ids(number), nn.functional.one_hot(ids(number), 70).float()


def simulated(module):
    """Under torch's own per-channel fake quantisation, whose gradient is straight through."""
    weights = {}
    for name, axis in AXES.items():
        weight = module.get_parameter(name)
        inputs = weight.detach().abs().amax([a for a in range(weight.ndim) if a != 1 - axis], True)
        level = weight / (inputs := inputs.clamp_min(1e-18))
        steps = level.detach().abs().transpose(0, axis).flatten(1).amax(1).clamp_min(1e-18) / 127
        zeros = torch.zeros(len(steps), dtype=torch.int32)
        weights[name] = inputs * torch.fake_quantize_per_channel_affine(
            level, steps, zeros, axis, -128, 127
        )
    return lambda x: torch.func.functional_call(module, weights, (x,))


def recipe_of(module, quantize, trained=None, **options):
    optimizer = torch.optim.Adam(trained or module.parameters(), lr=1e-2)
    objective = firebrick.Objective(mse, example(0), optimizer)
    inputs = firebrick.Shapes((ids(0),), (ids(0)[:1, :3],))
    return firebrick.Recipe(module, inputs, objective, quantize=quantize, **options)


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    torch.manual_seed(0)
    module = Layers()
    recipe = recipe_of(module, "int8", list(module.small.parameters()))
    return recipe, firebrick.build(recipe, tmp_path_factory.mktemp("int8") / "model.brick")


def test_frozen_weights_are_int8_and_pass_gradients_on(frozen):
    module, model = copy.deepcopy(frozen[0].model), firebrick.load(frozen[1])
    state = model.state_dict()
    assert {key for key in state if state[key].dtype == np.int8} == {*AXES, "head.weight"}
    assert state["turned.weight_scale"].shape == (1, 48)
    assert state["conv.weight_input_scale"].shape == (1, 48, 1)
    for x in ids(1), ids(1)[:1, :3]:
        np.testing.assert_allclose(model.predict(x), simulated(module)(x).detach(), atol=2e-5)
    error = (module(ids(1)).detach().numpy() - model.predict(ids(1))).std()
    assert 0 < error < 0.02 * model.predict(ids(1)).std()
    mse(simulated(module), *example(1)).backward()
    gradient = model.gradients(*example(1)).gradients["small.weight"]
    np.testing.assert_allclose(gradient, module.small.weight.grad, atol=1e-5)
    assert firebrick.verify(frozen[1], frozen[0]).ok
    assert not firebrick.verify(frozen[1], replace(frozen[0], quantize=None)).ok


def test_clones_and_the_ladder_change_nothing(frozen):
    model, paged = firebrick.load(frozen[1]), firebrick.load(frozen[1], rungs=["page"])
    for each in (clone := model.clone()), paged:
        each.train_step(*example(1))
    assert everything(clone) == everything(paged) != everything(model)


def test_an_int8_brick_serves_as_weights(frozen, tmp_path, monkeypatch):
    """With so low a threshold, the check streams them."""
    monkeypatch.setattr(replica, "MOST_LOADED", 0)
    monkeypatch.setattr("firebrick.export.capture.out_of_core.LEAST_BYTES", 1000)
    with torch.device("meta"):
        module = Layers()
    recipe = firebrick.Recipe(module, (ids(0),), weights=frozen[1], quantize="int8")
    model, first = (firebrick.load(p) for p in (firebrick.build(recipe, tmp_path / "b"), frozen[1]))
    assert everything(model) == everything(first)
    assert report("inspect", tmp_path / "b")["verification"] == "verified by streaming"
    wide = compiled(replace(recipe, quantize=None))
    np.testing.assert_allclose(wide.predict(ids(1)), first.predict(ids(1)), atol=2e-5)


def test_integers_never_reach_a_model_without_their_scales(frozen, tmp_path):
    model, module = firebrick.load(frozen[1]), Layers()
    firebrick.write_back(model, module)
    np.testing.assert_allclose(module(ids(1)).detach(), model.predict(ids(1)), atol=2e-5)
    save_file(state := model.state_dict(), path := tmp_path / "weights.safetensors")
    recipe = firebrick.Recipe(Layers(), (ids(0),), weights=path)
    np.testing.assert_allclose(compiled(recipe).predict(ids(1)), model.predict(ids(1)), atol=2e-5)
    save_file({key: array for key, array in state.items() if "scale" not in key}, path)
    with pytest.raises(firebrick.BuildError, match=r"table\.weight is int8"):
        compiled(recipe)


def test_small_scales_do_not_push_activations_below_float16():
    module, x = nn.Linear(64, 32, bias=False), torch.randn(8, 64) / 1000
    module.weight.data /= 1000
    model = compiled(firebrick.Recipe(module, (x,), precision="fp16", quantize="int8"))
    firebrick.write_back(model, module)
    assert (module(x).detach().numpy() - model.predict(x)).std() < 2e-3 * model.predict(x).std()


def test_training_simulates_the_brick_that_it_converts_to(tmp_path):
    recipe = recipe_of(module := Layers(), "qat")
    path = firebrick.build(recipe, tmp_path / "qat.brick")
    model = firebrick.load(path)
    (loss := mse(simulated(module), *example(1))).backward()
    found = model.gradients(*example(1))
    assert found.loss == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(found.gradients[name], weight.grad, atol=1e-5, err_msg=name)
    assert [model.train_step(*example(n)).loss for n in range(40)][-1] < found.loss / 4
    model.save(path)
    assert firebrick.verify(path, recipe).ok
    small = compiled(replace(recipe, train=None, weights=path, quantize="int8"))
    assert small.state_dict()["conv.weight"].dtype == np.int8
    np.testing.assert_allclose(small.predict(ids(1)), model.predict(ids(1)), atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("quantize", ["int8", "qat"])
def test_it_combines_with_mixed_precision(quantize, precision, tmp_path):
    module = Layers()
    trained = [*module.small.parameters(), *module.turned.parameters()]
    recipe = recipe_of(module, quantize, trained, precision=precision)
    found = firebrick.verify(firebrick.build(recipe, tmp_path / "model.brick"), recipe)
    assert found.ok, found.summary()


def test_what_it_cannot_do_is_refused(frozen, tmp_path):
    def refused(module, message, **options):
        with pytest.raises(firebrick.BuildError, match=message):
            firebrick.build(firebrick.Recipe(module, (ids(0),), **options), tmp_path / "brick")

    refused(Layers(), '"int4", .* "qat" or None', quantize=True)
    refused(nn.Embedding(70, 3), "finds no weight", quantize="int8")
    refused(nn.Embedding(70, 30, max_norm=1), "writes to weight|renorm", quantize="int8")
    refused(
        module := Layers(), "trains them all", quantize="int8", train=recipe_of(module, None).train
    )
    module.conv.weight.data[0, 0] = np.inf
    refused(module, r"conv\.weight has values that are not finite", quantize="int8")
    with pytest.raises(firebrick.UnsupportedError, match="quantize"):
        firebrick.to_onnx(frozen[0], tmp_path / "model.onnx")
    with pytest.raises(firebrick.InputError, match=r"table\.weight holds .* int8"):
        firebrick.load(frozen[1]).load_state_dict(Layers().state_dict(), strict=False)


def test_the_command_line_quantizes_a_source(tmp_path):
    path, flags = tmp_path / "small.brick", ("--quantize", "int8")
    facts = report(
        "build", "zoo:nbeats", "--option", "width=64", *flags, "--inference-only", "-o", path
    )
    assert (facts["quantize"], facts["objectives"]) == ("int8", {})
    assert "int8" in [tensor["dtype"] for tensor in facts["state"]["tensors"]]
    assert "needs the model's source" in refusal("build", path, *flags, "-o", tmp_path / "b")
