"""A forked child gets a model of its own, and a program that overwrites the brick does no harm."""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import firebrick
from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.execution.bound_program import BoundProgram
from firebrick.runtime.model import session_of
from tests.support.compare import everything
from tests.support.memory_models import wide_recipe

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

FORK = multiprocessing.get_context("fork")
X, Y = np.random.default_rng(0).normal(size=(2, 4, 1024)).astype("f4")


@pytest.fixture(scope="module")
def bricks(tmp_path_factory):
    """Two that differ only in their weights, which are large enough to be used in place."""
    first, second = (tmp_path_factory.mktemp("bricks") / "model.brick" for _ in range(2))
    model = firebrick.load(firebrick.build(wide_recipe(depth=2), first, check=False, golden=False))
    model.load_state_dict({key: -array for key, array in model.state_dict().items()})
    model.save(second)
    return first, second


def in_child(function):
    """What it returns or raises in a forked process."""

    def answer():
        try:
            sending.send(function())
        except Exception as error:
            sending.send(error)

    receiving, sending = FORK.Pipe(duplex=False)
    (child := FORK.Process(target=answer)).start()
    try:
        assert receiving.poll(60), "the child hangs"
        return receiving.recv()
    finally:
        child.kill()
        child.join()


def use(model, x=X, y=Y):
    return [model.train_step(x, y).loss for _ in range(2)], model.predict(x).tobytes()


@pytest.mark.parametrize("rungs", [[], ["page"]])
def test_parent_and_child_train_on_without_disturbing_each_other(bricks, rungs):
    model, plain = firebrick.load(bricks[0], threads=2, rungs=rungs), firebrick.load(bricks[0])
    assert use(model) == use(plain)
    assert in_child(lambda: use(model, Y, X)) == use(plain.clone(), Y, X)
    assert use(model) == use(plain) and everything(model) == everything(plain)


def test_a_child_keeps_its_state_while_the_parent_pages_on(bricks):
    model, parent_has_trained = firebrick.load(bricks[0], rungs=["page"]), FORK.Event()
    use(model)
    before, has_forked = everything(model), FORK.Event()

    def wait_and_compare():
        has_forked.set()
        return parent_has_trained.wait(60) and everything(model) == before

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(in_child, wait_and_compare)
        assert has_forked.wait(60)
        use(model)
        parent_has_trained.set()
        assert answer.result() is True


def test_a_fork_waits_for_another_threads_step(bricks):
    model, has_ended = firebrick.load(bricks[0], threads=2), threading.Event()

    def train():
        while not has_ended.is_set():
            model.train_step(X, Y)

    def next_step():
        return model.step_count, model.train_step(X, Y).loss

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            found = [in_child(next_step) for _ in range(3)]
        finally:
            has_ended.set()
        training.result()
    plain = firebrick.load(bricks[0])
    losses = [plain.train_step(X, Y).loss for _ in range(model.step_count + 1)]
    assert found == [(step, losses[step]) for step, _ in found]


def test_a_child_is_told_that_a_gpu_does_not_survive_a_fork(bricks, monkeypatch):
    monkeypatch.setattr(CpuDevice, "survives_fork", False)
    expected = (model := firebrick.load(bricks[0])).predict(X)
    error = in_child(lambda: model.predict(X))
    assert isinstance(error, firebrick.StateError) and '"spawn"' in str(error)
    assert np.array_equal(model.predict(X), expected)


@pytest.fixture
def path(bricks, tmp_path):
    return shutil.copy(bricks[0], tmp_path)


def with_the_old_times(path, other):
    status = os.stat(path)
    shutil.copyfile(other, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncated(path, other):
    os.truncate(path, 100)


@pytest.mark.parametrize("overwrite", [with_the_old_times, truncated])
@pytest.mark.parametrize("rungs", [[], ["page"]])
def test_weights_that_were_overwritten_are_never_used(bricks, path, tmp_path, rungs, overwrite):
    model, unused, trained = (firebrick.load(path, rungs=rungs) for _ in range(3))
    expected, plain = model.predict(X), firebrick.load(bricks[0])
    assert use(trained) == use(plain)
    overwrite(path, bricks[1])
    for call in (
        lambda: model.predict(X),
        lambda: unused.predict(X),
        lambda: model.clone().train_step(X, Y),
        model.state_dict,
        lambda: model.save(tmp_path / "saved.brick"),
    ):
        with pytest.raises(firebrick.BrickError, match=r"since it was (loaded|opened)"):
            call()
    assert use(trained) == use(plain)
    shutil.copyfile(bricks[0], path)
    assert np.array_equal(model.predict(X), expected)


def before_the_kernels(monkeypatch, action):
    run = BoundProgram.run
    monkeypatch.setattr(
        BoundProgram, "run", lambda *given: (monkeypatch.undo(), action(), run(*given))
    )


def test_a_writer_waits_for_the_call_that_is_under_way(bricks, path, monkeypatch):
    expected = (model := firebrick.load(path)).predict(X)
    writer = threading.Thread(target=shutil.copyfile, args=(bricks[1], path))
    was_waiting = []

    def start_writing():
        writer.start()
        writer.join(0.3)
        was_waiting.append(writer.is_alive())

    before_the_kernels(monkeypatch, start_writing)
    # Once the call has let go of its lease, the writer can be first.
    with contextlib.suppress(firebrick.BrickError):
        assert np.array_equal(model.predict(X), expected)
    writer.join()
    assert was_waiting == [True]


def test_without_a_lease_a_write_during_the_call_is_noticed(bricks, path, monkeypatch):
    def not_the_owner(*_):
        raise PermissionError

    (model := firebrick.load(path)).predict(X)
    monkeypatch.setattr(fcntl, "fcntl", not_the_owner)
    before_the_kernels(monkeypatch, lambda: shutil.copyfile(bricks[1], path))
    with pytest.raises(firebrick.BrickError, match="since it was loaded"):
        model.predict(X)


def test_a_brick_that_is_open_for_writing_is_copied(path):
    expected = (model := firebrick.load(path)).predict(X)
    assert session_of(model).placement.mapping
    with open(path, "r+b") as file:
        assert np.array_equal(model.predict(X), expected)
        file.truncate(0)
        assert np.array_equal(model.predict(X), expected)
