import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import firebrick
from firebrick.export.frontends.huggingface import recipes
from firebrick.tools.jit.jitted import JitStats, jit
from firebrick.tools.write_back import write_back
from tests.support.architectures import ARCHITECTURES, config_of
from tests.support.compare import compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*has no weights")
slow = pytest.mark.slow


def documented_generate():
    page = (Path(__file__).parents[3] / "docs" / "reference" / "huggingface.md").read_text()
    exec(re.search(r"def generate.*?(?=```)", page, re.DOTALL)[0], scope := {})
    return scope["generate"]


def assert_generates_as_transformers(brick, model, prompt, count):
    ids = torch.tensor([prompt])
    expected = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        use_cache=True,
    )
    assert documented_generate()(brick, prompt, count) == expected[0].tolist()


def assert_predicts_as_transformers(brick, model, inputs):
    with torch.no_grad():
        expected = model(**inputs)
    actual = brick.predict(**inputs)
    assert list(actual) == list(expected)
    for key, tensor in expected.items():
        if isinstance(tensor, torch.Tensor):
            scale = tensor.abs().max().item()
            np.testing.assert_allclose(actual[key], tensor, atol=1e-4 * scale, err_msg=key)


def built(recipe, folder):
    return firebrick.load(firebrick.build(recipe, folder / "model.brick"))


def assert_fine_tunes(brick, recipe):
    before = brick.evaluate(**recipe.train.batch).loss
    for _ in range(3):
        assert not brick.train_step(**recipe.train.batch).skipped
    write_back(brick, recipe.model)
    with torch.no_grad():
        after = recipe.train.loss(recipe.model, **recipe.train.batch).item()
    found = brick.evaluate(**recipe.train.batch).loss
    assert found == pytest.approx(after, rel=1e-3, abs=1e-5)
    # Eager's loss differs from the brick's by rounding even if nothing was trained.
    assert found != before


@pytest.mark.filterwarnings("ignore:.*cache of fixed size")
@pytest.mark.parametrize(
    "name",
    [n if n in ("llama", "bert") else pytest.param(n, marks=slow) for n in ARCHITECTURES],
)
@pytest.mark.sampled(2)
def test_an_architecture_predicts_generates_and_fine_tunes(name, tmp_path):
    task, _ = ARCHITECTURES[name]
    config_of(name).save_pretrained(tmp_path)
    generates = task == "text-generation"
    options = {"batch_size": 2, "length": 44 if generates else 8, "train": True}
    recipe = recipes.from_huggingface(tmp_path, task=task, lr=1e-3, **options)
    # EfficientNet's random weights let nothing of an image through in eval mode.
    with pytest.warns(match="same on every batch") if name == "efficientnet" else nullcontext():
        brick = built(recipe, tmp_path)
    rows = [1, 0] if recipe.batch_axis is None else [1, 0, 1]
    inputs = {key: value[rows].roll(1, -1) for key, value in recipe.inputs.items()}
    assert_predicts_as_transformers(brick, recipe.model, inputs)
    assert bool(brick.methods) == (generates or "decoder_input_ids" in inputs)
    assert_fine_tunes(brick, recipe)
    if generates:
        for prompt in (list(range(3, 38)), [7, 9]):
            assert_generates_as_transformers(brick, recipe.model, prompt, 10)
        with pytest.raises(IndexError, match="holds 44 tokens"):
            brick.methods["decode"]([[3]], 44)


def test_a_saved_model_gives_its_task_and_float32_weights_under_its_own_keys(tmp_path):
    saved = transformers.AutoModelForTokenClassification.from_config(config_of("bert"))
    saved.bfloat16().save_pretrained(tmp_path)
    generator = torch.get_rng_state()
    recipe = recipes.from_huggingface(tmp_path, length=8)
    assert type(recipe.model) is type(saved) and recipe.train is None
    assert list(recipe.inputs) == ["input_ids", "attention_mask", "token_type_ids"]
    torch.testing.assert_close(recipe.model.state_dict(), saved.float().state_dict())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_new_head_is_the_same_each_time(tmp_path):
    transformers.AutoModel.from_config(config_of("bert")).save_pretrained(tmp_path)
    first, second = (
        recipes.from_huggingface(tmp_path, task="text-classification") for _ in range(2)
    )
    assert torch.equal(first.model.classifier.weight, second.model.classifier.weight)


