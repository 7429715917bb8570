"""Values and gradients of Firebrick's own decompositions and rules, on awkward inputs."""

# ruff: noqa: E501

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from firebrick.runtime.errors import ArgumentError, InputError, ShapeError
from tests.support.compare import GPU, TARGET, Functions
from tests.support.per_example import assert_batches_as_a_loop

_generator = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_generator)


line, image, volume = normal(2, 4, 9), normal(2, 4, 7, 6), normal(1, 2, 5, 4, 6)
table, matrix = normal(6, 3), normal(4, 5)
ties = tensor([[1.0, 3, 3, -inf, 0, 1, 3], [2, nan, 5, 5, nan, -1, 2], [-inf] * 7])
words, offsets = tensor([1, 4, 4, 0, 2, 5, 1]), tensor([0, 3, 3, 5])
mask = tensor([True, False, True, True, False])


def pool_and_unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)


def sample(mode, padding, align):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, align)


def bag(**options):
    return lambda table, index, starts: F.embedding_bag(index, table, starts, **options)


# fmt: off
OPS = Functions({
    "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 3, 2, 2), line, normal(6, 2, 3)),
    "conv3d": (lambda x, w: F.conv3d(x, w, None, (2, 1, 2), 1), volume, normal(3, 2, 2, 1, 3)),
    "conv_transpose": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, (1, 2)), image, normal(4, 3, 3, 2)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), True, True), image),
    "max_pool_ties": (lambda x: F.max_pool1d(x, 4, 2, 1, return_indices=True), ties),
    "max_pool_channels_last": (lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1), image),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, (1, 2, 2), (0, 1, 0)), volume),
    "adaptive_max_pool": (lambda x: F.adaptive_max_pool1d(x, 3, True), ties),
    "fractional_pool": (lambda x, u: F.fractional_max_pool2d(x, 2, (4, 3), _random_samples=u.detach()), image, normal(2, 4, 2).sigmoid()),
    "max_unpool": (pool_and_unpool, image),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), image),
    "avg_pool_tiles": (lambda x: F.avg_pool3d(x, (1, 2, 3)), volume),
    "avg_pool_keeps_nan_local": (lambda x: F.avg_pool1d(x, 3, 2, 1), ties),
    "avg_pool_integers": (lambda x: F.avg_pool2d(x, 2, 1, 1), (image * 9).long()),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 8)), image),
    "antialias": (lambda x: F.interpolate(x, (3, 9), mode="bicubic", antialias=True), image),
    "replicate": (lambda x: F.pad(x, (2, -1, 0, 3), "replicate"), image),
    "unfold_fold": (lambda x: F.fold(F.unfold(x, (2, 3), 2, 1), (7, 6), (2, 3), 2, 1), image),
    "roll": (lambda x: x.roll((1, -2), (0, 1)), matrix),
    "grid_sample": (sample("bilinear", "reflection", False), image, normal(2, 3, 2, 2)),
    "grid_sample_cubic": (sample("bicubic", "zeros", True), image, normal(2, 3, 2, 2)),
    "grid_sample_3d": (sample("nearest", "border", True), volume, normal(1, 2, 2, 3, 3)),
    "bag_mean": (bag(mode="mean", padding_idx=4), table, words, offsets),
    "bag_max": (bag(mode="max"), table, words, offsets),
    "bag_weights": (lambda t, i, o, w: F.embedding_bag(i, t, o, mode="sum", per_sample_weights=w), table, words, offsets, normal(7)),
    "segments": (lambda x, n: torch.segment_reduce(x, "prod", lengths=n), table, tensor([2, 0, 4])),
    "cummax": (lambda x: x.cummax(1), ties),
    "cummin_integers": (lambda x: x.cummin(0), tensor([3, -2**63, 1, -2**63])),
    "logcumsumexp": (lambda x: (x * 100).logcumsumexp(1), matrix),
    "median": (lambda x: (x.median(1), x.nanmedian(1)), ties),
    "kthvalue": (lambda x: x.kthvalue(2, 0), matrix),
    "mode": (lambda x: x.mode(0), words),
    "sort": (lambda x: x.sort(stable=True, descending=True), ties),
    "searchsorted": (lambda s, x: torch.searchsorted(s, x, right=True), tensor([0.0, 1, 1, 3, nan]), ties),
    "histc": (lambda x: x.detach().histc(4), matrix),
    "histogram": (lambda x: torch.histogram(x.detach(), 3, density=True), matrix),
    "take_put": (lambda x, i: x.put(i, x.take(i - 1), True), matrix, tensor([-1, 3, 3])),
    "index_fill": (lambda x, i, v: x.index_fill(1, i, v), matrix, tensor([4, 4, 0]), normal()),
    "index_fill_from_end": (lambda x, i: x.index_fill(1, i, 2), matrix, tensor([-1, 2])),
    "put_by_mask": (lambda x, m, v: x.index_put((m,), v), matrix.T, mask, normal(3, 4)),
    "masked_scatter": (torch.masked_scatter, matrix, mask, normal(14)),
    "nonzero_static": (lambda x: torch.nonzero_static(x > 2, size=7), ties),
    "repeats": (lambda x, n: x.repeat_interleave(n, 0, output_size=5), matrix, tensor([2, 0, 3, 0])),
    "diagonal": (lambda x: x.diagonal(-1, 2, 0), line),
    "repeat": (lambda x: x.repeat(2, 1, 3), matrix),
    "cdist": (lambda a, b: torch.cdist(a, b, 1.5), table, table[:2] * 1),
    "pdist": (F.pdist, matrix),
    "bilinear": (F.bilinear, normal(4, 3), matrix, normal(2, 3, 5)),
    "addbmm": (lambda c, a, b: c.addbmm(a, b, alpha=2), normal(2), line, normal(2, 9, 2)),
    "gaussian_nll": (lambda x, y, v: F.gaussian_nll_loss(x, y, v, eps=0.5), matrix, -matrix, normal(4).abs()),
    "cov": (lambda x, w: x.cov(aweights=w.detach()), matrix, normal(5).abs()),
    "gcd": (torch.gcd, tensor([0, -12, 7540113804746346429]), tensor([5, 18, 4660046610375530309])),
}, targets=[TARGET, *["cuda"] * (GPU == "cuda")])

