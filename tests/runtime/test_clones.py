"""Clones share until they write, and the state streams in and out."""

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.model import session_of
from firebrick.runtime.state.spill import Spilled
from tests.support.compare import everything
from tests.support.memory_models import fresh, tagged, tagger


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.3))
        self.head = nn.Linear(7, 2)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("empty", torch.zeros(0, 2))

    def forward(self, x):
        return self.head(self.body(x)) + self.total.sum()


def batch(seed):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(6, 5)).astype("f4"), generator.normal(size=(6, 2)).astype("f4")


@cache
def counting():
    torch.manual_seed(0)
    module = Counting()

    def objective(parameters):
        loss = lambda model, x, y: F.mse_loss(model(x), y)  # noqa: E731
        return firebrick.Objective(loss, batch(0), torch.optim.AdamW(parameters))

    recipe = firebrick.Recipe(
        module,
        batch(0)[:1],
        {"all": objective(module.parameters()), "head": objective(module.head.parameters())},
        methods={"add": firebrick.Method(lambda m, x: m.total[1:].add_(x).sum(), (1.0,))},
    )
    return compile_recipe(recipe, ["cpu"])


def with_one_changed(model, number):
    state = dict(model.state_dict())
    key = [key for key in state if state[key].dtype == np.float32][number]
    return {key: np.abs(state[key]) + 0.25}


WRITES = {
    "train": lambda model, n: model.objectives["all"].train_step(*batch(n)).loss,
    "train the head": lambda model, n: model.objectives["head"].train_step(*batch(n)).loss,
    "method": lambda model, n: model.methods["add"](n / 8).item(),
    "load": lambda model, n: model.load_state_dict(with_one_changed(model, n), strict=False),
    "chunks": lambda model, n: model.set_state_chunks(
        (name, at, array * 0.5 if name == "head.bias" else array)
        for name, at, array in model.state_chunks()
    ),
    "reset": lambda model, n: model.reset_optimizer(),
    "predict": lambda model, n: model.predict(batch(n)[0]).tobytes(),
    "two halves": lambda model, n: (
        model.objectives["all"].accumulate(*batch(n)).loss,
        model.objectives["all"].apply_gradients().grad_norm,
    ),
}


class Family(RuleBasedStateMachine):
    """Each model is paired with a plain copy, which shares nothing and goes through the same."""

    @initialize(rungs=st.sampled_from([None, ["page"]]), from_file=st.booleans())
    def start(self, rungs, from_file):
        self.folder = tempfile.TemporaryDirectory()
        first = fresh(counting(), rungs=rungs)
        self.pairs = [(self.copy_of(first, rungs=rungs) if from_file else first, fresh(counting()))]

    def copy_of(self, model, **options):
        model.save(path := f"{self.folder.name}/copy.brick")
        return firebrick.load(path, threads=1, **options)

    def pick(self, number):
        return self.pairs[number % len(self.pairs)]

    @precondition(lambda self: len(self.pairs) < 5)
    @rule(number=st.integers(0, 4))
    def clone(self, number):
        model, plain = self.pick(number)
        self.pairs.append((model.clone(), self.copy_of(plain)))

    @rule(
        number=st.integers(0, 4),
        kind=st.sampled_from(list(WRITES)),
        seed=st.integers(0, 7),
    )
    def write(self, number, kind, seed):
        model, plain = self.pick(number)
        assert WRITES[kind](model, seed) == WRITES[kind](plain, seed)

    @precondition(lambda self: len(self.pairs) > 1)
    @rule(number=st.integers(0, 4), closes=st.booleans())
    def let_go(self, number, closes):
        model, _ = self.pairs.pop(number % len(self.pairs))
        if closes:
            model.close()

    @invariant()
    def each_equals_its_plain_copy(self):
        for model, plain in self.pairs:
            assert everything(model) == everything(plain)


