"""Models that peft has wrapped, against peft itself."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import firebrick
from firebrick.runtime.model import session_of
from tests.support.cli import refusal, report
from tests.support.compare import (
    assert_same_weights,
    batch,
    compiled,
    eager_step,
    everything,
    mse,
    regressor,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:fan_in_fan_out"),
]
TOKENS = 64


@pytest.fixture(scope="module")
def peft():
    import peft

    return peft


def gpt():
    import transformers

    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": TOKENS, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    config.use_cache = False
    return transformers.GPT2LMHeadModel(config)


def text(number):
    return (torch.randint(TOKENS, (4, 12), generator=torch.Generator().manual_seed(number)),)


def next_token(model, input_ids):
    return model(input_ids=input_ids, labels=input_ids).loss


def gpt_recipe(peft, **options):
    net = peft.get_peft_model(gpt(), peft.LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    objective = firebrick.Objective(next_token, text(0), optimizer, 1.0, **options)
    return firebrick.Recipe(net, {"input_ids": text(0)[0]}, objective)


def small_recipe(net):
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    return firebrick.Recipe(net, batch(0)[:1], firebrick.Objective(mse, batch(0), optimizer))


@pytest.fixture(scope="module")
def path(peft, tmp_path_factory):
    return firebrick.build(gpt_recipe(peft), tmp_path_factory.mktemp("lora") / "model.brick")


def trained(model, first=0):
    for number in range(first, first + 4):
        model.train_step(*text(number))
    return model


def assert_same_logits(model, net):
    (ids,) = text(99)
    with torch.no_grad():
        expected, base = (each.eval()(input_ids=ids).logits for each in (net, gpt()))
    np.testing.assert_allclose(model.predict(input_ids=ids).logits, expected, atol=2e-5)
    assert (expected - base).abs().max() > 1e-3


@pytest.mark.parametrize("rungs", [None, ["recompute", "page"]], ids=str)
def test_it_trains_as_peft_and_peft_loads_the_result(peft, path, rungs, tmp_path):
    model, made = trained(firebrick.load(path, rungs=rungs)), gpt_recipe(peft)
    for number in range(4):
        eager_step(made.model, made.train.optimizer, text(number), 1.0, next_token)
    assert_same_weights(model, made.model, atol=1e-4)
    model.save_adapter(ours := tmp_path / "ours")
    assert_same_logits(model, peft.PeftModel.from_pretrained(gpt(), ours))
    made.model.save_pretrained(theirs := tmp_path / "theirs")
    files = [load_file(each / "adapter_model.safetensors") for each in (ours, theirs)]
    assert files[0].keys() == files[1].keys()
    (fresh := firebrick.load(path, rungs=rungs)).load_adapter(theirs)
    assert_same_logits(fresh, made.model)


def test_the_base_has_no_gradients_or_moments_and_is_not_in_the_state_file(peft, path, tmp_path):
    made, model = gpt_recipe(peft), trained(firebrick.load(path))
    adapter = {name for name, p in made.model.named_parameters() if p.requires_grad}
    assert model.gradients(*text(0)).gradients.keys() == adapter
    model.save_state(state := tmp_path / "state.safetensors")
    saved = load_file(state)
    assert {key.rpartition("/")[2] for key in saved} == adapter and len(saved) == 3 * len(adapter)
    made.model.load_state_dict({key: torch.tensor(saved[key]) for key in adapter}, strict=False)
    assert_same_logits(model, made.model)
    resumed = firebrick.load(path, state=state)
    assert everything(trained(resumed, 4)) == everything(trained(model, 4))
    assert firebrick.verify(path, gpt_recipe(peft)).ok


def test_trained_clones_own_only_their_adapters(path):
    model = firebrick.load(path)
    clones = [trained(model.clone(), first) for first in (0, 10)]
    first, second = (session_of(each).state for each in clones)
    for name, (bucket, _) in first.places.items():
        assert (first.storages[bucket] is second.storages[bucket]) == ("lora_" not in name)
    assert everything(clones[1]) == everything(trained(firebrick.load(path), 10))


def test_it_combines_with_privacy_and_the_average(peft, tmp_path):
    privacy = firebrick.Privacy(noise_multiplier=0.5, max_grad_norm=0.01, sample_rate=0.1)
    made = gpt_recipe(peft, privacy=privacy, average_decay=0.5)
    model = trained(firebrick.load(firebrick.build(made, tmp_path / "model.brick"))).averaged()
    model.save_adapter(tmp_path / "adapter")
    assert_same_logits(model, peft.PeftModel.from_pretrained(gpt(), tmp_path / "adapter"))


@pytest.mark.parametrize(
    "kind",
    ["dora", "saved modules", "ia3", "injected", "second of two", "inside a module"],
)
def test_other_adapters_go_back_to_peft(peft, kind, tmp_path):
    base, wrap, name = regressor(), peft.get_peft_model, "default"
    config = peft.LoraConfig(r=2, target_modules=["0"], lora_dropout=0.1)
    if kind == "dora":
        config = replace(config, use_dora=True, use_rslora=True)
    elif kind == "saved modules":
        config = replace(config, modules_to_save=["2"], bias="lora_only")
    elif kind == "ia3":
        config = peft.IA3Config(target_modules=["0", "2"], feedforward_modules=["2"])
    if kind == "injected":
        net = peft.inject_adapter_in_model(config, copy.deepcopy(base))
    else:
        net = wrap(copy.deepcopy(base), config)
    if kind == "second of two":
        net.add_adapter(name := "other", replace(config, r=3))
        net.set_adapter(name)
    net = torch.nn.Sequential(net) if kind == "inside a module" else net
    model = firebrick.load(firebrick.build(small_recipe(net), tmp_path / "model.brick"))
    for number in range(5):
        model.train_step(*batch(number))
    model.save_adapter(tmp_path / "adapter")
    x = batch(9)[0]
    before, loaded = base(x), peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    np.testing.assert_allclose(model.predict(x), loaded(x).detach(), atol=1e-5)
    assert (loaded(x) - before).abs().max() > 1e-3


def test_an_adapter_that_would_give_other_numbers_is_refused(path, tmp_path):
    (model := trained(firebrick.load(path))).save_adapter(good := tmp_path / "good")
    before, config = everything(model), json.loads((good / "adapter_config.json").read_text())
    shutil.copytree(good, bad := tmp_path / "bad")
    for change in ({"lora_alpha": 4}, {"use_rslora": True}, {"init_lora_weights": "pissa"}):
        (bad / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(firebrick.StateError, match=f"has {next(iter(change))}="):
            model.load_adapter(bad)
    (bad / "adapter_config.json").write_text("[]")
    with pytest.raises(firebrick.StateError, match="not a peft config"):
        model.load_adapter(bad)
    model.save_state(good / "adapter_model.safetensors")
    with pytest.raises(firebrick.StateError, match=r"Missing keys: .*lora_A\.weight"):
        model.load_adapter(good)
    assert everything(model) == before


def test_nothing_that_was_trained_is_left_out(peft, tmp_path):
    net = peft.get_peft_model(regressor(), peft.LoraConfig(r=2, target_modules=["0"]))
    net.base_model.model[2].bias.requires_grad_()
    with pytest.raises(firebrick.BrickError, match=r"also trains base_model\.model\.2\.bias"):
        compiled(small_recipe(net)).save_adapter(tmp_path / "adapter")
    with pytest.raises(firebrick.BrickError, match="has no adapter"):
        compiled(small_recipe(regressor())).save_adapter(tmp_path / "adapter")
    assert not list(tmp_path.iterdir())


def test_the_command_line_goes_from_a_checkpoint_to_a_private_adapter(peft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpt().save_pretrained("base")
    ids = torch.cat([text(number)[0] for number in range(5)]).numpy()
    np.savez("data.npz", input_ids=ids, attention_mask=np.ones_like(ids), labels=ids)
    source = ["hf:base", "--length", 12, "--batch-size", 4]
    privacy = ["--noise-multiplier", 1, "--max-grad-norm", 1, "--sample-rate", 0.2]
    facts = report("build", *source, "-o", "a.brick", "--train", "--lora", 4, *privacy)
    assert facts["adapter"] == "LORA, 4 tensors" and "method decode" in facts["calls"]
    report("train", "a.brick", "data.npz", "-o", "b.brick", "--lr", 0.01)
    report("export", "b.brick", "-o", "adapter", "--format", "peft")
    report("predict", "a.brick", "data.npz", "-o", "logits.npy", "--adapter", "adapter")
    loaded = peft.PeftModel.from_pretrained(gpt(), "adapter")
    expected = loaded(input_ids=torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=2e-5)
    assert (expected - gpt()(torch.tensor(ids)).logits).abs().max() > 1e-3
    assert "give only one" in refusal("build", *source, "-o", "c", "--lora", 2, "--adapter", "x")
    assert "Privacy needs" in refusal("build", *source, "-o", "c", "--train", *privacy[:2])


def test_a_checkpoints_new_head_and_a_saved_adapter_are_part_of_the_recipe(peft, tmp_path):

    (base := gpt()).config.pad_token_id = 0
    base.save_pretrained(tmp_path / "base")
    options = {"task": "text-classification", "length": 12, "batch_size": 2, "train": True}
    made = firebrick.from_huggingface(tmp_path / "base", **options, lora=2, lr=0.01)
    model = compiled(made)
    for _ in range(3):
        model.train_step(**made.train.batch)
    model.save_adapter(tmp_path / "adapter")
    assert "base_model.model.score.weight" in load_file(
        tmp_path / "adapter/adapter_model.safetensors"
    )
    again = firebrick.from_huggingface(tmp_path / "base", **options, adapter=tmp_path / "adapter")
    expected = again.model(**made.inputs).logits.detach()
    np.testing.assert_allclose(model.predict(**made.inputs).logits, expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["int8", "bf16", "stored in bf16"])
def test_the_base_may_have_fewer_bits_and_the_adapter_stays_float32(peft, kind, tmp_path):
    def base():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(5, 256), torch.nn.Tanh(), torch.nn.Linear(256, 3))
        return net.bfloat16() if kind == "stored in bf16" else net

    net = peft.get_peft_model(base(), peft.LoraConfig(r=4, lora_alpha=64, target_modules=["0"]))
    options = {"quantize": "int8"} if kind == "int8" else {"precision": "bf16"}
    path = firebrick.build(replace(small_recipe(net), **options), tmp_path / "model.brick")
    model, x = firebrick.load(path), batch(0)[0]
    before = model.predict(x)
    for _ in range(5):
        model.train_step(*batch(0))
    model.save_adapter(folder := tmp_path / "adapter")
    assert {a.dtype.name for a in load_file(folder / "adapter_model.safetensors").values()} == {
        "float32"
    }
    expected = peft.PeftModel.from_pretrained(base().float(), folder)(x).detach().numpy()
    assert np.abs(model.predict(x) - expected).max() < 0.03 < 0.1 * np.abs(before - expected).max()
    if kind == "int8":
        served = compiled(replace(small_recipe(net), train=None, **options))
        served.load_adapter(folder)
        np.testing.assert_allclose(served.predict(x), model.predict(x), atol=1e-6)
