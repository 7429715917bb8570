"""Each rung of the memory ladder, and how they are chosen."""

import itertools
import json
import logging
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.format.brick import module_name, read_brick
from firebrick.runtime.format.encodings import BF16, INT8, decode, encode
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import INSTANCE_BYTES
from firebrick.runtime.model import session_of
from firebrick.tools.cli import main
from firebrick.tools.cli.plans import plans_of
from tests.support.compare import eager_step, everything
from tests.support.memory_models import Block, fresh, regression_recipe, tagged, tagger

LOSSY = ["bf16-moments", "int8-moments"]
pytestmark = pytest.mark.filterwarnings("ignore:The .*-moments rung")


def train(model, steps=3, first=0):
    results = [model.train_step(*tagged(seed)) for seed in range(first, first + steps)]
    return [(step.loss, step.grad_norm, step.aux["best"].tobytes()) for step in results]


@pytest.mark.parametrize(
    ("rungs", "in_backward", "threads"),
    [
        (["recompute"], None, 1),
        (["page"], None, 1),
        (["recompute", "page"], None, 3),
        ([], "two-pass", 1),
        (["recompute", "page"], "two-pass", 2),
    ],
)
def test_exact_rungs_give_the_same_bits(rungs, in_backward, threads):
    plain, lean = tagger(), tagger(threads, rungs=rungs, optimizer_in_backward=in_backward)
    assert train(lean) == train(plain)
    assert lean.memory.rungs == rungs and plain.memory.rungs == []
    results = []
    for model in (plain, lean):
        model.accumulate(*tagged(5))
        gradients = model.gradients(*tagged(7)).gradients
        model.accumulate(*tagged(6))
        norm = model.apply_gradients(scale=0.5).grad_norm
        arrays = [*gradients.values(), model.predict(tagged(8)[0])]
        results.append((norm, model.evaluate(*tagged(9)).loss, [a.tobytes() for a in arrays]))
    assert results[0] == results[1]
    assert everything(lean) == everything(plain)


class LongSkips(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(16, 0.2) for _ in range(depth))

    def forward(self, x):
        skips = []
        for number, block in enumerate(self.blocks):
            skips += [x] * (number < 2)
            x = block(x)
        return x * skips[0] + skips[1]


class TwoStreams(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(16) for _ in range(depth))

    def forward(self, x):
        a, b = x, x.flip(-1)
        for block in self.blocks:
            a, b = torch.cat([b[:, :8], block(a)[:, 8:]], 1), torch.tanh(a) + 0.5 * b
        return a - b


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LongSkips, TwoStreams])
def test_recomputed_activations_grow_as_the_square_root_of_depth(kind):
    def scratch(depth):
        recipe = regression_recipe(kind(depth), torch.randn(256, 16))
        brick, batch = (
            compile_recipe(firebrick.Recipe(recipe.model, train=recipe.train), ["cpu"]),
            recipe.train.batch,
        )
        plain, lean = (fresh(brick, rungs=r).gradients(*batch) for r in ([], ["recompute"]))
        assert all(np.array_equal(lean.gradients[k], g) for k, g in plain.gradients.items())
        (program,) = brick.manifest["objectives"]["train"]["gradient"]["programs"]
        return np.array([program[name]["scratch_size"] for name in ("schedule", "recompute")])

    plain, lean = scratch(36) / scratch(9)
    assert plain > 4**0.85 and lean < 4**0.6


@pytest.mark.slow
def test_the_module_does_not_grow_with_identical_blocks():
    def size(depth):
        blocks = nn.Sequential(*(Block(32) for _ in range(depth)))
        brick = compile_recipe(regression_recipe(blocks, torch.randn(8, 32)), ["cpu"])
        return sum(each.size for name, each in brick.attachments.items() if "module/" in name)

    # Both have a second schedule, which recomputes, and neither is also compiled whole.
    with mock.patch("firebrick.compile.planning.arena.MOST_JOINED_DISPATCHES", 0):
        assert size(64) < 1.25 * size(16)


