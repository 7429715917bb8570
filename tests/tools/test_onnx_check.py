"""An ONNX file equals the user's model in ONNX Runtime, or is not written."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset18 as op
from torch import nn
from torch.export import Dim

import firebrick
from firebrick import Recipe, Shapes
from firebrick.export.frontends import onnx as onnx_import
from firebrick.export.frontends.flexible import flexible
from firebrick.export.onnx_translations import TRANSLATIONS
from firebrick.tools.cli import main
from tests.support.architectures import config_of
from tests.support.compare import compiled
from tests.support.exported import assert_close, run_onnx

pytestmark = pytest.mark.filterwarnings("error:The check of the ONNX file")
aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *x):
        return self.function(self, *x)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def run(path, *inputs):
    return run_onnx(path, {f"x{number}": x for number, x in enumerate(inputs)})


def refusal(recipe, path, kind=firebrick.VerificationError):
    with pytest.raises(kind) as raised:
        firebrick.to_onnx(recipe, path)
    assert not list(path.parent.iterdir())
    return str(raised.value)


def test_ops_that_torchs_exporter_mistranslates_are_right(path):
    def functions(_, q, mask, bias):
        return (
            F.avg_pool2d(q, 2, divisor_override=1),
            F.avg_pool2d(q, (3, 2), (2, 3), 1, ceil_mode=True, divisor_override=5),
            F.avg_pool3d(q, 2, 1, (0, 1, 1), count_include_pad=False, divisor_override=3),
            F.avg_pool2d(q[0], 3, 2, 1, count_include_pad=False),
            torch.atan2(q * mask[0, :1], q.flip(0)),
            F.logsigmoid(q * 50),
            torch.logaddexp(q * 50, q.flip(0)),
            F.scaled_dot_product_attention(q, q, q, mask),
            F.scaled_dot_product_attention(q, q, q, bias),
        )

    q, mask = torch.randn(2, 2, 6, 8), torch.ones(6, 6, dtype=torch.bool)
    firebrick.to_onnx(Recipe(Net(functions), (q, mask, torch.zeros(6, 6))), path)
    batch = q + 1, mask.tril(-2), torch.randn(6, 6).masked_fill(mask.triu(), -math.inf)
    assert_close(run(path, *batch), functions(None, *batch))


@pytest.mark.parametrize(
    ("translation", "batch"),
    [
        pytest.param(lambda x: op.Mul(op.Tanh(x), 1.001), "predict  1", marks=pytest.mark.slow),
        (lambda x: op.Abs(op.Tanh(x)), "x0 negated"),
        pytest.param(lambda x: op.Tanh(op.Clip(x, -2.0, 2.0)), "times", marks=pytest.mark.slow),
        pytest.param(lambda x: op.Mul(op.Tanh(x), op.Div(x, x)), "with 0", marks=pytest.mark.slow),
    ],
    ids=["always", "negative", "large", "zero"],
)
def test_a_wrong_translation_is_caught(translation, batch, path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, aten.tanh.default, translation)
    assert batch in refusal(Recipe(Net(lambda _, x: x.tanh()), (torch.rand(3, 4),)), path)


def test_a_row_of_padding_is_tried(path, monkeypatch):
    monkeypatch.delitem(TRANSLATIONS, aten.scaled_dot_product_attention.default)
    net = Net(lambda _, q, ids: F.scaled_dot_product_attention(q, q, q, ids[:, None, None] != 0))
    recipe = Recipe(net, (torch.randn(2, 1, 4, 8), torch.randint(1, 50, (2, 4))))
    assert "x1 filled with 0" in refusal(recipe, path)


def test_a_recipe_without_rows_or_results_is_refused(path):
    empty = Recipe(nn.Linear(4, 4), (torch.randn(0, 4),), batch_axis=0)
    assert "no input has rows" in refusal(empty, path, firebrick.BuildError)
    silent = Recipe(Net(lambda _, x: None), (torch.randn(4),))
    assert "returns no tensor" in refusal(silent, path, firebrick.BuildError)


def test_python_state_is_refused_as_by_a_build(path):
    def forward(self, x):
        self.calls += 1
        return x * min(self.calls, 1)

    net = Net(forward, calls=0)
    assert "calls" in refusal(Recipe(net, (torch.randn(3),)), path, firebrick.UnsupportedError)
    assert net.calls == 0


def test_one_row_takes_its_own_branch_and_shares_the_weights(path):
    def forward(self, x, shift):
        y = self.both(x) + shift
        return self.single(y) if x.shape[0] == 1 else y - y.mean(0), x

    net = Net(forward, both=nn.Linear(64, 64), single=nn.Linear(64, 64))
    example = torch.randn(1, 64) + 1234.5
    firebrick.to_onnx(Recipe(net, (example, 0.5), batch_axis=0), path)
    for rows in (1, 2, 9):
        x = torch.randn(rows, 64)
        assert_close(run(path, x, np.float32(2)), net(x, 2.0))
    data = path.read_bytes()
    assert data.count(net.both.weight[3].detach().numpy().tobytes()) == 1
    secrets = [Path(__file__).name, str(Path(torch.__file__).parents[1]), "self.both(x)"]
    assert not any(each.encode() in data for each in secrets)
    assert example.numpy().tobytes()[:8] not in data


@pytest.mark.parametrize(
    ("takes", "rows"),
    [
        (lambda n: n > 40, 41),
        pytest.param(lambda n: n == 700, 700, marks=pytest.mark.slow),
        pytest.param(lambda n: n % 7 == 0, 7, marks=pytest.mark.slow),
    ],
)
def test_a_branch_at_any_other_number_of_rows_is_refused(takes, rows, path):
    net = Net(lambda _, x: x.sin() if takes(x.shape[0]) else x.cos())
    assert f"with {rows} rows" in refusal(Recipe(net, (torch.randn(4, 3),), batch_axis=0), path)


@pytest.mark.slow
def test_a_branch_that_cannot_be_tried_is_refused(path):
    net = Net(lambda _, x: x.sin() if x.shape[0] > 10**9 else x.cos())
    recipe = Recipe(net, (torch.randn(4, 3),), batch_axis=0)
    assert "at 1000000001 rows" in refusal(recipe, path, firebrick.UnsupportedError)


@pytest.mark.slow
def test_an_input_that_is_as_long_as_the_batch_by_chance_stays_whole(path):
    net, table = Net(lambda _, x, table: x @ table), torch.randn(3, 5)
    examples = Shapes((torch.randn(3, 3), table), (torch.randn(6, 3), table))
    firebrick.to_onnx(Recipe(net, examples, batch_axis=0), path)
    assert_close(run(path, x := torch.randn(8, 3), table), x @ table)


@pytest.mark.slow
def test_ties_saturation_and_other_dtypes_raise_no_false_alarm(path):
    def functions(self, x, z, scale):
        scores = self.linear(x)
        return (
            *scores.relu().topk(5),
            scores.argmax(-1),
            (scores - 5).sigmoid(),
            F.layer_norm(scores, (8,)).softmax(-1).squeeze(),
            z * z * scale,
            x.half() * 2,
            x[:, 0] * 0 + (1 - scale),
        )

    example = torch.randn(4, 6), torch.randn(4, 3, dtype=torch.complex64), 0.3
    firebrick.to_onnx(Recipe(Net(functions, linear=nn.Linear(6, 8)), example, batch_axis=0), path)


@pytest.mark.slow
def test_draws_are_compared_by_their_means(path, monkeypatch):
    recipe = Recipe(Net(lambda _, x: (x + torch.randn_like(x), x * 2)), (torch.randn(50),))
    firebrick.to_onnx(recipe, path)
    path.unlink()
    for wrong, message in [
        (lambda x, **_: op.Sub(x, x), "frozen"),
        (lambda x, **_: op.RandomNormalLike(x, mean=5.0), "standard errors"),
    ]:
        monkeypatch.setitem(TRANSLATIONS, aten.randn_like.default, wrong)
        assert message in refusal(recipe, path)


@pytest.mark.slow
def test_a_check_that_could_show_nothing_says_so(path):
    with pytest.warns(UserWarning, match="same on every batch"):
        firebrick.to_onnx(Recipe(Net(lambda _, x: x * 0), (torch.randn(3),)), path)


@pytest.mark.slow
def test_the_command_can_write_what_onnx_runtime_cannot_run(path, capsys):
    (source := path.with_name("wide.py")).write_text(
        "import firebrick, torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return x.sinh()\n"
        "def recipe(): return firebrick.Recipe(Model(), (torch.randn(4).double(),))\n"
    )
    command = ["export", f"{source}:recipe", "-o", str(path)]
    assert (main(command), path.exists()) == (2, False)
    assert "--no-check" in capsys.readouterr().err
    assert main([*command, "--no-check"]) == 0
    assert "Sinh" in [node.op_type for node in onnx.load(path).graph.node]


def pairs(rows, n):
    return torch.randn(rows, n), torch.randn(rows, 2 * n + 1)


def test_free_sizes_become_named_axes_and_come_back_with_their_ranges(path):
    def forward(_, x, longer):
        return (longer[:, 1:].reshape(len(x), -1, 2).sum(2) + x).cumsum(1) / x.shape[1]

    rows, n = Dim("rows", max=5), Dim("n", max=20)
    free = {0: rows, 1: n}, {0: rows, 1: 2 * n + 1}
    firebrick.to_onnx(Recipe(Net(forward), pairs(1, 3), dynamic_shapes=free), path)
    graph = onnx.load(path).graph
    names = [[axis.dim_param for axis in x.type.tensor_type.shape.dim] for x in graph.input]
    assert names == [["rows", "n"], ["rows", "2*n + 1"]]
    brick = compiled(onnx_import.recipe(path))
    for batch in pairs(1, 1), pairs(5, 20), pairs(2, 7):
        assert_close(run(path, *batch), forward(None, *batch))
        assert_close([brick.predict(*batch)], forward(None, *batch))
    with pytest.raises(firebrick.ShapeError, match="at most 20"):
        brick.predict(*pairs(1, 21))


@pytest.mark.slow
@pytest.mark.parametrize(("is_wrong", "size"), [(op.Less, 4), (op.Greater, 39)])
def test_the_check_tries_both_ends_of_a_range(is_wrong, size, path, monkeypatch):
    def translation(x):
        return op.Where(is_wrong(op.Size(x), size), x, op.Tanh(x))

    monkeypatch.setitem(TRANSLATIONS, aten.tanh.default, translation)
    free = ({0: Dim("n", min=3, max=40)},)
    recipe = Recipe(Net(lambda _, x: x.tanh()), (torch.randn(8),), dynamic_shapes=free)
    assert f"with n={3 if size == 4 else 40}" in refusal(recipe, path)


@pytest.mark.slow
def test_an_axis_that_torchs_exporter_fixes_is_refused_unless_firebrick_freed_it(path):
    net, rows = Net(lambda _, x: x / math.sqrt(x.shape[1])), Dim("rows", max=4)
    declared, chosen = Dim("n", max=9), flexible("n", 1, 9, usual=6)
    recipe = Recipe(net, (torch.randn(2, 3),), dynamic_shapes=({0: rows, 1: declared},))
    assert "fixes axis 1 of x0" in refusal(recipe, path, firebrick.UnsupportedError)
    with pytest.warns(UserWarning, match="n fixed at 6"):
        firebrick.to_onnx(replace(recipe, dynamic_shapes=({0: rows, 1: chosen},)), path)
    assert_close(run(path, x := torch.randn(3, 6)), net(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no weights", "error:The model is built with")
@pytest.mark.parametrize(("name", "batch_size"), [("bert", 1), ("llama", 3)])
def test_a_hugging_face_model_takes_any_rows_and_length(name, batch_size, path):
    config_of(name).save_pretrained(path.parent)
    recipe = firebrick.from_huggingface(path.parent, batch_size=batch_size, length=40)
    firebrick.to_onnx(recipe, path)
    brick = compiled(onnx_import.recipe(path, {"input_ids": [range(1, 8), range(1, 41)]}))
    for shape in (1, 1), (7, 40), (2, 9):
        inputs = {key: torch.ones(shape, dtype=torch.int64) for key in recipe.inputs}
        inputs["input_ids"] = torch.randint(50, shape)
        assert_close(run_onnx(path, inputs), recipe.model(**inputs).logits)
        assert_close([brick.predict(**inputs)], recipe.model(**inputs).logits)
