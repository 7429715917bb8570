"""Training on two MPI ranks, against eager torch and one process on the whole batch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.runtime.system.detect import usable_cores
from tests.support.cli import ENVIRONMENT, brick, labelled, python, report
from tests.support.compare import assert_same_weights, everything
from tests.support.memory_models import IGNORED, tagged, tagger_recipe, tagging_loss

RANKS = Path(__file__).parents[1] / "support" / "ranks.py"
SIZES = {"width": 6, "depth": 1, "dropout": 0.0}


def mpirun(folder, *words):
    """A hang ends in a timeout, which fails the test."""
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent)
    return subprocess.run(
        [launcher, "-n", "2", sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=240,
    )


def whole_batch(number):
    """The second rank has fewer targets than the first, and in one batch none."""
    (first, tags), (second, others) = tagged(number), tagged(number + 10)
    others[:, 9 * (number != 1) :] = IGNORED
    return torch.cat([first, second]), torch.cat([tags, others])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    firebrick.build(tagger_recipe(**SIZES), folder / "tagger.brick", check=False, golden=False)
    np.savez(folder / "tagger.npz", *zip(*map(whole_batch, range(4)), strict=True))
    shutil.copy(brick("noisy"), folder)
    np.savez(folder / "noisy.npz", *([array] for array in labelled(16).values()))
    np.savez(folder / "data.npz", **labelled(70))
    module = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5))
    objective = firebrick.Objective(
        lambda model, x: ((y := model(x)).mean(), y != 0),
        (torch.ones(4, 16),),
        torch.optim.SGD(module.parameters()),
    )
    recipe = firebrick.Recipe(module, train=objective)
    firebrick.build(recipe, folder / "masked.brick", check=False, golden=False)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    """What the two ranks saw, by topic."""
    done = mpirun(folder, RANKS, "everything")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((folder / f"found{rank}.json").read_text()) for rank in range(2))
    return {topic: (first[topic], second[topic]) for topic in first}


def test_two_ranks_give_eagers_weights_on_the_whole_batch(folder, found):
    recipe, expected = tagger_recipe(**SIZES), []
    for numbers in ([0], [1], [2, 3]):
        recipe.model.zero_grad()
        joined = map(torch.cat, zip(*map(whole_batch, numbers), strict=True))
        loss, _ = tagging_loss(recipe.model, *joined)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(recipe.model.parameters(), 0.5)
        recipe.train.optimizer.step()
        expected.append([loss.item(), norm.item()])
    np.testing.assert_allclose(found["steps"], [expected] * 2, rtol=1e-5)
    for name in ("tagged", "lean"):
        first, second = (firebrick.load(folder / f"{name}{rank}.brick") for rank in range(2))
        assert everything(first) == everything(second)
        assert_same_weights(first, recipe.model)


def test_ranks_share_the_cores(found):
    assert found["threads"] == (max(1, usable_cores() // 2),) * 2


def test_dropout_differs_by_rank_and_batch_statistics_do_not(found):
    first, second = map(np.array, found["masks"])
    assert 0.25 < (first != second).mean() < 0.75
    assert found["noisy"][0] == found["noisy"][1]


def test_one_ranks_nan_skips_the_step_on_all(found):
    assert found["skipped"] == (True, True)


def test_one_ranks_bad_batch_fails_the_step_on_all_and_changes_nothing(found):
    for topic, own in (("bad index", "IndexRangeError"), ("bad shape", "ShapeError")):
        assert found[topic][0].startswith("RankError: Rank 1 raised")
        assert found[topic][1].startswith(own)
    assert found["unchanged"] == (True, True) and found["recovered"] == (None, None)


def test_a_call_that_fails_on_one_rank_keeps_the_batches_of_all(found):
    assert found["recovering"] == (True, True)


@pytest.mark.parametrize(
    ("topic", "cause"),
    [("other rate", "hyperparameters"), ("other weights", "weights"), ("other call", "same")],
)
def test_ranks_that_would_drift_apart_are_stopped(found, topic, cause):
    assert all(error.startswith("RankError") and cause in error for error in found[topic])


@pytest.mark.parametrize(("how", "said"), [("exit", "Rank 1 exited"), ("raise", "ZeroDivision")])
def test_a_rank_that_leaves_ends_the_job(folder, how, said):
    done = mpirun(folder, RANKS, "leaving", how)
    assert done.returncode != 0 and said in done.stderr


def test_the_command_shards_the_data_as_accumulation_does(folder, monkeypatch):
    monkeypatch.chdir(folder)
    np.savez("even.npz", **labelled(64))
    words = ["train", brick("classifier"), "even.npz", "--epochs", 2, "--validation", "held.npz"]
    np.savez("held.npz", **labelled(24, seed=1))
    alone = report(*words, "-o", "alone.brick", "--accumulate", 2)
    done = mpirun(folder, "-m", "firebrick", *words, "-o", "shared.brick", "--json")
    assert done.returncode == 0 and done.stderr.count("Training data") == 1, done.stderr
    for ours, theirs in zip(json.loads(done.stdout)["epochs"], alone["epochs"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-6)
    assert everything(firebrick.load("shared.brick")) == everything(firebrick.load("alone.brick"))


def test_the_command_shares_a_partial_batch_unequally(folder, monkeypatch):
    monkeypatch.chdir(folder)
    np.savez("odd.npz", **labelled(21))  # on two ranks, 4 + 4 twice and then 3 + 2
    words = ["train", brick("free_classifier"), "odd.npz", "--epochs", 2, "--validation", "odd.npz"]
    alone = report(*words, "-o", "alone.brick")
    done = mpirun(folder, "-m", "firebrick", *words, "-o", "two.brick", "--batch-size=4", "--json")
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(json.loads(done.stdout)["epochs"], alone["epochs"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    states = (firebrick.load(path).state_dict() for path in ("two.brick", "alone.brick"))
    torch.testing.assert_close(*({k: torch.tensor(x) for k, x in each.items()} for each in states))


@pytest.mark.slow
def test_a_killed_or_stopped_job_resumes_bit_for_bit(folder):
    def train(launch, source, output, *flags):
        return mpirun(folder, *launch, "train", source, "data.npz", "-o", output, *flags)

    plain, flags = ["-m", "firebrick"], ["--steps", 9, "--checkpoint-every", 3]
    assert train(plain, "noisy.brick", "whole.brick", *flags).returncode == 0
    killed = train([RANKS, "signalled", "SIGKILL"], "noisy.brick", "cut.brick", *flags)
    assert killed.returncode != 0 and not (folder / "cut.brick").exists()
    checkpoint = folder / "cut.checkpoint.brick"
    assert firebrick.load(checkpoint).step_count == 3
    stopped = train([RANKS, "signalled", "SIGTERM"], checkpoint, "cut.brick", "--resume")
    assert stopped.returncode == 143 and "mpirun -n 2 firebrick train" in stopped.stdout
    assert firebrick.load(checkpoint).step_count == 6
    assert train(plain, checkpoint, "cut.brick", "--resume").returncode == 0
    whole, cut = (firebrick.load(folder / name) for name in ("whole.brick", "cut.brick"))
    assert everything(cut) == everything(whole)
    alone = report(
        "train", checkpoint, folder / "data.npz", "-o", folder / "x", "--resume", status=2
    )
    assert "ranks was 2 and is now 1" in alone["error"]


def test_bad_input_on_one_rank_ends_the_command(folder):
    words = ["train", "noisy.brick", "data.npz", "-o", "nowhere/out.brick"]
    done = mpirun(folder, "-m", "firebrick", *words)
    assert done.returncode == 2 and "nowhere" in done.stderr


def test_a_launcher_of_another_mpi_is_not_taken_for_one_rank(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    words = ["-m", "firebrick", "train", "noisy.brick", "data.npz", "-o", "single.brick"]
    done = python(*words)
    assert done.returncode == 2 and "3 processes were started, but MPI has joined 1" in done.stderr
    assert report(*words[2:], "--no-mpi")["steps"] == 8