@pytest.mark.parametrize("rungs", [["micro-batch"], ["recompute", "micro-batch", "page"]])
def test_pieces_of_a_batch_add_up_to_it_with_uneven_weights_and_dropout(rungs):
    whole, split = tagger(), tagger(rungs=rungs)
    for limit in (split.memory.limit, split.memory.planned_peak - 1):  # the second is a finer split
        split.memory.limit = limit
        expected, got = whole.gradients(*tagged(1)), split.gradients(*tagged(1))
        assert got.loss == pytest.approx(expected.loss, rel=1e-6)
        torch.testing.assert_close(got.gradients, expected.gradients, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(got.aux, expected.aux)
    assert split.train_step(*tagged(2)).grad_norm == pytest.approx(
        whole.train_step(*tagged(2)).grad_norm, rel=1e-5
    )
    before, (tokens, tags) = everything(split), tagged(3)
    tokens[-1, 0] = 1000
    with pytest.raises(IndexError):
        split.train_step(tokens, tags)
    assert everything(split) == before


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.BatchNorm1d(6), "batch statistics"),
        (nn.BatchNorm1d(6, track_running_stats=False), "batch statistics"),
        (Centred(), "rows affect each other"),
    ],
)
@pytest.mark.sampled(2)
def test_batch_statistics_get_no_micro_batch_rung(layer, reason, tmp_path):
    module = nn.Sequential(nn.Linear(5, 6), layer, nn.Tanh())
    recipe = regression_recipe(module, torch.randn(8, 5), batch_weight=lambda x, y: len(x))
    firebrick.build(recipe, tmp_path / "m.brick", check=False, golden=False)
    with pytest.raises(firebrick.InputError, match=reason):
        firebrick.load(tmp_path / "m.brick", rungs=["micro-batch"])


@pytest.mark.parametrize(("rung", "size", "error"), [(LOSSY[0], 4, 0.005), (LOSSY[1], 2.04, 0.03)])
def test_moments_are_converted_and_saved(rung, size, error, tmp_path):
    exact = tagger()
    train(exact)
    exact.save(tmp_path / "exact.brick")
    with pytest.warns(UserWarning, match=rung) as caught:
        lean = firebrick.load(tmp_path / "exact.brick", rungs=[rung])
        train(lean, 1, first=3), train(lean.clone(), 1)
    assert len(caught) == 1
    train(exact, 1, first=3)
    ours, theirs = (session_of(model).state for model in (lean, exact))
    a, b = (np.concatenate([*map(np.ravel, s.named_moments().values())]) for s in (ours, theirs))
    assert np.linalg.norm(a - b) < error * np.linalg.norm(b)
    stored, parameters = (sum(s.size for s in state.moments().values()) for state in (ours, theirs))
    assert stored / (parameters / 8) == pytest.approx(size, abs=0.01)

    lean.save(tmp_path / "lean.brick")
    lean.save_state(tmp_path / "lean.state")
    resumed = [
        firebrick.load(tmp_path / "lean.brick"),
        firebrick.load(tmp_path / "exact.brick", state=tmp_path / "lean.state", threads=1),
        firebrick.load(tmp_path / "lean.brick", rungs=[rung, "page"]),
    ]
    expected = train(lean), everything(lean)
    for model in resumed:
        assert rung in model.memory.rungs and (train(model), everything(model)) == expected
    widened = firebrick.load(tmp_path / "lean.brick", lossy=False)
    assert train(widened)[0] == expected[0][0] and widened.memory.rungs == []


@pytest.mark.parametrize("rung", LOSSY)
def test_rounded_moments_still_decay(rung):
    module = nn.Linear(64, 64, bias=False)
    optimizer, x = torch.optim.Adam(module.parameters(), lr=0), torch.rand(64, 64) + 0.1
    objective = firebrick.Objective(lambda m, x: (m.weight * x).sum(), (x,), optimizer)
    model = fresh(compile_recipe(firebrick.Recipe(module, train=objective), ["cpu"]), rungs=[rung])
    model.train_step(x)
    x_after = torch.zeros(64, 64)
    x_after[:, 0] = 0.05  # holds up each group's scale, so that the others' codes have to fall
    for _ in range(1000):
        model.train_step(x_after)
    (squares,) = (v for k, v in session_of(model).state.named_moments().items() if "_sq" in k)
    expected = 0.001 * x.numpy() ** 2 * 0.999**1000
    assert squares[:, 1:].mean() == pytest.approx(expected[:, 1:].mean(), rel=0.03)


