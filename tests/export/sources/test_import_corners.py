"""Imported files on the inputs that their own examples do not show."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.export.frontends import pt2
from firebrick.export.frontends.onnx.source import model_recipe
from tests.support.compare import compiled
from tests.support.onnx_models import assert_interprets, assert_matches_runtime, model_of, randn


def normalised(node, opset, x, **initializers):
    model = model_of(
        f"(float[2, 4, 3, 5] x) => (float[] y) {{ y = {node} }}", opset, **initializers
    )
    return model_recipe(model, {}).model(x)


@pytest.mark.parametrize("opset", [9, 13])
def test_mean_variance_normalisation_keeps_its_digits_beside_a_large_mean(opset):
    x = torch.randn(2, 4, 3, 5) + 5000
    expected = F.batch_norm(x.double(), None, None, training=True, eps=1e-12)
    found = normalised("MeanVarianceNormalization (x)", opset, x)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(("opset", "weights"), [(18, 2), (21, 4)])
def test_group_normalisation_keeps_its_digits_beside_a_large_mean(opset, weights):
    x, w = torch.randn(2, 4, 3, 5) + 5000, torch.rand(weights)
    by_channel = w.double().repeat_interleave(4 // weights)
    found = normalised("GroupNormalization <num_groups = 2> (x, w, w)", opset, x, w=w.numpy())
    np.testing.assert_allclose(
        found, F.group_norm(x.double(), 2, by_channel, by_channel), atol=2e-3
    )


GUARDS = """(float[4] x, int64 i, int64 n) => (float[4] y, int64 q, float total) {
    known = Less (i, four)
    y = If (known) <
        then_branch = a () => (float[4] put) {
            places = Reshape (i, one)
            found = GatherElements (x, places)
            put = ScatterElements (x, places, found) },
        else_branch = b () => (float[4] inner) {
            far = Greater (i, hundred)
            inner = If (far) <
                then_branch = c () => (float[4] never) {
                    beyond = Gather (x, hundred)
                    never = Add (x, beyond) },
                else_branch = d () => (float[4] negated) { negated = Neg (x) }> }>
    divides = Cast <to = 9> (n)
    q = If (divides) <
        then_branch = e () => (int64 both) {
            whole = Div (i, n)
            rest = Mod (i, n)
            both = Add (whole, rest) },
        else_branch = f () => (int64 same) { same = Identity (i) }>
    total, end = Loop (six, known, zero, i) <
        body = body (int64 turn, bool go, float old, int64 at) => (bool on, float new, int64 next) {
            term = Gather (x, at)
            new = Add (old, term)
            next = Add (at, step)
            on = Less (next, four) }>
}"""


def test_a_branch_or_an_iteration_that_is_not_taken_raises_nothing():
    numbers = {"four": 4, "six": 6, "hundred": 100, "one": [1], "step": 1, "zero": np.float32(0)}
    model = model_of(GUARDS, **numbers)
    brick, x = compiled(model_recipe(model, {})), randn(4)
    for i, n in [(0, 3), (2, 0), (9, 2), (3, 0)]:
        assert_matches_runtime(brick.predict, model, {"x": x, "i": np.array(i), "n": np.array(n)})
    for taken_and_wrong in (-5, 101):
        with pytest.raises(IndexError):
            brick.predict(x, np.array(taken_and_wrong), np.array(1))


def test_a_loop_whose_result_grows_with_the_data_is_refused():
    model = model_of(
        """(bool go) => (int64[] all) { all = Loop (six, go) <
            body = body (int64 turn, bool old) => (bool on, int64 seen) {
                on = Identity (old)
                seen = Identity (turn) }> }""",
        six=6,
    )
    with pytest.raises(firebrick.UnsupportedError, match="values of the input 'go'"):
        model_recipe(model, {})


def test_a_made_up_example_is_one_that_the_file_takes():
    model = model_of(
        """(int64[3] types, int64[3] parts, int64[3] years, float[3] x) => (float[3] y) {
            a = Gather (one, types)
            shares = Div (years, parts)
            since = Sub (shares, first)
            b = Gather (four, since)
            c = Acosh (x)
            y = Sum (a, b, c)
        }""",
        one=randn(1),
        four=randn(4),
        first=30,
    )
    pairs = zip(model.graph.input, model_recipe(model, {}).inputs, strict=True)
    inputs = {value.name: x.numpy() for value, x in pairs}
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert np.isfinite(y).all()
    assert_interprets(model, **inputs)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.types = nn.Embedding(1, 4)

    def forward(self, x, types, settings, *, shift):
        y = (x + self.types(types)) / settings["temperature"] + shift
        return y.repeat(settings["copies"], 1) if settings["repeats"] else y


@pytest.mark.parametrize("has_examples", [True, False])
def test_a_pt2_takes_only_the_numbers_that_it_was_exported_with(has_examples, tmp_path):
    model, x, types = Tempered(), torch.randn(3, 4), torch.zeros(3, dtype=torch.int64)
    settings = {"temperature": 0.1, "copies": 2, "repeats": True}
    program = torch.export.export(model, (x, types, settings), {"shift": 1.5})
    if not has_examples:
        program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    brick = firebrick.load(firebrick.build(pt2.recipe(tmp_path / "model.pt2"), tmp_path / "brick"))
    expected = model(x, types, settings, shift=1.5).detach()
    np.testing.assert_allclose(brick.predict(x, types, settings, shift=1.5), expected, rtol=1e-5)
    with pytest.raises(firebrick.InputError, match=r"shift fixed at 1\.5"):
        brick.predict(x, types, settings, shift=2.0)
    for name, other in {"temperature": 0.2, "copies": 3, "repeats": False}.items():
        with pytest.raises(firebrick.InputError, match=name):
            brick.predict(x, types, settings | {name: other}, shift=1.5)
