import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import firebrick
from tests.support.cli import ENVIRONMENT, brick, command, labelled, recipe, refusal, report


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **labelled(43))
    np.savez("held.npz", **labelled(19, seed=1))


def train(name, *flags, output="out.brick", status=0):
    return report("train", brick(name), "data.npz", "-o", output, *flags, status=status)


def assert_weights(path, module):
    state = {key: torch.tensor(array) for key, array in firebrick.load(path).state_dict().items()}
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=1e-4, atol=1e-6)


def eager(batches, factor=lambda step: 1.0):
    """The trained module, and each step's loss."""
    reference = recipe("classifier")
    model, objective, losses = reference.model, reference.train, []
    scheduler = torch.optim.lr_scheduler.LambdaLR(objective.optimizer, factor)
    x, y = map(torch.from_numpy, labelled(43).values())
    for rows in batches:
        objective.optimizer.zero_grad()
        losses.append(objective.loss(model, x[rows], y[rows]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), objective.clip_norm)
        objective.optimizer.step()
        scheduler.step()
    return model, [loss.item() for loss in losses]


IN_ORDER = [slice(start, start + 8) for start in range(0, 40, 8)]


def test_a_scheduled_run_equals_torch():
    flags = ["--epochs=3", "--no-shuffle", "--warmup=4", "--schedule=cosine"]
    done = train("classifier", *flags, "--validation", "held.npz")
    factors = [0.25, 0.5, 0.75, 1] + [math.cos(math.pi * k / 22) ** 2 for k in range(12)]
    model, losses = eager(IN_ORDER * 3, factors.__getitem__)
    assert_weights("out.brick", model)
    expected = np.reshape(losses, (3, 5)).mean(1)
    assert [epoch["loss"] for epoch in done["epochs"]] == pytest.approx(expected, rel=1e-4)
    x, y = (torch.from_numpy(array) for array in labelled(19, seed=1).values())
    held_out = torch.nn.functional.cross_entropy(model(x), y).item()
    assert done["epochs"][-1]["validation_loss"] == pytest.approx(held_out, rel=1e-4)
    assert [group["lr"] for group in firebrick.load("out.brick").param_groups] == [0.05, 0.2]
    assert (done["training"]["left_out"], done["validation"]["left_out"]) == (3, 0)
    assert done["said"].count("partial batch of 3 rows is left out") == 1
    assert "0/15" not in done["said"]  # a progress bar is only for a terminal


def test_accumulated_batches_equal_a_larger_one():
    done = train("classifier", "--no-shuffle", "--accumulate=2", "--epochs=2")
    assert_weights("out.brick", eager([slice(0, 16), slice(16, 32), slice(32, 40)] * 2)[0])
    assert "averages 1 batch, not 2" in done["said"]


def test_lr_keeps_the_groups_in_proportion():
    train("classifier", "--no-shuffle", "--lr=0.02", "--steps=7")
    assert_weights("out.brick", eager((IN_ORDER * 2)[:7], lambda step: 0.1)[0])


def test_shuffling_is_seeded_and_keeps_rows_together(monkeypatch):
    seen, step = [], firebrick.Trainer.train_step
    arrays = labelled(43)

    def recording(trainer, x, y):
        rows = [arrays["x"].tolist().index(row) for row in x.tolist()]
        assert np.array_equal(arrays["y"][rows], y)
        seen.extend(rows)
        return step(trainer, x, y)

    monkeypatch.setattr(firebrick.Trainer, "train_step", recording)
    for seed in (1, 1, 2**40 + 1):
        train("classifier", "--epochs=2", "--seed", seed)
    first, again, other = np.reshape(seen, (3, 2, 40)).tolist()
    assert first == again != other
    assert set(first[0]) != set(first[1])
    assert all(len(set(epoch)) == 40 for epoch in first)


