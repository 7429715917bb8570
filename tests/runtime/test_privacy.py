"""DP-SGD: the clipping, the mask, the noise and the budget."""

import copy
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import firebrick
from firebrick.export.dp_sgd import programs
from firebrick.runtime.model import session_of
from firebrick.runtime.training import dp_sgd
from tests.support import cases, private_models
from tests.support.cli import refusal, report
from tests.support.compare import compiled, everything, scratch_size
from tests.support.private_models import MODELS, ROWS, clipped_mean, norms, recipe

LIMIT = 3.0
DELTA = 1e-5
batch = MODELS["mlp"][2]


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def usual():
    return recipe("mlp", limit=LIMIT, batch_weight=lambda x, y: len(x), average_decay=0.5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return firebrick.build(usual(), tmp_path_factory.mktemp("private") / "model.brick")


def tuned(model, **settings):
    model.privacy = replace(model.privacy, **settings)
    return model


def step_of(model, *arguments):
    """The gradient that SGD at a rate of 1 has applied."""
    before = model.state_dict()
    model.train_step(*arguments)
    return {name: before[name] - after for name, after in model.state_dict().items()}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=2e-6, err_msg=name)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays.values()]).astype(np.float64)


@cache
def half_clipped(name):
    """A model whose limit clips half of the examples."""
    made = recipe(name)
    limit = norms(made.model, made.train.loss, made.train.batch).quantile(0.5).item()
    return made, tuned(compiled(made), max_grad_norm=limit), limit


@pytest.mark.parametrize("name", ["wgan-gp", *slow(*sorted(MODELS.keys() - {"wgan-gp"}))])
def test_gradients_equal_a_loop_over_the_examples(name):
    made, model, limit = half_clipped(name)
    expected = clipped_mean(made.model, made.train.loss, made.train.batch, limit)
    assert_close(model.gradients(*made.train.batch).gradients, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", ["mlp", "cnn", "text"])
def test_steps_equal_opacus(name):
    import opacus

    made, model, limit = half_clipped(name)
    model, net = model.clone(), opacus.GradSampleModule(copy.deepcopy(made.model))
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(net.parameters(), lr=1.0),
        noise_multiplier=0,
        max_grad_norm=limit,
        expected_batch_size=ROWS,
    )
    for rows in (ROWS, 3, 2 * ROWS + 1):
        optimizer.zero_grad()
        made.train.loss(net, *(sample := MODELS[name][2](rows))).backward()
        optimizer.step()
        assert_close(
            step_of(model, *sample), {k: p.grad for k, p in net._module.named_parameters()}
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MODELS))
def test_verify_passes(name, tmp_path):
    made = recipe(name, noise=1.0, lr=0.1)
    found = firebrick.verify(firebrick.build(made, tmp_path / "model.brick"), made)
    assert found.ok, found


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    """tied_weights unused_and_frozen_parameters weight_norm custom_backward gradient_penalty
    dict_and_dataclass_io topk_routing conv2d_depthwise max_pool_ceil_mode interpolate_bilinear
    attention_fully_masked_rows""".split(),  # noqa: SIM905
)
def test_awkward_models_build_and_equal_eager(name, tmp_path):
    case, privacy = cases.CASES[name](), usual().train.privacy
    optimizer = torch.optim.AdamW(case.model.parameters())
    objective = firebrick.Objective(
        lambda model, *batch: case.loss(model, batch), case.batch(0), optimizer, privacy=privacy
    )
    built = firebrick.build(firebrick.Recipe(case.model, train=objective), tmp_path / "case.brick")
    assert firebrick.load(built).check().ok


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rungs": ["micro-batch"]},
        {"rungs": ["recompute", "micro-batch", "page"]},
        {"optimizer_in_backward": "two-pass"},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [0, 1, 5, ROWS, 2 * ROWS + 3])
