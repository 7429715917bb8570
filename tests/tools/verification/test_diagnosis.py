"""Planted faults: each is caught, blamed on the right stage, and traced to its line."""

import itertools
import json
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.lowering import program
from firebrick.compile.lowering.context import RULES
from firebrick.export.decompositions import table
from firebrick.export.optimizers import expressions, operations, tracing
from firebrick.export.overrides.table import OVERRIDES
from firebrick.tools.verification.diagnosis import diagnosis
from tests.support.correct_models import mse, supervised

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.first(x)
        x = self.norm(x)
        x = torch.tanh(x)
        x = torch.cos(x)
        return self.last(x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(6))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def training(model, *batch, loss=mse):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return firebrick.Recipe(model, train=firebrick.Objective(loss, batch, optimizer))


def net():
    return training(Net(), torch.randn(16, 4), torch.randn(16, 2))


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    monkeypatch.setattr(table, "_USERS", {})


@pytest.fixture
def missed(tmp_path):
    def run(recipe, **options):
        brick = firebrick.build(recipe, tmp_path / "faulty.brick", check=False, golden=False)
        report = firebrick.verify(brick, recipe, reproducer=tmp_path / "shown", **options)
        assert not report.ok
        assert "stopped" not in report.finding.reason, report
        return report

    return run


def code_at(finding):
    return Path(finding.file).read_text().splitlines()[finding.line - 1].strip()


def exit_status(finding):
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(finding.reproducer, run_name="__main__")
    return stopped.value.code


def test_a_wrong_decomposition(missed, tmp_path):
    firebrick.register_decomposition(aten.tanh)(lambda x: 2 * torch.sigmoid(2.01 * x) - 1)
    report = missed(net())
    finding = report.finding
    assert (finding.blame, finding.op) == ("capture", "aten.tanh")
    assert "decomposition" in finding.reason
    assert code_at(finding) == "x = torch.tanh(x)"
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["finding"]["op"] == "aten.tanh"
    assert {path.name for path in (tmp_path / "shown").iterdir()} == {"reproduce.py", "data.npz"}
    table._USERS.clear()
    assert exit_status(finding) == 1


def test_a_backward_decomposition_off_by_one_percent(missed):
    firebrick.register_decomposition(aten.tanh_backward)(lambda g, y: 1.01 * g * (1 - y * y))
    report = missed(net())
    assert {each.kind for each in report.failures} == {"gradient"}
    assert (report.finding.blame, report.finding.op) == ("capture", "aten.tanh_backward")
    assert code_at(report.finding) == "x = torch.tanh(x)"
    assert "backward" in report.finding.place


def test_a_traced_gradient_off_by_one_percent(missed, monkeypatch):
    monkeypatch.setitem(OVERRIDES, torch.cos, lambda x: (x + 0.01 * (x - x.detach())).cos())
    report = missed(net())
    assert {each.kind for each in report.failures} == {"gradient"}
    assert report.finding.blame == "capture"
    assert code_at(report.finding) in ("x = torch.cos(x)", "x = torch.tanh(x)")
    assert "backward" in report.finding.place
    assert exit_status(report.finding) == 1


def test_stale_batch_norm_statistics(missed, monkeypatch):
    def stale(x, mean, variance, *args, **kwargs):
        return F.batch_norm(x, mean.clone(), variance.clone(), *args, **kwargs)

    monkeypatch.setitem(OVERRIDES, F.batch_norm, stale)
    report = missed(net())
    assert {each.name for each in report.failures} == {"norm.running_mean", "norm.running_var"}
    assert report.finding.blame == "capture"
    assert code_at(report.finding) == "x = self.norm(x)"
    assert exit_status(report.finding) == 1


