"""Kills, full disks, racing writers and wrong manifests lose nothing, and say what they are."""

import copy
import errno
import multiprocessing
import os
import pickle
import random
import resource
import signal
import stat
import time

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from scripts import fuzz_manifest
from tests.support.compare import everything, mse

FORK = multiprocessing.get_context("fork")
X, Y = np.ones((4, 200), "f"), np.zeros((4, 200), "f")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    module = nn.Linear(200, 200)
    objective = firebrick.Objective(mse, (X, Y), torch.optim.Adam(module.parameters()))
    path = tmp_path_factory.mktemp("faults") / "model.brick"
    return firebrick.build(firebrick.Recipe(module, (X,), objective), path, check=False)


@pytest.fixture
def model(built):
    return firebrick.load(built, threads=1)


def keep_saving(model, path, whole, steps, done):
    for _ in range(steps):
        model.train_step(X, Y)
        model.save(path) if whole else model.save_state(path)
        done.value = model.step_count


def reopened(built, path, whole):
    return (
        firebrick.load(path, threads=1) if whole else firebrick.load(built, threads=1, state=path)
    )


@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("whole", [True, False])
def test_a_kill_leaves_the_old_state_or_the_new(built, model, tmp_path, whole, kills):
    path, done, moments = tmp_path / "saved", FORK.RawValue("q"), random.Random(0)
    start = time.perf_counter()
    keep_saving(model, path, whole, 2, done)
    two_rounds = time.perf_counter() - start
    for _ in range(kills):
        resumed = reopened(built, path, whole)
        done.value = resumed.step_count
        (
            child := FORK.Process(target=keep_saving, args=(resumed, path, whole, 10**6, done))
        ).start()
        while done.value == resumed.step_count and child.is_alive():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, two_rounds))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        found = reopened(built, path, whole)
        assert found.step_count - done.value in (0, 1)
        while model.step_count < found.step_count:
            model.train_step(X, Y)
        assert everything(found) == everything(model)
    model.save(path)
    assert [each for each in tmp_path.iterdir() if each.stat().st_size] == [path]


def test_two_processes_saving_to_one_path_leave_one_whole_state(model, tmp_path):
    model.save(path := tmp_path / "saved")
    rivals = {0.01: model.clone(), 0.02: model.clone()}
    children = []
    for rate, rival in rivals.items():
        rival.param_groups[0]["lr"] = rate
        children.append(
            FORK.Process(target=keep_saving, args=(rival, path, True, 30, FORK.RawValue("q")))
        )
        children[-1].start()
    while any(child.is_alive() for child in children):
        everything(firebrick.load(path, threads=1))
    assert [child.exitcode for child in children] == [0, 0]
    found = firebrick.load(path, threads=1)
    for _ in range(30):
        (winner := rivals[found.param_groups[0]["lr"]]).train_step(X, Y)
    assert everything(found) == everything(winner)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("call", ["save", "save_state"])
@pytest.mark.parametrize("when", ["writing", "syncing"])
def test_a_full_disk_keeps_the_old_file(model, tmp_path, monkeypatch, call, when):
    """Some file systems find out that they are full only when they are synced."""

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (save := getattr(model, call))(path := tmp_path / "saved")
    content, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    model.train_step(X, Y)
    with monkeypatch.context() as patch, pytest.raises(firebrick.FileError) as caught:
        try:
            if when == "writing":
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            else:
                patch.setattr(os, "fsync", full)
            save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(path)
    assert caught.value.errno == (errno.EFBIG if when == "writing" else errno.ENOSPC)
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]
    save(path)
    assert path.read_bytes() != content


def test_clones_outlive_the_file_that_they_were_mapped_from(model, tmp_path):
    model.save(path := tmp_path / "saved")
    clones = [(first := firebrick.load(path)).clone() for _ in range(2)]
    clones[0].predict(X)
    first.train_step(X, Y)
    first.save(path)
    first.close()
    assert [everything(clone) for clone in clones] == [everything(model)] * 2


def test_saving_keeps_permissions_and_links(model, tmp_path):
    model.save(path := tmp_path / "private")
    path.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    model.train_step(X, Y)
    model.save(link)
    assert link.is_symlink() and firebrick.load(path).step_count == 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_file_errors_are_both_ours_and_pythons(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call, name, kind in (
        (firebrick.load, "absent", FileNotFoundError),
        (firebrick.load, "", IsADirectoryError),
        (model.save, "absent/file", FileNotFoundError),
        (model.save_state, "", IsADirectoryError),
        (model.save, "pipe", OSError),
    ):
        with pytest.raises(kind) as caught:
            call(tmp_path / name)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), firebrick.FirebrickError)
        assert caught.value.filename == str(tmp_path / name)


def test_a_damaged_state_file_raises_or_is_unharmed(built, model, tmp_path):
    model.train_step(X, Y)
    model.save_state(path := tmp_path / "state")
    content, numbers = path.read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(content[:8], "little")
    for attempt in range(300):
        flipped = bytearray(content)
        flipped[numbers.randrange(header if attempt % 4 else len(content))] ^= 1 << attempt % 8
        path.write_bytes(flipped if attempt % 10 else content[: numbers.randrange(len(content))])
        try:
            assert everything(firebrick.load(built, state=path)) == everything(model)
        except firebrick.BrickError as error:
            assert str(path) in str(error)


def manifest_of(header):
    return header["__metadata__"]["firebrick.manifest"]


def schedule_of(header):
    return manifest_of(header)["predict"]["programs"][0]["schedule"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda h: h["bias"].update(shape=[10**18] * 100_000), "at most 64 axes"),
        (lambda h: h["bias"].update(shape=[2**58], data_offsets=[0, 2**60]), "truncated"),
        (lambda h: manifest_of(h).update(chunk_size=1), "not 1 to 1024 whole MiB"),
        (lambda h: manifest_of(h)["spans"][0].update(size=2**60), "not the size of its tensors"),
        (lambda h: manifest_of(h).pop("spans"), "spans is missing"),
        (lambda h: schedule_of(h).update(scratch_size=2**60), r"beyond 2\*\*44"),
        (lambda h: schedule_of(h).update(outputs=[2**30]), "outside its scratch"),
        (lambda h: schedule_of(h).update(flags="0"), r"schedule\.flags is a str, not"),
    ],
)
def test_absurd_sizes_are_refused_by_name(built, tmp_path, spoil, message):
    header, data = fuzz_manifest.parts(built)
    spoil(header := copy.deepcopy(header))
    with pytest.raises(firebrick.BrickError, match=f"{message}.*rebuild it"):
        firebrick.load(fuzz_manifest.write(tmp_path / "brick", header, data))


def test_a_wrong_manifest_raises_only_our_errors(tmp_path):
    header, data = fuzz_manifest.parts(fuzz_manifest.BRICK)
    below = random.Random(0).randrange
    opened = [fuzz_manifest.try_one(tmp_path / "brick", header, data, below) for _ in range(400)]
    assert 0 < sum(opened) < 200