@pytest.mark.parametrize(
    ("encoding", "moment"), list(itertools.product([BF16, INT8], ["signed", "positive"]))
)
def test_converting_keeps_zeros_signs_and_tiny_squares(encoding, moment):
    values = np.float32([0, 1, 0.25, 1e-30, 0.5 if moment == "positive" else -0.5] * 64)
    restored = decode(encode(values, encoding, moment), encoding, moment)[: values.size]
    np.testing.assert_allclose(restored, values, rtol=0.02, atol=1e-9)
    assert not restored[0] and (restored[3] > 0 or moment == "signed")


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
        lambda p: torch.optim.RMSprop(p, 1e-3, momentum=0.5),
        lambda p: torch.optim.RMSprop(p, 1e-3, centered=True),
        lambda p: torch.optim.Adam(p, amsgrad=True),
    ],
)
@pytest.mark.sampled(2)
def test_every_optimizer_follows_eager_on_every_encoding(optimizer):
    torch.manual_seed(0)
    recipe = regression_recipe(nn.Linear(33, 21), torch.randn(16, 33), optimizer)
    brick, batch = compile_recipe(recipe, ["cpu"]), recipe.train.batch
    models = [fresh(brick, rungs=[rung, "page"]) for rung in LOSSY]
    start = models[0].state_dict()["weight"]
    for _ in range(8):
        eager_step(recipe.model, recipe.train.optimizer, batch)
        for model in models:
            model.train_step(*batch)
    expected = recipe.model.weight.detach().numpy()
    for model in models:
        error = np.linalg.norm(model.state_dict()["weight"] - expected)
        assert error < 0.02 * np.linalg.norm(expected - start)


def test_one_pass_clips_by_the_last_norm_and_survives_a_bad_index():
    plain, quick = tagger(), tagger(optimizer_in_backward="one-pass")
    last = None
    for seed in range(3):
        norm = plain.gradients(*tagged(seed)).grad_norm
        plain.accumulate(*tagged(seed))
        plain.objectives["train"].clip_norm = None
        plain.apply_gradients(scale=min(1, 0.5 / ((last or norm) + 1e-6)))
        last = quick.train_step(*tagged(seed)).grad_norm
        assert last == norm
    assert everything(quick) == everything(plain)
    tokens, tags = tagged(0)
    with pytest.raises(IndexError):
        quick.train_step(tokens + 1000, tags)
    assert everything(quick) == everything(plain)


def test_one_pass_that_meets_a_late_nan_is_torn():
    module = nn.Sequential(*(nn.Linear(1100, 1100, bias=False) for _ in range(3)))
    x, optimizer = torch.randn(2, 1100), torch.optim.SGD(module.parameters(), 0.01)

    def loss(model, x, gate):
        return model[1:](torch.where(gate > 0, model[0](x).abs().sqrt(), 0)).square().mean()

    objective = firebrick.Objective(loss, (x, torch.ones(1)), optimizer)
    brick = compile_recipe(firebrick.Recipe(module, train=objective), ["cpu"])
    safe, quick = (fresh(brick, optimizer_in_backward=mode) for mode in ("two-pass", "one-pass"))
    assert safe.memory.planned_peak < fresh(brick).memory.planned_peak + 2 * 1100 * 1100 * 4
    for model in (safe, quick):
        model.train_step(x, torch.ones(1))
    before = everything(safe)
    assert safe.train_step(0 * x, torch.ones(1)).skipped and everything(safe) == before
    with pytest.raises(firebrick.StateError, match="not finite"):
        quick.train_step(0 * x, torch.ones(1))
    with pytest.raises(firebrick.StateError, match="Reload"):
        quick.state_dict()


