"""Names, presets, options and the `zoo:` source."""

import re
from functools import cache

import numpy as np
import pytest
import torch

import firebrick
from firebrick.export.weights.sources import tensors_of
from firebrick.models import recipe
from firebrick.tools.cli.options import _named_value
from scripts import zoo_page
from tests.support.cli import ROOT, python, refusal, report
from tests.support.zoo import CASES, recipe_of

# In millions, as the papers and their checkpoints have them.
PUBLISHED = {
    "recurrent-gemma": 2683,
    "mamba": 129,
    "mamba2": 129,
    "falcon-mamba": 7273,
    "vision-mamba": 7.1,
    "rwkv4": 169,
    "eagle": 462,
    "finch": 1600,
    "rwkv7": 191,
    "gla": 340,
    "xlstm": 408,
    "jamba": 51_600,
    "samba": 421,
    "zamba": 7232,
    "zamba2": 2660,
    "resnet": 25.56,
    "vgg": 138.4,
    "voxel-cnn": 0.9217,
    "videomae": 94.2,
    "clap": 153.5,
    "ctc-asr": 94.4,
    "ft-transformer": 0.929,
    "unet": 860,
    "video-unet": 1411,
    "controlnet": 860 + 361,
    "vae": 83.7,
    "temporal-vae": 97.7,
    "dit": 675,
    "sit": 675,
    "uvit": 501,
    "flag-dit": 5000,
    "mmdit": 2028,
    "flux": 11_900,
    "csdi": 0.415,
}


def test_listing_names_and_forecasting_load_no_torch():
    script = (
        "import sys, firebrick; firebrick.models.names(); firebrick.Forecaster;"
        "assert 'torch' not in sys.modules"
    )
    assert (done := python("-c", script)).returncode == 0, done.stderr


