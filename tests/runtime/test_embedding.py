"""The runtime as a guest in someone's process."""

import gc
import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from tests.support.cli import python
from tests.support.compare import everything, mse

# Large enough to be worth the thread pool.
X, Y = np.random.default_rng(0).normal(size=(2, 256, 384)).astype("f")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    module = nn.Linear(384, 384)
    objective = firebrick.Objective(mse, (X, Y), torch.optim.Adam(module.parameters()))
    recipe = firebrick.Recipe(module, (X,), objective)
    return firebrick.build(recipe, tmp_path_factory.mktemp("guest") / "model.brick", check=False)


def trained(model, steps):
    for _ in range(steps):
        model.train_step(X, Y)
    return model


def test_threads_share_a_model_while_others_clone_train_and_close(path):
    model = firebrick.load(path, threads=2)
    states = [everything(trained(model.clone(), steps)) for steps in range(11)]

    def work(number):
        if number % 2:
            model.predict(X)
            return model.train_step(X, Y).skipped
        with model.clone() as clone:
            return everything(trained(clone, 2)) != states[clone.step_count]

    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(work, range(16)))
    assert everything(model) == states[8]


def test_closing_waits_for_calls_and_refuses_later_ones(path):
    model, running = firebrick.load(path, threads=2), threading.Event()
    expected = model.predict(X)

    def serve():
        with pytest.raises(firebrick.StateError, match="closed"):
            while np.array_equal(model.predict(X), expected):
                running.set()

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve) for _ in range(3)]
        running.wait()
        model.close()
        for server in servers:
            server.result()


@pytest.mark.parametrize("rungs", [[], ["page"]])
def test_forked_children_go_on_from_the_parents_state(path, rungs):
    model, fork = (
        trained(firebrick.load(path, threads=1, rungs=rungs), 1),
        multiprocessing.get_context("fork"),
    )
    before, expected = everything(model), everything(trained(firebrick.load(path), 3))

    def child():
        assert everything(trained(model, 2)) == expected

    children = [fork.Process(target=child) for _ in range(2)]
    for each in children:
        each.start()
    for each in children:
        each.join(60)
        each.kill()
    assert [each.exitcode for each in children] == [0, 0]
    assert everything(model) == before


def test_every_call_on_a_closed_model_says_so(path, tmp_path):
    with firebrick.load(path) as model:
        trainer, memory, clone = model.objectives["train"], model.memory, model.clone()
    model.close()
    calls = {
        model.predict: (X,),
        model.load_state_dict: ({}, False),
        model.set_state_chunks: ([], False),
        model.save: (tmp_path / "file",),
        model.save_state: (tmp_path / "file",),
        lambda: memory.rungs: (),
        **dict.fromkeys([trainer.train_step, model.accumulate, model.gradients], (X, Y)),
        **dict.fromkeys([model.apply_gradients, model.zero_grad, model.reset_optimizer], ()),
        **dict.fromkeys([model.clone, model.check, model.state_dict, model.state_chunks], ()),
    }
    for call, arguments in calls.items():
        with pytest.raises(firebrick.StateError, match="closed"):
            call(*arguments)
    assert trained(clone, 1).step_count == 1


def test_arrays_outlive_their_model_and_its_file(path, tmp_path):
    (own := tmp_path / "own.brick").write_bytes(path.read_bytes())
    with firebrick.load(own) as model:
        arrays = [model.predict(X), *model.state_dict().values()]
        arrays += [*model.gradients(X, Y).gradients.values(), next(model.state_chunks())[2]]
        copies = [array.copy() for array in arrays]
    del model
    gc.collect()
    own.write_bytes(b"")
    trained(firebrick.load(path), 1)
    assert all(map(np.array_equal, arrays, copies))


CYCLES = """
import gc, json, sys, time
import firebrick, numpy as np, psutil

path, cycles, *rungs = sys.argv[1:]
process, kept, x = psutil.Process(), [], np.ones((256, 384), "f")

def usage_after(count):
    for _ in range(count):
        with firebrick.load(path, threads=2, rungs=rungs) as model:
            model.train_step(x, x)
            model.predict(x)
    kept.append(model)  # closing is enough, with no help from the collector
    time.sleep(0.2)  # the system counts a joined thread until it has left
    return process.num_threads(), process.num_fds(), process.memory_info().rss

gc.disable()
print(json.dumps([usage_after(20), usage_after(int(cycles))]))
"""


@pytest.mark.parametrize("cycles", [60, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rungs", [[], ["page"]])
@pytest.mark.sampled(2)
def test_loading_and_closing_leave_nothing_behind(path, cycles, rungs):
    """In a process of its own, whose heap has no holes from other tests."""
    done = python("-c", CYCLES, path, cycles, *rungs)
    assert not done.stderr
    before, after = json.loads(done.stdout)
    assert after[0] <= before[0] and after[1] <= before[1]
    assert after[2] - before[2] < 2e6  # one model holds 3 MB


SCRIPT = """
import logging, signal, sys, warnings
import numpy as np

def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    tiny = np.float32(1e-40) * np.float32(0.5)
    return handlers, logging.root.handlers[:], logging.root.level, np.geterr(), tiny > 0

before = settings()
import firebrick

x = np.ones((256, 384), "f")
for options in {"threads": 1}, {"threads": 2}, {"rungs": ["page"]}:
    with firebrick.load(sys.argv[1], **options) as model:
        model.train_step(x, x)
        model.clone().predict(x)
        model.save(sys.argv[2])
assert settings() == before
"""


def test_it_prints_nothing_and_leaves_the_process_as_it_was(path, tmp_path):
    done = python("-c", SCRIPT, path, tmp_path / "saved")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
