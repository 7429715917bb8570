"""The check of calls with free sizes: planted faults, the sizes that it tries, and its goldens."""

import json
import math
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import INT64, Constant, Position, apply, cast
from firebrick.compile.lowering.context import RULES, rule_for
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.goldens import stored_calls
from firebrick.runtime.sizes import is_free
from firebrick.tools.verification import size_plan, verify
from tests.support.correct_models import Function, mse

aten = torch.ops.aten
ROWS, LENGTH = Dim("rows", max=8), Dim("length", max=48)
BOTH = {0: ROWS, 1: LENGTH}


def waves(x):
    y = x.exp() - 1
    y = y.cos()
    return y * 2


def recipe_of(function=waves, shape=(4, 16), free=BOTH, **options):
    example = (torch.randn(shape),)
    return firebrick.Recipe(Function(function), example, dynamic_shapes=(free,), **options)


def wrong_where(condition):
    """A fault in cos where `condition` holds for the expression of the last axis's free size."""

    def fault(context, x, right):
        if not is_free(x.shape[-1]):
            return right
        is_wrong = condition(Constant(x.shape[-1], INT64))
        return apply("where", is_wrong, apply("add", right, 0.01), right)

    return fault


def reads_padding(context, x, right):
    """Multiplies the element past the end by 0, which only a NaN there can show."""
    if not is_free(*x.shape):
        return right
    is_inside = apply("lt", Constant(x.size, INT64), 8 * 48)
    past = replace(context.contiguous(x).load, indirect=cast(is_inside, INT64))
    is_last = apply("eq", Position(Affine.dense(x.shape)), x.size - 1)
    return apply("add", right, apply("where", is_last, apply("mul", past, 0.0), 0.0))


FAULTS = {
    "at 1": (wrong_where(lambda n: apply("eq", n, 1)), lambda n: n == 1),
    "at the bound": (wrong_where(lambda n: apply("eq", n, 48)), lambda n: n == 48),
    "at odd sizes": (
        wrong_where(lambda n: apply("gt", apply("mul", apply("bitwise_and", n, 1), n), 1)),
        lambda n: n % 2 and n > 1,
    ),
    "reads padding": (reads_padding, lambda n: n == 16),
}


@pytest.fixture
def plant(monkeypatch):
    def run(fault):
        rule = rule_for(aten.cos.default)

        def faulty(context, result, x):
            right = rule(context, result, x)
            return LazyValue(right.shape, fault(context, x, right.element))

        monkeypatch.setitem(RULES, aten.cos.default, faulty)

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_build_catches_a_faulty_kernel(name, plant, tmp_path, monkeypatch):
    fault, is_expected = FAULTS[name]
    plant(fault)
    monkeypatch.setattr(verify, "SMALL", 0)  # as few sizes as a large model gets
    monkeypatch.setattr(verify.Verification, "explain", lambda *_, **__: None)
    with pytest.raises(firebrick.VerificationError) as raised:
        firebrick.build(recipe_of(), tmp_path / "faulty.brick")
    (failure,) = raised.value.report.failures
    assert is_expected(failure.sizes["length"])
    assert f"length={failure.sizes['length']}" in str(raised.value)
    assert not (tmp_path / "faulty.brick").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["at odd sizes", "reads padding"])
def test_the_diagnosis_works_at_the_sizes_of_the_miss(name, plant, tmp_path, monkeypatch):
    def exit_status():
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(finding.reproducer, run_name="__main__")
        return stopped.value.code

    plant(FAULTS[name][0])
    recipe = recipe_of(lambda x: waves(x.flatten().sin().view(x.shape)))
    brick = firebrick.build(recipe, tmp_path / "faulty.brick", check=False, golden=False)
    report = firebrick.verify(brick, recipe, reproducer=tmp_path / "shown")
    finding, sizes = report.finding, report.failures[0].sizes
    assert (finding.blame, finding.op) == ("compiler", "aten.cos"), finding
    assert Path(finding.file).read_text().splitlines()[finding.line - 1].strip() == "y = y.cos()"
    assert f"rows={sizes['rows']}, length={sizes['length']}" in finding.reason
    assert exit_status() == 1
    monkeypatch.undo()
    assert exit_status() == 0


def test_numbers_where_eager_raises_for_the_shape_are_a_miss(tmp_path):
    def picky(x):
        if type(x.shape[1]) is int and x.shape[1] == 1:
            raise ValueError("too short")
        return x.cos()

    with pytest.raises(firebrick.VerificationError, match=r"ValueError: too short") as raised:
        firebrick.build(recipe_of(picky), tmp_path / "lenient.brick")
    assert raised.value.report.failures[0].sizes == {"rows": 1, "length": 1}
    assert "ranges that leave those sizes out" in raised.value.report.finding.reason


