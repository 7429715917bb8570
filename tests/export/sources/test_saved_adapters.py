"""Building from the folders that peft saves, swapping them, and going back. peft is the judge."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import firebrick
from tests.support.architectures import config_of
from tests.support.compare import batch, compiled, everything, mse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
DECODER = transformers.AutoModelForCausalLM
CLASSIFIER = transformers.AutoModelForSequenceClassification
TEXT = {"input_ids": torch.arange(3, 11)[None], "attention_mask": torch.ones(1, 8).long()}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def peft():
    import peft

    return peft


def checkpoint(name="llama", folder="base", auto=DECODER, **settings):
    net = auto.from_config(config_of(name, **settings)).eval()
    net.save_pretrained(folder)
    return net


def base(auto=DECODER, **settings):
    return auto.from_pretrained("base", **settings)


@pytest.fixture
def adapted(peft):
    def make(folder, net=None, embeddings="auto", **settings):
        settings = {"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False} | settings
        net = peft.get_peft_model(net or base(), peft.LoraConfig(**settings)).eval()
        for name, weight in net.named_parameters():
            if "modules_to_save" in name:
                torch.nn.init.normal_(weight)
        net.save_pretrained(folder, save_embedding_layers=embeddings)
        return net

    return make


def recipe(folder="base", **options):
    return replace(firebrick.from_huggingface(folder, length=8, **options), methods={})


def assert_agrees(model, net, text=TEXT):
    expected = net.eval()(**text).logits.detach()
    np.testing.assert_allclose(model.predict(**text).logits, expected, atol=1e-4)


def test_what_an_adapter_brings_along_goes_with_it(adapted, peft):
    checkpoint()
    (changed := base()).lm_head.weight.data.neg_()
    plain, carrying = adapted("plain"), adapted("carrying", changed, embeddings=True)
    model = compiled(recipe(adapter="plain"))
    model.load_adapter("carrying")
    assert_agrees(model, carrying)
    model.save_adapter("again")
    assert_agrees(model, peft.PeftModel.from_pretrained(base(), "again"))
    model.save("carrying.brick")
    for each in (model.clone(), model):
        each.load_adapter("plain")
        assert_agrees(each, plain)
    with pytest.raises(firebrick.StateError, match=r"needs the base model's lm_head\.weight"):
        firebrick.load("carrying.brick").load_adapter("plain")


def test_an_adapter_that_peft_would_apply_differently_is_refused(adapted):
    checkpoint(tie_word_embeddings=True)
    adapted("built", use_rslora=True)
    adapted("head", use_rslora=True, modules_to_save=["lm_head"])
    adapted("wider", use_rslora=True, target_modules=["q_proj", "v_proj"])
    adapted("old")
    config = json.loads((path := Path("old/adapter_config.json")).read_text())
    path.write_text(json.dumps({key: config[key] for key in config.keys() - {"use_rslora"}}))
    before = everything(model := compiled(recipe(adapter="built")))
    for folder, message in {
        "old": "use_rslora=False",
        "head": "shares between layers",
        "wider": "Unexpected keys: .*q_proj",
        "absent": "cannot be read",
    }.items():
        with pytest.raises(firebrick.StateError, match=message):
            model.load_adapter(folder)
    assert everything(model) == before


@pytest.mark.parametrize("how", ["merged", "disabled"])
def test_a_brick_that_does_not_apply_its_adapter_takes_no_other(how, adapted):
    net = adapted("one", torch.nn.Sequential(torch.nn.Linear(5, 3)), target_modules=["0"])
    net.merge_adapter() if how == "merged" else net.disable_adapter_layers()
    with pytest.raises(firebrick.BrickError, match=f"was {how}"):
        compiled(firebrick.Recipe(net, batch(0)[:1])).load_adapter("one")


def test_running_statistics_belong_to_the_adapter_that_trained_them(adapted, peft):
    def plain():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3))

    net, (x, _) = adapted("first", plain(), target_modules=["0"]), batch(9)
    objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(net.parameters(), 0.1))
    model = compiled(firebrick.Recipe(net, (x,), objective))
    model.train_step(*batch(1))
    model.save_adapter("trained")
    back = peft.PeftModel.from_pretrained(plain(), "trained").eval()
    np.testing.assert_allclose(model.predict(x), back(x).detach(), atol=1e-5)
    model.load_adapter("first")
    np.testing.assert_allclose(model.predict(x), net(x).detach(), atol=1e-5)


def test_an_adapter_with_keys_missing_or_left_over_fails_the_build(adapted):
    checkpoint()
    adapted("adapter")
    tensors = load_file(path := "adapter/adapter_model.safetensors")
    first = next(iter(tensors))
    for changed in (
        {key: tensors[key] for key in tensors.keys() - {first}},
        tensors | {first.replace("layers.0", "layers.1"): tensors[first].clone()},
        {f"module.{key}": tensors[key] for key in tensors},
    ):
        save_file(changed, path)
        with pytest.raises(firebrick.BuildError, match=r"v_proj\.lora_"):
            recipe(adapter="adapter")
    Path(path).write_bytes(Path(path).read_bytes()[:-9])
    with pytest.raises(firebrick.BuildError, match="cannot load the adapter adapter"):
        recipe(adapter="adapter")


def test_added_tokens_come_from_the_adapter_and_go_back_into_it(adapted, peft):
    def resized():
        (net := base()).resize_token_embeddings(54, mean_resizing=False)
        return net

    checkpoint()
    net, text = adapted("adapter", resized()), TEXT | {"input_ids": TEXT["input_ids"] + 43}
    for made in (recipe(adapter="adapter"), firebrick.Recipe(net, text)):
        assert_agrees(model := compiled(made), net, text)
        model.save_adapter("again")
        assert_agrees(model, peft.PeftModel.from_pretrained(resized(), "again"), text)


@pytest.mark.parametrize("labels", [1, 5])
def test_an_adapter_has_its_own_task_and_number_of_labels(labels, adapted):
    checkpoint()
    net = adapted("adapter", base(CLASSIFIER, num_labels=labels), task_type="SEQ_CLS")
    assert_agrees(compiled(recipe(adapter="adapter")), net)


def test_a_new_pooler_is_part_of_the_adapter(adapted, peft):
    checkpoint("bert", auto=transformers.AutoModelForMaskedLM)
    adapted("theirs", base(CLASSIFIER), target_modules=["value"], task_type="SEQ_CLS")
    with pytest.raises(firebrick.BuildError, match=r"holds bert\.pooler\.dense\.bias"):
        recipe(adapter="theirs")
    model = compiled(made := recipe(task="text-classification", lora=2))
    model.save_adapter("ours")
    assert_agrees(model, peft.PeftModel.from_pretrained(base(CLASSIFIER), "ours"), made.inputs)
    assert_agrees(model, recipe(adapter="ours").model, made.inputs)


def test_an_adapter_on_experts_trains_and_swaps(adapted, peft):
    checkpoint("mixtral")
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapted("one", **experts)
    other, made = adapted("other", **experts), recipe(adapter="one", train=True, lr=0.05)
    model = firebrick.load(firebrick.build(made, "model.brick"))
    model.train_step(**TEXT, labels=TEXT["input_ids"])
    model.save_adapter("trained")
    assert_agrees(model, peft.PeftModel.from_pretrained(base(), "trained"))
    firebrick.write_back(model, made.model)
    made.model.save_pretrained("merged")
    assert_agrees(model, DECODER.from_pretrained("merged"))
    model.load_adapter("other")
    assert_agrees(model, other)


def test_an_int8_brick_takes_the_embedding_that_it_has_and_no_other(adapted):
    checkpoint(vocab_size=64)
    adapted("same", target_modules=["embed_tokens"])
    (changed := base()).model.embed_tokens.weight.data.neg_()
    adapted("changed", changed, target_modules=["embed_tokens"])
    before = everything(model := compiled(replace(recipe(adapter="same"), quantize="int8")))
    model.load_adapter("same")
    with pytest.raises(firebrick.StateError, match="holds as int8"):
        model.load_adapter("changed")
    assert everything(model) == before


def test_weights_replace_the_base_under_an_adapter(adapted, peft):
    checkpoint()
    adapted("adapter")
    tuned = checkpoint(folder="tuned")
    assert_agrees(compiled(replace(recipe(lora=2), weights="tuned")), tuned)
    model = compiled(replace(recipe(adapter="adapter"), weights="tuned"))
    assert_agrees(model, peft.PeftModel.from_pretrained(tuned, "adapter"))


@pytest.mark.parametrize(("name", "auto"), [("gpt2", DECODER), ("llama", CLASSIFIER)])
def test_the_way_back_gives_a_plain_folder_and_no_file_names_this_machine(name, auto, tmp_path):
    checkpoint(name, auto=auto)
    made = recipe(tmp_path / "base", lora=2, train=True, lr=0.05)
    model = firebrick.load(firebrick.build(made, "model.brick"))
    model.train_step(**made.train.batch)
    firebrick.write_back(model, made.model)
    made.model.save_pretrained("tuned")
    assert_agrees(model, auto.from_pretrained("tuned"))
    assert_agrees(model, made.model)
    model.save_state("state.safetensors")
    model.save_adapter("adapter")
    for file in (Path("model.brick"), Path("state.safetensors"), *Path("adapter").iterdir()):
        for folder in (tmp_path, sys.prefix, Path(firebrick.__file__).parent):
            assert str(folder).encode() not in file.read_bytes(), file


def test_a_model_with_no_layer_to_adapt_is_bad_input():
    checkpoint("resnet", auto=transformers.AutoModelForImageClassification)
    with pytest.raises(firebrick.BuildError, match="cannot choose the layers"):
        recipe(lora=2)


def test_an_adapter_carries_what_it_cost_in_privacy(adapted):
    def brick(**options):
        net = adapted("new", torch.nn.Sequential(torch.nn.Linear(5, 3)), target_modules=["0"])
        objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(net.parameters()), **options)
        return compiled(firebrick.Recipe(net, train=objective))

    (plain := brick()).train_step(*batch(0))
    plain.save_adapter("open")
    private = brick(privacy=firebrick.Privacy(noise_multiplier=1, max_grad_norm=1, sample_rate=0.1))
    private.load_adapter("open")
    assert private.epsilon(1e-5) == float("inf")
