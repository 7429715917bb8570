"""quantize="int4" and "int8-dynamic", against torch on the weights that the brick gives back."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig
from transformers.pytorch_utils import Conv1D

import firebrick
from firebrick.export import replica
from firebrick.export.overrides import grouped_weights
from firebrick.export.weights.sources import tensors_of
from tests.support.cli import report
from tests.support.compare import GPU, compiled, everything, mse

WORDS, WIDTH = 70, 40


class Uses(nn.Module):
    """Each way to use a matrix, at widths that neither a group nor a panel divides."""

    def __init__(self):
        super().__init__()
        self.table, self.turned = nn.Embedding(WORDS, WIDTH), Conv1D(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.raw, self.conv = nn.Linear(WIDTH, WIDTH), nn.Conv1d(WIDTH, WIDTH, 1)
        self.narrow, self.head = nn.Linear(3, 400), nn.Linear(WIDTH, WORDS)
        self.trained = nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.table.weight
        nn.init.normal_(self.turned.weight, std=0.2)
        self.raw.weight.data[3] = self.turned.weight.data[5] = 0

    def forward(self, ids):
        x = self.turned(self.trained(self.table(ids)))
        x = x + self.attention(x, x.flip(1), x.tanh())[0]
        weight = self.raw.weight
        x = x @ weight.T + x @ weight + (weight @ x.mT).mT + weight.sum(0)
        x = x + self.conv(x.mT).mT + self.narrow(x[..., :3])[..., :WIDTH]
        return self.head(x)


GROUPED = {"table.weight", "head.weight", "turned.weight", "raw.weight"}
GROUPED |= {"attention.in_proj_weight", "attention.out_proj.weight"}


def ids(number):
    return torch.randint(WORDS, (3, 6), generator=torch.Generator().manual_seed(number))


def example(number):
    return ids(number), nn.functional.one_hot(ids(number), WORDS).float()


def recipe_of(quantize, **options):
    torch.manual_seed(0)
    module = Uses()
    objective = firebrick.Objective(mse, example(0), torch.optim.SGD(module.trained.parameters()))
    return firebrick.Recipe(module, (ids(0),), objective, quantize=quantize, **options)


def distance(actual, expected):
    expected = torch.as_tensor(expected).detach().numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    recipe = recipe_of("int4")
    return recipe, firebrick.build(recipe, tmp_path_factory.mktemp("int4") / "model.brick")


def test_matrices_are_stored_in_groups_and_others_by_channel(built):
    state = firebrick.load(built[1]).state_dict()
    assert {key.removesuffix("_groups") for key in state if key.endswith("_groups")} == GROUPED
    assert state["raw.weight"].shape == (3, 2, 4, 16, 4)
    assert state["conv.weight"].dtype == state["narrow.weight"].dtype == np.int8
    assert state["trained.weight"].dtype == np.float32


def test_training_is_exact_and_predict_rounds_activations(built):
    model, module = firebrick.load(built[1]), Uses()
    firebrick.write_back(model, module)
    for name in GROUPED:
        weights = (each.get_parameter(name) for each in (module, built[0].model))
        assert 0 < distance(next(weights).detach().numpy(), next(weights)) < 0.1, name
    (loss := mse(module, *example(1))).backward()
    found = model.gradients(*example(1))
    assert found.loss == pytest.approx(loss.item(), rel=1e-5)
    assert distance(found.gradients["trained.weight"], module.trained.weight.grad) < 1e-5
    assert 1e-4 < distance(model.predict(ids(1)), module(ids(1))) < 0.03


def test_the_check_reports_the_cost(built):
    recipe, path = built
    cost = distance(firebrick.load(path).predict(ids(0)), recipe.model(ids(0)))
    facts, found = report("inspect", path), firebrick.verify(path, recipe, steps=1)
    assert found.ok and facts["verification"] == "verified"
    for costs in facts["quantization_cost"], found.quantization_cost:
        assert costs["predict"] == pytest.approx(cost, rel=1e-3)
    assert f"predict by {cost:.2%}" in found.summary()
    assert firebrick.load(path).check().ok


def test_verify_takes_the_integers_of_the_brick_if_they_round_the_model(built, monkeypatch):
    recipe, path = built
    monkeypatch.setattr("firebrick.export.tensors.grouped._SPANS", (15.0,))
    assert firebrick.verify(path, recipe, steps=1).ok
    other = recipe_of("int4")
    other.model.raw.weight.data[7] *= -1
    assert {each.name[:10] for each in firebrick.verify(path, other).failures} == {"raw.weight"}


def test_the_parts_serve_as_weights(built, tmp_path):
    model, path = firebrick.load(built[1]), tmp_path / "weights.safetensors"
    save_file(state := model.state_dict(), path)
    with torch.device("meta"):
        blank = firebrick.Recipe(Uses(), (ids(0),), weights=path)
    firebrick.write_back(model, module := Uses())
    wide, same = tensors_of(blank), tensors_of(replace(blank, quantize="int4"))
    for name in GROUPED - {"head.weight"}:
        np.testing.assert_array_equal(wide.values(name), module.get_parameter(name).detach())
        np.testing.assert_array_equal(same.values(name), state[name])
    save_file(state | {"raw.weight_groups": state["raw.weight_groups"][:1]}, path)
    with pytest.raises(firebrick.BuildError, match=r"raw\.weight and its scales"):
        tensors_of(blank)
    with pytest.raises(firebrick.InputError, match=r"lacks raw\.weight_groups"):
        model.load_state_dict({"raw.weight": state["raw.weight"]}, strict=False)
    with pytest.raises(firebrick.UnsupportedError, match="quantize"):
        firebrick.to_mlir(built[0], tmp_path / "model.mlir")


def test_the_check_catches_activations_that_are_rounded_wrongly(tmp_path, monkeypatch):
    """They keep 7 bits in place of 8, which is far less than the weights lose."""

    def coarse(x, parts, rounds):
        groups = (x * parts[3]).unflatten(-1, (-1, 32))
        step = groups.abs().amax(-1, keepdim=True) / 63
        return linear(((groups / step).round() * step).flatten(-2) / parts[3], parts, False)

    linear = grouped_weights.linear
    monkeypatch.setattr(grouped_weights, "linear", coarse)
    torch.manual_seed(0)
    recipe = firebrick.Recipe(nn.Linear(64, 48), (torch.randn(2, 64),), quantize="int4")
    with pytest.raises(firebrick.VerificationError, match="predict"):
        firebrick.build(recipe, tmp_path / "model.brick")


@pytest.mark.parametrize("quantize", ["int4", "int8-dynamic"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_weights_that_are_not_finite_are_refused(quantize, value):
    module = nn.Linear(64, 2000)
    module.weight.data[17, 3] = value
    with pytest.raises(firebrick.BuildError, match="weight has values that are not finite"):
        tensors_of(firebrick.Recipe(module, (torch.randn(2, 64),), quantize=quantize))


@pytest.mark.slow
def test_a_model_on_the_meta_device_is_checked_out_of_core(built, tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "MOST_LOADED", 0)
    monkeypatch.setattr("firebrick.export.capture.out_of_core.LEAST_BYTES", 100)
    with torch.device("meta"):
        module = Uses()
    objective = firebrick.Objective(mse, example(0), torch.optim.SGD(module.trained.parameters()))
    recipe = firebrick.Recipe(module, (ids(0),), objective, weights=built[1], quantize="int4")
    path = firebrick.build(recipe, tmp_path / "model.brick")
    assert everything(firebrick.load(path)) == everything(firebrick.load(built[1]))
    assert report("inspect", path)["verification"] == "verified by streaming"


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("quantize", ["int4", "int8-dynamic"])
def test_each_precision_passes_and_has_goldens_for_every_target(quantize, precision, tmp_path):
    recipe, path = recipe_of(quantize, precision=precision), tmp_path / "model.brick"
    firebrick.build(recipe, path, ["cpu", GPU])
    for device in "cpu", GPU:
        found = firebrick.verify(path, recipe, device=device)
        assert found.ok and not found.doubts, found.summary()
        assert firebrick.load(path, device=device).check().ok


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 64])
def test_ties_in_a_deep_model_raise_no_false_alarm(outputs, tmp_path):
    torch.manual_seed(0)
    layers = [each for _ in range(16) for each in (nn.Linear(256, 256), nn.LayerNorm(256))]
    module = nn.Sequential(*layers, nn.Linear(256, outputs))
    recipe = firebrick.Recipe(module, (torch.randn(4, 256),), quantize="int4")
    found = firebrick.verify(firebrick.build(recipe, tmp_path / "model.brick"), recipe, steps=100)
    assert found.ok and not found.doubts, found.summary()
    assert max(each.error for each in found.comparisons) > 1e-4


def rounded(module, *example, **options):
    """The module's first weight as int4 leaves it."""
    tensors = tensors_of(firebrick.Recipe(module, example, quantize="int4", **options))
    return next(iter(tensors.decoded(tensors.by_name).values()))


