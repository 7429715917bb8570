"""A recurrent decoder goes on from its states, through pieces of any length."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import firebrick
from tests.support.architectures import DECODER, TOKENS

slow = pytest.mark.slow
MAMBA = TOKENS | {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
MAMBA |= {"initializer_range": 0.3}
HYBRID = DECODER | {"num_hidden_layers": 2}
HEADS = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
SETTINGS = {
    "mamba": MAMBA,
    "falcon_mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 4},
    "lfm2": HYBRID | {"layer_types": ["conv", "full_attention"]},
    "jamba": HYBRID | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "falcon_h1": HYBRID | HEADS | {"mamba_d_ssm": 32},
    "qwen3_5_text": HYBRID
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {f"linear_{kind}_head_dim": 4 for kind in ("key", "value")}
    | {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
IDS = torch.arange(24).unsqueeze(0) * 7 % 45 + 3


def checkpoint(name, folder):
    config = transformers.AutoConfig.for_model(name, **SETTINGS[name])
    (net := transformers.AutoModelForCausalLM.from_config(config).eval()).save_pretrained(folder)
    return net


@torch.no_grad()
def assert_continues(methods, net, error, atol=1e-4):
    expected, at = net(IDS).logits[0], torch.tensor
    methods["prefill"](IDS.flip(1), at(0), at(24))
    # The pieces are shorter and longer than the convolutions, and all but one are padded.
    for start, count, width in (0, 2, 6), (2, 9, 9), (11, 1, 3):
        found = methods["prefill"](IDS[:, start : start + width], at(start), at(count))
        np.testing.assert_allclose(found[0], expected[start + count - 1], atol=atol)
    scores = methods["score"](IDS[:, 12:20], at(12), IDS[:, 13:21])
    wanted = expected[12:20].log_softmax(1).gather(1, IDS[:, 13:21].T).T
    np.testing.assert_allclose(scores, wanted, atol=atol)
    with pytest.raises(error, match="cannot go back"):
        methods["decode"](IDS[:, [19]], at(19))
    for place in range(20, 24):
        found = methods["decode"](IDS[:, [place]], at(place))
        np.testing.assert_allclose(found[0], expected[place], atol=atol)


@pytest.mark.parametrize("name", ["mamba", "lfm2"])
def test_the_methods_give_the_models_logits_in_eager(name, tmp_path):
    net, recipe = checkpoint(name, tmp_path), firebrick.from_huggingface(tmp_path, length=24)
    methods = {name: partial(each.fn, recipe.model) for name, each in recipe.methods.items()}
    assert_continues(methods, net, RuntimeError)


@slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_brick_generates_as_transformers(name, tmp_path):
    net, recipe = checkpoint(name, tmp_path), firebrick.from_huggingface(tmp_path, length=24)
    path = firebrick.build(replace(recipe, inputs=None, batch_axis=None), tmp_path / "a.brick")
    assert_continues((model := firebrick.load(path)).methods, net, firebrick.InputError)
    generator = firebrick.TextGenerator(model)
    for prompt in IDS[:, :12], IDS[:, :5]:  # the second shares a prefix that has been left behind
        expected = net.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
        assert (
            generator.generate(prompt[0].tolist(), 8, stop=()).tokens == expected[0, -8:].tolist()
        )


def test_a_mixer_whose_step_differs_from_its_whole_pass_gets_no_methods(tmp_path):
    """Mamba-2 limits its step size only in a pass over several tokens."""
    config = transformers.AutoConfig.for_model(
        "mamba2", **SETTINGS["mamba2"], time_step_limit=(2.0, 3.0)
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="other logits"):
        assert not firebrick.from_huggingface(tmp_path, length=8).methods


@slow
@pytest.mark.filterwarnings("error:The model is built with")
def test_mamba_predicts_and_trains_at_any_length(tmp_path):
    net = checkpoint("mamba", tmp_path)
    recipe = firebrick.from_huggingface(tmp_path, length=24, train=True)
    model = firebrick.load(firebrick.build(replace(recipe, methods={}), tmp_path / "a.brick"))
    inputs = {"input_ids": IDS[:, :7], "attention_mask": torch.ones(1, 7, dtype=torch.int64)}
    expected = net(**inputs, labels=IDS[:, :7])
    np.testing.assert_allclose(model.predict(**inputs).logits, expected.logits.detach(), atol=1e-4)
    loss = model.train_step(**inputs, labels=IDS[:, :7]).loss
    assert loss == pytest.approx(expected.loss.item(), rel=1e-4)