@pytest.mark.parametrize("lossy", [True, False])
def test_lowering_the_limit_steps_down_with_one_line_each_until_nothing_fits(lossy, caplog):
    model, plain, seen = tagger(lossy=lossy), tagger(), []
    assert train(model, 1) == train(plain, 1)
    with caplog.at_level(logging.WARNING), pytest.raises(MemoryError) as refusal:
        while True:
            model.memory.limit = (limit := model.memory.planned_peak - 1)
            assert model.memory.planned_peak <= limit == model.memory.limit
            seen.append(model.memory.rungs)
            got, expected = (train(each, 1, len(seen))[0][0] for each in (model, plain))
            assert got == pytest.approx(expected, rel=1e-2 if lossy else 1e-4)
    assert seen[0] == ["recompute"] and len(caplog.records) == len(seen)
    assert any(rung in rungs for rungs in seen for rung in LOSSY) == lossy
    assert refusal.value.needed == model.memory.planned_peak == refusal.value.limit + 1
    assert f"{refusal.value.needed} bytes" in str(refusal.value)
    assert not model.train_step(*tagged(0)).skipped and model.step_count == len(seen) + 2


def test_a_limit_that_only_serving_fits_refuses_only_training():
    recipe = regression_recipe(nn.Sequential(*(Block(16) for _ in range(4))), torch.randn(512, 16))
    brick, batch = compile_recipe(recipe, ["cpu"]), recipe.train.batch
    serving = fresh(brick)
    expected = serving.predict(batch[0])
    model = fresh(brick, memory_limit=serving.memory.planned_peak)
    with pytest.raises(firebrick.MemoryLimitError, match=r"objective train needs.*no batch_weight"):
        model.train_step(*batch)
    assert np.array_equal(model.predict(batch[0]), expected) and model.memory.rungs == []
    with pytest.raises(MemoryError, match=r"predict needs at least .* the memory limit is 1 KB"):
        fresh(brick, memory_limit="1kB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "plenty"}, "plenty"),
        ({"memory_limit": -5}, "-5"),
        ({"memory_limit": math.nan}, "nan"),
        ({"memory_limit": True}, "True"),
        ({"rungs": "page"}, "must be a list"),
        ({"rungs": ["swap"]}, "swap"),
        ({"rungs": LOSSY}, "each other"),
        ({"rungs": LOSSY[:1], "lossy": False}, "lossy=False"),
        ({"spill_dir": "/no/such/folder"}, "not a folder"),
        ({"optimizer_in_backward": True}, "two-pass"),
    ],
)
def test_bad_memory_options_are_named(options, message):
    with pytest.raises(firebrick.InputError, match=message):
        tagger(**options)


def test_the_plan_counts_each_instance_of_a_large_module(tmp_path):
    tagger().save(path := tmp_path / "m.brick")
    brick = read_brick(path)

    def code(threads):
        facts = plans_of(brick, threads, {"lossy": False, "rungs": ["page"]})
        return facts["calls"]["objective train"]["parts"].get("code", 0)

    assert code(1) == 0
    (module,) = brick.manifest["modules"]
    brick.attachments[module_name(module["target"])] = Storage(size := 5_000_000)
    # Three more threads for the update, and the pool.
    assert code(1) > size and code(4) - code(1) == 4 * INSTANCE_BYTES * size


def test_inspect_shows_the_plan_that_load_takes(tmp_path, capsys):
    tagger().save(path := str(tmp_path / "m.brick"))
    limit = int(tagger().memory.planned_peak * 0.8)
    assert main(["inspect", path, "--memory-limit", str(limit), "--json", "--threads", "1"]) == 0
    shown = json.loads(capsys.readouterr().out)["memory"]["calls"]["objective train"]
    model = firebrick.load(path, memory_limit=limit, threads=1)
    train(model, 1)
    assert shown["rungs"] == model.memory.rungs != []
    assert shown["planned_peak"] == model.memory.planned_peak
    assert main(["inspect", path, "--memory-limit", "1 kB"]) == 0
    assert "does not fit" in capsys.readouterr().out
