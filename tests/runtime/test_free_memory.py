"""The ladder and the arena under calls of changing size."""

import logging
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from torch.export import Dim

import firebrick
from firebrick.runtime.execution.layout import total, union
from firebrick.runtime.memory.placement import Placement
from firebrick.runtime.model import session_of
from tests.support.compare import compiled, everything
from tests.support.free_models import LONGEST, MOST_ROWS, free_recipe, free_tagger, ragged

LIMIT = 6_000_000
MEASURING = """
import sys, numpy as np, firebrick
def status(name):
    return 1024 * int(open("/proc/self/status").read().split(name)[1].split()[0])
def step(rows, length):
    model.train_step(*np.ones((2, rows, length), int))
model = firebrick.load(sys.argv[1], threads=2, memory_limit=sys.argv[2])
step(1, 1)
before = status("VmRSS:")
for size in eval(sys.argv[3]):
    step(*size)
print(status("VmHWM:") - before, model.memory.planned_peak)
"""
CRAMPED = """
import resource, sys, numpy as np, psutil, firebrick
model = firebrick.load(sys.argv[1], threads=1)
most = psutil.Process().memory_info().data + int(float(sys.argv[2]))
resource.setrlimit(resource.RLIMIT_DATA, (most, most))
try:
    model.train_step(*np.ones((2, 3, 5), int))
    print(bool(model.memory.rungs), model.step_count)
except MemoryError as error:
    print(type(error).__name__, model.step_count)
"""


def held(model):
    return session_of(model).budget.held()


def test_ranges_join_as_sets_of_bytes_do():
    rng = np.random.default_rng(0)
    for count in range(30):
        starts = rng.integers(100, size=count)
        ranges = np.stack([starts, starts + rng.integers(1, 9, count)], 1)
        covered, joined = {n for a, b in ranges for n in range(a, b)}, union(ranges)
        assert [n for a, b in joined for n in range(a, b)] == sorted(covered)
        assert total(joined) == len(covered)


def test_each_call_takes_the_fastest_rungs_that_fit_it(caplog):
    model, ample = free_tagger(memory_limit=LIMIT), free_tagger()
    assert model.memory.rungs == [] and ample.memory.planned_peak > 20 * LIMIT
    exact = [((3, 5), []), ((30, 64), ["recompute"]), ((2, 9), []), ((60, 32), ["recompute"])]
    for size, rungs in exact:
        assert model.train_step(*ragged(*size)).loss == ample.train_step(*ragged(*size)).loss
        assert model.memory.rungs == rungs
        assert held(model) <= model.memory.planned_peak <= LIMIT
    assert everything(model) == everything(ample)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    steps = [each.train_step(*ragged(61, 100)) for each in (model, ample)]
    assert steps[0].grad_norm == pytest.approx(steps[1].grad_norm, 1e-5)
    assert "micro-batch" in model.memory.rungs and held(model) <= LIMIT


def test_a_call_that_cannot_fit_changes_nothing_and_smaller_ones_go_on():
    model = free_tagger(memory_limit="1.2MB")
    model.train_step(*ragged(2, 5))
    before = everything(model)
    with pytest.raises(firebrick.MemoryLimitError, match="at rows=64, length=512") as caught:
        model.train_step(*ragged(MOST_ROWS, LONGEST))
    assert everything(model) == before and not model.train_step(*ragged(3, 4)).skipped
    model.memory.limit = caught.value.needed
    assert not model.train_step(*ragged(MOST_ROWS, LONGEST)).skipped
    with pytest.raises(firebrick.MemoryLimitError, match="at rows=1, length=1"):
        free_tagger(memory_limit=1000)


def test_a_lower_limit_takes_back_what_larger_calls_touched():
    model = free_tagger()
    model.train_step(*ragged(32, 200))
    assert held(model) > 3 * LIMIT
    model.memory.limit = 700_000  # too little for that call on any rung
    assert held(model) <= 700_000
    model.train_step(*ragged(1, 3))
    assert model.memory.rungs == []


def test_predict_takes_smaller_pieces_before_it_pages():
    model, tokens = free_tagger(memory_limit="2MB"), ragged(MOST_ROWS, 100)[0]
    np.testing.assert_allclose(model.predict(tokens), free_tagger().predict(tokens), 1e-5, 1e-5)
    assert model.memory.rungs == [] and held(model) <= 2e6


def test_ample_memory_neither_plans_again_nor_faults_pages():
    model, sizes = free_tagger(), [(16, 100), (1, 3), (40, 40), (7, 9)]
    for size in sizes:
        model.train_step(*ragged(*size))
    batches = [[x.numpy() for x in ragged(*size)] for size in [*sizes, (5, 50), (9, 77)]]
    with mock.patch.object(Placement, "settle", side_effect=AssertionError):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for batch in batches:
            model.train_step(*batch)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 200


def test_clones_in_threads_share_the_limit_over_changing_sizes():
    sizes = [(3, 5), (20, 40), (30, 64), (1, 9), (12, 70)]

    def train(model):
        losses = []
        for size in sizes:
            losses.append(model.train_step(*ragged(*size)).loss)
            assert held(model) <= model.memory.limit
        return losses

    model = free_tagger(memory_limit=LIMIT + 1_000_000)
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(train, [model.clone() for _ in range(3)])] == [train(free_tagger())] * 3


@pytest.mark.parametrize(
    ("limit", "sizes", "most"),
    [
        ("1GB", [(1, 5), (2, 8), (1, 30)], 2e6),
        ("40MB", [(64, 100), (8, 512), (64, 512), (3, 3), (20, 100), (60, 200), (64, 30)], 43e6),
    ],
)
def test_the_resident_size_follows_the_calls(limit, sizes, most, tmp_path):
    free_tagger().save(path := tmp_path / "a.brick")
    words = [sys.executable, "-c", MEASURING, path, limit, str(sizes)]
    run = subprocess.run(words, capture_output=True, text=True)
    real, planned = map(int, run.stdout.split() or [run.stderr])
    assert real < most and planned > 0.9 * real


@pytest.mark.parametrize("spare", [120e6, 10e6])
def test_an_arena_that_cannot_be_reserved_counts_whole(spare, tmp_path):
    free_tagger().save(path := tmp_path / "a.brick")
    run = subprocess.run([sys.executable, "-c", CRAMPED, path, str(spare)], capture_output=True)
    expected = b"True 1\n" if spare > 30e6 else b"MemoryLimitError 0\n"
    assert run.stdout == expected, run.stderr


@pytest.mark.slow
@pytest.mark.skipif(
    any(resource.getrlimit(kind)[0] >= 0 for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)),
    reason="the process's address space is limited",
)
def test_a_bound_beyond_the_machine_costs_only_addresses():
    model = compiled(free_recipe(Dim("rows", max=4096), Dim("length", max=16384)))
    steps = [each.train_step(*ragged(3, 5)) for each in (model, free_tagger())]
    assert steps[0].loss == pytest.approx(steps[1].loss, 1e-5)
    assert session_of(model).placement.plan.room.scratch > 2e11 and held(model) < 2e6
