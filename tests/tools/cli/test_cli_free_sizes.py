"""The command line on bricks whose rows and lengths are free."""

import itertools
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import firebrick
from firebrick.tools.cli.batches import deal
from tests.support.cli import brick, command, labelled, recipe, refusal, report


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sequences(rows, length=7, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, length, 4)).astype(np.float32)
    return {"x": x, "y": x[:, 0, :3].argmax(1)}


def eager(name, data, sizes):
    """The recipe after a step on each run of rows, and the mean loss of those rows."""
    reference, total = recipe(name), 0
    model, objective = reference.model, reference.train
    for x, y in zip(*(torch.from_numpy(each).split(sizes) for each in data.values()), strict=True):
        objective.optimizer.zero_grad()
        (loss := objective.loss(model, x, y)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), objective.clip_norm or torch.inf)
        objective.optimizer.step()
        total += loss.item() * len(x)
    return reference, total / sum(sizes)


@pytest.mark.parametrize(
    ("name", "data", "flags", "sizes"),
    [
        ("free_classifier", labelled(19), [], [8, 8, 3]),
        ("free_classifier", labelled(17), [], [8, 8, 1]),
        ("free_classifier", labelled(5), [], [5]),
        ("free_classifier", labelled(7), ["--batch-size=3"], [3, 3, 1]),
        ("free_classifier", labelled(11), ["--batch-size=3", "--accumulate=2"], [6, 5]),
        ("free_sizes", sequences(18, length=16), [], [8, 8, 2]),
        ("free_sizes", sequences(17, length=1), [], [8, 5, 4]),  # BatchNorm refuses one row
    ],
)
def test_training_and_validation_use_every_row(name, data, flags, sizes):
    held = sequences(9, length=3, seed=1) if name == "free_sizes" else labelled(9, seed=1)
    np.savez("data.npz", **data)
    np.savez("held.npz", **held)
    flags = [*flags, "--no-shuffle", "--validation=held.npz"]
    done = report("train", brick(name), "data.npz", "-o", "out.brick", *flags)
    reference, loss = eager(name, data, sizes)
    state = {key: torch.tensor(x) for key, x in firebrick.load("out.brick").state_dict().items()}
    torch.testing.assert_close(state, dict(reference.model.state_dict()), rtol=1e-4, atol=1e-6)
    held_out = reference.train.loss(reference.model.eval(), *map(torch.from_numpy, held.values()))
    (epoch,) = done["epochs"]
    assert (epoch["steps"], done["training"]["left_out"]) == (len(sizes), 0)
    assert (epoch["loss"], epoch["validation_loss"]) == pytest.approx((loss, held_out.item()), 1e-4)
    assert "left out" not in done["said"]


def test_rows_are_dealt_into_the_fewest_calls_that_take_the_most_of_them():
    ranges = [range(1, 5), range(2, 3), range(2, 6), range(4, 6), range(3, 10, 3), range(6, 11, 2)]
    for allowed, ranks, rows in itertools.product(ranges, (1, 2, 3), range(50)):
        calls, totals, most = deal(rows, allowed, ranks), {0}, 0
        for number in range(1, -(-rows // (ranks * allowed[-1])) * ranks + 1):
            totals = {total + size for total in totals for size in allowed if total + size <= rows}
            most = most if number % ranks else max([most, *totals])
        assert sum(calls) == most
        assert len(calls) % ranks == 0 and set(calls) <= set(allowed)
        assert calls == sorted(calls, reverse=True)


def test_a_run_resumes_with_its_batch_size(monkeypatch):
    np.savez("data.npz", **sequences(11))
    start = ["train", brick("free_sizes"), "data.npz", "--epochs=3", "--batch-size=5"]
    assert report(*start, "-o", "whole.brick")["steps"] == 9
    step, calls = firebrick.Trainer.train_step, itertools.count(1)

    def interrupted(*args):
        if next(calls) == 5:
            signal.raise_signal(signal.SIGINT)
        return step(*args)

    monkeypatch.setattr(firebrick.Trainer, "train_step", interrupted)
    resume = shlex.split(report(*start, "-o", "out.brick", status=130)["resume"])[1:]
    assert "batch_size was 5 and is now 4" in refusal(*resume, "--batch-size=4")
    report(*resume)
    assert Path("out.brick").read_bytes() == Path("whole.brick").read_bytes()


def test_sizes_out_of_range_are_refused():
    start = ["train", brick("free_sizes"), "data.npz", "-o", "out.brick"]
    np.savez("data.npz", **sequences(20, length=17))
    assert "is 17, but length is at most 16" in refusal(*start)
    np.savez("data.npz", **sequences(1))
    assert "has 1 row, but one batch of this brick takes at least 2" in refusal(*start)
    assert "--batch-size is 9, but this brick takes 2 to 8" in refusal(*start, "--batch-size=9")


def test_fixed_rows_come_with_the_way_to_free_them():
    np.savez("data.npz", **labelled(11))
    np.savez("few.npz", **labelled(3))
    advice, out = 'dynamic_shapes=, giving {0: torch.export.Dim("rows", max=8)}', "out.brick"
    assert advice in refusal("train", brick("noisy"), "few.npz", "-o", out)
    assert advice in refusal("train", brick("noisy"), "data.npz", "-o", out, "--batch-size=4")
    assert advice in refusal("predict", brick("noisy"), "input=few.npz:x", "-o", "out.npy")
    assert advice in report("train", brick("noisy"), "data.npz", "-o", out)["said"]


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("free_sizes", sequences(1, length=16)["x"]),
        ("free_sizes", sequences(8, length=3)["x"]),
        ("free_classifier", labelled(3)["x"]),
        ("free_classifier", labelled(27)["x"]),
    ],
)
def test_predict_takes_any_rows(name, x):
    np.save("x.npy", x)
    report("predict", brick(name), "x.npy", "-o", "out.npy")
    expected = recipe(name).model.eval()(torch.from_numpy(x))
    torch.testing.assert_close(torch.from_numpy(np.load("out.npy")), expected)


def test_predict_does_not_split_free_rows_that_were_not_declared_independent():
    np.save("x.npy", sequences(9)["x"])
    said = refusal("predict", brick("free_sizes"), "x.npy", "-o", "out.npy")
    assert "is 9, but rows is at most 8" in said and "batch_axis=0" in said


def test_inspect_names_the_free_axes():
    text = command("inspect", brick("free_sizes")).stdout
    assert "x: float32[rows, length, 4] -> output: float32[rows, 3]" in text
    assert "rows from 1 to 8, length from 1 to 16" in text
    (signature,) = report("inspect", brick("free_sizes"))["calls"]["predict"]["signatures"]
    (x,) = signature["inputs"]
    assert (x["shape"], x["sizes"]) == ([8, 16, 4], ["rows", "length", 4])
    assert signature["dims"][1] == {"name": "length", "min": 1, "max": 16, "example": 5}