def test_a_sample_of_any_size_is_one_step(path, rows, options):
    made, model, sample = usual(), firebrick.load(path, **options), batch(rows)
    loss = made.train.loss(made.model, *sample).item() if rows else 0
    assert model.clone().train_step(*sample).loss == pytest.approx(loss, rel=1e-5)
    assert_close(step_of(model, *sample), clipped_mean(made.model, made.train.loss, sample, LIMIT))
    assert (model.step_count, session_of(model).counter) == (1, 1)


def test_one_example_moves_the_sum_by_at_most_the_limit(path):
    model, (x, y) = firebrick.load(path), batch(ROWS)
    without = flat(model.gradients(x[:-1], y[:-1]).gradients)
    for value, moves in ((1e4, True), (-1e-3, True), (math.nan, False), (math.inf, False)):
        x[-1] *= value
        moved = np.linalg.norm(flat(model.gradients(x, y).gradients) - without) * ROWS
        assert 0 < moved <= LIMIT * (1 + 1e-5) if moves else moved == 0
    step = model.train_step(x, y)
    assert math.isnan(step.loss) and not step.skipped


@pytest.mark.parametrize(
    "options",
    [{}, {"rungs": ["micro-batch", "page"]}, {"optimizer_in_backward": "two-pass"}],
    ids=str,
)
@pytest.mark.parametrize("rows", [0, ROWS, 3 * ROWS])
def test_the_noise_is_normal_with_the_stated_deviation(path, rows, options):
    model, sample = firebrick.load(path, **options), batch(rows)
    clean = flat(step_of(tuned(model, expected_batch_size=5).clone(), *sample))
    tuned(model, noise_multiplier=1.5)
    draws = np.stack([flat(step_of(model.clone(), *sample)) - clean for _ in range(40)])
    draws /= 1.5 * LIMIT / 5
    error = draws.size**-0.5
    assert draws.std() == pytest.approx(1, abs=5 * error)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-9
    for a, b in ((draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1])):
        assert abs(np.mean(a * b)) < 7 * error
    # No two elements share their noise, whichever tensors they are in.
    assert np.triu(np.abs(np.corrcoef(draws.T)), 1).max() < 0.95


def test_neither_seed_nor_counter_fixes_the_noise(path):
    first, second = (tuned(firebrick.load(path, seed=1), noise_multiplier=1) for _ in range(2))
    sample = batch(ROWS)
    np.testing.assert_equal(first.gradients(*sample).gradients, second.gradients(*sample).gradients)
    assert np.mean(flat(step_of(first, *sample)) == flat(step_of(second, *sample))) < 0.01


def test_samples_are_poisson():
    privacy = firebrick.Privacy(noise_multiplier=1, max_grad_norm=1, sample_rate=0.1)
    drawn = [privacy.sample(50) for _ in range(4000)]
    taken = np.stack([np.bincount(rows, minlength=50) for rows in drawn])
    assert taken.max() == 1
    np.testing.assert_allclose(taken.mean(0), 0.1, atol=0.035)
    # Epsilon rests on the rate. This allows it six standard errors.
    assert taken.mean() == pytest.approx(0.1, abs=0.004)
    assert taken.sum(1).var() == pytest.approx(50 * 0.1 * 0.9, rel=0.16)