@pytest.mark.parametrize(
    "example",
    [
        torch.linspace(-1, 1, 6),
        torch.zeros(3, 6),
        torch.ones(3, 6),
        torch.ones(3, 6, dtype=torch.bool),
        torch.zeros(3, 6, dtype=torch.int64),
        torch.eye(6),
        torch.tensor(3),
    ],
    ids=["floats", "zeros", "ones", "mask", "ids", "identity", "timestep"],
)
def test_a_baked_in_input(missed, monkeypatch, example):
    def scaled(model, x, scale):
        x = x + model.gain
        return torch.multiply(x, scale)

    frozen = example.clone()
    monkeypatch.setitem(OVERRIDES, torch.multiply, lambda x, _: x * frozen)
    report = missed(firebrick.Recipe(Function(scaled), (torch.randn(6), example)), steps=2)
    assert [each.step for each in report.failures] == [2]
    assert report.finding.blame == "capture"
    assert "never reads inputs1" in report.finding.reason
    assert code_at(report.finding) == "return torch.multiply(x, scale)"


def test_a_wrong_kernel(missed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(RULES, aten.cos, RULES[aten.sin])
        finding = missed(net()).finding
        assert (finding.blame, finding.op) == ("compiler", "aten.cos")
        assert code_at(finding) == "x = torch.cos(x)"
        assert exit_status(finding) == 1
    assert exit_status(finding) == 0


def test_a_fault_that_needs_two_ops_together(missed, monkeypatch):
    def chain(model, x):
        x = (x * model.gain).tanh().exp()
        x = x.cos()
        return x.abs() + 1

    lower_graph = program.lower_graph

    def faulty(schedule, graph, *args):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            if node.args[0].target is aten.exp.default:
                node.target = aten.sin.default
        return lower_graph(schedule, graph, *args)

    monkeypatch.setattr(program, "lower_graph", faulty)
    finding = missed(firebrick.Recipe(Function(chain), (torch.randn(6),))).finding
    assert (finding.blame, code_at(finding)) == ("compiler", "x = x.cos()")
    assert "show it: aten.exp, aten.cos." in finding.reason


@pytest.mark.slow
@pytest.mark.parametrize("op", ["mul", "addcmul", "addcdiv"])
def test_a_wrong_optimizer_coefficient(missed, monkeypatch, op):
    formula = operations._FORMULAS[op]

    def faulty(*operands):
        factor = operations._times(operands[-1], expressions.constant(1 - 1e-3))
        return formula(*operands[:-1], factor)

    with monkeypatch.context() as patch:
        patch.setitem(operations._FORMULAS, op, faulty)
        patch.setattr(tracing, "_TORCHS_OWN", {})
        report = missed(net())
        assert {each.kind for each in report.failures} == {"weight"}
        assert report.finding.blame == "optimizer"
        assert exit_status(report.finding) == 1
    assert exit_status(report.finding) == 0


@pytest.fixture
def unguarded(monkeypatch):
    """Capture refuses Python state by itself; verify is the second line of defence."""
    monkeypatch.setattr("firebrick.export.capture.capture.check_side_effects", lambda *_: None)
    monkeypatch.setattr(
        "firebrick.export.python_state.outside.Outside._stand_in", lambda *given: given[-1]
    )


def test_a_python_counter(missed, unguarded):
    def counting(model, x):
        model.calls += 1
        x = x * model.gain
        return x * (1 + model.calls / 100)

    model = Function(counting)
    model.calls = 0
    finding = missed(training(model, torch.randn(6), torch.randn(6))).finding
    assert finding.blame == "capture"
    assert "attribute calls" in finding.reason
    assert "model.calls / 100" in code_at(finding)
    assert model.calls == 0


def test_a_counter_outside_the_model_does_not_widen_the_tolerance(missed, unguarded):
    calls = itertools.count()

    def counting(model, x):
        return x * model.gain * (1 + next(calls) / 100)

    finding = missed(firebrick.Recipe(Function(counting), (torch.randn(6),))).finding
    assert finding.blame == "capture"
    assert "next(calls)" in code_at(finding)


def test_a_hidden_state_kept_in_a_plain_attribute(missed, unguarded):
    def recurrent(model, x):
        model.hidden = x if model.hidden is None else model.hidden + x
        return model.hidden * model.gain

    model = Function(recurrent)
    model.hidden = None
    finding = missed(firebrick.Recipe(model, (torch.randn(6),))).finding
    assert "attribute hidden" in finding.reason
    assert "model.hidden + x" in code_at(finding)


def test_a_python_constant_that_goes_stale(missed, unguarded):
    def counting(model, x):
        model.calls += 1
        return {"y": x * model.gain, "calls": model.calls}

    model = Function(counting)
    model.calls = 0
    first = missed(firebrick.Recipe(model, (torch.randn(6),))).failures[0]
    assert (first.name, first.remark) == ("output.calls", "1 in place of 2")


@pytest.mark.parametrize("bound", [0.0, 0.3])
def test_a_fault_at_an_exact_tie_is_not_taken_for_a_kink(missed, bound):
    """Any perturbation of the weights would move this one off its tie."""

    def gated(model, x):
        return F.threshold(x * model.gain, bound, 0.0)

    firebrick.register_decomposition(aten.threshold_backward)(lambda g, x, at: g * (x >= at))
    model, x = Function(gated), torch.tensor([1.0, 2, -1, 1, 3, 1])
    model.gain.data[0] = bound
    finding = missed(training(model, x, torch.randn(6)), steps=1).finding
    assert finding.op == "aten.threshold_backward"


def test_a_fault_at_a_tie_between_inputs(missed):
    def larger(model, a, b):
        return torch.maximum(a * model.gain, b * model.gain)

    firebrick.register_decomposition(aten.maximum)(lambda a, b: a * (a >= b) + b * (b >= a))
    a, b = torch.randn(2, 6)
    b[2] = a[2]
    assert missed(firebrick.Recipe(Function(larger), (a, b)), steps=1).finding.op == "aten.maximum"


def test_a_fault_in_only_one_real_batch(missed):
    firebrick.register_decomposition(aten.tanh)(lambda x: 2 * torch.sigmoid(2 * x.clamp(max=3)) - 1)
    model, calm = Function(lambda model, x: torch.tanh(x * model.gain)), torch.rand(4, 6)
    spiked = calm.index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(4.0))
    report = missed(firebrick.Recipe(model, (calm,)), batches=[(-calm,), (spiked,), (calm / 2,)])
    assert [(each.step, each.ok) for each in report.comparisons] == [
        (1, True),
        (2, True),
        (3, False),
        (4, True),
    ]


