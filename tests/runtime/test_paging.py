"""What paging and the reactive ladder promise when the machine says no."""

import json
import os
import resource
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.runtime.state import spill
from tests.support.compare import everything
from tests.support.memory_models import tagged, tagger, wide_recipe

PRELUDE = """
import json, logging, os, resource, sys
import numpy as np, psutil, firebrick
logging.basicConfig(stream=sys.stderr)
brick, folder = sys.argv[1:]
rng = np.random.default_rng(0)
batches = [rng.normal(size=(2, 4, 1024)).astype("f4") for _ in range(4)]
def train(model, batches): return [model.train_step(*batch).loss for batch in batches]
"""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "wide.brick"
    return firebrick.build(wide_recipe(), path, check=False, golden=False)


@pytest.fixture(scope="module")
def losses(wide):
    rng, model = np.random.default_rng(0), firebrick.load(wide)
    return [model.train_step(*rng.normal(size=(2, 4, 1024)).astype("f4")).loss for _ in range(4)]


def child(code, brick, folder):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), brick, folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("limit", "usage"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_a_failed_allocation_steps_down_and_retries(limit, usage, wide, losses, tmp_path):
    run = child(
        f"""
        model = firebrick.load(brick, threads=1, lossy=False, spill_dir=folder)
        most = psutil.Process().memory_info().{usage} + 150_000_000
        resource.setrlimit(resource.{limit}, (most, most))
        print(json.dumps([train(model, batches), model.step_count, model.memory.rungs]))
        """,
        wide,
        tmp_path,
    )
    assert json.loads(run.stdout or "null") == [losses, 4, ["page"]], run.stderr
    assert len(run.stderr.splitlines()) == 1 and "page" in run.stderr


def test_when_no_allocation_succeeds_the_error_has_both_numbers(wide, tmp_path):
    run = child(
        """
        model = firebrick.load(brick, threads=1)
        most = psutil.Process().memory_info().data + 6_000_000
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        try:
            train(model, batches)
        except MemoryError as error:
            print(error.needed > error.limit, model.step_count, error)
        """,
        wide,
        tmp_path,
    )
    assert run.stdout.startswith("True 0 objective train needs at least"), run.stderr


@pytest.mark.parametrize("limit", [60e6, 130e6, 160e6, 1e9])
@pytest.mark.sampled(2)
def test_the_resident_size_follows_the_plan(limit, wide, tmp_path):
    run = child(
        f"""
        def status(name):
            return 1024 * int(open("/proc/self/status").read().split(name)[1].split()[0])
        before = status("VmRSS:")
        model = firebrick.load(brick, threads=2, memory_limit={limit})
        train(model, batches)
        model.save(folder + "/trained.brick")
        model.set_state_chunks(model.state_chunks()) if {limit} < 1e9 else None
        print(status("VmHWM:") - before, model.memory.planned_peak)
        """,
        wide,
        tmp_path,
    )
    real, planned = map(int, run.stdout.split() or [run.stderr])
    assert planned <= limit and 0.9 * planned < real < min(limit, planned + 55e6) + 30e6


@pytest.mark.filterwarnings("ignore:The .*-moments rung")
def test_a_limit_rounds_the_moments_only_on_request(wide, losses):
    limit = int(0.85 * firebrick.load(wide).memory.planned_peak)
    model, lossy = (firebrick.load(wide, memory_limit=limit, lossy=each) for each in (None, True))
    batches = np.random.default_rng(0).normal(size=(3, 2, 4, 1024)).astype("f4")
    assert [model.train_step(*batch).loss for batch in batches] == losses[:3]
    assert (model.memory.rungs, lossy.memory.rungs) == (["page"], ["bf16-moments"])


def test_a_kill_leaves_no_spill_file(wide, tmp_path):
    run = child(
        """
        model = firebrick.load(brick, rungs=["page"], spill_dir=folder)
        train(model, batches[:1])
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        print(sum(link.startswith(folder) for link in links), flush=True)
        os.kill(os.getpid(), 9)
        """,
        wide,
        tmp_path,
    )
    assert (run.returncode, run.stdout, os.listdir(tmp_path)) == (-9, "1\n", [])


def test_a_fork_does_not_write_to_its_parents_spill_file(wide, losses, tmp_path):
    run = child(
        """
        model = firebrick.load(brick, threads=1, rungs=["page"])
        first = train(model, batches[:2])
        if pid := os.fork():
            os.waitpid(pid, 0)
        print(json.dumps(first + train(model, batches[2:])))
        """,
        wide,
        tmp_path,
    )
    assert list(map(json.loads, run.stdout.splitlines())) == [losses] * 2, run.stderr


@pytest.mark.parametrize("room", [0, 70e6, 170e6])
def test_a_full_disk_leaves_the_state_intact(room, wide, losses, tmp_path):
    model = firebrick.load(wide, rungs=["page"], spill_dir=tmp_path)
    batch = np.random.default_rng(0).normal(size=(2, 4, 1024)).astype("f4")
    before, unlimited = everything(model), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), unlimited[1]))
    try:
        with pytest.raises(OSError, match=f"spill file in {tmp_path} cannot grow.*spill_dir"):
            model.train_step(*batch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert everything(model) == before and model.step_count == 0
    assert model.train_step(*batch).loss == losses[0]


@pytest.mark.slow
def test_ctrl_c_waits_for_a_paged_update(monkeypatch):
    model, plain, write = tagger(rungs=["page"]), tagger(), spill.Spilled.write
    for each in (model, plain, plain):
        each.train_step(*tagged(each.step_count))

    def interrupting(store, start, data):
        if store.holders:  # a weight or a moment, not a gradient
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGUSR1)
        write(store, start, data)

    monkeypatch.setattr(spill.Spilled, "write", interrupting)
    former = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.train_step(*tagged(1))
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert everything(model) == everything(plain) and model.step_count == 2


@pytest.mark.slow
def test_zeros_take_no_room_and_offsets_hold_past_2_to_the_31(tmp_path):
    rows, width = 2**22 + 1, 512
    with torch.device("meta"):
        table = nn.Embedding(rows, width)
    recipe = firebrick.Recipe(
        table,
        (torch.tensor([0, 1]),),
        init=lambda m: (m.weight.data.zero_(), m.weight.data[-1].fill_(3)),
    )
    path = firebrick.build(recipe, tmp_path / "huge.brick", check=False, golden=False)
    assert path.stat().st_size > 4 * 2**31 and path.stat().st_blocks * 512 < 4e6
    model = firebrick.load(path, memory_limit="1TB")
    assert model.predict(np.array([rows - 1, rows - 2])).sum(1).tolist() == [3 * width, 0]