def test_epsilon_is_the_gaussian_mechanisms_without_sampling():
    """Balle and Wang (2018) give its delta in closed form."""
    privacy = firebrick.Privacy(noise_multiplier=6, max_grad_norm=1, sample_rate=1)
    epsilon, mu = privacy.epsilon(DELTA, 9), math.sqrt(9) / 6
    delta = stats.norm.cdf(mu / 2 - epsilon / mu)
    delta -= math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.99 * DELTA < delta <= DELTA * (1 + 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("history", [(1.1, 0.004, 15000), (0.7, 0.01, 500), (4.0, 0.2, 100)])
def test_epsilon_equals_opacus(history):
    from opacus.accountants import PRVAccountant

    (accountant := PRVAccountant()).history = [history]
    noise, rate, steps = history
    expected = accountant.get_epsilon(DELTA, eps_error=0.005)
    found = firebrick.Privacy.for_epsilon(
        expected, delta=DELTA, steps=steps, max_grad_norm=1, sample_rate=rate
    )
    assert found.noise_multiplier == pytest.approx(noise, rel=0.005)
    assert found.epsilon(DELTA, steps) <= expected
    ours = replace(found, noise_multiplier=noise).epsilon(DELTA, steps)
    assert ours == pytest.approx(expected, abs=0.011)


def test_the_budget_is_saved_cloned_and_never_reset(path, tmp_path):
    model = tuned(firebrick.load(path), noise_multiplier=4)
    assert model.epsilon(DELTA) == 0
    model.train_step(*batch(len(model.privacy.sample(30 * ROWS))))
    model.accumulate(*batch(len(model.privacy.sample(20))))
    model.train_step(*batch(len(model.privacy.sample(0))))
    model.gradients(*batch(2))
    for rows in (1, 2 * ROWS):
        x, y = batch(rows)
        y[-1], before = 3, everything(model)
        with pytest.raises(IndexError):
            model.train_step(x, y)
        assert everything(model) == before
    with pytest.raises(firebrick.StateError, match="no gradients"):
        model.apply_gradients()
    model.reset_optimizer()
    model.save(whole := tmp_path / "saved.brick")
    model.save_state(state := tmp_path / "state.safetensors")
    spent = model.privacy.epsilon(DELTA, 3)
    for other in (model.averaged(), firebrick.load(whole), firebrick.load(path, state=state)):
        assert (other.epsilon(DELTA), other.privacy) == (spent, model.privacy)
    tuned(other, noise_multiplier=2).train_step(*batch(len(other.privacy.sample(10))))
    assert model.epsilon(DELTA) == spent < other.epsilon(DELTA) < other.privacy.epsilon(DELTA, 4)
    tuned(other, noise_multiplier=0).train_step(*batch(1))
    assert other.epsilon(DELTA) == math.inf


def test_a_bad_row_in_a_later_pass_keeps_the_waiting_samples(path):
    model, first, (x, y) = firebrick.load(path), batch(3), batch(3 * ROWS)
    model.accumulate(*first)
    y[-1] = 3
    with pytest.raises(IndexError):
        model.accumulate(x, y)
    assert_close(step_of(model, *batch(0)), step_of(firebrick.load(path), *first))


def test_the_limit_holds_when_an_examples_terms_cancel():
    """A dense layer, an elementwise weight, and a table that is read from both of its ends."""
    torch.manual_seed(0)
    net = nn.ModuleList([nn.Linear(48, 48, bias=False), nn.Embedding(40, 48)])
    net.scale = nn.Parameter(torch.ones(48))

    def loss(model, pair, ids):
        z = model[0](pair) + model.scale * pair
        return (z[:, 0] - z[:, 1]).square().sum() + 100 * model[1].weight[ids].sum()

    ids, optimizer = torch.tensor([[39, -1]]), torch.optim.SGD(net.parameters())
    privacy = firebrick.Privacy(noise_multiplier=1, max_grad_norm=1, sample_rate=0.1)
    objective = firebrick.Objective(loss, (torch.randn(1, 2, 48), ids), optimizer, privacy=privacy)
    model = compiled(firebrick.Recipe(net, train=objective))
    for level in 0, 1e1, 1e2, 1e3, 1e4, 1e6, 1e12:
        pairs = level + torch.randn(30, 1, 2, 48)
        sizes = [np.linalg.norm(flat(model.gradients(pair, ids).gradients)) for pair in pairs]
        assert max(sizes) < 1 + 2e-4, level
        assert level > 1e2 or min(sizes) > 1 - 2e-4, level


def test_verify_covers_the_clipping_the_settings_and_the_noise(path, monkeypatch):
    made = usual()
    assert firebrick.verify(path, made).ok and firebrick.load(path).check().ok
    for privacy in (None, replace(made.train.privacy, sample_rate=0.2)):
        other = replace(made, train=replace(made.train, privacy=privacy))
        assert [each.name for each in firebrick.verify(path, other).failures] == [
            "privacy of train"
        ]
    controls = dp_sgd.Controls
    monkeypatch.setattr(dp_sgd, "Controls", lambda *c: controls(*c)._replace(deviation=0.9 * c[2]))
    assert {each.kind for each in firebrick.verify(path, made).failures} == {"noise"}


@pytest.mark.slow
def test_a_build_fails_if_the_norms_are_wrong(tmp_path, monkeypatch):
    clipping = programs._clipping
    monkeypatch.setattr(programs, "_clipping", lambda each, *rest: clipping(each[1:], *rest))
    with pytest.raises(firebrick.VerificationError, match="gradient"):
        firebrick.build(recipe("mlp"), tmp_path / "model.brick")


@pytest.mark.slow
def test_each_example_has_its_own_draws_and_aux_and_shared_buffers_move_once(tmp_path):
    net = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 64)), nn.Dropout())

    def loss(model, x, scale):
        y = model(x)
        return y.square().mean() * scale, {"kept": y != 0, "sum": x.sum()}

    x, optimizer = torch.randn(4, 4), torch.optim.SGD(net.parameters(), lr=0.1)
    shapes = firebrick.Shapes((x, 2.0), (x[:2], 2.0))
    objective = firebrick.Objective(loss, shapes, optimizer, privacy=usual().train.privacy)
    path = firebrick.build(firebrick.Recipe(net, train=objective), tmp_path / "model.brick")
    model, x = firebrick.load(path), torch.randn(9, 4)
    aux = model.clone().train_step(x, 1.0).aux
    np.testing.assert_allclose(aux["sum"], x.sum(1), atol=1e-6)
    assert len(np.unique(aux["kept"], axis=0)) == 9
    np.testing.assert_equal(model.clone().train_step(x, 1.0).aux, aux)
    tuned(model, noise_multiplier=1)
    first, second = (model.clone().train_step(x, 1.0).aux["kept"] for _ in range(2))
    assert 0.3 < np.mean(first == second) < 0.7


