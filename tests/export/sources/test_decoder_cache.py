"""A decoder attends only to keys that its present weights made, and no file holds them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import firebrick
from tests.support.architectures import config_of

PROMPT = list(range(3, 13))


def checkpoint(folder, name="llama", **settings):
    net = transformers.AutoModelForCausalLM.from_config(config_of(name, **settings)).eval()
    net.save_pretrained(folder)
    return net


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    net = checkpoint(folder := tmp_path_factory.mktemp("decoder"))
    recipe = replace(firebrick.from_huggingface(folder, length=40), inputs=None, batch_axis=None)
    return firebrick.build(recipe, folder / "model.brick"), net


def prefill(model, tokens):
    return model.methods["prefill"]([tokens + [0] * (32 - len(tokens))], 0, len(tokens))


def assert_continues(model, net):
    expected = net(torch.tensor([[*PROMPT, 20]])).logits[:, -1].detach()
    np.testing.assert_allclose(model.methods["decode"]([[20]], len(PROMPT)), expected, atol=1e-4)


def test_files_do_not_depend_on_the_prompt(built, tmp_path):
    def files(prompt):
        prefill(model := firebrick.load(built[0]), prompt)
        model.save(tmp_path / "a.brick")
        model.save_state(tmp_path / "a.safetensors")
        return model, [path.read_bytes() for path in sorted(tmp_path.iterdir())]

    other, (model, ours) = files([7, 7])[1], files(PROMPT)
    assert ours == other
    assert_continues(model.clone(), built[1])
    with pytest.raises(firebrick.InputError, match="does not keep its cache"):
        assert_continues(firebrick.load(tmp_path / "a.brick"), built[1])


def test_new_weights_need_the_sequence_again(built, tmp_path):
    prefill(model := firebrick.load(built[0]), PROMPT)
    model.load_state_dict((other := checkpoint(tmp_path)).state_dict())
    with pytest.raises(firebrick.InputError, match="weights have changed"):
        assert_continues(model, other)
    prefill(model, PROMPT)
    assert_continues(model, other)


def test_the_keys_of_a_longer_sequence_are_out_of_reach(built):
    model, net = firebrick.load(built[0]), built[1]
    table = net.model.embed_tokens.weight.detach().index_fill(0, torch.tensor([49]), torch.inf)
    model.load_state_dict({"model.embed_tokens.weight": table}, strict=False)
    assert np.isnan(prefill(model, [49] * 32)).all()
    prefill(model, PROMPT)
    with pytest.raises(firebrick.InputError, match="past the tokens"):
        model.methods["decode"]([[20]], len(PROMPT) + 1)
    assert_continues(model, net)


def test_rotary_factors_that_change_within_the_length_rule_the_cache_out(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    checkpoint(tmp_path, "phi3", rope_parameters=rope | {"rope_theta": 1e4}, **lengths)
    with pytest.warns(UserWarning, match="rotary factors change"):
        assert not firebrick.from_huggingface(tmp_path, length=17).methods
