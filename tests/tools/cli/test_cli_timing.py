"""profile and bench. Nothing here asserts a speed."""

import json
import math
from unittest import mock

import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.manifest import BLOCK_ELEMENTS
from firebrick.tools import bench
from firebrick.tools.profiling import Profiler
from tests.support.cli import brick, command, refusal, report, source


def test_a_brick_s_profile_names_its_layers_and_counts_its_work(tmp_path):
    path, trace = brick("classifier"), tmp_path / "trace.json"
    before = path.read_bytes()
    found = report("profile", path, "--seconds", 0, "--trace", trace)
    assert path.read_bytes() == before and "zeros" not in found["said"]
    assert list(found["calls"]) == ["predict", "objective train"]
    assert min(found["peak"].values()) > 0.1
    predict, step = found["calls"].values()
    assert predict["gflops"] * predict["seconds"] * 1e9 == pytest.approx(2 * 8 * (4 * 6 + 6 * 3))
    products = {
        row["kernel"]: row["origin"] for row in predict["kernels"] if "product" in row["kernel"]
    }
    assert "hidden (Linear)" in products["product 8x6 over 4 (tanh)"]
    assert "head (Linear)" in products["product 8x3 over 6"]
    assert {"update", "gradient norm"} <= {row["kernel"] for row in step["kernels"]}
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    assert len(events) == sum(row["count"] for call in (predict, step) for row in call["kernels"])
    assert sum(each["dur"] for each in events) == pytest.approx(
        (predict["kernel_seconds"] + step["kernel_seconds"]) * 1e6
    )


def test_free_sizes_are_profiled_at_the_example_or_as_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = brick("free_classifier")
    for rows, flags in (8, []), (3, ["--size=rows=3"]):
        found = report("profile", path, "--seconds", 0, *flags)
        predict = found["calls"]["predict"]
        assert predict["sizes"] == {"rows": rows} and "zeros" not in found["said"]
        operations = predict["gflops"] * predict["seconds"] * 1e9
        assert operations == pytest.approx(2 * rows * (4 * 6 + 6 * 3))
        assert f"product {rows}x3 over 6" in [row["kernel"] for row in predict["kernels"]]
    assert "rows is from 1 to 8; got 9" in refusal("profile", path, "--size=rows=9")
    assert "choose from ['rows']" in refusal("profile", path, "--size=length=2")
    assert "are fixed" in refusal("profile", brick("classifier"), "--call=train", "--size=rows=2")


def test_a_source_is_profiled_and_an_unknown_call_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command("profile", source("classifier"), "--seconds", 0, "--call", "train", "--top", 2)
    assert done.returncode == 0, done.stderr
    assert "objective train:" in done.stdout and "predict:" not in done.stdout
    assert "['predict', 'train']" in refusal("profile", brick("classifier"), "--call", "decode")


def test_scaling_is_predicted_from_every_workgroup_of_a_whole_step():
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Tanh()), torch.randn(256, 512)
    loss = firebrick.Objective(lambda m, x: m(x).sum(), (x,), torch.optim.SGD(model.parameters()))
    built = compile_recipe(firebrick.Recipe(model, train=loss), ["cpu"])
    (program,) = built.manifest["objectives"]["train"]["gradient"]["programs"]
    timeline = Profiler(built, 1).timeline(lambda model: model.train_step(x), program, 0)
    gradient, norm, update = timeline.submissions
    assert gradient.is_pooled and [len(group) for group in update.groups] == [1]
    assert [group[0].kernel for group in norm.groups] == ["gradient norm", "coefficients"]
    assert len(update.groups[0][0].workgroups) == math.ceil(513 * 512 / BLOCK_ELEMENTS)
    assert min(min(work.workgroups) for work in timeline.dispatches) >= 0 < timeline.python


def test_a_prediction_says_that_it_is_one():
    flags = "profile", brick("classifier"), "--seconds", 0, "--call", "train"
    found = report(*flags, "--scaling", 3, 48, "--bandwidth", 200)["calls"]["objective train"]
    assert found["scaling"]["is_prediction"] and found["scaling"]["losses"]["threads"] == 48
    # This step is too small for the pool.
    speeds = {each["threads"]: each["speed_up"] for each in found["scaling"]["predictions"]}
    assert speeds == pytest.approx({3: 1, 48: 1})
    assert "A prediction, not a measurement" in command(*flags, "--scaling").stdout
    assert "--scaling" in refusal(*flags, "--bandwidth", 200)


def test_blocks_that_share_a_segment_keep_their_own_names():
    blocks = [
        nn.Sequential(*(nn.Linear(8 + n, 8 + (n + 1) % 20) for n in range(20))) for _ in range(8)
    ]
    x = torch.randn(4, 8)
    with mock.patch("firebrick.compile.planning.arena.MOST_JOINED_DISPATCHES", 0):
        built = compile_recipe(firebrick.Recipe(nn.Sequential(*blocks), (x,)), ["cpu"])
    (program,) = built.manifest["predict"]["programs"]
    functions = [segment["function"] for segment in program["schedule"]["segments"]]
    assert len(set(functions)) < len(functions)
    profile = Profiler(built, 1).profile(lambda model: model.predict(x), program, 0)
    layers = [each.origin.split()[-2] for each in profile.dispatches if each.operations]
    assert layers == [f"{block}.{layer}" for block in range(8) for layer in range(20)]


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(bench, "ROUND_SECONDS", 0.01)
    monkeypatch.setattr(bench, "PAUSE_SECONDS", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_bench_gives_every_contender_the_same_calls(short_rounds):
    modes = set()

    def compile_(function):
        def compiled(*args):
            modes.add((len(args), function.args[0].training, torch.is_grad_enabled()))
            return function(*args)

        return compiled

    with mock.patch.object(torch, "compile", compile_):
        calls = report("bench", source("classifier"), "--rounds", 1, "--no-check")["calls"]
    assert modes == {(1, False, False), (2, True, True)}
    assert list(calls) == ["predict", "objective train"]
    for call in calls.values():
        ours, *peers = (
            call[name]["median_seconds"] for name in ("firebrick", "eager", "torch.compile")
        )
        assert call["firebrick"]["speed"] == min(peers) / ours


def test_bench_reports_a_failure_of_torch_compile(short_rounds):
    failing = mock.Mock(side_effect=RuntimeError("no compiler\nat all"))
    with mock.patch.object(torch, "compile", return_value=failing):
        done = command("bench", source("classifier"), "--rounds", 1, "--no-check")
    assert done.returncode == 0 and done.stdout.count("RuntimeError: no compiler") == 2


@pytest.mark.slow
def test_bench_runs_torch_compile(short_rounds):
    calls = report("bench", source("noisy"), "--rounds", 1)["calls"]
    assert all(call["torch.compile"]["median_seconds"] > 0 for call in calls.values())