def test_the_example_shows_which_inputs_matter_unless_it_is_private_or_short():
    torch.manual_seed(0)
    module, sizes = nn.Linear(128, 64), torch.ones(128).index_fill(0, torch.arange(0, 128, 16), 30)
    x, unseen = torch.randn(2, 32, 128) * sizes
    informed, blind = rounded(module, x), rounded(module, x[:2])
    errors = [(unseen @ (each - module.weight).T).norm() for each in (informed, blind)]
    assert errors[0] < errors[1] / 2
    privacy = firebrick.Privacy(noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.1)
    optimizer = torch.optim.SGD([module.bias])
    private = firebrick.Objective(mse, (x, torch.zeros(32, 64)), optimizer, privacy=privacy)
    assert torch.equal(rounded(module, x, train=private), blind)


@pytest.mark.parametrize(("size", "dtype"), [(0.02, torch.uint8), (1.0, torch.int8)])
def test_a_tied_head_keeps_8_bits_if_4_would_blur_its_logits(size, dtype):
    module = nn.Sequential(nn.Embedding(4096, 64), nn.LayerNorm(64), nn.Linear(64, 4096))
    module[2].weight = nn.init.normal_(module[0].weight, std=size)
    recipe = firebrick.Recipe(module, (ids(0),), quantize="int4")
    assert tensors_of(recipe).by_name["0.weight"].dtype == dtype


