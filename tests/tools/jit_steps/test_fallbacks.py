"""What a compiled step cannot do exactly runs in eager, once, and says why."""

import copy
import gc
import io
import itertools
import logging
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import firebrick
from firebrick.tools.jit.steps import updates
from tests.support.loops import as_in_eager, batch, counts

slow = pytest.mark.slow
log = logging.getLogger("a script")


def training(extra, steps=3, data=batch):
    """A script whose step also calls `extra(loss, x, i, kept)`, and returns what that gives."""

    def script(jit):
        model = nn.Linear(4, 2)
        optimizer = optim.SGD(model.parameters(), 0.1)
        kept = {"list": [], "deque": deque(maxlen=2), "file": io.StringIO(), "array": np.zeros(2)}
        kept |= {"iterator": iter(range(99)), "model": model, "optimizer": optimizer}
        random.seed(0)
        np.random.seed(0)

        @jit
        def step(x, y, i):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            return extra(loss, x, i, kept)

        for i in range(steps):
            x, y = data()
            yield step(x, y, i), model, x
        yield kept["list"], list(kept["deque"]), kept["file"].getvalue(), kept["array"].tolist()

    return script


EFFECTS = {
    "changes kept.list": lambda loss, x, i, kept: kept["list"].append(loss.item()),
    "changes kept.deque": lambda loss, x, i, kept: kept["deque"].append(1),
    "changes kept.array": lambda loss, x, i, kept: kept["array"].__iadd__(1).tolist(),
    "uses a StringIO": lambda loss, x, i, kept: kept["file"].write("a step"),
    "reads kept.iterator": lambda loss, x, i, kept: next(kept["iterator"]),
    "reads time.time": lambda loss, x, i, kept: time.time() > 0,
    "changes random": lambda loss, x, i, kept: random.random(),
    "changes numpy.random": lambda loss, x, i, kept: np.random.rand(),
    "calls torch.save": lambda loss, x, i, kept: torch.save(loss, io.BytesIO()),
    "Python needs a tensor's value": lambda loss, x, i, kept: 1 if loss > 1 else 2,
    "not known until the step has run": lambda loss, x, i, kept: max(loss.item(), 1.0),
    "depends on the data": lambda loss, x, i, kept: x[x > 0],
    "argument": lambda loss, x, i, kept: x.mul_(2),
    "changes an argument in place": lambda loss, x, i, kept: x.data.mul_(2),
    "needs a gradient": lambda loss, x, i, kept: kept["model"](x),
    "seeds torch's generator": lambda loss, x, i, kept: torch.manual_seed(3) and None,
    "cannot be drawn ahead": lambda loss, x, i, kept: torch.poisson(x.abs()),
    "uses SGD.state": lambda loss, x, i, kept: len(kept["optimizer"].state),
    "takes a lock": lambda loss, x, i, kept: threading.Lock().acquire(),
    "uses a Generator": lambda loss, x, i, kept: torch.Generator().manual_seed(0) and None,
    "closure": lambda loss, x, i, kept: kept["optimizer"].step(lambda: 1.5),
}


@pytest.mark.parametrize("reason", EFFECTS)
def test_it_falls_back_with_one_warning(reason, caplog):
    step = as_in_eager(training(EFFECTS[reason]))
    assert counts(step) == (0, 0, 3)
    ((found, count),) = step.stats.reasons.items()
    assert reason in found and count == 3
    assert [record.getMessage() for record in caplog.records] == [
        f"step runs in eager torch: {found}"
    ]


def test_only_the_calls_that_print_or_log_fall_back(capsys, caplog):
    def report(loss, x, i, kept):
        if i % 4 == 0:
            print("step", i)
        if i == 5:
            log.warning("half way")

    step = as_in_eager(training(report, steps=10))
    assert capsys.readouterr().out == "step 0\nstep 4\nstep 8\n" * 2
    assert caplog.messages.count("half way") == 2
    assert counts(step) == (5, 1, 4)


COLLECTED_AT = 0.0


def test_the_collectors_callbacks_are_not_the_functions_side_effects():
    def note_the_time(*_):
        global COLLECTED_AT
        COLLECTED_AT = time.perf_counter()

    thresholds = gc.get_threshold()
    gc.callbacks.append(note_the_time)
    gc.set_threshold(20, 1000, 1000)
    try:
        step = as_in_eager(training(lambda *_: len([[] for _ in range(5000)])))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert counts(step) == (2, 1, 0) and gc.isenabled()


def test_a_refusal_holds_for_other_sizes():
    rows = itertools.cycle(range(2, 14))
    step = as_in_eager(training(lambda loss, *_: bool(loss > 1), 12, lambda: batch(next(rows))))
    assert list(step.stats.reasons.values()) == [12]


