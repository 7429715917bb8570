"""In eager torch, the models that have no peer do what their papers' equations say."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from firebrick.models.graphs.graphsage import Edges
from firebrick.models.operators.fno import SpectralConvolution
from tests.support.zoo import recipe_of


def stirred(case, **options):
    model = recipe_of(case, **options).model.eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) / 3)
    return model


def shares(values, count):
    return values.flatten().bincount(minlength=count) / values.numel()


def every_state(units):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=units)))


def test_the_rbms_free_energy_sums_over_its_hidden_states():
    model, visible, hidden = stirred("rbm", visible=4, hidden=3), every_state(4), every_state(3)
    joint = visible @ model.weight @ hidden.T + hidden @ model.hidden_bias
    expected = -joint.logsumexp(1) - visible @ model.visible_bias
    assert_close(model.free_energy(visible), expected)


def test_the_rbms_chain_reaches_its_distribution():
    model = stirred("rbm", visible=3, hidden=2, gibbs_steps=20)
    drawn = model.gibbs(torch.zeros(20_000, 3)) @ torch.tensor([4.0, 2, 1])
    expected = (-model.free_energy(every_state(3))).softmax(0)
    assert_close(shares(drawn.long(), 8), expected, atol=0.01, rtol=0)


def test_the_rbms_gradient_is_contrastive_divergence():
    model = stirred("rbm")
    (data,) = model.example_batch()
    with torch.random.fork_rng():
        drawn = model.gibbs(data)
    model.loss(data)[0].backward()
    assert_close(model.weight.grad, (drawn.T @ model(drawn) - data.T @ model(data)) / len(data))


def test_word2vec_draws_noise_by_its_counts():
    model = stirred("word2vec", vocabulary=5)
    model.counts.copy_(torch.tensor([0, 1, 16, 81, 0]))
    actual = shares(model.noise(20_000), 5)
    assert_close(actual, torch.tensor([0, 1, 8, 27, 0]) / 36, atol=0.01, rtol=0)
    assert actual[0] == actual[4] == 0


def test_word2vec_brings_words_with_the_same_contexts_together():
    recipe = recipe_of("word2vec")
    model, optimizer = recipe.model, recipe.train.optimizer
    for _ in range(150):
        optimizer.zero_grad()
        model.loss(*model.example_batch()).backward()
        optimizer.step()
    vectors = F.normalize(model(words := torch.arange(32)))
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(1)
    assert torch.equal(nearest // 4, words // 4)


@pytest.mark.parametrize("grid", [(9,), (6, 7), (4, 5, 6)])
def test_a_spectral_convolution_mixes_channels_for_each_low_frequency(grid):
    layer, x = SpectralConvolution(3, 2, len(grid)), torch.randn(2, *grid, 3)
    axes, weight = range(1, len(grid) + 1), torch.view_as_complex(layer.weight.detach()).numpy()
    spectrum = np.fft.rfftn(x.numpy(), axes=axes)
    mixed = np.zeros_like(spectrum)
    for frequency in itertools.product(*[range(-2, 2)] * (len(grid) - 1), range(2)):
        mixed[:, *frequency] = spectrum[:, *frequency] @ weight[frequency]
    assert_close(layer(x), torch.from_numpy(np.fft.irfftn(mixed, grid, axes)))


def test_a_spectral_convolution_does_not_depend_on_the_resolution():
    layer, angles = SpectralConvolution(3, 3, 2), 2 * math.pi * torch.arange(16) / 16
    fine = (angles.view(1, 16, 1, 1) - 2 * angles.view(16, 1) + torch.arange(3)).sin()
    assert_close(layer(fine[:, ::2, ::2]), layer(fine)[:, ::2, ::2])


def test_deeponet_is_a_sum_over_a_basis():
    model = stirred("deeponet", width=3).double()
    functions, points = torch.randn(20, 12).double(), torch.randn(1, 30, 1).double()
    rank = torch.linalg.matrix_rank(model(functions, points.expand(20, -1, -1)) - model.bias)
    assert 1 < rank <= 3


@pytest.mark.parametrize("aggregator", ["mean", "pool"])
def test_graphsage_follows_its_first_algorithm(aggregator):
    model = stirred("graphsage", aggregator=aggregator, edges=40)
    features, edges, *_ = model.example_batch()
    assert (edges < 0).any()
    x = features
    for layer in model.layers:
        rows = []
        for node in range(len(x)):
            around = x[edges[edges[:, 1] == node, 0]]
            around = layer.pool(around) if layer.pool else around
            around = around if len(around) else torch.zeros(1, around.shape[1])
            summary = around.amax(0) if layer.pool else around.mean(0)
            rows.append(layer.own(x[node]) + layer.neighbours(summary))
        x = F.normalize(
            torch.stack(rows) if layer is model.layers[-1] else torch.stack(rows).relu()
        )
    assert_close(model.embed(features, edges), x)


def test_graphsage_samples_each_nodes_own_neighbours_evenly():
    edges = Edges.of(*torch.tensor([[3, 2], [-1, -1], [2, 0], [0, 2], [1, -1], [1, 2]]).T)
    sources, targets, real = edges.sampled(4, 6000)
    assert targets[real].bincount(minlength=4).tolist() == [6000, 0, 6000, 0]
    assert sources[real & (targets == 0)].unique().tolist() == [2]
    expected = torch.tensor([1, 1, 0, 1]) / 3
    assert_close(shares(sources[targets == 2], 4), expected, atol=0.02, rtol=0)


def test_a_graphs_class_depends_on_its_own_nodes_alone():
    model = stirred("graphsage/graphs")
    features, edges, graphs, _ = model.example_batch()
    changed = features + (graphs == 2).unsqueeze(1)
    moved = (model(changed, edges, graphs) != model(features, edges, graphs)).any(1)
    assert moved.nonzero().flatten().tolist() == [2]


def test_videomae_hides_the_same_places_in_every_frame():
    model = stirred("videomae", image_size=16, frames=6, masked=0.9)
    visible, hidden = model.tubes(torch.zeros(5, 6, 3, 16, 16))
    assert torch.equal(
        torch.cat([visible, hidden], 1).sort().values, torch.arange(48).expand(5, -1)
    )
    places = visible.view(5, 3, 2) % 16
    assert (places == places[:, :1]).all()
    assert len(places.unique(dim=0)) > 1


def test_wgans_penalty_is_on_the_slope_of_each_image():
    """With a linear critic, that slope is the same everywhere."""
    model = stirred("wgan-gp")
    model.critic = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 1, bias=False))
    (images,), slope = model.example_batch(), model.critic[1].weight
    with torch.random.fork_rng():
        distance = ((images - model.fakes(len(images))).flatten(1) @ slope.T).mean()
    assert_close(model.critic_loss(images), 10 * (slope.norm() - 1) ** 2 - distance)
