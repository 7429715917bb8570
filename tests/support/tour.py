"""Uses each part of the runtime that depends on the system, and records what it computes.

It runs without torch, in a folder that holds model.brick and data.npz, and writes results.npz.
"""

import errno
import gc
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import firebrick
from firebrick.runtime.system.files import replacing
from firebrick.runtime.system.platform import OS
from firebrick.tools.cli import main

FOLDER = Path("modèle 模型")  # no code page of Windows has all of these


@contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind} was not raised")


def trained(model, x, y):
    losses = [model.train_step(x, y).loss for _ in range(2)]
    return np.concatenate([losses, model.predict(x).ravel()])


def calls(x, y):
    for threads in 1, 2:
        with firebrick.load("model.brick", threads=threads) as model:
            yield f"predict on {threads}", model.predict(x)
            yield f"train on {threads}", trained(model, x, y)
            with ThreadPoolExecutor(1) as pool:
                yield f"clone on {threads}", pool.submit(trained, model.clone(), x, y).result()


def paging(x, y):
    with firebrick.load("model.brick", threads=2, spill_dir=FOLDER) as model:
        yield "before paging", trained(model, x, y)
        model.memory.limit = model.memory.planned_peak * 2 // 3
        assert "page" in model.memory.rungs
        yield "paged", trained(model, x, y)
        yield "paged clone", trained(model.clone(), x, y)
        model.memory.limit = "1GB"
        yield "paged back in", trained(model, x, y)
    with firebrick.load("model.brick", rungs=["page"]) as model:
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with mock.patch.object(OS, "reserve", side_effect=full), raises(firebrick.SpillError):
            model.train_step(x, y)
        yield "after a full disk", trained(model, x, y)


def saving(x, y):
    path = Path(shutil.copy("model.brick", FOLDER))
    with firebrick.load(path) as reader, firebrick.load(path) as model:
        before = reader.predict(x)
        assert reader._session.placement.mapping
        for _ in range(2):
            model.train_step(x, y)
            model.save(path)
            with firebrick.load(path) as saved:
                assert np.array_equal(saved.predict(x), model.predict(x))
        assert np.array_equal(reader.predict(x), before)
        model.save_state(FOLDER / "state")
        yield "saved over its own brick", trained(model, x, y)
    with firebrick.load("model.brick", state=FOLDER / "state") as model:
        yield "from a state file", trained(model, x, y)
    with raises(FileNotFoundError):
        firebrick.load(FOLDER / "absent")


def overwriting(x, y):
    """Either the writer is shut out, or the model notices. Setting the times back hides nothing."""
    path = Path(shutil.copy("model.brick", FOLDER / "overwritten"))
    with firebrick.load(path) as model:
        before, status = model.predict(x), path.stat()
        try:
            with path.open("r+b") as file:
                file.seek(status.st_size // 2)
                file.write(bytes(4096))
        except PermissionError:
            assert np.array_equal(model.predict(x), before)
        else:
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            with raises(firebrick.BrickError):
                model.predict(x)
    shutil.copyfile("model.brick", path)  # a closed model shuts nobody out
    yield "before a write", before


def leftovers(x, y):
    """A save removes what a killed one has left, but not the file of one that is under way."""
    (abandoned := FOLDER / ".text.0123abcd.partial").write_text("abandoned")
    (only_copy := FOLDER / ".text.0123abcd.old").write_text("set aside by a killed save")
    with raises(ZeroDivisionError), replacing(FOLDER / "text"):
        raise ZeroDivisionError
    assert only_copy.exists()
    with replacing(FOLDER / "text") as first:
        first.write_text("1")
        with replacing(FOLDER / "text") as second:
            second.write_text("2")
    assert not abandoned.exists() and not only_copy.exists()
    yield "the last to finish", int((FOLDER / "text").read_text())


def verbs(x, y):
    output, checkpoint = str(FOLDER / "tuned.brick"), str(FOLDER / "tuned.checkpoint.brick")
    options = ["data.npz", "-o", output, "--epochs", "3", "--checkpoint-every", "1"]
    step = firebrick.Trainer.train_step

    def interrupted(*arguments, **keywords):
        signal.raise_signal(signal.SIGINT)
        return step(*arguments, **keywords)

    with mock.patch.object(firebrick.Trainer, "train_step", interrupted):
        assert main(["train", "model.brick", *options]) == 130
    assert main(["train", checkpoint, *options, "--resume"]) == 0
    assert main(["inspect", output]) == 0
    assert main(["predict", output, f"input={Path('data.npz').resolve()}:x", "-o", "out.npy"]) == 0
    yield "from the command line", np.load("out.npy")


def tour():
    FOLDER.mkdir()
    x, y = np.load("data.npz").values()
    parts = calls, paging, saving, overwriting, leftovers, verbs
    results = dict(pair for part in parts for pair in part(x, y))
    gc.collect()
    np.savez("results.npz", files=sorted(os.listdir(FOLDER)), **results)


if __name__ == "__main__":
    tour()
