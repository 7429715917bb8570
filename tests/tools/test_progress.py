"""A build shows its stages on a terminal, and nowhere else."""

import io
import re

import pytest
import torch

import firebrick
from firebrick.tools import progress
from tests.support.compare import batch, mse, regressor


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, path, loss=mse, **options):
    module = regressor()
    objective = firebrick.Objective(loss, batch(0), torch.optim.AdamW(module.parameters()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "DELAY", 0)
        patch.setattr("sys.stderr", stream)
        firebrick.build(firebrick.Recipe(module, train=objective), path, **options)
    return stream.getvalue()


def test_each_stage_gets_one_line_that_ends_complete(tmp_path):
    lines = [line.split("\r")[-1] for line in shown(Terminal(), tmp_path / "a").split("\n")[:-1]]
    stages = ["trace", "optimise", "plan", "generate", "compile", "check", "write"]
    assert [line.split()[1] for line in lines] == stages
    assert re.match(r"\[6/7\] check +100%", lines[5])


@pytest.mark.parametrize("stream, options", [(io.StringIO, {}), (Terminal, {"progress": False})])
def test_a_pipe_or_a_quiet_build_gets_nothing(stream, options, tmp_path):
    assert shown(stream(), tmp_path / "a", check=False, golden=False, **options) == ""


def test_a_failure_ends_its_line(tmp_path):
    with pytest.raises(firebrick.BuildError):
        shown(stream := Terminal(), tmp_path / "a", lambda model, x, y: model(x))
    assert stream.getvalue().endswith("\n") and "100%" not in stream.getvalue()