@cache
def paper_size(name):
    return sum(each.numel() for each in recipe(name, "paper", meta=True).model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_paper_preset_has_the_published_size(name):
    assert paper_size(name) / 1e6 == pytest.approx(PUBLISHED[name], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", firebrick.models.names())
def test_the_manual_gives_each_models_paper_and_size(name):
    """Half of the papers state no size, so for those only this notices a changed network."""
    page = (ROOT / "docs/models/zoo.md").read_text().partition(zoo_page.START)[2]
    row = re.search(rf"^\| `{name}` \| (.*?) \| (.*?) \|", page, re.MULTILINE)
    assert row, f"Add {name} with `python -m scripts.zoo_runs --page docs/models/zoo.md`."
    paper = zoo_page.paper_of(type(recipe(name).model))
    assert (paper, zoo_page.count(paper_size(name))) == row.groups()


def test_a_model_of_billions_is_not_put_in_memory():
    assert all(p.is_meta for p in recipe("hawk", "paper", layers=5).model.parameters())


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_a_meta_model_starts_as_a_real_one_does(case):
    made = tensors_of(recipe_of(case, meta=True))
    real, other = (tensors_of(recipe_of(case, seed=seed)) for seed in (1, 2))
    for name in real.by_name:
        values, expected = np.asarray(made.values(name)), real.values(name)
        if np.array_equal(expected, other.values(name)):
            np.testing.assert_allclose(values, expected, 1e-6, 1e-6, err_msg=name)
        elif expected.size >= 64:
            assert values.std() == pytest.approx(expected.std(), rel=0.5), name


def test_the_seed_alone_decides_the_weights_and_examples():
    def numbers(made):
        return torch.cat([x.flatten() for x in (*made.model.parameters(), *made.train.batch)])

    before, first = torch.get_rng_state(), numbers(recipe("mamba"))
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert torch.equal(numbers(recipe("mamba")), first)
    assert not torch.equal(numbers(recipe("mamba", seed=1)), first)


def test_options_reach_the_model_and_its_optimizer():
    made = recipe("hawk", width=24, layers=1, length=7, batch_size=3, lr=0.5, clip_norm=None)
    assert made.model.head.weight.shape == (32, 24)
    assert made.inputs[0].shape == (3, 7)
    assert (made.train.optimizer.param_groups[0]["lr"], made.train.clip_norm) == (0.5, None)
    default = recipe("hawk").train
    assert (type(default.optimizer), default.clip_norm) == (torch.optim.AdamW, 1.0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hawks", {}, "no model 'hawks'; it has nbeats"),
        ("hawk", {"preset": "huge"}, "no preset 'huge'; it has paper, tiny"),
        ("hawk", {"depth": 2}, "no option depth; it has .* layers"),
        ("hawk", {"layers": 0}, "layers is 0; it must be an integer from 1 up"),
        ("hawk", {"layers": True}, "layers is True"),
        ("hawk", {"width": 8.0}, "width is 8.0"),
        ("hawk", {"lr": float("nan")}, "lr is nan"),
        ("hawk", {"seed": "a"}, "seed is 'a'"),
        ("griffin", {"heads": 5}, "32 does not divide by 5"),
        ("samba", {"key_heads": 3}, "4 heads cannot share 3"),
        ("zamba", {"layers": 1}, r"hybrid_layers is \[0, 1\]"),
        ("tft", {"dropout": 1}, "from 0 to below 1"),
        ("tft", {"quantiles": [0.1, 0.9]}, "include 0.5"),
        ("vgg", {"image_size": 3}, "too small to be halved 2 times"),
        ("voxel-cnn", {"image_size": 10}, "at least 11"),
        ("videomae", {"masked": 0.1}, "hides none"),
        ("clap", {"frames": 33}, "holds at most 32"),
        ("ctc-asr", {"samples": 20}, "too few for a transcript"),
        ("fno", {"modes": 4}, "at least 8 points"),
        ("ft-transformer", {"numbers": 0, "categories": []}, "numbers, categories or both"),
        ("nbeats", {"scaling": "log"}, "'window' or 'mean' or 'global'"),
        ("nbeats", {"known_covariates": 1}, "no option known_covariates"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(firebrick.InputError, match=message):
        recipe(name, **options)


def test_metadata_must_be_json():
    with pytest.raises(firebrick.BuildError, match="metadata must be JSON"):
        firebrick.Recipe(torch.nn.ReLU(), (torch.ones(1),), metadata={"a": {1}})


@pytest.mark.parametrize(
    "text", ['{"City": ["Oslo", "None", null]}', "{'City': ['Oslo', 'None', None]}"]
)
def test_an_options_text_keeps_its_letters(text):
    assert _named_value(f"columns={text}") == ("columns", {"City": ["Oslo", "None", None]})


def test_the_command_line_takes_a_zoo_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--option", "pooling=[2]", "--option", "spacing=[1]", "--option", "loss=mse"]
    flags += ["--preset", "tiny", "--option", "horizon=5", "--option", "clip_norm=None"]
    assert report("build", "zoo:nhits", "-o", "a.brick", *flags)["verification"] == "verified"
    assert firebrick.Forecaster(firebrick.load("a.brick")).forecast(range(16)).point.shape == (5,)
    assert "it has nbeats" in refusal("build", "zoo:none", "-o", "b.brick")
    assert "no option name" in refusal("build", "zoo:gla", "-o", "b.brick", "--option", "name=1")
    assert "Only zoo:" in refusal("build", "a.py:f", "-o", "b.brick", "--preset", "tiny")
    assert "Use --option" in refusal("build", "zoo:gla", "-o", "b.brick", "--length", "4")


@pytest.mark.slow
def test_a_recipe_is_made_after_transformers_has_loaded_a_model(tmp_path):
    script = """
import sys, firebrick, transformers
config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
transformers.GPT2Model(config).save_pretrained(sys.argv[1])
transformers.GPT2Model.from_pretrained(sys.argv[1])
print(type(firebrick.models.recipe("eagle").model).__name__)
"""
    run = python("-c", script, tmp_path)
    assert run.stdout == "Eagle\n", run.stderr