def test_validation_is_in_eval_mode_and_changes_nothing():
    train("noisy", "--epochs=2", output="plain.brick")
    done = train("noisy", "--epochs=2", "--validation=held.npz")
    state, model = firebrick.load("out.brick").state_dict(), recipe("noisy").model.eval()
    np.testing.assert_equal(state, firebrick.load("plain.brick").state_dict())
    model.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    x, y = (torch.from_numpy(array) for array in labelled(19, seed=1).values())
    expected = torch.nn.functional.cross_entropy(model(x), y).item()
    assert done["epochs"][-1]["validation_loss"] == pytest.approx(expected, rel=1e-4)


def signal_during(patch, method, call, number=signal.SIGINT):
    calls, original = count(1), getattr(firebrick.Trainer, method)

    def interrupted(*args, **kwargs):
        if next(calls) == call:
            signal.raise_signal(number)
        return original(*args, **kwargs)

    patch.setattr(firebrick.Trainer, method, interrupted)


RUN = ["--epochs=3", "--warmup=3", "--schedule=cosine", "--lr=0.03", "--seed=5"]


@pytest.mark.parametrize(
    ("method", "call", "number", "flags"),
    [
        ("train_step", 1, signal.SIGINT, []),
        ("train_step", 5, signal.SIGTERM, []),  # an epoch's last step
        ("train_step", 7, signal.SIGINT, []),
        ("train_step", 15, signal.SIGINT, []),  # the run's last step
        ("evaluate", 3, signal.SIGTERM, []),
        ("accumulate", 5, signal.SIGINT, ["--accumulate=2"]),
    ],
)
def test_an_interrupted_run_resumes_bit_for_bit(method, call, number, flags):
    flags = [*RUN, *flags, "--validation=held.npz"]
    whole = train("noisy", *flags, output="whole.brick")
    handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch:
        signal_during(patch, method, call, number)
        stopped = train("noisy", *flags, output="my out.brick", status=128 + number)
    assert signal.getsignal(number) == handler
    assert not Path("my out.brick").exists()
    resumed = report(*shlex.split(stopped["resume"])[1:])
    assert resumed["epochs"] == whole["epochs"][-len(resumed["epochs"]) :]
    assert Path("my out.brick").read_bytes() == Path("whole.brick").read_bytes()


def test_a_periodic_checkpoint_resumes_with_the_flags_repeated():
    train("noisy", *RUN, "--checkpoint-every=4")
    assert report("inspect", "out.checkpoint.brick")["run"] == {"step": 12, "steps": 15}
    np.savez("double.npz", **{key: array.astype(float) for key, array in labelled(43).items()})
    report("train", "out.checkpoint.brick", "double.npz", "-o", "again.brick", "--resume", *RUN)
    assert Path("again.brick").read_bytes() == Path("out.brick").read_bytes()
    train("noisy", *RUN)  # a finished run's checkpoint is not in the way


def test_a_run_at_a_constant_rate_can_be_made_longer():
    train("noisy", "--epochs=3", output="whole.brick")
    train("noisy", "--steps=7")
    report("train", "out.brick", "data.npz", "-o", "longer.brick", "--resume", "--epochs=3")
    assert Path("longer.brick").read_bytes() == Path("whole.brick").read_bytes()
    again = ["train", "out.brick", "data.npz", "-o", "shorter.brick", "--resume", "--epochs=1"]
    assert "steps was 7 and is now 5" in refusal(*again)


def test_sigterm_from_outside_writes_a_checkpoint():
    words = ["train", brick("noisy"), "data.npz", "-o", "out.brick", "--steps=100000000"]
    with Path("log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "firebrick", *words], env=os.environ | ENVIRONMENT, stderr=log
        )
        try:
            while "epoch 1/20000000: loss" not in Path("log").read_text():
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.terminate()
        assert process.wait() == 143
    step = report("inspect", "out.checkpoint.brick")["run"]["step"]
    train("noisy", "--steps", step + 3, output="whole.brick")
    resume = ["--resume", "--steps", step + 3]
    report("train", "out.checkpoint.brick", "data.npz", "-o", "out.brick", *resume)
    assert Path("out.brick").read_bytes() == Path("whole.brick").read_bytes()


