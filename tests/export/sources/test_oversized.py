"""A checkpoint that is too large to load gives the recipe that a loaded one does."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import firebrick
from firebrick.export.weights import oversized
from firebrick.export.weights.sources import tensors_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    model, path = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("llama")
    model.generation_config.eos_token_id = [5, 7]
    model.bfloat16().save_pretrained(path, max_shard_size="20KB")
    return path


def without_room(monkeypatch):
    monkeypatch.setattr(oversized, "LEAST_BYTES", 0)
    monkeypatch.setattr(oversized, "LEAST_ELEMENTS", 1024)
    monkeypatch.setattr(oversized, "available_memory", lambda: 1000)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"lora": 2, "train": True}, marks=pytest.mark.slow),
        pytest.param({"task": "text-classification", "train": True}, marks=pytest.mark.slow),
    ],
)
def test_it_stays_on_the_meta_device_and_has_the_same_tensors(folder, monkeypatch, options):
    loaded = firebrick.from_huggingface(folder, length=8, **options)
    without_room(monkeypatch)
    lazy = firebrick.from_huggingface(folder, length=8, **options)
    assert lazy.model.get_input_embeddings().weight.is_meta
    assert (lazy.methods.keys(), lazy.assets) == (loaded.methods.keys(), loaded.assets)
    for quantize in (None,) if "task" in options else (None, "int4"):
        ours, theirs = (tensors_of(replace(each, quantize=quantize)) for each in (lazy, loaded))
        assert ours.state_keys == theirs.state_keys
        for name in (x for x in theirs.by_name if "lora_A" not in x and x != "score.weight"):
            np.testing.assert_array_equal(ours.values(name), theirs.values(name), name)


def test_a_checkpoint_that_does_not_fit_its_config_is_refused(folder, monkeypatch, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=3).save_pretrained(tmp_path)
    without_room(monkeypatch)
    with pytest.raises(firebrick.BuildError, match=r"Missing keys: model\.layers\.2"):
        firebrick.from_huggingface(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* has no weights")
@pytest.mark.parametrize("source", ["", "config.json"])
def test_it_builds_and_trains(folder, monkeypatch, tmp_path, source):
    without_room(monkeypatch)
    monkeypatch.setattr("firebrick.export.replica.MOST_LOADED", 0)
    recipe = firebrick.from_huggingface(folder / source, length=8, lora=2, train=True)
    model = firebrick.load(firebrick.build(replace(recipe, quantize="int4"), tmp_path / "brick"))
    assert model.check().ok
    # The float16 cache is no reason to hold gradients less tightly.
    found = firebrick.verify(tmp_path / "brick", replace(recipe, quantize="int4"), steps=1)
    assert found.ok
    assert max(each.allowed for each in found.comparisons if each.kind == "gradient") < 1e-3
