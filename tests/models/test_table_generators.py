"""Each table generator's own mechanism, and what it learns of a table through its brick."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import firebrick
from firebrick.models.catalogue import MODELS
from firebrick.models.tables import autodiff, oct_gan, tabsyn
from firebrick.runtime.tasks.tables.teachers import ORDERS, log_moments
from tests.support.tables import (
    assert_like_people,
    correlations,
    people,
    public_columns,
    synthesizer_of,
)

NAMES = [name for name, place in MODELS.items() if place.startswith("tables.")]
NAMES.remove("ft-transformer")  # it classifies rows, and makes none


def module(name, **options):
    return firebrick.models.recipe(name, **options).model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_brick_learns_a_table_with_gaps_and_constants(name, tmp_path):
    synthesizer = synthesizer_of(name, public_columns(), tmp_path, lr=3e-3, batch_size=64)
    synthesizer.fit(people(2000), 1500)
    rows = synthesizer.sample(2000, seed=0)
    assert_like_people(rows)
    assert rows["age"].shape == ((2000, 4) if name == "timegan" else (2000,))
    assert np.isnan(rows["pay"]).any() == (name != "misgan")
    if not synthesizer.settings.is_private:  # whose noise makes every run differ
        assert min(correlations(rows)) > 0.3


@pytest.mark.slow
def test_ctgan_and_tvae_compute_what_the_package_does():
    from ctgan.data_transformer import SpanInfo
    from ctgan.synthesizers import ctgan, tvae

    def copy(ours, theirs):
        left = list(ours.parameters())
        for parameter in theirs.parameters():
            is_shared = left and left[0].shape == parameter.shape
            parameter.data = left.pop(0).data if is_shared else torch.zeros_like(parameter)
        assert not left

    gan = module("ctgan", generator_widths=[8, 6], dropout=0.0, pack=1).train()
    batch, width = gan.example_batch(), gan.slots.width
    generator, critic = ctgan.Generator(7, (8, 6), width), ctgan.Discriminator(width + 3, (16,), 1)
    for layer in generator.seq[:2]:
        layer.fc.bias = None  # BatchNorm cancels it
    copy(gan.generator, generator)
    copy(gan.critic, critic.eval())  # its dropout is fixed at 0.5
    given = torch.cat([batch["noise"], batch["condition"]], 1)
    torch.testing.assert_close(gan.generator(given), generator(given))
    torch.manual_seed(1)
    ours = gan.critic_loss(batch["rows"], batch["condition"])
    torch.manual_seed(1)
    fake = gan(**gan.fresh_draws(32, given), condition=batch["condition"])["rows"]
    real, fake = (torch.cat([x, batch["condition"]], 1) for x in (batch["rows"], fake))
    penalty = critic.calc_gradient_penalty(real.flip(0), fake, pac=1)
    torch.testing.assert_close(ours, penalty + critic(fake).mean() - critic(real).mean())

    vae = module("tvae")
    rows = vae.example_batch()["rows"]
    torch.manual_seed(1)
    ours = vae.loss(rows)
    torch.manual_seed(1)
    mean, log_variance = vae.encoder(rows).chunk(2, 1)
    raw = vae.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
    spans = [[SpanInfo(1, "tanh")] * 2 + [SpanInfo(3, "softmax")] * 3]
    parts = tvae._loss_function(raw, rows, vae.deviations(), mean, log_variance, spans, 2)
    torch.testing.assert_close(ours, sum(parts))


def test_the_ode_solver_meets_a_known_solution():
    lengths = torch.tensor([0.2, 0.5, 0.3])
    states = oct_gan.solve(lambda state, time: state * time, torch.ones(1, 1), lengths, 3)
    torch.testing.assert_close(states.flatten(), (lengths.cumsum(0) ** 2 / 2).exp())


def test_a_column_depends_only_on_its_causes():
    model = module("causal-gan", parents={"height": ["kind"]})
    inputs = model.example_inputs()
    slopes = torch.func.jacrev(lambda z: model(z, inputs["gumbel"])["rows"].square().sum(0))
    depends = slopes(inputs["noise"]).abs().sum((1, 3)) > 0
    names, noises = ["height", "weight", "kind"], np.array(list(model.parents))
    found = [set(noises[row.numpy()]) for row in depends]
    causes = {"height": {"height", "kind"}, "weight": {"weight"}, "kind": {"kind"}}
    assert found == [causes[names[owner]] for owner in model.settings.owners]


def test_goggle_passes_messages_only_along_its_edges():
    model = module("goggle", node_widths=[4])
    model.graph.logits.data = torch.tensor([[-9.0, 0, -9], [-9, -9, -9], [0, -9, -9]])
    slopes = torch.func.jacrev(lambda z: model.decoder(z, model.graph()))(torch.randn(3))
    assert (slopes != 0).tolist() == [[1, 1, 0], [0, 1, 0]] + [[1, 0, 1]] * 3


def test_misgan_never_sees_a_missing_cell():
    model = module("misgan")
    batch = model.example_batch()
    rows = batch["rows"].requires_grad_()
    model.critics_loss(rows, batch["observed"]).backward()
    assert torch.equal(rows.grad != 0, batch["observed"][:, [0, 1, 2, 2, 2]] > 0)


def test_tabddpms_posterior_is_bayes_rule():
    model, step = module("tabddpm"), 7
    moves = [(1 - beta) * np.eye(3) + beta / 3 for beta in model.chain.betas]
    joint = np.linalg.multi_dot(moves[:step])[0] * moves[step][:, 2]
    clean, noisy = torch.eye(3)[[0]], torch.eye(3)[[2]]
    found = model.posterior(clean, noisy, torch.tensor([step])).exp()
    np.testing.assert_allclose(found[0], joint / joint.sum(), 1e-5)


@pytest.mark.parametrize("name", ["findiff", "autodiff-tab", "tabsyn"])
def test_a_sampler_with_the_exact_denoiser_gives_the_data(name):
    """Normal data's noise has a mean in closed form."""
    centre, deviation = 1.0, 0.5

    def noise_in(x, signal, spread):
        return spread * (x - signal * centre) / ((signal * deviation) ** 2 + spread**2)

    def findiff(x, time):
        kept = float(model.chain.kept[time])
        return noise_in(x, kept**0.5, (1 - kept) ** 0.5)

    def preconditioned(x, time):
        spread = (4 * time).exp()
        scale = (1 + spread**2).sqrt()
        clean = x * scale - spread * noise_in(x * scale, 1, spread)
        return (clean - x / scale) * scale / spread

    def scaled(x, time):
        return noise_in(x, *autodiff.levels(time / autodiff.TIME_SCALE))

    model = module(name, columns={"a": "number"}, sampling_steps=200 if name != "tabsyn" else 30)
    state = torch.randn(3000, *model.draws()["state"])
    model.denoiser.forward = {"findiff": findiff, "tabsyn": preconditioned}.get(name, scaled)
    model.decode = lambda codes: codes
    for step in torch.arange(model.options.sampling_steps):
        state = model(state, torch.randn_like(state), step)["state"]
    assert [state.mean(), state.std()] == pytest.approx([centre, deviation], abs=0.04)