def test_losing_the_reader_of_its_output_writes_a_checkpoint():
    words = ["train", brick("noisy"), "data.npz", "-o", "out.brick", "--steps=100000000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | ENVIRONMENT
    with subprocess.Popen(
        [sys.executable, "-m", "firebrick", *words], env=environment, **pipes
    ) as process:
        assert any(": loss" in line for line in process.stdout)
        process.stdout.close()
        try:
            process.wait(timeout=120)
        finally:
            process.kill()
    assert report("inspect", "out.checkpoint.brick")["run"]["step"] >= 5


def test_a_resume_that_would_differ_is_refused(monkeypatch):
    signal_during(monkeypatch, "train_step", 7)
    train("noisy", *RUN, status=130)
    resume = ["train", "out.checkpoint.brick", "-o", "out.brick", "--resume"]
    for flag, message in {
        "--seed=6": "seed was 5 and is now 6",
        "--epochs=4": "steps was 15 and is now 20",
        "--lr=0.1": "lr was 0.03 and is now 0.1",
        "--warmup=0": "warmup was 3 and is now 0",
        "--schedule=constant": "schedule was cosine",
        "--no-shuffle": "shuffle was True",
        "--accumulate=2": "accumulate was 1",
    }.items():
        assert message in refusal(*resume, "data.npz", flag)
    changed = labelled(43)
    changed["x"][42, 3] += 1e-3
    np.savez("changed.npz", **changed)
    assert "the data's x has changed" in refusal(*resume, "changed.npz")
    from_the_start = ["train", brick("noisy"), "data.npz", "-o", "out.brick"]
    assert "holds no run to resume" in refusal(*from_the_start, "--resume")
    assert "out.checkpoint.brick exists" in refusal(*from_the_start)
    model = firebrick.load("out.checkpoint.brick")
    model.train_step(**labelled(8))
    model.save("out.checkpoint.brick")
    assert "from 7 to 8 steps" in refusal(*resume, "data.npz")


def test_inputs_are_replaced_only_on_request():
    shutil.copy(brick("classifier"), "model.brick")
    Path("link.brick").symlink_to("model.brick")
    start = ["train", "model.brick", "data.npz"]
    for output in ("model.brick", "./link.brick"):
        assert "--overwrite" in refusal(*start, "-o", output)
    assert "is an input" in refusal(*start, "-o", "out.brick", "--checkpoint=model.brick")
    assert "is an input" in refusal(*start, "-o", "data.npz", "--overwrite")
    assert "does not exist" in refusal(*start, "-o", "missing/out.brick")
    assert "after 5 steps" in command(*start, "-o", "model.brick", "--overwrite").stdout
    assert firebrick.load("model.brick").step_count == 5


def test_skipped_steps_are_reported():
    arrays = labelled(43)
    arrays["x"][9, 0] = np.nan
    np.savez("data.npz", **arrays)
    done = train("classifier", "--no-shuffle", "--validation=data.npz")
    model, losses = eager([IN_ORDER[0], *IN_ORDER[2:]])
    assert_weights("out.brick", model)
    loss = pytest.approx(np.mean(losses), rel=1e-4)
    assert done["epochs"] == [
        {"number": 1, "steps": 5, "skipped": 1, "loss": loss, "validation_loss": None}
    ]
    assert "1 step skipped" in done["said"]
    arrays["x"][:] = np.nan
    np.savez("data.npz", **arrays)
    assert "Every step" in refusal("train", brick("classifier"), "data.npz", "-o", "none.brick")


@pytest.mark.parametrize("rows", [0, 7])
def test_too_little_data_is_an_error(rows):
    np.savez("few.npz", **labelled(rows))
    start = ["train", brick("classifier"), "-o", "out.brick"]
    message = f"data has {rows} rows, but one batch of this brick takes 8"
    assert f"training {message}" in refusal(*start, "few.npz")
    if not rows:
        assert f"validation {message}" in refusal(*start, "data.npz", "--validation=few.npz")


def test_exactly_one_batch_is_enough():
    np.savez("data.npz", **{key: array[:8] for key, array in labelled(43).items()})
    assert "left out" not in train("classifier", "--epochs=3")["said"]
    assert_weights("out.brick", eager(IN_ORDER[:1] * 3)[0])


def test_a_label_out_of_range_names_its_step():
    arrays = labelled(43)
    arrays["y"][20] = 3
    np.savez("data.npz", **arrays)
    words = ["train", brick("classifier"), "data.npz", "-o", "out.brick", "--no-shuffle"]
    assert "Step 3 failed" in refusal(*words)


def test_rows_lie_along_the_declared_batch_axis():
    np.savez("data.npz", input=(x := torch.randn(5, 7, 4)))
    train("time_major", "--no-shuffle")
    reference = recipe("time_major")
    for rows in x[:, :6].split(2, dim=1):
        reference.train.optimizer.zero_grad()
        reference.train.loss(reference.model, rows).backward()
        reference.train.optimizer.step()
    assert_weights("out.brick", reference.model)
    report("predict", "out.brick", "data.npz", "-o", "out.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("out.npy")), reference.model(x))
    np.savez("long.npz", input=torch.randn(10, 2, 4))
    assert "on axis 1" in refusal("train", brick("time_major"), "long.npz", "-o", "long.brick")


def test_a_shared_input_as_long_as_the_batch_goes_whole_to_predict():
    module, mixing = torch.nn.Identity(), torch.randn(4, 4)
    module.forward = lambda x, mixing: x @ mixing
    firebrick.build(firebrick.Recipe(module, (torch.randn(4, 4), mixing), batch_axis=0), "m.brick")
    np.savez("rows.npz", x=(x := torch.randn(7, 4)), mixing=mixing)
    report("predict", "m.brick", "rows.npz", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), x @ mixing, atol=1e-5)


def test_floats_constants_whole_arrays_and_smaller_batches():
    x, target, weights = torch.randn(21, 4), torch.randn(21, 3), torch.tensor([1.0, 2.0, 0.5])
    np.savez("data.npz", **{"batch.x": x, "batch.target": target, "weights": weights})
    flags = ["gain=0.5", "--objective=first", "--no-shuffle", "--validation=data.npz"]
    done = train("awkward", *flags)
    reference = recipe("awkward")
    objective = reference.objectives["first"]

    def loss(rows):
        batch = {"x": x[rows], "target": target[rows]}
        return objective.loss(reference.model, weights, batch, 0.5, "mean")

    for rows in (slice(0, 8), slice(8, 16), slice(16, 18), slice(18, 20)):
        objective.optimizer.zero_grad()
        loss(rows).backward()
        objective.optimizer.step()
    assert_weights("out.brick", reference.model)
    assert done["epochs"][0]["validation_loss"] == pytest.approx(loss(slice(21)).item(), rel=1e-4)
    assert "2 batches of 8 and 2 batches of 2" in done["said"]
    assert "Every batch gets the same weights, gain" in done["said"]

    start = ["train", brick("awkward"), "data.npz", "-o", "other.brick"]
    assert "--objective: first, second" in refusal(*start)
    assert "no objective third" in refusal(*start, "--objective=third")
    assert "gain=NUMBER" in refusal(*start, "--objective=first")
    assert "fixed at 'mean'" in refusal(*start, *flags, "reduction=sum")
    np.save("six.npy", np.ones(6))
    assert "weights: float64[6]" in refusal(*start, *flags, "weights=six.npy")
    report(*start, "x=data.npz:batch.x", "--objective=second")
    objectives = firebrick.load("other.brick").objectives
    assert (objectives["first"].step_count, objectives["second"].step_count) == (0, 2)


@pytest.mark.parametrize(
    "flag", ["--epochs=0", "--lr=nan", "--lr=-1", "--warmup=x", "--threads=65", f"--seed={2**63}"]
)
def test_bad_flags(flag):
    said = refusal("train", brick("classifier"), "data.npz", "-o", "out.brick", flag)
    assert flag[2:].partition("=")[0] in said.splitlines()[-1]