BAD_VALUES = {
    "take_put": (1, tensor([-1, 20, 3]), IndexError),
    "index_fill": (1, tensor([-6, 4, 0]), IndexError),
    "bag_max": (1, words + 1, IndexError),
    "bag_mean": (2, tensor([0, 3, 2, 5]), InputError),
    "bag_weights": (2, tensor([0, 3, 3, 8]), IndexError),
    "masked_scatter": (1, torch.ones_like(mask), InputError),
    "put_by_mask": (1, ~mask, InputError),
    "repeats": (1, tensor([2, 0, 3, 1]), InputError),
    "segments": (1, tensor([2, 1, 4]), InputError),
    "gaussian_nll": (2, -torch.ones(4), InputError),
}
# fmt: on


@pytest.mark.parametrize("name", OPS.cases)
def test_op_matches_eager(name):
    OPS.check(name)


@pytest.mark.standin
@pytest.mark.parametrize("name", OPS.cases)
def test_op_matches_eager_on_cuda(name):
    OPS.check(name, device="cuda")


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_raise(name):
    (position, value, error), inputs = BAD_VALUES[name], list(OPS.cases[name][1])
    inputs[position] = value
    with pytest.raises(error) as caught:
        OPS.model.methods[name](*inputs)
    # These are InputErrors too, and would mean that the op never saw the value.
    assert not isinstance(caught.value, ArgumentError | ShapeError)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(OPS, name)
