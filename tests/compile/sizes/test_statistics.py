"""Norms, spreads and losses over free axes, forward and backward, at random sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support.ragged import Ragged, floats, integers

R, T, S = Dim("rows", max=6), Dim("length", max=37), Dim("other", max=9)
SEVERAL = Dim("several", min=4, max=21)


def batch_norm(x, weight, mean, variance, norm=F.batch_norm):
    mean, variance = mean.detach().clone(), variance.detach().abs()
    return norm(x, mean, variance, weight, weight.flip(0), True, 0.3), mean, variance


def instance_norm(*inputs):
    return batch_norm(*inputs, norm=F.instance_norm)


STATISTICS = [floats(4)] * 3
SCORES = floats(R, 7, T), integers(R, T, below=7)
QUICK = Ragged(
    {
        "batch_norm": (batch_norm, floats(R, 4, SEVERAL), *STATISTICS),
        "variance": (lambda x: (x.var(0, correction=0), x.std(1)), floats(R, T)),
    }
)
SLOW = Ragged(
    {
        "batch_norm_rows": (batch_norm, floats(SEVERAL, 4), *STATISTICS),
        "batch_norm_image": (batch_norm, floats(R, 4, S, SEVERAL), *STATISTICS),
        "frozen_batch_norm": (
            lambda x, w: F.batch_norm(x, w.detach(), w.detach().abs(), w, w),
            *(floats(R, 4, S), floats(4)),
        ),
        "instance_norm": (instance_norm, floats(R, 4, SEVERAL), *STATISTICS),
        "plain_instance_norm": (F.instance_norm, floats(R, 3, S, SEVERAL)),
        "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), floats(R, 8, S, T), floats(8)),
        "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:]), floats(R, SEVERAL, S)),
        "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w), floats(R, SEVERAL), floats(SEVERAL)),
        "response_norm": (lambda x: F.local_response_norm(x, 3), floats(R, 5, S, T)),
        "var_mean": (lambda x: torch.var_mean(x, (0, 2), keepdim=True), floats(R, 3, S)),
        "std_mean": (lambda x: torch.std_mean(x, correction=0), floats(R, SEVERAL)),
        "whole_variance": (lambda x: (x.var(), x.std(0, correction=2)), floats(R, S)),
        "norms": (lambda x: (x.norm(dim=0), x.norm(3, 1), F.normalize(x)), floats(R, T)),
        "covariance": (lambda x: (x.cov(), x.corrcoef()), floats(3, SEVERAL)),
        "cross_entropy": (
            lambda x, y: F.cross_entropy(x, y, ignore_index=2, label_smoothing=0.1),
            *SCORES,
        ),
        "free_classes": (lambda x: F.cross_entropy(x, torch.arange(len(x))), floats(T, T)),
        "soft_targets": (
            lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.2),
            *[floats(R, S)] * 2,
        ),
        "nll": (lambda x, y, w: F.nll_loss(x, y, w.detach().abs()), *SCORES, floats(7)),
        "nll_rows": (F.nll_loss, floats(R, 7), integers(R, below=7)),
        "regression": (
            lambda x, y: [loss(x, y) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss)],
            *[floats(R, T)] * 2,
        ),
        "binary": (
            lambda x, y: (
                F.binary_cross_entropy_with_logits(x, y.sigmoid()),
                F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
                F.kl_div(x, y.sigmoid(), reduction="batchmean"),
            ),
            *[floats(R, T)] * 2,
        ),
    }
)


@pytest.mark.parametrize("name", QUICK)
def test_statistics(name):
    QUICK.check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_more_statistics(name):
    SLOW.check(name)
