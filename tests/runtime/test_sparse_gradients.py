"""Embedding tables whose gradient a whole step neither fills with zeros nor reads whole."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.runtime import manifest
from firebrick.runtime.model import brick_of
from tests.support.compare import compiled, everything

ROWS = 20_003


class Tables(nn.Module):
    """Rows that straddle lines, a table that is used twice, a bag, and one tied to a matmul."""

    def __init__(self):
        super().__init__()
        self.odd, self.twice = nn.Embedding(ROWS, 21, padding_idx=0), nn.Embedding(ROWS, 32)
        self.bag, self.tied = nn.EmbeddingBag(ROWS, 19), nn.Embedding(ROWS, 16)

    def forward(self, ids, weight):
        pairs = self.twice(ids).sum(1) * self.twice(ids.flip(0)[:, :2]).sum(1)
        logits = self.tied(ids[:, 0]) @ self.tied.weight.T
        parts = self.odd(ids), pairs, self.bag(ids), logits
        return sum(each.sin().mean() for each in parts) * weight


def batch(number, rows=4):
    """Each has the first and last rows or their neighbours, and a row twice."""
    ids = np.random.default_rng(number).integers(ROWS, size=(rows, 5))
    ids[0, :4] = number % 2, ROWS - 1 - number % 2, 7 + number, 7 + number
    return ids, np.float32(math.nan if number == 2 else 1)


def optimizer_of(module):
    return torch.optim.AdamW(module.parameters(), 0.01, eps=1e-4, weight_decay=0.1)


def build(path, **options):
    torch.manual_seed(0)
    module, example = Tables(), tuple(map(torch.as_tensor, batch(0)))
    objective = firebrick.Objective(Tables.forward, example, optimizer_of(module), 0.05, **options)
    with pytest.MonkeyPatch.context() as patch:
        for source in "planning.layout", "assembly":
            patch.setattr(f"firebrick.compile.{source}.CHUNK_SIZE", 1 << 20)
        model = compiled(firebrick.Recipe(module, train=objective))
    model.save(path)
    return module


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "model.brick"
    return path, build(path, dynamic_shapes=({0: torch.export.Dim("rows", max=8)}, None))


def test_steps_on_other_rows_are_those_of_dense_adamw(built):
    path, module = built
    model, optimizer = firebrick.load(path), optimizer_of(module)
    (program,) = brick_of(model).manifest["objectives"]["train"]["gradient"]["programs"]
    assert len(manifest.marks_of(program["schedule"])) == 3
    for number in 0, 1, 3, 4:
        arrays = batch(number, rows=2 + number)
        optimizer.zero_grad()
        module(*map(torch.as_tensor, arrays)).backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 0.05)
        optimizer.step()
        assert model.train_step(*arrays).grad_norm == pytest.approx(norm.item(), 1e-4)
    for name, weight in module.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], weight, atol=1e-5)


def test_rows_left_by_earlier_calls_reach_nothing(built):
    """Step 2 leaves NaN in its rows, and is skipped. Paged steps are dense."""
    whole, staged = firebrick.load(built[0]), firebrick.load(built[0], rungs=["page"])

    def failing(model, ids, weight):
        with pytest.raises(IndexError):
            model.train_step(ids + ROWS // 2, weight)

    between = [
        lambda model, *arrays: model.gradients(*arrays).gradients,
        lambda model, *arrays: repr(model.clone().train_step(*arrays)),
        failing,
        lambda model, *arrays: repr([model.accumulate(*arrays), model.train_step(*batch(20))]),
        lambda model, *arrays: model.gradients(*arrays).gradients,
    ]
    for number, call in enumerate(between):
        steps = [repr(model.train_step(*batch(number))) for model in (whole, staged)]
        results = [call(model, *batch(10 + number)) for model in (whole, staged)]
        np.testing.assert_equal(*zip(steps, results, strict=True))
        assert everything(whole) == everything(staged)