@slow
def test_barts_classifier_gives_what_its_own_code_does(tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_config(config_of("bart")).eval()
    model.save_pretrained(tmp_path)
    brick, inputs = (
        built(recipes.from_huggingface(tmp_path, length=8, train=True), tmp_path),
        padded(8, 8),
    )
    inputs["input_ids"][[0, 0, 1, 1], [1, 7, 2, 4]] = model.config.eos_token_id
    expected = model(**inputs).logits.detach()
    np.testing.assert_allclose(brick.predict(**inputs).logits, expected, rtol=1e-4, atol=1e-7)
    with pytest.raises(firebrick.InputError, match="no end token"):
        brick.predict(**padded(8))


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("bert", "text-classification", {}),
        ("bert", "text-classification", {"num_labels": 1}),
        ("bert", "text-classification", {"problem_type": "multi_label_classification"}),
        ("hubert", "ctc", {}),
    ],
)
def test_a_loss_of_ours_equals_the_models_own(name, task, settings, tmp_path):
    config_of(name, **settings).save_pretrained(tmp_path)
    recipe = recipes.from_huggingface(tmp_path, task=task, batch_size=3, length=8, train=True)
    batch = recipe.train.batch
    if task == "ctc":
        batch["labels"][0, 2:] = -100
    torch.testing.assert_close(recipe.train.loss(recipe.model, **batch), recipe.model(**batch).loss)


def test_a_head_of_no_known_task_predicts_but_does_not_train(tmp_path):
    transformers.BertForPreTraining(config_of("bert")).save_pretrained(tmp_path)
    assert type(recipes.from_huggingface(tmp_path).model) is transformers.BertForPreTraining
    with pytest.raises(firebrick.BuildError, match="no loss for a BertForPreTraining"):
        recipes.from_huggingface(tmp_path, train=True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"task": "poetry"}, "must be one of"),
        ({"length": 513}, "at most 512"),
        ({"batch_size": 0}, "positive integer"),
        ({"task": "image-classification"}, "cannot load"),
    ],
)
def test_bad_options_are_explained(options, problem, tmp_path):
    config_of("bert").save_pretrained(tmp_path)
    with pytest.raises(firebrick.BuildError, match=problem):
        recipes.from_huggingface(tmp_path, **options)


def test_a_repositorys_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(firebrick.BuildError, match="custom code"):
        recipes.from_huggingface(tmp_path)
    assert not (tmp_path / "ran").exists()


def padded(*lengths):
    mask = torch.arange(8) >= 8 - torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask.long()}


@pytest.mark.parametrize("name", ["gpt2", pytest.param("mistral", marks=slow)])
def test_an_unchanged_model_takes_other_masks_and_returns_its_cache(name):
    model = transformers.AutoModel.from_config(config_of(name)).eval()
    brick = compiled(firebrick.Recipe(model, transformers.BatchEncoding(padded(8, 8))))
    fast, inputs = jit(model), padded(3, 6)
    assert_predicts_as_transformers(brick, model, inputs)
    assert fast.warm_up(**padded(8, 8))
    with torch.no_grad():
        actual, expected = fast(**inputs), model(**inputs)
    assert fast.stats == JitStats(hits=1, misses=1)
    assert list(map(type, actual.values())) == list(map(type, expected.values()))
    torch.testing.assert_close(actual[1].layers[0].keys, expected[1].layers[0].keys)


@slow
def test_distilgpt2_generates_token_for_token(tmp_path):
    name = "distilbert/distilgpt2"
    brick = built(recipes.from_huggingface(name, length=48), tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in ("The kiln was fired at dawn, and", "Once upon a time"):
        assert_generates_as_transformers(brick, model, tokenizer(text).input_ids, 40)


@slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilgpt2",
        "microsoft/resnet-50",
    ],
)
def test_a_real_checkpoint_predicts_and_fine_tunes(name, tmp_path):
    recipe = recipes.from_huggingface(name, batch_size=2, length=16, train=True)
    brick, inputs = built(recipe, tmp_path), {"pixel_values": torch.randn(1, 3, 224, 224)}
    if "input_ids" in recipe.inputs:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = ["A fine film.", "Two hours that I want back.", "No."]
        encoded = tokenizer(texts, padding="max_length", max_length=16, return_tensors="pt")
        inputs = {key: encoded[key] for key in recipe.inputs}
    assert_predicts_as_transformers(brick, recipe.model, inputs)
    assert_fine_tunes(brick, recipe)
