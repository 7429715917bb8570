"""In eager torch, the zoo's layers do what their papers' equations say, step by step."""

import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import firebrick
from firebrick.compile.lowering.graph import is_primitive
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.export import export_recipe
from firebrick.models.blocks.carried import Pass
from firebrick.models.blocks.recurrences import LinearAttention
from firebrick.models.catalogue import MODELS
from firebrick.models.series.autoformer import auto_correlation
from firebrick.models.series.base import gaussian
from firebrick.models.series.informer import prob_sparse
from tests.support.zoo import CASES, COVARIATES, call, recipe_of

LANGUAGE = [name for name in firebrick.models.names() if "language" in MODELS[name]]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def stirred(case, **options):
    """In float64, and with no weight left at zero or one."""
    model = recipe_of(case, **options).model.double().eval()
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 5)
    return model


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def widened(x):
    return x.double() if x.is_floating_point() else x


@contextmanager
def drawing_doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def head_norm(y, layer, eps):
    """From [head, width]."""
    y = F.layer_norm(y, y.shape[1:], eps=eps).flatten() * layer.weight
    return y if layer.bias is None else y + layer.bias


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_no_parameter_is_dead(case):
    """In float32, the gradient of one that cancels out would be noise, and not zero."""
    model, alive = stirred(case).train(), set()
    for name, objective in model.recipe().objectives.items():
        batch = tree_map_only(torch.Tensor, widened, model.example_batch_for(name))
        groups = objective.optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        with torch.enable_grad(), drawing_doubles():
            loss = tree_leaves(call(partial(objective.loss, model), batch))[0]
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        alive |= {p for p, x in zip(trained, gradients, strict=True) if x.abs().max() > 1e-12}
    assert [n for n, p in model.named_parameters() if p.requires_grad and p not in alive] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", LANGUAGE)
def test_the_graph_does_not_grow_with_the_length(name):
    def size(length):
        recipe = recipe_of(name, length=length, decode_rows=0)
        programs = export_recipe(recipe, is_primitive, Diagnostics()).programs()
        return sum(len(program.graph.nodes) for program in programs)

    assert size(20) == size(2000)


@pytest.mark.parametrize("name", LANGUAGE)
@pytest.mark.sampled(2)
def test_decoding_matches_the_whole_pass(name):
    model, tokens = stirred(name, decode_rows=2), torch.randint(32, (2, 12))
    model.decode(tokens[:, 5:6], 0)
    steps = [model.decode(token, n) for n, token in enumerate(tokens.split(1, 1))]
    expected = model(tokens)
    torch.testing.assert_close(torch.stack(steps, 1), expected)
    # The pieces are shorter and longer than the windows, and the padding passes the context.
    for start, stop in (0, 2), (2, 9), (9, 10), (10, 11):
        padded = torch.cat([tokens[:, start:stop], torch.randint(32, (2, 3))], 1)
        found = model.prefill(padded, start, stop - start)
        torch.testing.assert_close(found, expected[:, stop - 1])
    torch.testing.assert_close(model.decode(tokens[:, 11:], 11), expected[:, 11])
    targets = torch.randint(32, (2, 12))
    scores = [model.score(tokens[:, a:b], a, targets[:, a:b]) for a, b in ((0, 7), (7, 12))]
    wanted = expected.log_softmax(2).gather(2, targets.unsqueeze(2)).squeeze(2)
    torch.testing.assert_close(torch.cat(scores, 1), wanted)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("decays", [1, 4])
@pytest.mark.parametrize(("chunk", "rate"), [(1, 1), (4, 1), (5, 500), (64, 0.1)])
def test_chunked_linear_attention_equals_its_recurrence(chunk, rate, decays, before):
    query, key, value = normal(2, 11, 3, 4), normal(2, 11, 3, 4), normal(2, 11, 3, 5)
    log_decay, state, expected = -rate * normal(2, 11, 3, decays).abs(), normal(2, 3, 4, 5) * 0, []
    for q, k, v, g in zip(*(x.unbind(1) for x in (query, key, value, log_decay)), strict=True):
        old, state = state, g.exp()[..., None] * state + k[..., None] * v[..., None, :]
        expected.append((q[..., None] * (old if before else state)).sum(-2))
    actual = LinearAttention(3, 4, 5, chunk)(query, key, value, log_decay, Pass(), before)
    torch.testing.assert_close(actual, torch.stack(expected, 1))