def test_tabsyns_beta_falls_only_while_the_error_does_not():
    beta = tabsyn.Beta(tabsyn.TabSyn.presets["tiny"])
    improving = [float(beta(torch.tensor(1 / n))) for n in range(1, 30)]
    stuck = [float(beta(torch.tensor(2.0))) for _ in range(11)]
    assert improving + stuck == pytest.approx([1e-2] * 34 + [7e-3] * 5 + [4.9e-3])


@pytest.mark.parametrize("scale", [0.5, 5, 100])
def test_the_account_of_a_vote_bounds_its_true_privacy_loss(scale):
    def upset(margin):
        """The chance that the difference of two Laplace draws exceeds the margin."""
        tail = (2 + abs(margin) / scale) / 4 * math.exp(-abs(margin) / scale)
        return tail if margin >= 0 else 1 - tail

    draws = np.random.default_rng(0).laplace(0, scale, (2, 100_000))
    assert np.mean(draws[0] - draws[1] > 2) == pytest.approx(upset(2), abs=0.005)
    bounds = log_moments(1 / scale)
    for margin in range(12):
        for neighbour in margin - 2, margin + 2:
            here, there = (np.log([[upset(m)], [1 - upset(m)]]) for m in (margin, neighbour))
            true = np.logaddexp.reduce(here + ORDERS * (here - there))
            assert (true <= bounds + 1e-9).all()


@pytest.mark.slow
def test_pate_gan_does_not_collapse(tmp_path):
    options = {"preset": "paper", "teachers": 50, "vote_noise": 1.0}
    synthesizer = synthesizer_of("pate-gan", public_columns(), tmp_path, **options)
    synthesizer.fit(real := people(2000), 1000)
    rows = synthesizer.sample(2000, seed=0)
    assert abs(rows["age"].mean() - real["age"].mean()) < real["age"].std() / 2
    assert rows["age"].std() > real["age"].std() / 2
    assert min(correlations(rows)) > 0.3


def test_a_row_reaches_only_its_own_teacher():
    recipe = firebrick.models.recipe("pate-gan", clip_norm=1.0)
    model, shares = recipe.model, recipe.objectives["teachers"].batch["shares"]
    changed = torch.cat([shares[:1] + 1, shares[1:]])
    gradients = []
    for each in shares, changed:
        torch.manual_seed(0)
        gradients.append(
            torch.autograd.grad(model.teachers_loss(each), [*model.teachers.parameters()])
        )
    for first, second in zip(*gradients, strict=True):
        assert torch.equal(first[1:], second[1:]) and not torch.equal(first[0], second[0])
    assert recipe.objectives["teachers"].clip_norm is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dp-ctgan", "pate-gan"])
def test_a_private_brick_keeps_its_account_and_nothing_of_the_table(name, tmp_path):
    synthesizer = synthesizer_of(name, public_columns(), tmp_path)
    model, spent = synthesizer.model, partial(synthesizer.epsilon, 1e-5)
    fresh, twin, epsilons = model.state_dict(), firebrick.Synthesizer(model.clone()), [spent()]
    for _ in range(2):
        synthesizer.fit(people(), 20)
        epsilons.append(spent())
    assert 0 == epsilons[0] < epsilons[1] < epsilons[2] < math.inf
    model.save(tmp_path / "saved.brick")
    assert firebrick.Synthesizer(firebrick.load(tmp_path / "saved.brick")).epsilon(1e-5) == spent()
    twin.fit(people(seed=1), 1)
    learned, other = (each.metadata["firebrick.table"] for each in (model, twin.model))
    assert learned["scales"] == other["scales"]
    if name == "dp-ctgan":
        planned = firebrick.Privacy(noise_multiplier=0.5, max_grad_norm=1, sample_rate=32 / 600)
        assert spent() == pytest.approx(planned.epsilon(1e-5, 40) + 0.1)
    else:
        changed = {
            key.split(".")[0] for key, x in model.state_dict().items() if (x != fresh[key]).any()
        }
        assert changed == {"generator", "student"}
        assert model.objectives["teachers"].step_count == 0
        twin.fit(people(seed=1), 39)
        assert twin.epsilon(1e-5) == pytest.approx(spent())  # so the account tells nothing
        model.objectives["student"].train_step(vote_noise=np.zeros(32))
        assert spent() == math.inf