Family.TestCase.settings = settings(
    max_examples=20,
    stateful_step_count=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestFamily = Family.TestCase


def own_tensors(model):
    state = session_of(model).state
    return {
        n for n, (bucket, _) in state.places.items() if len(state.storages[bucket].holders) == 1
    }


def test_a_clone_copies_only_what_it_writes():
    model = fresh(counting())
    twin = model.clone()
    twin.predict(batch(0)[0])
    twin.objectives["head"].gradients(*batch(0))
    assert not own_tensors(twin)
    twin.objectives["head"].train_step(*batch(0))
    statistics = {f"body.1.{n}" for n in ("running_mean", "running_var", "num_batches_tracked")}
    assert own_tensors(twin) == {"head.weight", "head.bias"} | statistics


def test_clones_share_the_limit_and_page_each_other_out():
    alone = tagger(lossy=False)
    expected = [alone.train_step(*tagged(seed)).loss for seed in range(2)]
    model = tagger(lossy=False, memory_limit=alone.memory.planned_peak)
    clones, budget = [model.clone() for _ in range(8)], session_of(model).budget
    for seed in range(2):
        for clone in clones:
            assert clone.train_step(*tagged(seed)).loss == pytest.approx(expected[seed], rel=1e-5)
            assert max(budget.held(), clone.memory.planned_peak) <= model.memory.limit
    assert any(type(s) is Spilled for c in clones for s in session_of(c).state.storages.values())


@pytest.mark.parametrize("workspaces", [1, 4])
def test_clones_train_in_parallel_with_as_many_workspaces_as_fit(workspaces):
    alone = tagger(rungs=["page"])
    expected = [alone.train_step(*tagged(seed)).loss for seed in range(4)]
    model = tagger(rungs=["page"], memory_limit=workspaces * alone.memory.planned_peak)
    model.evaluate(*tagged(0))

    def train(clone):
        losses = [clone.train_step(*tagged(seed)).loss for seed in range(4)]
        assert session_of(model).budget.held() <= model.memory.limit
        return losses

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, [model.clone() for _ in range(4)])) == [expected] * 4


@pytest.mark.parametrize("share", [0.9, 1, 2])
def test_clones_in_threads_wait_for_memory_and_get_the_same_bits(share):
    def work(model):
        results = []
        for seed in range(3):
            model.accumulate(*tagged(seed + 5))
            results += model.train_step(*tagged(seed)).loss, model.memory.planned_peak > 0
            with model.clone() as twin:
                results.append(twin.predict(tagged(seed)[0]).tobytes())
            model.load_state_dict(model.state_dict())
        return results, everything(model)

    expected = work(alone := tagger())
    model = tagger(memory_limit=int(share * alone.memory.planned_peak))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [model.clone() for _ in range(4)])) == [expected] * 4


@pytest.mark.parametrize("rungs", [[], ["page"]])
def test_chunks_are_a_snapshot_in_the_order_of_state_dict(rungs):
    model = tagger(rungs=rungs)
    model.train_step(*tagged(0))
    state, chunks = model.state_dict(), model.state_chunks()
    model.train_step(*tagged(1))
    chunks = list(chunks)
    assert [name for name, _, _ in chunks] == [key for key in state if key != "head.weight"]
    assert all(at == 0 and np.array_equal(a, state[name].ravel()) for name, at, a in chunks)
    recut = [
        (n, at, a[at : at + 50].astype(">f8")) for n, _, a in chunks for at in range(0, a.size, 50)
    ]
    model.set_state_chunks(reversed(recut))
    np.testing.assert_equal(model.state_dict(), state)
    model.set_state_chunks([("head.weight", 3, np.float32([7, 8]))], strict=False)
    expected = state["head.weight"].copy()
    expected[0, 3:5] = 7, 8
    assert np.array_equal(model.state_dict()["embedding.weight"], expected)


def failing(chunks):
    yield from chunks[:-1]
    raise ConnectionError("the stream broke")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda chunks: chunks[:-1], "No chunk holds elements 0 to 1 of head.bias"),
        (lambda chunks: [*chunks, chunks[0]], "Two chunks hold"),
        (lambda chunks: [*chunks, ("nothing", 0, np.zeros(1))], "nothing"),
        (lambda chunks: [*chunks[:-1], ("head.bias", 1, np.zeros(2))], "within head.bias"),
        (lambda chunks: [*chunks[:-1], ("head.bias", -1, np.zeros(2))], "within head.bias"),
        (lambda chunks: [*chunks[:-1], ("head.bias", 0, np.zeros((1, 2)))], "1-D"),
        (lambda chunks: [*chunks[:-1], ("head.bias", 0.0, np.zeros(2))], "integer offset"),
        (lambda chunks: [*chunks[:-1], ("head.bias", 0, np.full(2, 1e300))], "does not fit"),
        (failing, "the stream broke"),
    ],
)
def test_setting_chunks_is_all_or_nothing(spoil, message):
    model = fresh(counting())
    before = everything(model)
    with pytest.raises((firebrick.InputError, ConnectionError), match=message):
        model.set_state_chunks(spoil([(n, at, a + 1) for n, at, a in model.state_chunks()]))
    assert everything(model) == before


def test_an_abandoned_stream_holds_nothing():
    model = fresh(counting())
    chunks = model.state_chunks()
    next(chunks)
    assert not own_tensors(model)
    gc.disable()
    try:
        del chunks
        assert own_tensors(model) == session_of(model).state.places.keys()
    finally:
        gc.enable()
