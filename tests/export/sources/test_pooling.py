"""An embedder trains with the pooling that its checkpoint states."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

import firebrick
from tests.support.architectures import config_of

# Of one text's tokens, without padding.
MODES = {
    "pooling_mode_cls_token": lambda tokens: tokens[0],
    "pooling_mode_max_tokens": lambda tokens: tokens.amax(0),
    "pooling_mode_mean_tokens": lambda tokens: tokens.mean(0),
    "pooling_mode_lasttoken": lambda tokens: tokens[-1],
    "pooling_mode_weightedmean_tokens": lambda t: torch.arange(1.0, len(t) + 1) @ t,
}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def embedder(folder, mode, *more):
    model = transformers.AutoModel.from_config(config_of("bert", initializer_range=0.5)).eval()
    model.save_pretrained(folder)
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, f"2_{kind}") for kind in more)]
    modules = [{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in steps]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", {each: each == mode for each in MODES})
    return model


def recipe_of(folder):
    return firebrick.from_huggingface(folder, length=6, train=True)


def assert_pools(recipe, model, pool):
    ids, lengths = torch.randint(3, 50, (2, 6)), torch.tensor([[4], [6]])
    texts = (model(row[None, :n]).last_hidden_state[0] for row, n in zip(ids, lengths, strict=True))
    expected = (F.cosine_similarity(*map(pool, texts), dim=0) + 1) ** 2
    pair = {"input_ids": ids[None], "attention_mask": (torch.arange(6) < lengths).long()[None]}
    found = recipe.train.loss(recipe.model, labels=-torch.ones(1), **pair)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(mode, tmp_path):
    model = embedder(tmp_path, mode)
    assert_pools(recipe_of(tmp_path), model, MODES[mode])


def test_a_dense_layer_is_applied_and_saved_again(tmp_path):
    model, dense = embedder(tmp_path, "pooling_mode_cls_token", "Dense"), torch.nn.Linear(16, 4)
    activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
    write(tmp_path / "2_Dense/config.json", activation)
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    recipe_of(tmp_path).model.save_pretrained(tmp_path / "tuned")
    assert_pools(recipe_of(tmp_path / "tuned"), model, lambda tokens: dense(tokens[0]).tanh())


def test_an_unknown_step_is_refused(tmp_path):
    embedder(tmp_path, "pooling_mode_mean_tokens", "LSTM")
    with pytest.raises(firebrick.BuildError, match="has a LSTM"):
        recipe_of(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_builds(mode, tmp_path):
    embedder(tmp_path, mode, "Normalize")
    model = firebrick.load(firebrick.build(recipe := recipe_of(tmp_path), tmp_path / "a.brick"))
    expected = recipe.train.loss(recipe.model, **recipe.train.batch).item()
    assert model.evaluate(**recipe.train.batch).loss == pytest.approx(expected, rel=1e-4)