def test_no_examples_gradient_of_a_large_matrix_is_formed():
    net = nn.Sequential(nn.Embedding(4096, 256), nn.Linear(256, 2048), private_models.Mean())
    made = recipe("text").train
    objective = replace(made, optimizer=torch.optim.SGD(net.parameters()))
    assert scratch_size(firebrick.Recipe(net, train=objective)) < ROWS * 256 * 2048 * 4 / 2


def test_what_would_leak_is_refused_with_the_reason(tmp_path):
    def refused(net, loss=private_models.cross_entropy, example=None):
        objective = firebrick.Objective(
            loss,
            example or batch(ROWS),
            torch.optim.SGD(net.parameters()),
            privacy=usual().train.privacy,
        )
        with pytest.raises(firebrick.BuildError) as caught:
            compiled(firebrick.Recipe(net, train=objective))
        return str(caught.value)

    def remembering(model, x, y):
        model.last.copy_(x[0])
        return model(x).sum()

    message = refused(nn.Sequential(nn.Linear(12, 3), nn.BatchNorm1d(3)))
    assert "mixes the examples" in message and "1 (BatchNorm1d)" in message
    (net := nn.Linear(12, 3)).register_buffer("last", torch.zeros(12))
    assert "cannot write last" in refused(net, remembering)
    assert "one row for each example" in refused(net, example=(batch(ROWS)[0], torch.zeros(3)))
    with pytest.raises(firebrick.UnsupportedError, match="has privacy"):
        firebrick.to_mlir(usual(), tmp_path / "model.mlir")


