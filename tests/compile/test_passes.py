"""The pass list, and the verifier that every test's builds go through after each pass."""

import contextvars
from dataclasses import replace

import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.events import observing
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import (
    BOOL,
    FLOAT32,
    INT64,
    Apply,
    Buffer,
    Constant,
    Load,
    Result,
    apply,
)
from firebrick.compile.ir.kernel import MAX_BUFFERS, Kernel, Loop, Matmul, Rows, Sort, Store
from firebrick.compile.ir.printer import Printer, program_text
from firebrick.compile.ir.program import Kind, Program, statements_of
from firebrick.compile.ir.verify import InvalidIRError, verify
from firebrick.compile.passes import pass_list
from firebrick.compile.passes.pass_list import PASSES, Pass, Variant
from firebrick.compile.pipeline import plan_recipe
from tests.support.compare import batch, compiled, mse, regressor

X, Y, OTHER = (Buffer(FLOAT32, 6) for _ in range(3))
WEIGHT, BIAS = (Buffer(FLOAT32, 6, ("state", 0, at)) for at in (0, 64))
MANY = [Buffer(FLOAT32, 6) for _ in range(MAX_BUFFERS)]


def each_of(buffer, offset=0, stride=1):
    return Load(buffer, Affine(offset, (stride,)))


def storing(value, target=Y):
    return Kernel((6,), (Store(each_of(target), value),))


def program_of(*main, commit=()):
    return Program("test", [X, *MANY], [Y], Buffer(BOOL, 0), main, commit)


def matmul(left):
    store = Store(Load(Y, Affine(0, (3, 1))), Result(FLOAT32))
    return Kernel((2, 3), (store,), Matmul((2,), left, Load(WEIGHT, Affine(0, (0, 1, 3)))))


def total(buffers):
    return apply("add", each_of(buffers[0]), total(buffers[1:])) if buffers else each_of(X)


COPY = storing(each_of(X))
BROKEN = {
    "reaches elements 1 to 6 of 6": program_of(storing(each_of(X, 1))),
    "reaches elements -1 to 4 of 6": program_of(storing(each_of(X, 4, -1))),
    "reaches elements 0 to 7 of 6": program_of(COPY, Kernel((2,), (), Sort(4, X, Y))),
    "over 2 axes has an index of 1": program_of(storing(Load(X, Affine(0, (1, 1))))),
    "indirect address is float32": program_of(storing(Load(X, Affine(0, (0,)), each_of(X)))),
    "int64 value is stored as float32": program_of(storing(Constant(1, INT64))),
    "add of float32, int64": program_of(
        storing(Apply("add", (each_of(X), Constant(1, INT64)), FLOAT32))
    ),
    "where of float32": program_of(storing(Apply("where", (each_of(X),) * 3, FLOAT32))),
    "no reduction or matmul": program_of(storing(Result(FLOAT32))),
    "has 34 buffers": program_of(storing(total(MANY))),
    "moves along N": program_of(matmul(Load(X, Affine(0, (1, 1, 1))))),
    "operand has an indirect": program_of(
        matmul(Load(X, Affine(0, (2, 0, 1)), Constant(0, INT64)))
    ),
    "does not start with its rows": program_of(Kernel((2,), (), Rows((COPY,), ()))),
    "read before": program_of(storing(each_of(OTHER)), storing(each_of(X), OTHER)),
    "before anything has written": program_of(
        Loop(2, (storing(each_of(OTHER)), storing(each_of(X), OTHER)))
    ),
    "anything has written it": program_of(Dispatch(COPY, 0, (OTHER, Y))),
    "another dtype or size": program_of(Dispatch(COPY, 0, (X, Buffer(FLOAT32, 5))), COPY),
    "never written": program_of(storing(each_of(X), OTHER)),
    "only commit may": program_of(COPY, storing(each_of(X), WEIGHT)),
    "commit reads state": program_of(COPY, commit=[storing(each_of(BIAS), WEIGHT)]),
    "an index other than": program_of(COPY, commit=[storing(each_of(WEIGHT, 5, -1), WEIGHT)]),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_the_verifier_names_the_rule_that_is_broken(problem):
    for _ in range(2):  # it remembers kernels, and must not remember a broken one as sound
        with pytest.raises(InvalidIRError, match=f"After a pass, in test: .*{problem}"):
            verify(BROKEN[problem], "a pass")


def test_the_verifier_accepts_the_same_statements_when_they_are_sound():
    reverse, product = storing(each_of(X, 5, -1), OTHER), matmul(Load(X, Affine(0, (2, 0, 1))))
    loop = Loop(2, (storing(each_of(OTHER)), storing(each_of(Y), OTHER)))
    program = program_of(reverse, loop, product, commit=[storing(each_of(Y), WEIGHT)])
    verify(program, "a pass")
    with pytest.raises(InvalidIRError, match="read before"):
        verify(replace(program, main=program.main[1:]), "a pass")


def recipe():
    model = regressor()
    objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(model.parameters(), 0.1))
    return firebrick.Recipe(model, batch(0)[:1], objective)


