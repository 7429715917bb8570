"""Training on arrays and sampling, the objectives, and the mechanisms that diffusers lacks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import firebrick
from firebrick import Diffuser, InputError
from firebrick.export.weights.sources import tensors_of
from firebrick.models import recipe
from firebrick.models.blocks.noising import NoiseOptions, noised
from tests.support.cli import python

SHAPE = (2, 4, 4)


def stand_in(name, predict=None, **options):
    """Has a zoo model's settings, and keeps what it is given."""

    def keep(**batch):
        model.batches.append(batch)
        return predict(**batch)

    model = SimpleNamespace(metadata=recipe(name, **options).metadata, predict=keep, batches=[])
    return model


def test_guidance_extends_the_step_from_the_blank_condition():
    def predict(sample, timestep, labels):
        return np.broadcast_to(labels[:, None, None, None], sample.shape)

    diffuser = Diffuser(stand_in("sit", predict, prediction="clean"))
    np.testing.assert_allclose(diffuser.sample(labels=[0, 2])[:, 0, 0, 0], [0, 2])
    np.testing.assert_allclose(diffuser.sample(labels=[0, 2], guidance=2)[:, 0, 0, 0], [-3, 1])
    away = diffuser.sample(3, labels=2, guidance=4, negative={"labels": 1})
    np.testing.assert_allclose(away, np.full((3, *SHAPE), 5))


