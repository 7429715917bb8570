"""Pools, resizes, padding and patches of images with free sides, forward and backward."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from firebrick.export.decompositions.resampling.source_pixels import resamplers
from firebrick.export.decompositions.resampling.taps import resample
from tests.support.ragged import Ragged, floats

R, H, W = Dim("rows", max=3), Dim("height", min=3, max=21), Dim("width", min=3, max=14)
A, B = Dim("a", max=13), Dim("b", max=9)
IMAGE, ANY_IMAGE, LINE = floats(R, 3, H, W), floats(R, 3, A, B), floats(R, 3, H)
VOLUME = floats(2, 2, W, 4, H)


def resize(**options):
    return partial(F.interpolate, **options)


def to_size_of(x, other, **options):
    return F.interpolate(x, other.shape, **options)


def patches(x):
    options = {"kernel_size": (3, 2), "padding": 1, "stride": (2, 1), "dilation": (1, 2)}
    return F.fold(F.unfold(x, **options).square(), x.shape[2:], **options)


QUICK = Ragged(
    {
        "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), ANY_IMAGE),
        "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), ANY_IMAGE),
        "bilinear": (partial(to_size_of, mode="bilinear"), ANY_IMAGE, floats(H, W)),
    }
)
SLOW = Ragged(
    {
        "halved": (lambda x: F.avg_pool2d(x, 2), IMAGE),
        "ceiling": (lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0), ceil_mode=True), IMAGE),
        "last_dropped": (lambda x: F.avg_pool2d(x, 2, 3, 1, True, divisor_override=5), IMAGE),
        "whole_average": (lambda x: F.avg_pool2d(x, x.shape[2:]), ANY_IMAGE),
        "average_1d": (lambda x: F.avg_pool1d(x, 3, 1, 1), LINE),
        "average_3d": (lambda x: F.avg_pool3d(x, (2, 3, 2), (1, 1, 2)), VOLUME),
        "power": (lambda x: F.lp_pool1d(x, 2, 3, 2), LINE),
        "adaptive_1d": (lambda x: F.adaptive_avg_pool1d(x, 5), LINE),
        "adaptive_3d": (lambda x: F.adaptive_avg_pool3d(x, (1, None, 2)), VOLUME),
        "area": (partial(to_size_of, mode="area"), ANY_IMAGE, floats(H, W)),
        "max_1d": (lambda x: F.max_pool1d(x, 3, 2, 1), LINE),
        "max_over_time": (lambda x: F.max_pool1d(x.round(), x.shape[2]) + x[..., :1], LINE),
        "max_dropped": (lambda x: F.max_pool2d(x, 2, 2, 1, 1, True, True), ANY_IMAGE),
        "adaptive_max": (lambda x: F.adaptive_max_pool2d(x, (3, 1), True), ANY_IMAGE),
        "adaptive_max_1d": (lambda x: F.adaptive_max_pool1d(x, 1), LINE),
        "unpooled": (
            lambda x: F.max_unpool2d(
                *F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape
            ),
            IMAGE,
        ),
        "doubled": (resize(scale_factor=2), ANY_IMAGE),
        "nearest": (resize(scale_factor=(1.1, 2.1)), ANY_IMAGE),
        "nearest_exact": (partial(to_size_of, mode="nearest-exact"), ANY_IMAGE, floats(H, W)),
        "nearest_rows": (resize(size=(7, 9)), floats(R, 3, 5, 4)),
        "bilinear_rows": (resize(scale_factor=2, mode="bilinear"), floats(R, 3, 5, 4)),
        "linear": (resize(scale_factor=0.7, mode="linear", recompute_scale_factor=True), LINE),
        "corners": (resize(size=(5, 1), mode="bilinear", align_corners=True), ANY_IMAGE),
        "bicubic": (resize(scale_factor=1.5, mode="bicubic"), ANY_IMAGE),
        "trilinear": (resize(scale_factor=2, mode="trilinear"), VOLUME),
        "antialiased": (resize(size=(4, 6), mode="bicubic", antialias=True), IMAGE),
        "reflected": (lambda x: F.pad(x, (2, 1, 0, 2), "reflect"), IMAGE),
        "replicated": (lambda x: F.pad(x, (3, 1, 0, 2), "replicate"), ANY_IMAGE),
        "circular": (lambda x: F.pad(x, (2, 1, 3, 0), "circular"), IMAGE),
        "reflected_1d": (lambda x: F.pad(x, (2, 2), "reflect"), LINE),
        "to_a_multiple": (lambda x: F.pad(x, (0, -x.shape[2] % 3), "reflect"), LINE),
        "patches": (patches, IMAGE),
        "shuffled": (lambda x: F.pixel_shuffle(x, 2), floats(R, 8, A, B)),
        "unshuffled": (lambda x: F.pixel_unshuffle(x, 2), floats(R, 2, 2 * A, 2 * B)),
        "sampled": (
            lambda x, grid: F.grid_sample(x, grid / 2, "bilinear", "reflection", True),
            *(ANY_IMAGE, floats(R, H, 2, 2)),
        ),
        "warped": (
            lambda x, theta: F.grid_sample(
                x, F.affine_grid(theta, x.shape, False), align_corners=False
            ),
            *(IMAGE, floats(R, 2, 3)),
        ),
    }
)


@pytest.mark.parametrize("name", QUICK)
def test_resampling(name):
    QUICK.check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_more_resampling(name):
    SLOW.check(name)


RESIZES = ["upsample_nearest", "_upsample_nearest_exact"]
RESIZES = [f"{name}{rank}d" for name in RESIZES for rank in (1, 2, 3)]
RESIZES += ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
RESIZES += ["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
RESIZES += ["_upsample_lanczos2d_aa"] * hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")


@pytest.mark.slow
@pytest.mark.parametrize("name", RESIZES)
def test_the_formulas_take_the_short_cuts_of_torchs_kernels(name):
    rank, op = int(name.removesuffix("_aa")[-2]), getattr(torch.ops.aten, name).default
    flags = [()] if "nearest" in name else [(False,), (True,)]
    changes = [1.0, 1.1, 2.0, 2.1, 3.0, 0.6, 1, 7, 10, 41]
    cases = itertools.product(
        flags, [1, 2, 5, 14], changes, [(3, 1.2), (4, 1.5), (130, 1.0)], (3, 4)
    )
    for flag, size, change, (other, factor), channels in cases:
        old, factors = [size, other, 2][:rank], [change, factor, 1.0][:rank]
        new = [int(n * k) if isinstance(k, float) else k for n, k in zip(old, factors, strict=True)]
        options = *flag, *(k if isinstance(k, float) else None for k in factors)
        if not all(new):
            continue
        x = torch.randn(1, *old, channels).movedim(-1, 1).requires_grad_()
        result = op(x, new, *options)
        gradient = torch.randn(result.shape)
        forward, backward = (
            resamplers(name, x, old, new, options, backward=each) for each in (False, True)
        )
        torch.testing.assert_close(
            [resample(x, forward), resample(gradient, [each.transposed() for each in backward])],
            [result, *torch.autograd.grad(result, x, gradient)],
            atol=2e-4,
            rtol=1e-4,
            msg=lambda text, case=(x.shape, new, options): f"{case}: {text}",
        )