def test_a_faulty_pass_fails_any_test_that_builds_and_is_named(monkeypatch):
    def backwards(program):
        return replace(program, main=statements_of(program.main)[::-1])

    faulty = Pass("backwards", backwards, Variant.ALL)
    monkeypatch.setattr(pass_list, "PASSES", (*PASSES[:2], faulty, *PASSES[2:]))
    with pytest.raises(InvalidIRError, match=r"After backwards, in gradient\.train"):
        plan_recipe(recipe())


def events_of(function, *arguments):
    events = []
    with observing(events.append):
        function(*arguments)
    return events


def test_a_build_goes_through_its_stages_in_order(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12)))
    x, optimizer = torch.randn(256, 64), torch.optim.SGD(model.parameters(), 0.1)
    objective = firebrick.Objective(mse, (x, x.sin()), optimizer, micro_batches=False)
    events = events_of(firebrick.build, firebrick.Recipe(model, train=objective), tmp_path / "b")
    own = [each for each in events if each.subject.startswith("gradient") or not each.subject]
    names = [each.name for each in own if each.within != "check"]
    fast = [
        each.name for each in PASSES if Variant.FAST in each.variants and Kind.CPU in each.kinds
    ]
    recomputing = ["recompute", "buffer-reuse", "hoisting"]
    assert names == ["trace", "lower", "store", *fast, *recomputing, "plan", "check", "write"]
    outermost = [each.name for each in events if not each.within]
    assert outermost[-5:] == ["plan", "generate", "compile", "check", "write"]


def test_an_mlir_export_runs_its_passes_from_the_same_list(tmp_path):
    events = events_of(firebrick.to_mlir, recipe(), tmp_path / "model.mlir")
    expected = [each.name for each in PASSES if Variant.STANDALONE in each.variants]
    assert [each.name for each in events if each.subject == "main"] == expected


class Everything(nn.Module):
    """It gives each pass something to do."""

    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.head = nn.GRU(8, 8), nn.LayerNorm(8), nn.Linear(8, 4096)

    def forward(self, x):
        return self.head(self.norm(self.cell(x)[0])).flatten(0, 1)


@pytest.mark.parametrize(
    "left_out",
    ["chunked-loss", "reduction-fusion", "buffer-reuse"]
    + [pytest.param(each, marks=pytest.mark.slow) for each in ("loop-fusion", "epilogue-fusion")],
)
def test_an_optimisation_changes_the_program_and_not_its_results(left_out, monkeypatch):
    model, x, y = Everything(), torch.randn(8, 64, 8), torch.randint(4096, (512,))

    def loss(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    objective = firebrick.Objective(loss, (x, y), optimizer, micro_batches=False)
    made = firebrick.Recipe(model, train=objective)
    events = [each for each in events_of(plan_recipe, made) if each.subject == "gradient.train"]
    at = [each.name for each in events].index(left_out)
    assert program_text(events[at].result) != program_text(events[at - 1].result)

    monkeypatch.setattr(pass_list, "PASSES", [each for each in PASSES if each.name != left_out])
    found = compiled(made).gradients(x, y).gradients
    loss(model, x, y).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(torch.tensor(found[name]), parameter.grad)


def test_the_printer_shows_a_dispatch_on_the_buffers_that_it_is_given():
    shared = apply("mul", each_of(X, 5, -1), 2.0)
    kernel = replace(storing(apply("add", shared, shared)), location="model.py:3")
    printer = Printer()
    assert [
        *printer.lines([kernel, Dispatch(kernel, 0, (Y, WEIGHT))]),
        *printer.declarations(),
    ] == [
        "elementwise for i0 < 6:  # model.py:3",
        "  t0 = mul(b1[-1*i0 + 5], 2.0)",
        "  b0[i0] = add(t0, t0)",
        "elementwise for i0 < 6:  # model.py:3",
        "  t0 = mul(b0[-1*i0 + 5], 2.0)",
        "  b2[i0] = add(t0, t0)",
        "b0: float32[6]",
        "b1: float32[6]",
        "b2: float32[6] in state bucket 0 at byte 0",
    ]


def test_the_printers_text_grows_with_the_nodes_and_not_with_the_paths():
    value = each_of(X)
    for _ in range(100):
        value = apply("mul", value, value)
    assert len(program_text(program_of(storing(value)))) < 10_000


def test_an_observer_sees_only_its_own_context():
    events = []
    with observing(events.append):
        contextvars.Context().run(plan_recipe, recipe())
        assert not events
        plan_recipe(recipe())
    count = len(events)
    plan_recipe(recipe())
    assert len(events) == count > 0