class Wrapped(nn.Module):
    """A frozen layer that is called in some way, after one that trains."""

    def __init__(self, call, layer=None):
        super().__init__()
        self.first, self.call = nn.Linear(WIDTH, WIDTH), call
        self.layer = layer or nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.call(self.layer, self.first(x))


def _scanned(layer, x):
    return firebrick.scan(
        lambda h, step: (h := layer(h + step).tanh(), h), x[:, 0], x.transpose(0, 1)
    )[1].transpose(0, 1)


WAYS = {
    "scan": lambda: Wrapped(_scanned),
    "checkpoint": lambda: Wrapped(
        lambda f, x: checkpoint(lambda x: f(x).tanh(), x, use_reentrant=False)
    ),
    "vmap": lambda: Wrapped(lambda f, x: torch.func.vmap(f)(x)),
    "vector": lambda: Wrapped(lambda f, x: x + f(x[0, 0]) + f.weight @ x[0, 1]),
    "einsum": lambda: Wrapped(lambda f, x: torch.einsum("btk,nk->btn", x, f.weight)),
    "lstm": lambda: Wrapped(lambda f, x: f(x)[0], nn.LSTM(WIDTH, WIDTH, batch_first=True)),
    "encoder": lambda: Wrapped(
        lambda f, x: f(x), nn.TransformerEncoderLayer(WIDTH, 2, 48, batch_first=True)
    ),
    "bfloat16": lambda: Wrapped(
        lambda f, x: f(x.bfloat16()).float(), nn.Linear(WIDTH, WIDTH).bfloat16()
    ),
    "private": lambda: Wrapped(lambda f, x: f(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_weight_in_groups_works_however_it_is_reached(way, tmp_path):
    torch.manual_seed(0)
    module, x = WAYS[way](), torch.randn(4, 5, WIDTH)
    privacy = firebrick.Privacy(noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.1)
    optimizer = torch.optim.SGD(module.first.parameters())
    objective = firebrick.Objective(
        mse, (x, -x), optimizer, privacy=privacy if way == "private" else None
    )
    recipe = firebrick.Recipe(module, (x,), objective, quantize="int4")
    facts = report("inspect", firebrick.build(recipe, tmp_path / "model.brick"))
    assert facts["verification"] == "verified"
    assert bool(facts["quantization_cost"]) == (way != "private")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The model is built with", "ignore:.* has no weights")
def test_a_deep_decoder_keeps_all_its_lengths(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 24}
    LlamaConfig(vocab_size=500, num_attention_heads=4, **sizes).save_pretrained(tmp_path)
    recipe = firebrick.from_huggingface(tmp_path / "config.json", length=16)
    model = compiled(replace(recipe, methods={}, quantize="int4"))
    assert model.predict(input_ids=[[3]], attention_mask=[[1]])["logits"].shape == (1, 1, 500)
