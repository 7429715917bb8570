"""Batches that are made at other sizes stay valid for the models that usually take them."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from firebrick.export.pytrees import Arguments
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.resizing import resized_batches

ROWS, LENGTH, OTHER = Dim("rows", max=64), Dim("length", max=100), Dim("other", max=30)
BOTH, BY_ROW = {0: ROWS, 1: LENGTH}, {0: ROWS}
SIZES = [(1, 1), (1, 13), (5, 1), (3, 2), (5, 7), (11, 71), (64, 100)]
LENGTHS = torch.tensor([10, 7, 4, 2])
MASK = torch.arange(10) < LENGTHS[:, None]


def candidates(example, free, table):
    arguments = Arguments(example, [], free)
    generator = torch.Generator().manual_seed(0)
    return list(resized_batches(arguments, example_leaves(arguments), table, generator))


@pytest.mark.parametrize("table", SIZES)
@pytest.mark.parametrize("side", ["right", "left"])
def test_text_stays_aligned_with_its_padding(table, side):
    mask = MASK.flip(1) if side == "left" else MASK
    ids = torch.randint(200, 900, mask.shape) * mask
    example = {
        "ids": ids,
        "mask": mask.long(),
        "padding": ~mask,
        "bias": torch.where(mask, 0, -torch.inf),
        "labels": torch.where(mask, ids, -100),
        "positions": torch.arange(10).expand(4, 10),
    }
    made = candidates(example, dict.fromkeys(example, BOTH), table)[0]
    ids, mask, padding, bias, labels, positions = made
    assert [each.shape for each in made] == [table] * 6
    assert [each.dtype for each in made] == [each.dtype for each in example.values()]
    assert mask.any(1).all() and (mask.diff() * (-1 if side == "left" else 1) <= 0).all()
    for visible in ~padding, bias == 0, labels >= 0:
        assert torch.equal(visible, mask.bool())
    assert torch.equal(positions, torch.arange(table[1]).expand(table))
    if table[1] > 2:
        assert torch.equal(ids > 0, mask.bool()) and ids.max() < 900
        assert len(ids.unique(dim=0)) == len(ids)


@pytest.mark.parametrize("table", SIZES)
def test_lengths_and_indices_follow_their_axis(table):
    example = {"x": torch.randn(4, 10, 3), "sizes": LENGTHS, "start": torch.tensor([0, 5, 9, 3])}
    x, lengths, start = candidates(example, (BOTH, BY_ROW, BY_ROW), table)[0]
    assert lengths.min() >= 1 and lengths.max() == table[1] and (lengths.diff() <= 0).all()
    assert start.min() >= 0 and start.max() < table[1]
    assert x.unique().numel() > 0.99 * x.numel()


def classes(x, labels):
    return F.cross_entropy(x.mean(1), labels)


def ctc(x, targets, input_lengths, target_lengths):
    return F.ctc_loss(x.log_softmax(-1).transpose(0, 1), targets, input_lengths, target_lengths)


def bags(ids, offsets):
    return F.embedding_bag(ids, torch.ones(50, 2), offsets)


def edges(x, pairs):
    return torch.zeros_like(x).index_add(0, pairs[1], x[pairs[0]])


def times(t, probabilities):
    assert (t.diff() > 0).all()
    return torch.distributions.Categorical(probabilities, validate_args=True).logits


def cases():
    torch.manual_seed(0)
    x, targets = torch.randn(4, 10, 4), torch.randint(1, 4, (4, 3))
    steps, flat = torch.tensor([10, 9, 8, 8]), {0: LENGTH}
    yield classes, (x, torch.arange(4)), (BOTH, BY_ROW)
    free = (BOTH, {0: ROWS, 1: OTHER}, BY_ROW, BY_ROW)
    yield ctc, (x, targets, steps, torch.tensor([3, 2, 3, 1])), free
    yield bags, (torch.randint(50, (10,)), torch.tensor([0, 3, 4, 8])), (flat, BY_ROW)
    yield edges, (torch.randn(6, 2), torch.randint(6, (2, 10))), (BY_ROW, {1: LENGTH})
    yield times, (torch.rand(4, 10).cumsum(1), x.softmax(-1)), (BOTH, BOTH)


@pytest.mark.parametrize(
    ("model", "example", "free"), list(cases()), ids=lambda x: getattr(x, "__name__", "")
)
def test_one_of_the_candidates_is_valid(model, example, free):
    def is_valid(batch):
        try:
            return model(*batch).isfinite().all()
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return False

    named = {f"input{number}": leaf for number, leaf in enumerate(example)}
    for table in SIZES:
        table = (*table, 19)[: 3 if model is ctc else 2]
        assert any(map(is_valid, candidates(named, free, table))), table