def test_a_small_fault_is_not_lost_among_real_kinks(missed):
    """Half the units sit within rounding of zero, so eager itself is sensitive here."""
    firebrick.register_decomposition(aten.tanh_backward)(lambda g, y: 1.01 * g * (1 - y * y))
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2), nn.Tanh())
    x, y = torch.randn(64, 8), torch.randn(64, 2)
    model[0].bias.data[:8] -= model[0](x)[0, :8].detach()
    assert missed(supervised(model, mse, x, y), steps=1).finding.blame == "capture"


def test_a_failed_build_explains_itself_and_leaves_nothing(tmp_path):
    firebrick.register_decomposition(aten.tanh)(lambda x: x.clamp(-1, 1))
    with pytest.raises(firebrick.VerificationError, match=r"torch\.tanh\(x\)") as caught:
        firebrick.build(net(), tmp_path / "net.brick")
    assert list(tmp_path.iterdir()) == []
    assert caught.value.report.finding.reproducer in str(caught.value)
    assert exit_status(caught.value.report.finding) == 1


def test_a_diagnosis_that_crashes_does_not_hide_the_miss(tmp_path, monkeypatch):
    firebrick.register_decomposition(aten.tanh)(lambda x: x.clamp(-1, 1))
    monkeypatch.setattr(diagnosis, "each_op", lambda *_: 1 / 0)
    with pytest.raises(firebrick.VerificationError, match="ZeroDivisionError") as caught:
        firebrick.build(net(), tmp_path / "net.brick")
    assert caught.value.report.finding.blame == "unknown"
    assert caught.value.report.failures[0].name == "loss"


@pytest.mark.slow
def test_a_wrong_decomposition_is_named_however_many_kinks_follow_it(tmp_path):
    firebrick.register_decomposition(aten.silu_backward)(
        lambda g, x: 1.01 * g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    )
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.SiLU())
    for _ in range(24):
        model.extend([nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()])
    recipe = training(model, torch.randn(8, 3, 32, 32), torch.randn(8, 16, 32, 32))
    with pytest.raises(firebrick.VerificationError) as caught:
        firebrick.build(recipe, tmp_path / "deep.brick")
    finding = caught.value.report.finding
    assert (finding.blame, finding.op) == ("capture", "aten.silu_backward")
