"""Epsilon counts what really happened to a state, and a private brick holds no data set."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.export import export_recipe
from firebrick.runtime.privacy.account import account_in
from tests.support.compare import compiled

DELTA, STEPS = 1e-5, 40
PRIVACY = firebrick.Privacy(noise_multiplier=8, max_grad_norm=1, sample_rate=0.1)
UNSAMPLED = replace(PRIVACY, sample_rate=1)
X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)


def objective(net, privacy=PRIVACY, loss=lambda model, x: model(x).square().mean(), batch=None):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    return firebrick.Objective(loss, batch or (torch.randn(32, 4),), optimizer, privacy=privacy)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net = nn.Linear(4, 4)
    made = firebrick.Recipe(net, train={"private": objective(net), "plain": objective(net, None)})
    path = tmp_path_factory.mktemp("account") / "model.brick"
    return firebrick.build(made, path, check=False, golden=False)


def trained(model, batch_of=lambda sample: X[sample(len(X))]):
    trainer = model.objectives["private"]
    for _ in range(STEPS):
        trainer.train_step(batch_of(trainer.privacy.sample))
    return model


def opened(model):
    model.objectives["plain"].train_step(X[:32])
    return model


def test_poisson_samples_are_amplified_whoever_draws_them(path):
    other = firebrick.load(path)
    for batch_of in (
        lambda sample: X[sample(len(X))],
        lambda sample: X[sample(len(X))] + np.random.default_rng().normal(size=4),
        lambda _: X[PRIVACY.sample(len(X))],
        lambda _: X[other.objectives["private"].privacy.sample(len(X))],
    ):
        with trained(firebrick.load(path), batch_of) as model:
            assert model.epsilon(DELTA) == PRIVACY.epsilon(DELTA, STEPS)


def test_other_batches_are_not(path):
    generator, once = np.random.default_rng(0), PRIVACY.sample(len(X))
    for batch_of in (
        lambda _: X[:20],
        lambda _: X[generator.permutation(200)[:20]],
        lambda _: X[once],
        lambda sample: X[: len(sample(len(X)))],
        lambda sample: X[[*sample(len(X)), 0]],
        lambda sample: X[max(sample(len(X)), sample(len(X)), key=len)[::-1]][:-1],
    ):
        with trained(firebrick.load(path), batch_of) as model:
            assert model.epsilon(DELTA) >= UNSAMPLED.epsilon(DELTA, STEPS - 1)


def test_training_in_the_open_follows_the_weights_everywhere(path, tmp_path):
    source = opened(firebrick.load(path))
    source.save(brick := tmp_path / "open.brick")
    source.save_state(state := tmp_path / "open.safetensors")
    (by_dict := firebrick.load(path)).load_state_dict(source.state_dict())
    (by_chunks := firebrick.load(path)).set_state_chunks(source.state_chunks())
    firebrick.write_back(source, net := nn.Linear(4, 4))
    rebuilt = compiled(firebrick.Recipe(net, train=objective(net)))
    loaded = firebrick.load(brick), firebrick.load(path, state=state)
    for model in source, source.clone(), *loaded, by_dict, by_chunks, rebuilt:
        model.reset_optimizer()
        assert model.epsilon(DELTA) == math.inf


@pytest.mark.slow
def test_an_adapter_brings_its_account_into_a_build(tmp_path):
    import transformers

    sizes = {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(base := tmp_path / "base")

    def built(**options):
        made = firebrick.from_huggingface(base, train=True, length=8, **options)
        return compiled(replace(made, inputs=None, batch_axis=None, methods={})), made.train.batch

    plain, batch = built(lora=2)
    plain.train_step(**batch)
    plain.save_adapter(folder := tmp_path / "adapter")
    assert built(adapter=folder, privacy=PRIVACY)[0].epsilon(DELTA) == math.inf


def test_public_data_costs_nothing(path):
    (model := firebrick.load(path)).objectives["plain"].public_data = True
    assert trained(opened(model)).epsilon(DELTA) == PRIVACY.epsilon(DELTA, STEPS)


def test_weights_bring_their_cost_and_a_shared_past_counts_once(path):
    first = trained(firebrick.load(path))
    second, third = trained(first.clone()), trained(firebrick.load(path))
    first.load_state_dict(second.state_dict())
    assert first.epsilon(DELTA) == PRIVACY.epsilon(DELTA, 2 * STEPS)
    first.load_state_dict(third.state_dict())
    assert first.epsilon(DELTA) == PRIVACY.epsilon(DELTA, 3 * STEPS)


@pytest.mark.parametrize(
    ("updates", "metadata", "privacy"),
    [(9, {"firebrick.train": {"step": 9}}, PRIVACY), (9, {}, UNSAMPLED), (10, {}, None)],
)
def test_format_1_counts_as_sampled_only_where_it_left_a_record(updates, metadata, privacy):
    trainer = {"step_count": updates, "privacy": {"spent": [[8.0, 0.1, 9]]}}
    account = account_in({"counter": updates, "trainers": {"train": trainer}, "metadata": metadata})
    assert account.epsilon(DELTA) == (privacy.epsilon(DELTA, 9) if privacy else math.inf)


TABLE, LABELS, IDS = torch.randn(100, 4), torch.randint(4, (100,)), torch.arange(4)
SHORT, LISTED, ROWS = torch.randn(6, 4), list(torch.randn(40, 4).clone()), torch.randn(4, 4)


def export(loss, batch, **extra):
    net = nn.Linear(4, 4)
    for name, tensor in extra.items():
        net.register_buffer(name, tensor)
    made = firebrick.Recipe(net, train=objective(net, PRIVACY, loss, batch))
    return export_recipe(made, lambda op: True, Diagnostics())


@pytest.mark.parametrize(
    ("loss", "batch"),
    [
        (lambda model, i: model(TABLE[i]).sum(), (IDS,)),
        (lambda model, i: model(SHORT.index_select(0, i)).sum(), (IDS,)),
        (lambda model, i: model(F.embedding(i, model.rows)).sum(), (IDS,)),
        (lambda model, i: model(torch.from_numpy(X)[i]).sum(), (IDS,)),
        (lambda model, i: model(torch.stack(LISTED)[i]).sum(), (IDS,)),
        (lambda model, x, i: F.cross_entropy(model(x), LABELS[i]), (ROWS, IDS)),
        (lambda model, x: (model(x) @ TABLE.T).sum(), (ROWS,)),
        (lambda model, x: (model(x) - model.rows[torch.randint(100, (1,))]).sum(), (ROWS,)),
    ],
)
def test_a_data_set_beside_the_arguments_is_refused(loss, batch):
    with pytest.raises(firebrick.BuildError, match=r"(?s)looks like a data set.*test_privacy_acc"):
        export(loss, batch, rows=TABLE.clone())


def test_a_models_own_tables_are_no_data_set():
    weights, levels = torch.rand(4), torch.linspace(1, 0.01, 1000)
    teacher, public = nn.Linear(4, 77), nn.Parameter(torch.randn(100, 4), requires_grad=False)

    def loss(model, x, y, time):
        noisy = levels[time, None] * x + model.places[:1] + public[time]
        return F.cross_entropy(model(noisy), y, weights) + (teacher(noisy) * weights[y]).sum()

    assert export(loss, (ROWS, IDS, IDS), places=torch.randn(512, 4)).objectives["train"].privacy