def test_a_program_that_differs_from_eager_is_not_used(monkeypatch):
    apply = updates.Cohort.apply

    def wrong(*args):
        coefficients, moments = apply(*args)
        return coefficients * 1.02, moments

    monkeypatch.setattr(updates.Cohort, "apply", wrong)
    step = as_in_eager(training(lambda *_: None))
    assert counts(step) == (0, 0, 3)
    assert "does not equal eager in model.weight" in next(iter(step.stats.reasons))


@slow
def test_a_value_that_needs_a_new_program_on_each_call_stops_being_compiled():
    step = as_in_eager(training(lambda loss, x, i, kept: f"step {min(i, 20)}", steps=140))
    assert counts(step) == (4, 9, 127)
    assert "an argument keeps changing" in next(iter(step.stats.reasons))


@slow
def test_a_bad_batch_raises_eagers_error_and_leaves_what_eager_leaves():
    def script(jit):
        model = nn.Embedding(3, 2)
        optimizer = optim.Adam(model.parameters(), 0.1)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @jit
        def step(ids):
            optimizer.zero_grad()
            (model(ids) + torch.randn(2)).square().sum().backward()
            optimizer.step()
            scheduler.step()

        for last in (3, 2, 1, 3, 2):
            try:
                step(torch.tensor([0, last]))
            except IndexError as error:
                yield str(error)
            yield model, optimizer, scheduler.state_dict()

    assert counts(as_in_eager(script)) == (2, 1, 1)


@slow
def test_tensors_that_share_memory_with_a_trained_one_fall_back():
    def script(jit):
        model = nn.Linear(4, 2)
        optimizer, row = optim.SGD(model.parameters(), 0.1), model.weight.detach()[1]

        @jit
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            return row * 2

        for _ in range(3):
            yield step(batch()[0]), model

    assert "shares memory with" in next(iter(as_in_eager(script).stats.reasons))


@slow
def test_a_scheduler_that_prints_does_so_once_for_each_call(capsys):
    def script(jit):
        model = nn.Linear(4, 2)
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda n: print(n) or 1)

        @jit
        def step(x):
            model(x).sum().backward()
            optimizer.step()
            scheduler.step()

        for _ in range(3):
            yield step(batch()[0]), model

    as_in_eager(script)
    assert capsys.readouterr().out == "0\n1\n2\n3\n" * 2


@slow
def test_a_module_takes_a_memory_limit_too():
    module, x = nn.Linear(300, 300), torch.randn(8, 300)
    with pytest.raises(firebrick.MemoryLimitError, match="limit is 100 KB"):
        firebrick.jit(module, memory_limit="100KB").warm_up(x)
    fast = firebrick.jit(module, memory_limit="1MB")
    with torch.no_grad():
        torch.testing.assert_close([fast(x), fast(x)], [module(x)] * 2)
    assert fast.stats.hits == 1


class Learner:
    def __init__(self):
        self.model = nn.Linear(4, 2)

    @firebrick.jit(cache_size=2)
    def step(self, x):
        """Adds a gradient."""
        self.model(x).sum().backward()


@slow
def test_copies_of_an_object_have_methods_of_their_own():
    first, x = Learner(), batch()[0]
    first.step(x)
    assert first.step.__doc__ == "Adds a gradient." and first.step is first.step
    shallow = copy.copy(first)
    shallow.model = copy.deepcopy(first.model)
    for other in (shallow, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        other.model.zero_grad()
        other.step(x)
        assert counts(other.step) == (0, 1, 0)
        torch.testing.assert_close(other.model.bias.grad, torch.full((2,), 5.0))
    torch.testing.assert_close(first.model.bias.grad, torch.full((2,), 5.0))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (3, {}, "module or a function; got a int"),
        (nn.Linear, {}, "got a class"),
        (len, {"memory_limit": "a lot"}, "memory limit is 'a lot'"),
        (None, {"cache_size": 0}, "cache_size is 0"),
    ],
)
def test_bad_arguments_are_named(target, options, message):
    with pytest.raises(firebrick.InputError, match=f"(?i){message}"):
        firebrick.jit(target, **options)


SCRIPT = """
import torch, firebrick
model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(), torch.nn.Linear(6, 2))
optimizer = torch.optim.AdamW(model.parameters(), float(torch.rand(())))

@firebrick.jit
def step(x):
    global low, high, mean
    low, high, mean = x.min(), x.max(), x.mean(0)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

step(torch.randn(5, 4))
assert step.stats.misses == 1
"""


@slow
def test_a_second_process_finds_its_code_in_the_cache(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    found = []
    for seed in "123":
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, tmp_path / "train.py"], env=variables, check=True)
        files = (path for path in (tmp_path / "cache" / "firebrick").rglob("*") if path.is_file())
        found.append({path: path.stat().st_ino for path in files})
    assert found[0] and found[0] == found[1] == found[2]
