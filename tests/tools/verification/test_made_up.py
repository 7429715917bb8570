"""Goldens use batches that are valid, and that hold nothing of the example."""

import os
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.planning import serialize
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.goldens import stored_calls
from firebrick.tools.verification.made_up import made_up_batches


def padded(lengths, width):
    return torch.arange(width) < torch.tensor(lengths)[:, None]


def is_padded(mask):
    return mask[:, 0].all() and (mask.int().diff() <= 0).all()


def covariance():
    return (x := torch.randn(2, 4, 4)) @ x.mT


KINDS = {
    "ids": (lambda: torch.randint(5, 999, (3, 9)), lambda x: x.min() >= 0 and x.max() < 999),
    "labels": (
        lambda: torch.tensor([[-100, 3, 6, -100, 2]]),
        lambda x: 0 <= x.min() <= x.max() < 7,
    ),
    "mask": (lambda: padded([9, 2, 9], 9).long(), is_padded),
    "inverted mask": (lambda: ~padded([9, 2, 9], 9), lambda x: is_padded(~x)),
    "additive mask": (lambda: padded([9, 2, 9], 9).log(), lambda x: is_padded(x.exp())),
    "lengths": (
        lambda: torch.tensor([13, 9, 9, 3]),
        lambda x: (x.diff() <= 0).all() and 1 <= x.min() <= x.max() <= 13,
    ),
    "offsets": (lambda: torch.tensor([0, 3, 7, 19]), lambda x: x[0] == 0 and (x.diff() > 0).all()),
    "permutation": (lambda: torch.randperm(11), lambda x: sorted(x.tolist()) == list(range(11))),
    "one-hot": (lambda: F.one_hot(torch.randint(7, (9,)), 7), lambda x: (x.sum(1) == 1).all()),
    "probabilities": (
        lambda: torch.randn(3, 5, 2).softmax(1),
        lambda x: x.min() > 0 and torch.allclose(x.sum(1), torch.ones(())),
    ),
    "covariance": (covariance, lambda x: torch.linalg.eigvalsh(x).min() > 0),
    "times": (lambda: torch.rand(2, 6).cumsum(1) + 1e3, lambda x: (x.diff() >= 0).all()),
    "an account's number": (lambda: torch.tensor(7_351_902), lambda x: 0 < x <= 7_351_902),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_made_up_input_is_valid_and_is_not_the_example(name):
    make, is_valid = KINDS[name]
    example = make()
    for (made,) in made_up_batches([example]):
        assert (made.shape, made.dtype) == (example.shape, example.dtype)
        assert is_valid(made), made
        assert not torch.equal(made, example)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.years = nn.Embedding(900, 4), nn.Embedding(40, 4)

    def forward(self, words, mask, years, salary, rate):
        pooled = (self.words(words) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return (pooled + self.years(years - 1990)) * salary.log() * rate


def test_a_brick_holds_neither_the_example_nor_a_path(tmp_path):
    words, years = torch.randint(900, (3, 8)), torch.tensor([1991, 2027, 1995])
    example = words, padded([8, 1, 8], 8), years, 5e4 * torch.rand(3, 1), 0.37
    path = firebrick.build(firebrick.Recipe(Tagger(), example), tmp_path / "model.brick")
    report = firebrick.load(path).check()
    assert report.ok and report.comparisons and not report.doubts
    ((_, stored),) = stored_calls((brick := read_brick(path)).attachments)
    for array, given in zip(stored, example, strict=True):
        rows = np.atleast_1d(np.asarray(given, array.dtype))
        assert not any((row == np.atleast_1d(array)).all(-1).any() for row in rows)
    kernels = zlib.decompress(brick.attachments[serialize.ATTACHMENT].data.tobytes())
    for folder in (tmp_path, os.path.dirname(__file__), *firebrick.__path__, *torch.__path__):
        assert os.fsencode(folder) not in path.read_bytes() + kernels


def test_a_call_that_takes_no_made_up_batch_gets_no_golden(tmp_path):
    def by_year(model, year):
        return model.years(year - 1990)

    def by_word(model, word):
        return model.words(word)

    methods = {
        "year": firebrick.Method(by_year, (torch.tensor(2003),)),
        "word": firebrick.Method(by_word, (torch.tensor(803),)),
    }
    path = firebrick.build(firebrick.Recipe(Tagger(), methods=methods), tmp_path / "a", check=False)
    report = firebrick.load(path).check()
    assert [each.call for each in report.comparisons] == ["method word"]
    assert report.doubts == ["method year has no golden."]