def test_bad_settings_are_refused(path):
    privacy, model = usual().train.privacy, firebrick.load(path)
    for name, value in [
        ("noise_multiplier", -1),
        ("noise_multiplier", math.nan),
        ("max_grad_norm", 0),
        ("max_grad_norm", "1"),
        ("sample_rate", 1.5),
        ("expected_batch_size", 0),
    ]:
        with pytest.raises(firebrick.InputError, match=f"{name} is"):
            replace(privacy, **{name: value})
    with pytest.raises(firebrick.InputError, match="delta is"):
        model.epsilon(0)
    with pytest.raises(firebrick.InputError, match="privacy is a NoneType"):
        model.privacy = None
    with pytest.raises(firebrick.ShapeError, match="at most the 8"):
        model.gradients(*batch(ROWS + 1))
    with pytest.raises(firebrick.ShapeError):
        model.train_step(batch(3)[0], batch(2)[1])


def test_an_ordinary_brick_claims_no_privacy():
    made = recipe("mlp")
    model = compiled(replace(made, train=replace(made.train, privacy=None)))
    assert model.privacy is None
    with pytest.raises(firebrick.BrickError, match="not private"):
        model.privacy = made.train.privacy
    with pytest.raises(firebrick.BrickError, match="not private"):
        model.epsilon(DELTA)


def test_the_command_line_samples_counts_and_saves_nothing_of_the_data(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned(firebrick.load(path), noise_multiplier=4, sample_rate=0.25).save("model.brick")
    sizes, step = [], firebrick.Trainer.train_step
    monkeypatch.setattr(
        firebrick.Trainer, "train_step", lambda self, x, y: sizes.append(len(x)) or step(self, x, y)
    )
    records = []
    for rows in (ROWS, ROWS, 200):
        np.savez("data.npz", **dict(zip("xy", batch(rows), strict=True)))
        words = ["model.brick", "data.npz", "-o", "tuned.brick", "--epochs", 5]
        assert report("train", *words)["steps"] == len(sizes) == 20
        assert np.mean(sizes) == pytest.approx(rows / 4, abs=0.7 * rows**0.5) and np.ptp(sizes)
        records.append(firebrick.load("tuned.brick").metadata)
        sizes.clear()
    assert records[0] == records[1]
    longer = ["tuned.brick", "data.npz", "-o", "longer.brick", "--resume", "--steps", 22]
    spent = report("train", *longer, "--delta", DELTA)["epsilon"]
    assert spent == firebrick.load("model.brick").privacy.epsilon(DELTA, 22)
    facts = report("inspect", "longer.brick", "--delta", DELTA)["objectives"]["train"]["privacy"]
    assert (facts["epsilon"], facts["samples"]) == (spent, 22)
    assert "--no-shuffle" in refusal("train", *words, "--no-shuffle")
    assert "delta is" in refusal("train", *words, "--delta", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"precision": "bf16"}) for name in ("mlp", "cnn", "tied", "wgan-gp", "lstm")]
    + [("tied", {"quantize": "qat"})],
    ids=str,
)
def test_the_limit_holds_in_other_precisions(name, options, tmp_path):
    made = replace(recipe(name, limit=0.01, lr=0.1), **options)
    model = firebrick.load(firebrick.build(made, tmp_path / "model.brick"))
    for row in range(ROWS):
        alone = model.gradients(*(array[row : row + 1] for array in made.train.batch))
        assert alone.grad_norm * ROWS == pytest.approx(0.01, rel=1e-5)


def test_float16_is_refused():
    with pytest.raises(firebrick.UnsupportedError, match=r'privacy .* precision="fp16"'):
        compiled(replace(recipe("mlp"), precision="fp16"))


@pytest.mark.slow
def test_a_model_that_is_not_in_memory_verifies(tmp_path, monkeypatch):
    monkeypatch.setattr("firebrick.export.replica.MOST_LOADED", 0)
    with torch.device("meta"):
        net = nn.Sequential(nn.Linear(12, 2048), nn.Tanh(), nn.Linear(2048, 3))
    objective = replace(recipe("mlp").train, optimizer=torch.optim.AdamW(net.parameters()))
    made = firebrick.Recipe(net, train=replace(objective, average_decay=0.9))
    found = firebrick.verify(firebrick.build(made, tmp_path / "model.brick"), made)
    assert found.ok and any("eager streams" in note for note in found.notes)