@pytest.mark.parametrize("name", ["eagle", "finch"])
def test_eagle_and_finch(name):
    layer, xs = stirred(name).layers[1].mixer, normal(9, 32)
    state, last, expected = normal(4, 8, 8) * 0, 0, []
    for x in xs:
        shares, log_rate = layer.shift.share, layer.log_rate
        if name == "finch":
            probe = x + (last - x) * shares[0]
            shares = shares[1:] + torch.stack([adapter(probe) for adapter in layer.shift_adapters])
            log_rate = log_rate + layer.rate_adapter(x + (last - x) * shares[4])
        blends, last = x + (last - x) * shares, x
        r = layer.receptance(blends[0]).view(4, 1, 8)
        kv = layer.key(blends[1]).view(4, 8, 1) * layer.value(blends[2]).view(4, 1, 8)
        y = r @ (state + layer.bonus.view(4, 8, 1) * kv)
        state = (-log_rate.exp()).exp().view(4, 8, 1) * state + kv
        gate = F.silu(layer.gate(blends[3]))
        expected.append(layer.out(head_norm(y[:, 0], layer.norm, 64e-5) * gate))
    torch.testing.assert_close(layer(xs[None], Pass())[0], torch.stack(expected))


def test_rwkv7():
    layer, xs, firsts = stirred("rwkv7").layers[1].mixer, normal(9, 32), normal(9, 32)
    state, last, expected = normal(4, 8, 8) * 0, 0, []
    for x, first in zip(xs, firsts, strict=True):
        (xr, xk, xv, xg, xw, xa), last = x + (last - x) * layer.shift.share, x
        a, k, v = layer.learning(xa), layer.key(xk), layer.value(xv)
        v = (v + (first - v) * layer.value_residual(xv)).view(4, 8, 1)
        kappa = F.normalize((k * layer.removal).view(4, 1, 8), dim=-1)
        k = (k * torch.lerp(torch.ones_like(a), a, layer.replacement)).view(4, 1, 8)
        w = torch.diag_embed((-layer.rate(xw) / math.sqrt(math.e)).exp().view(4, 8))
        state = state @ (w - kappa.mT @ (a.view(4, 1, 8) * kappa)) + v @ k
        r = layer.receptance(xr).view(4, 8, 1)
        bonus = (k * layer.bonus.view(4, 1, 8)) @ r * v
        y = head_norm((state @ r)[..., 0], layer.norm, 64e-5) + bonus.flatten()
        expected.append(layer.out(y * layer.gate(xg)))
    actual = layer(xs[None], Pass(notes={"first value": firsts[None]}))
    torch.testing.assert_close(actual[0], torch.stack(expected))


def test_the_slstms_stabiliser_changes_nothing():
    layer, xs = stirred("xlstm").layers[1].mixer, normal(1, 9, 32)
    locals_, expected = F.silu(layer.convolve(xs, Pass())), []
    hidden = cell = normaliser = normal(2, 16) * 0
    for x, local in zip(xs[0], locals_[0], strict=True):
        mixed = ((hidden[:, None] @ layer.recurrent)[:, 0] + layer.bias).chunk(4, 1)
        i, f, z, o = (
            gate(source).view(2, 16) + part
            for gate, source, part in zip(layer.gates, (local, local, x, x), mixed, strict=True)
        )
        cell = f.sigmoid() * cell + i.exp() * z.tanh()
        normaliser = f.sigmoid() * normaliser + i.exp()
        expected.append(head_norm(hidden := o.sigmoid() * cell / normaliser, layer.norm, 1e-5))
    torch.testing.assert_close(layer(xs, Pass())[0], torch.stack(expected))


def test_samba_attends_within_its_window():
    layer, x = stirred("samba").layers[1].mixer, normal(1, 12, 32)
    moved = (layer(x.index_fill(1, torch.tensor(3), 0), Pass()) - layer(x, Pass())).abs().amax(2)
    assert (moved[0] > 1e-12).nonzero().flatten().tolist() == [3, 4, 5, 6, 7]


