"""Every tensor of a checkpoint is used and every tensor of the model is set, or the build fails."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import firebrick
from firebrick.export.weights.sources import tensors_of
from tests.support.architectures import config_of
from tests.support.compare import batch, compiled, regressor

DECODER = transformers.AutoModelForCausalLM
CLASSIFIER = transformers.AutoModelForSequenceClassification


def saved(folder, name, auto=DECODER, **settings):
    model = auto.from_config(config_of(name, **settings)).eval()
    model.save_pretrained(folder)
    return model


def rewrite(folder, change):
    tensors = load_file(path := folder / "model.safetensors") | change
    save_file({k: t for k, t in tensors.items() if t is not None}, path, {"format": "pt"})


def assert_starts_as(recipe, model):
    tensors = tensors_of(recipe)
    found = {k: torch.tensor(np.asarray(tensors.values(n))) for k, n in tensors.state_keys.items()}
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_neox", "deepseek_v3", "gpt2"])
def test_weights_reads_the_names_that_transformers_saves(name, device, tmp_path):
    model = saved(tmp_path, name)
    with torch.device(device):
        other = DECODER.from_config(config_of(name))
    assert_starts_as(firebrick.Recipe(other, (torch.ones(1),), weights=tmp_path), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, r"Missing keys: 2\.bias\."),
        ({"3.weight": torch.ones(2)}, r"Unexpected keys: 3\.weight\."),
        ({"0.weight": torch.ones(9, 5, dtype=torch.int8)}, r"0\.weight is int8"),
    ],
)
def test_a_weights_file_must_cover_a_real_model_exactly(change, message, tmp_path):
    save_file(regressor().state_dict(), tmp_path / "model.safetensors")
    rewrite(tmp_path, change)
    with pytest.raises(firebrick.BuildError, match=message):
        tensors_of(firebrick.Recipe(regressor(), batch(0)[:1], weights=tmp_path))


def test_a_file_may_lack_batch_norms_counter(tmp_path):
    save_file((model := torch.nn.BatchNorm1d(5)).state_dict(), tmp_path / "model.safetensors")
    rewrite(tmp_path, {"num_batches_tracked": None})
    assert_starts_as(firebrick.Recipe(model, batch(0)[:1], weights=tmp_path), model)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_weights_are_read_but_never_without_their_scales(dtype, tmp_path):
    narrow = {key: tensor.to(dtype) for key, tensor in regressor().state_dict().items()}
    save_file(narrow, tmp_path / "model.safetensors")
    (model := regressor()).load_state_dict(narrow)
    assert_starts_as(recipe := firebrick.Recipe(regressor(), batch(0)[:1], weights=tmp_path), model)
    rewrite(tmp_path, {"0.weight_scale_inv": torch.ones(1)})
    with pytest.raises(firebrick.BuildError, match=r"Unexpected keys: 0\.weight_scale_inv"):
        tensors_of(recipe)


@pytest.mark.parametrize("task", [None, "text-classification"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, r"Missing keys: model\.norm\.weight\."),
        ({"model.norm.weight": torch.ones(3)}, r"model\.norm\.weight is \[3\], not \[16\]"),
        ({"model.layers.1.mlp.up_proj.weight": torch.ones(3)}, r"Unexpected keys: model\.layers"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_named(task, change, message, tmp_path):
    saved(tmp_path, "llama")
    rewrite(tmp_path, change)
    with pytest.raises(firebrick.BuildError, match=message):
        firebrick.from_huggingface(tmp_path, task=task)


def test_only_a_head_that_was_asked_for_is_new(tmp_path):
    saved(tmp_path, "llama")
    rewrite(tmp_path, {"lm_head.weight": None})
    for task in (None, "text-generation"):
        with pytest.raises(firebrick.BuildError, match=r"Missing keys: lm_head\.weight"):
            firebrick.from_huggingface(tmp_path, task=task)
    recipe = firebrick.from_huggingface(tmp_path, task="text-classification")
    tuned = saved(tmp_path / "tuned", "llama")
    values = tensors_of(replace(recipe, weights=tmp_path / "tuned")).values
    np.testing.assert_array_equal(values("score.weight"), recipe.model.score.weight.detach())
    table = tuned.model.embed_tokens.weight.detach()
    np.testing.assert_array_equal(values("model.embed_tokens.weight"), table)


def test_an_encoder_returns_no_random_pooler_output(tmp_path):
    saved(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    recipe = firebrick.from_huggingface(tmp_path, task="feature-extraction", length=8)
    assert list(recipe.model(**recipe.inputs)) == ["last_hidden_state"]


def test_a_folder_that_has_lost_its_weights_is_not_a_bare_config(tmp_path):
    saved(tmp_path, "bert", CLASSIFIER)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(firebrick.BuildError, match="but no weights"):
        firebrick.from_huggingface(tmp_path)
    with pytest.warns(UserWarning, match="are random"):
        firebrick.from_huggingface(tmp_path / "config.json")


def test_an_adapter_beside_the_weights_is_neither_ignored_nor_applied(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(firebrick.BuildError, match="both a model and an adapter"):
        firebrick.from_huggingface(tmp_path)


def cut(path):
    os.truncate(path, 300)


@pytest.mark.parametrize(
    ("damage", "pattern"), [(os.remove, "*-00002-*"), (cut, "*-00002-*"), (cut, "*.index.json")]
)
def test_a_damaged_shard_is_named(damage, pattern, tmp_path):
    (model := DECODER.from_config(config_of("llama"))).save_pretrained(
        tmp_path, max_shard_size=5000
    )
    damage(shard := next(tmp_path.glob(pattern)))
    with pytest.raises(firebrick.BuildError, match=shard.name):
        firebrick.from_huggingface(tmp_path)
    with pytest.raises(firebrick.BuildError, match=shard.name):
        tensors_of(firebrick.Recipe(model, (torch.ones(1),), weights=tmp_path))


def test_a_state_that_would_set_nothing_is_refused():
    model = compiled(firebrick.Recipe(regressor(), batch(0)[:1]))
    state = model.state_dict()
    with pytest.raises(firebrick.InputError, match="must be a dict"):
        model.load_state_dict("weights.npz", strict=False)
    for useless in ({}, {"model": state}, {f"module.{key}": state[key] for key in state}):
        with pytest.raises(firebrick.StateError, match="none of this model's tensors"):
            model.load_state_dict(useless, strict=False)


@pytest.mark.parametrize("pad", [None, 1])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_decoder_classifies_the_last_real_token(name, pad, tmp_path):
    model, text = saved(tmp_path, name, CLASSIFIER, pad_token_id=pad), torch.tensor([[5, 9, 7]])
    ids = torch.tensor([[5, 9, 7, 2, 2], [2, 2, 5, 9, 7], [1, 5, 9, 7, 1]])
    ours = firebrick.from_huggingface(tmp_path, length=5).model
    found = ours(input_ids=ids, attention_mask=(ids > 2).long()).logits
    torch.testing.assert_close(found, model(text).logits.expand(3, -1))


def test_a_saved_folder_keeps_the_checkpoints_settings(tmp_path):
    saved(tmp_path, "opt", CLASSIFIER, layerdrop=0.1)
    with pytest.warns(UserWarning, match="layerdrop=0.1"):
        model = firebrick.from_huggingface(tmp_path, length=8, train=True).model
    model.save_pretrained(tmp_path / "tuned")
    config = json.loads((tmp_path / "tuned" / "config.json").read_text())
    assert (config["layerdrop"], config["use_cache"]) == (0.1, True)
    assert (model.config.layerdrop, model.config.use_cache) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("distilbert/distilgpt2", "text-classification"),
        ("distilbert/distilbert-base-uncased", None),
        ("distilbert/distilbert-base-uncased", "question-answering"),
        ("FacebookAI/roberta-base", None),
        ("FacebookAI/roberta-base", "feature-extraction"),
        ("google-bert/bert-base-uncased", None),
        ("google-bert/bert-base-uncased", "text-classification"),
        ("dslim/bert-base-NER", None),
        ("google-t5/t5-small", None),
        ("openai/whisper-tiny", None),
        ("facebook/wav2vec2-base-960h", None),
        ("facebook/dinov2-small", "image-classification"),
    ],
)
def test_published_checkpoints_are_accepted(name, task):
    """They hold poolers, pretraining heads and buffers that their models no longer have."""
    recipe = firebrick.from_huggingface(name, task=task, length=16)
    with torch.no_grad():
        expected = type(recipe.model).from_pretrained(name).base_model.state_dict()
    ours = recipe.model.base_model.state_dict()
    for key in ours.keys() - {"masked_spec_embed"}:
        assert torch.equal(ours[key], expected[key]), key
