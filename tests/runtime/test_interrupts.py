"""Ctrl-C at any moment leaves a model that works, with each call done whole or not at all."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.runtime.execution.bound_program import BoundProgram
from tests.support.compare import everything, mse
from tests.support.interrupts import X, Y

RUNGS = {
    "none": {"rungs": []},
    "recompute": {"rungs": ["recompute"]},
    "micro-batch": {"rungs": ["micro-batch"]},
    "bf16-moments": {"rungs": ["bf16-moments"]},
    "int8-moments": {"rungs": ["int8-moments"]},
    "page": {"rungs": ["page"]},
    "two-pass": {"rungs": [], "optimizer_in_backward": "two-pass"},
    "one-pass": {"rungs": ["page"], "optimizer_in_backward": "one-pass"},
}


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    torch.manual_seed(0)
    layers = [part for _ in range(9) for part in (nn.Linear(16, 16), nn.Tanh())]
    module = nn.Sequential(nn.Dropout(0.1), *layers)
    module.register_buffer("seen", torch.zeros(16))
    optimizer = torch.optim.AdamW([{"params": layers[0].parameters(), "lr": 1e-4}])
    optimizer.add_param_group({"params": module[2:].parameters()})
    objective = firebrick.Objective(mse, (X, Y), optimizer, batch_weight=lambda x, y: len(x))
    methods = {"count": firebrick.Method(lambda m, row: m.seen.add_(row).sum(), (X[0],))}
    recipe = firebrick.Recipe(module, (X,), objective, methods=methods)
    path = tmp_path_factory.mktemp("interrupts") / "model.brick"
    firebrick.build(recipe, path, check=False, golden=False)
    assert firebrick.load(path, rungs=["recompute"]).memory.planned_peak < (
        firebrick.load(path).memory.planned_peak
    )
    return path


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.sampled(2)
def test_an_interrupted_call_is_done_whole_or_not_at_all(brick, rung, count):
    script = Path(__file__).parents[1] / "support" / "interrupts.py"
    command = [sys.executable, script, brick, str(count), json.dumps(RUNGS[rung])]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    print(rung, outcomes := json.loads(run.stdout))
    assert sum(outcomes.values()) == count
    assert count < 1000 or len(outcomes) == 2, "no interrupt came on one side of an update"


@pytest.mark.parametrize("rung", ["none", "page"])
def test_a_signal_handler_can_save_the_model_that_it_interrupts(brick, rung, tmp_path, monkeypatch):
    model, plain = (firebrick.load(brick, **RUNGS[rung]) for _ in range(2))
    states, check = [everything(plain)], BoundProgram.check
    plain.train_step(X, Y)
    states.append(everything(plain))

    def signalling(bound_program):
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGUSR1)
        check(bound_program)

    monkeypatch.setattr(BoundProgram, "check", signalling)
    former = signal.signal(signal.SIGUSR1, lambda *_: model.save(tmp_path / "saved.brick"))
    try:
        model.train_step(X, Y)
    finally:
        signal.signal(signal.SIGUSR1, former)
    saved = firebrick.load(tmp_path / "saved.brick")
    assert everything(saved) == states[saved.step_count] and everything(model) == states[1]
    assert np.array_equal(model.predict(X), plain.predict(X))