def test_vision_mambas_class_token_sees_both_ends():
    model, images = stirred("vision-mamba", layers=1), normal(1, 3, 12, 12)
    for corner in 0, -1:
        changed = images.clone()
        changed[..., corner, corner] += 1
        assert not torch.allclose(model(changed), model(images))


@pytest.mark.parametrize("causal", [False, True])
def test_prob_sparse_attends_for_the_sharpest_queries(causal):
    query, key, value = (normal(1, 1, 40, 4) for _ in range(3))
    sharp = torch.isin(torch.arange(40), torch.tensor([3, 9, 20, 38])).unsqueeze(1)  # ceil(ln 40)
    query = query * torch.where(sharp, 100, 0.1)
    full, even = (
        F.scaled_dot_product_attention(q, key, value, is_causal=causal) for q in (query, query * 0)
    )
    actual = prob_sparse(query, key, value, 1, causal)
    torch.testing.assert_close(actual, torch.where(sharp, full, even))


def test_interpretable_nbeats_gives_a_polynomial_and_waves():
    parts = stirred("nbeats/interpretable", horizon=12)(normal(3, 16, 1))
    assert parts["trend"].diff(3, 1).abs().max() < 1e-5 < parts["trend"].diff(2, 1).abs().min()
    assert parts["seasonality"].diff(3, 1).abs().max() > 0.1


def test_nhits_interpolates_between_few_knots():
    model = stirred("nhits", horizon=12, pooling=[4], spacing=[4])
    past = normal(50, 16, 1)
    assert torch.linalg.matrix_rank((model(past)["point"] - past[:, -1:])[..., 0]) == 3


def test_each_of_mqcnns_forks_sees_only_its_past():
    model = stirred("mqcnn/covariates")
    batch = model.example_batch() | {"past": normal(8, 16, 1)}
    batch["static_covariates"] = batch["static_covariates"].double()
    changed = batch | {"past": batch["past"].index_fill(1, torch.tensor(10), 5)}
    moved = (model.forked(changed, 16) - model.forked(batch, 16)).abs().amax((0, 2, 3))
    assert (moved > 0).tolist() == [False] * 10 + [True] * 6
    steps = torch.arange(20).view(1, 20, 1)
    assert model.horizons(steps, 16)[0, [0, -1], :, 0].tolist() == [[1, 2, 3, 4], [16, 17, 18, 19]]


def test_deepar_samples_from_the_distributions_that_it_trains():
    """With one path, feeding it back as the truth must give the same noise in every row."""
    model = stirred("deepar/covariates", samples=1)
    inputs = model.example_batch() | {"past": normal(8, 16, 1)}
    torch.manual_seed(1)
    path = model(**inputs)["quantiles"][..., 1:2]
    features = model.features(inputs, F.pad(path, (0, 1), value=1))
    mean, deviation = gaussian(model.head(model.lstm(features)[0][:, -4:]))
    torch.manual_seed(1)
    torch.testing.assert_close((path - mean) / deviation, normal(4, 1).expand(8, 4, 1))


@pytest.mark.parametrize("name", ["deepar", "tft", "mqcnn"])
def test_every_covariate_counts_and_no_gap_does(name):
    model = firebrick.models.recipe(name, **COVARIATES).model.eval()
    batch = model.example_batch()
    for key in batch:
        assert model.loss(**batch | {key: batch[key].roll(1, 0)}) != model.loss(**batch), key
    # DeepAR would feed an earlier step to the next.
    batch["future_observed"][:, -1] = False
    changed = batch["future"].index_fill(1, torch.tensor(3), 9)
    assert model.loss(**batch | {"future": changed}) == model.loss(**batch)


def test_auto_correlation_pads_a_short_source_with_zeros():
    query, key, value = normal(2, 9, 3), normal(2, 6, 3), normal(2, 6, 3)
    keys, values = (F.pad(x, (0, 0, 0, 3)) for x in (key, value))
    strengths = torch.stack([(query.roll(-n, 1) * keys).sum(1).mean(1) for n in range(9)], 1)
    expected = [
        sum(w * v.roll(-int(n), 0) for w, n in zip(top.softmax(0), delays, strict=True))
        for v, top, delays in zip(values, *strengths.topk(2), strict=True)
    ]
    torch.testing.assert_close(auto_correlation(query, key, value, 1), torch.stack(expected))