def test_guidance_keeps_the_hint():
    model = stand_in("controlnet", lambda sample, **_: sample)
    Diffuser(model).sample(text=np.ones((3, 8)), hint=np.ones((1, 8, 8)), guidance=2, steps=1)
    (batch,) = model.batches
    assert (batch["text"].mean((1, 2)).tolist(), batch["hint"].min()) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": 4}, "labels has 4; the classes are 0 to 2"),
        ({"labels": -1}, "labels has -1"),
        ({"labels": 0.5}, "labels holds 0.5"),
        ({"labels": []}, r"labels has shape \[0\]"),
        ({"labels": [0, 1], "count": 3}, "2 rows; give 3"),
        ({"text": 0}, r"takes the conditions \['labels'\]"),
        ({"count": 0}, "count is 0"),
        ({"noise": np.ones((2, 4))}, r"takes \[rows, 2, up to 4, up to 4\]"),
        ({"shape": (2, 6, 4)}, r"shape is \[2, 6, 4\]; the model takes"),
        ({"shape": 4}, "shape is 4; give a tuple"),
        ({"shape": (2, 2, 4), "noise": np.ones(SHAPE)}, r"but noise has \[2, 4, 4\]"),
        ({"noise": np.ones(SHAPE), "count": 2}, "noise has 1 rows"),
        ({"noise": np.full(SHAPE, np.nan)}, r"noise\[0, 0, 0, 0\] is nan"),
        ({"guidance": np.inf}, "guidance is inf"),
        ({"negative": {"labels": 1}}, "no effect"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(InputError, match=message):
        Diffuser(stand_in("dit")).sample(**{"labels": 0} | options)


def test_samples_and_texts_may_be_smaller_only_along_free_axes():
    model, text = stand_in("unet", lambda sample, **_: sample), np.ones((2, 8))
    drawn = Diffuser(model).sample(text=text, shape=(2, 2, 4), guidance=2, steps=1)
    assert (drawn.shape, model.batches[0]["text"].shape) == ((1, 2, 2, 4), (2, 2, 8))
    with pytest.raises(InputError, match=r"its negative has \[3, 8\]"):
        Diffuser(model).sample(text=text, guidance=2, negative={"text": np.ones((3, 8))})
    with pytest.raises(InputError, match=r"takes \[rows, 3, 8\]"):
        Diffuser(stand_in("unet", free_sizes=False)).sample(text=text)


def test_guidance_needs_an_unconditional_model():
    with pytest.raises(InputError, match="Guidance needs"):
        Diffuser(stand_in("dit", condition_dropout=0)).sample(labels=0, guidance=2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unet", {"image_size": 5}, "multiple of 2"),
        ("unet", {"image_size": [4, 4, 4]}, "a height and a width"),
        ("unet", {"attention_levels": [2]}, "levels are 0 to 1"),
        ("unet", {"groups": 3}, "8 does not divide by 3"),
        ("vae", {"widths": []}, "widths is empty"),
        ("dit", {"density": "logit-normal"}, "for flows"),
        ("uvit", {"layers": 2}, "odd"),
        ("mmdit", {"image_size": 64}, "raise position_grid"),
        ("flux", {"axes": [2, 2, 2]}, "add up to a head's width, 8"),
        ("timegrad", {"lags": [17]}, "up to the lookback"),
        ("csdi", {"curve": "flow"}, "cannot be a flow"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        recipe(name, **options)


@pytest.mark.parametrize("density", ["uniform", "logit-normal"])
def test_a_flow_draws_points_on_the_line_to_its_noise(density):
    torch.manual_seed(0)
    clean = torch.full((4000, 3), 2.0)
    sample, timestep, target = noised(clean, NoiseOptions(curve="flow", density=density))
    share, noise = timestep / 1000, clean + target
    torch.testing.assert_close(sample, clean + share[:, None] * target)
    normal = torch.special.ndtri(share) if density == "uniform" else share.logit()
    for draws in normal, noise:
        assert (draws.mean(), draws.std()) == pytest.approx((0, 1), abs=0.05)


def test_a_ddpm_draws_every_timestep_at_its_level():
    torch.manual_seed(0)
    options = NoiseOptions(timesteps=3, first_beta=0.1, last_beta=0.5)
    sample, timestep, noise = noised(torch.ones(99, 2), options)
    assert set(timestep.tolist()) == {0, 1, 2}
    kept = torch.tensor([0.9, 0.9 * 0.7, 0.9 * 0.7 * 0.5])[timestep.long(), None]
    torch.testing.assert_close(sample, kept.sqrt() + (1 - kept).sqrt() * noise)


def test_training_drops_a_rows_conditions_together():
    model, seen = recipe("mmdit", batch_size=400, condition_dropout=0.25).model, {}
    model.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    torch.manual_seed(0)
    model.loss(**model.example_batch())
    dropped = ~seen["pooled"].any(1)
    assert torch.equal(dropped, ~seen["text"].flatten(1).any(1))
    assert 70 < dropped.sum() < 130


@pytest.mark.parametrize("meta", [False, True])
def test_a_controlnet_starts_as_a_copy_that_changes_nothing(meta):
    made = recipe("controlnet", meta=meta)
    tensors, model = tensors_of(made), recipe("controlnet").model
    state = {name: torch.tensor(np.asarray(tensors.values(name))) for name in tensors.by_name}
    model.load_state_dict(state)
    assert torch.equal(model.controlnet.conv_in.weight, model.unet.conv_in.weight)
    plain = {name: x for name, x in made.inputs.items() if name != "hint"}
    assert torch.equal(model(**made.inputs), model.unet(**plain))
    assert not any(parameter.requires_grad for parameter in made.model.unet.parameters())


@pytest.mark.parametrize("name", ["unet", "video-unet", "dit", "uvit", "flag-dit", "mmdit", "flux"])
@torch.no_grad()
def test_each_input_moves_its_own_row_and_no_other(name):
    made = recipe(name, batch_size=2, image_size=[4, 6])
    for parameter in made.model.eval().parameters():
        parameter += torch.randn_like(parameter) / 5
    before = made.model(**made.inputs)
    for key, x in made.inputs.items():
        other = (x[:1] + 1) % 3 if key == "labels" else x[:1].flip(-1) / 2
        moved = (made.model(**made.inputs | {key: torch.cat([other, x[1:]])}) - before).abs()
        assert moved[0].max() > 1e-3 > 100 * moved[1].max(), key


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Class 0 is dark all over, and class 1 bright."""
    path = tmp_path_factory.mktemp("diffusion") / "sit.brick"
    firebrick.build(recipe("sit", layers=1, classes=2, batch_size=32), path, check=False)
    diffuser = Diffuser(firebrick.load(path, threads=1))
    diffuser.fit(np.stack([-np.ones(SHAPE), np.ones(SHAPE)]), 600, labels=[0, 1])
    diffuser.model.save(path)
    return path


@pytest.mark.slow
def test_a_brick_learns_its_classes_and_samples_without_torch(trained, tmp_path):
    script = (
        "import sys, numpy, firebrick; diffuser = firebrick.Diffuser(firebrick.load(sys.argv[1]));"
        "numpy.save(sys.argv[2], diffuser.sample(labels=[0, 1] * 20, steps=10));"
        "assert 'torch' not in sys.modules"
    )
    assert python("-c", script, trained, tmp_path / "drawn.npy").returncode == 0
    drawn, diffuser = np.load(tmp_path / "drawn.npy"), Diffuser(firebrick.load(trained))
    assert np.abs(drawn[::2] + 1).mean() < 0.15 > np.abs(drawn[1::2] - 1).mean()
    np.testing.assert_array_equal(diffuser.sample(labels=[0, 1] * 20, steps=10), drawn)
    either = diffuser.sample(100, labels=2, steps=10, seed=1).mean((1, 2, 3))
    assert (either < -0.5).sum() > 20 < (either > 0.5).sum()


@pytest.mark.slow
def test_each_step_draws_fresh_noise(trained):
    model = firebrick.load(trained, threads=1)
    model.param_groups[0]["lr"] = 0
    batch = {"sample": np.ones((32, *SHAPE)), "labels": [1] * 32}
    assert len({model.train_step(**batch).loss for _ in range(4)}) == 4


@pytest.mark.slow
def test_the_text_may_come_from_an_encoders_brick(tmp_path):
    import transformers

    from firebrick.export.frontends.huggingface import recipes as huggingface

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained(tmp_path)
    recipes = (
        huggingface.from_huggingface(str(tmp_path), length=3),
        recipe("uvit", layers=1, classes=0, text_length=3, text_width=8),
    )
    encoder, denoiser = (
        firebrick.load(firebrick.build(replace(made, train=None), tmp_path / f"{n}.brick"))
        for n, made in enumerate(recipes)
    )
    tokens = np.array([[1, 2, 3], [4, 5, 6], [1, 2, 3]])
    text = encoder.predict(input_ids=tokens, attention_mask=tokens > 0).last_hidden_state
    noise = np.ones((3, *SHAPE))
    first, other, again = Diffuser(denoiser).sample(text=text, noise=noise, guidance=3, steps=4)
    np.testing.assert_allclose(first, again, 1e-5, 1e-5)
    assert np.abs(first - other).max() > 0.01