def test_a_batch_whose_values_eager_refuses_is_no_miss(tmp_path):
    def picky(x):
        if type(x) is torch.Tensor and x.shape != (4, 16):
            raise ValueError("not these")
        return x.cos()

    with pytest.warns(UserWarning, match="takes no batch that was made for predict at other"):
        firebrick.build(recipe_of(picky), tmp_path / "picky.brick")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2))
    x, y, free = torch.randn(6, 4), torch.randn(6, 8), {0: Dim("rows", max=40)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    objective = firebrick.Objective(mse, (x, y), optimizer, dynamic_shapes=(free, free))
    recipe = firebrick.Recipe(model, (x,), objective, dynamic_shapes=(free,), batch_axis=0)
    return firebrick.build(recipe, tmp_path_factory.mktemp("free") / "model.brick"), recipe


def test_reports_the_sizes_that_were_compared(trained):
    given = (torch.randn(17, 4), torch.randn(17, 8))
    report = firebrick.verify(*trained, steps=1, batches=[given])
    assert report.ok and not report.doubts, report
    rows = {call: [each["rows"] for each in sizes] for call, sizes in report.sizes.items()}
    assert {6, 17, 2, 40} < set(rows["train"]) and 1 not in rows["train"]
    assert {6, 1, 40} < set(rows["predict"]) and {6, 17, 1, 40} < set(rows["evaluate"])
    assert "Eager and the brick both refuse train at rows=1 (ValueError" in str(report)
    kinds = {each.kind for each in report.comparisons if each.sizes == {"rows": 40}}
    assert kinds == {"loss", "output", "gradient", "buffer", "norm", "weight"}
    assert json.loads(json.dumps(report.to_json()))["sizes"]["train"][1] == {"rows": 17}
    with pytest.raises(firebrick.InputError, match=r"\[rows, 4\].*rows from 1 to 40"):
        firebrick.verify(*trained, batches=[(torch.randn(41, 4), torch.randn(41, 8))])


def test_goldens_hold_a_small_and_an_odd_size(trained):
    report = firebrick.load(trained[0]).check()
    assert report.ok and not report.doubts, report
    expected = [{"rows": 2}, {"rows": 19}]
    assert report.sizes == dict.fromkeys(["train", "evaluate", "predict"], expected)
    stored = stored_calls(read_brick(trained[0]).attachments)
    assert {len(inputs[0]) for _, inputs in stored} == {2, 19}


def test_costly_bounds_are_taken_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(size_plan, "MOST_OPERATIONS", 10**5)
    free = {0: Dim("rows", max=50), 1: Dim("length", max=200)}
    recipe = recipe_of(lambda x: x @ x.mT, (2, 8, 64), free)
    brick = firebrick.build(recipe, tmp_path / "wide.brick", check=False, golden=False)
    report = firebrick.verify(brick, recipe, steps=1)
    sizes = [tuple(each.values()) for each in report.sizes["predict"]]
    assert report.ok and "each dimension is taken to its own" in str(report)
    assert [max(each) for each in zip(*sizes, strict=True)] == [50, 200]
    assert max(map(math.prod, sizes)) < 50 * 200 / 10
    monkeypatch.setattr(size_plan, "has_room_for", lambda scratch: scratch < 1 << 17)
    report = firebrick.verify(brick, recipe, steps=1)
    assert report.ok and "checked up to length=100, of 200" in str(report)


def test_a_derived_size_follows_its_root(tmp_path):
    n = Dim("n", max=20)
    model = Function(lambda x, y: x[1::2] * y + x[-1])
    example = (torch.randn(9), torch.randn(4))
    recipe = firebrick.Recipe(model, example, dynamic_shapes=({0: 2 * n + 1}, {0: n}))
    brick = firebrick.build(recipe, tmp_path / "derived.brick", check=False, golden=False)
    report = firebrick.verify(brick, recipe, steps=1)
    assert report.ok and {1, 4, 20} < {each["n"] for each in report.sizes["predict"]}


def test_free_rows_that_affect_each_other_have_no_batch_axis(tmp_path):
    recipe = recipe_of(lambda x: x - x.mean(0), batch_axis=0)
    with pytest.raises(firebrick.VerificationError, match="rows affect each other"):
        firebrick.build(recipe, tmp_path / "mixed.brick")


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(3, 4, batch_first=True)

    def forward(self, x, lengths):
        lengths = lengths.sum(1) if lengths.ndim > 1 else lengths
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.recurrent(packed)[0], True)[0]


@pytest.mark.parametrize("as_mask", [False, True])
def test_other_sizes_keep_a_sequence_that_fills_the_input(as_mask, tmp_path):
    lengths = torch.tensor([3, 7, 2, 4])
    given, axes = (torch.arange(7) < lengths[:, None], BOTH) if as_mask else (lengths, {0: ROWS})
    recipe = firebrick.Recipe(Packed(), (torch.randn(4, 7, 3), given), dynamic_shapes=(BOTH, axes))
    report = firebrick.verify(firebrick.build(recipe, tmp_path / "packed.brick"), recipe)
    assert report.ok and not any("no batch" in note for note in report.notes)


def test_gradients_that_vanish_at_one_size_raise_no_alarm(tmp_path):
    """With one key, attention ignores its query."""

    def loss(model, x):
        return nn.functional.scaled_dot_product_attention(model(x), x, x).square().mean()

    net, batch = nn.Linear(8, 8), (torch.randn(3, 5, 8),)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    objective = firebrick.Objective(loss, batch, optimizer, dynamic_shapes=(BOTH,))
    path = firebrick.build(firebrick.Recipe(net, train=objective), tmp_path / "query.brick")
    assert read_brick(path).manifest["verification"] == "verified"


def test_a_range_whose_other_sizes_both_refuse_leaves_no_doubt(tmp_path):
    net, batch = (
        nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)),
        (torch.randn(2, 3),) * 2,
    )
    free = ({0: Dim("rows", max=2)},) * 2
    objective = firebrick.Objective(
        mse, batch, torch.optim.SGD(net.parameters(), 0.01), dynamic_shapes=free
    )
    path = firebrick.build(firebrick.Recipe(net, train=objective), tmp_path / "pair.brick")
    assert read_brick(path).manifest["verification"] == "verified"
