"""A second process finds the code of `jit` and of the backend in the cache."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.iree import compiler
from tests.support.cli import ROOT

SECOND = """
import sys
import torch
from firebrick.compile.iree import compiler
from tests.tools.backend import test_processes

compiler.compile_str = lambda *_, **__: sys.exit("IREE's compiler was run")
torch.manual_seed(1)  # for other weights and batches
test_processes.use_everything(sys.argv[1])
"""


class Tagger(nn.Module):
    """Has a loop, attention, random draws, a buffer that it writes and an index that it checks."""

    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Sequential(nn.Conv1d(8, 4, 3, padding=1), nn.BatchNorm1d(4))

    def forward(self, ids):
        return self.head(self.layer(self.lstm(self.table(ids))[0]).mT)


def use_everything(kind):
    """Asserts that compiled code ran. The tagger gets a second length, and so free sizes."""
    model = Tagger() if kind == "tagger" else nn.Linear(3, 3)
    batches = [torch.randint(9, (2, n)) for n in (5, 6)] if kind == "tagger" else [torch.ones(2, 3)]
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), firebrick.backend_stats()

    def loss(x):
        return F.softplus(model(x)).mean()

    @firebrick.jit
    def step(x):
        optimizer.zero_grad()
        loss(x).backward()
        optimizer.step()

    torch.compiler.reset()
    for x in batches:
        torch.compile(loss, backend="firebrick")(x).backward()
    after = firebrick.backend_stats()
    assert after.backward_calls == before.backward_calls + len(batches), after
    optimizer.zero_grad()
    for x in batches * 3:
        step(x)
    fast = firebrick.jit(model.eval())
    with torch.no_grad():
        for x in batches * 2:
            fast(x)
    for stats in step.stats, fast.stats:
        assert stats.hits and not stats.fallbacks, stats


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "tagger"])
def test_a_second_process_never_runs_the_compiler(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runs, compile_str = [], compiler.compile_str
    monkeypatch.setattr(
        compiler, "compile_str", lambda *a, **k: runs.append(1) or compile_str(*a, **k)
    )
    use_everything(kind)
    assert len(runs) >= 4
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": seed}
    subprocess.run([sys.executable, "-c", SECOND, kind], cwd=ROOT, env=environment, check=True)
