"""Exported files, run by the tools that they are for, and torch.export archives as sources."""

import copy
from functools import partial
from pathlib import Path

import iree.runtime
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import firebrick
from firebrick import Method, Objective, Recipe, Shapes
from firebrick.export import onnx_export
from firebrick.export.frontends import pt2
from firebrick.tools.interchange import to_mlir, to_onnx, to_safetensors
from tests.support.compare import compiled, with_gradients
from tests.support.exported import Iree, Lambda, assert_close, run_onnx


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(10, 4), nn.Linear(4, 3)
        self.register_buffer("keep", torch.tensor([True, False, True]))

    def forward(self, batch, scale, mode="sum"):
        x = self.linear(self.embedding(batch["ids"]) + batch["pair"][0] - batch["pair"][1])
        x = x.sum(1) if mode == "sum" else x.mean(1)
        return {"y": x * scale, "positive": (x > 0) & self.keep}


def nested_example(rows=2):
    pair = (torch.randn(rows, 5, 4), torch.randn(rows, 5, 4))
    return {"batch": {"ids": torch.randint(10, (rows, 5)), "pair": pair}, "scale": 0.5}


def cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 5),
    )
    model(torch.randn(8, 3, 8, 8) + 2)
    return model


def test_mlir_predicts_every_shape_and_gives_gradients(tmp_path):
    model, x, y = cnn(), torch.randn(4, 3, 8, 8), torch.randint(5, (4,))
    objective = Objective(
        lambda model, x, y: F.cross_entropy(model(x), y),
        (x, y),
        torch.optim.SGD(model.parameters()),
    )
    module = Iree(Recipe(model, Shapes((x,), (x[:1],)), objective), tmp_path).compile()
    other = copy.deepcopy(model).eval()
    assert_close(module.run("main", [x + 1], 1), other(x + 1))
    assert_close(module.run("main.1", [x[1:2]], 1), other(x[1:2]))
    weights = [
        weight.mul_(1.5).requires_grad_() for weight in other.requires_grad_(False).parameters()
    ]
    loss = F.cross_entropy(other.train()(x), y)
    expected = [loss, *torch.autograd.grad(loss, weights)]
    assert_close(module.run("gradients.train", [*weights, x, y], len(expected)), expected)


def test_mlir_keeps_wide_convolutions_within_the_stack_limit(tmp_path):
    model, x = nn.Conv2d(160, 160, 3, padding=1), torch.randn(2, 160, 24, 23)
    objective = Objective(
        lambda m, x: m(x).square().mean(), (x,), torch.optim.SGD(model.parameters())
    )
    module = Iree(Recipe(model, train=objective), tmp_path).compile()
    loss, weights = objective.loss(model, x), list(model.parameters())
    expected = [loss, *torch.autograd.grad(loss, weights)]
    assert_close(module.run("gradients.train", [*weights, x], len(expected)), expected)


def test_mlir_takes_nested_inputs_and_reports_a_bad_index(tmp_path):
    model, name = Nested(), 'a "quoted" \\ näme'
    method = Method(lambda model, x: model.linear(x), (torch.randn(4),))
    module = Iree(Recipe(model, nested_example(), methods={name: method}), tmp_path).compile()
    call = nested_example() | {"scale": torch.tensor(3.0)}
    assert_close(module.run("main", tree_leaves(call), 2), model(**call))
    assert_close(module.run(f"method.{name}", method.inputs, 1), model.linear(*method.inputs))
    call["batch"]["ids"][0, 0] = 10
    with pytest.raises(RuntimeError, match="OUT_OF_RANGE"):
        module.run("main", tree_leaves(call), 2)


@pytest.mark.parametrize("width", [64, pytest.param(512, marks=pytest.mark.slow)])
def test_mlir_keeps_attention_and_its_gradients_within_the_stack_limit(width, tmp_path):
    attend = with_gradients(partial(F.scaled_dot_product_attention, is_causal=True))
    model, x = Lambda(lambda x: attend(*x.unbind())), torch.randn(3, 2, 75, width)
    found = Iree(Recipe(model, (x,)), tmp_path).compile().run("main", [x], 4)
    assert_close(found, model(x), atol=1e-4)


def test_mlir_runs_attention_recurrence_and_matmuls_with_a_long_k(tmp_path):
    layers = nn.ModuleList(
        [nn.Linear(1100, 16), nn.TransformerEncoderLayer(16, 2, 32), nn.LSTM(16, 8)]
    ).eval()
    model = Lambda(lambda x: layers[2](layers[1](layers[0](x)))[0])
    model.layers, x = layers, torch.randn(9, 3, 1100)
    assert_close(Iree(Recipe(model, (x,)), tmp_path).compile().run("main", [x], 1), model(x))


def test_mlir_keeps_buffers_and_runs_loops_and_draws_as_a_brick_does(tmp_path):
    def step(model, x):
        def body(h, row):
            h = torch.tanh(model(h) + row)
            return h, h * 2

        last, rows = firebrick.scan(body, model.memory, x)
        model.memory.copy_(last)
        return rows + torch.arange(0.5, 1.3, 0.2), F.dropout(x, 0.5)

    model, x = nn.Linear(4, 4), torch.randn(40, 4)
    model.register_buffer("memory", torch.randn(4))
    recipe = Recipe(model, methods={"step": Method(step, (x,))})
    Iree(recipe, tmp_path).compile()
    module = iree.runtime.load_vm_flatbuffer_file(str(tmp_path / "model.vmfb"), driver="local-sync")
    brick = compiled(recipe)
    for counter in (1, 2):
        rows, dropped = (
            y.to_host() for y in module["method.step"](x.numpy(), np.int64([0, counter]))
        )
        with torch.no_grad():
            assert_close(rows, step(model, x)[0])
        assert np.array_equal(dropped, brick.methods["step"](x)[1])


def test_mlir_needs_no_float64_to_be_accurate(tmp_path):
    def functions(model, angle, base, exponent, many):
        return (
            angle.sin(),
            angle.cos(),
            angle.tan(),
            base**exponent,
            many.sum(),
            many[:99].cumsum(0),
        )

    special = torch.tensor([0, -0.0, 1, -1, 2, -3, 0.5, 40, -41, np.inf, -np.inf, np.nan])
    angle = torch.cat([torch.randn(500) * 10.0 ** torch.randint(-5, 38, (500,)), special])
    base = torch.cat([10 ** (torch.rand(500) * 8 - 4), special.repeat(12)])
    exponent = torch.cat([torch.rand(500) * 16 - 8, special.repeat_interleave(12)])
    inputs = angle, base, exponent, torch.full((3_000_001,), 0.1)
    recipe = Recipe(nn.Identity(), methods={"all": Method(functions, inputs)})
    actual = Iree(recipe, tmp_path).compile().run("method.all", inputs, 6)
    expected = [y.float() for y in functions(None, *(x.double() for x in inputs))]
    assert_close(actual, expected, rtol=3e-6, atol=1e-37)


def test_mlir_holds_no_example_and_no_path(tmp_path):
    def written(tensor):
        return tensor.detach().numpy().tobytes()[:8].hex()

    model, example = Nested(), nested_example()
    text = to_mlir(Recipe(model, example), tmp_path / "model.mlir").read_text()
    assert "test_export.py" in text and str(Path(__file__).parent) not in text
    assert written(model.linear.bias) in text and written(example["batch"]["pair"][0]) not in text


@pytest.mark.parametrize(
    ("make", "name", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Dropout()), "input", (1, 6)),
        (cnn, "input", (2, 3, 8, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), "src", (2, 5, 8)),
    ],
    ids=["mlp", "cnn", "transformer"],
)
def test_onnx_matches_for_any_batch_and_leaves_the_model_alone(make, name, shape, tmp_path, capfd):
    model, path = make(), tmp_path / "model.onnx"
    before = copy.deepcopy(model.state_dict())
    to_onnx(Recipe(model, (torch.randn(shape),), batch_axis=0), path)
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [path]
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for rows in (1, 7):
        x = torch.randn(rows, *shape[1:])
        assert_close(run_onnx(path, {name: x}), model.eval()(x))


def test_onnx_lstm(tmp_path):
    model, x = nn.LSTM(4, 6, 2, bidirectional=True), torch.randn(5, 3, 4)
    path = to_onnx(Recipe(model, (torch.zeros_like(x),)), tmp_path / "model.onnx")
    assert_close(run_onnx(path, {"input": x}), model(x))


def test_onnx_names_nested_inputs_and_keeps_floats_free(tmp_path):
    model, example = Nested(), nested_example() | {"mode": "mean"}
    path = to_onnx(Recipe(model, example, batch_axis=0), tmp_path / "model.onnx")
    batch = nested_example(rows=3)["batch"]
    inputs = {"batch.ids": batch["ids"], "scale": np.float32(4)}
    inputs |= {f"batch.pair[{i}]": x for i, x in enumerate(batch["pair"])}
    assert_close(run_onnx(path, inputs), model(batch, 4.0, "mean"))
    assert [value.name for value in onnx.load(path).graph.output] == ["output.y", "output.positive"]


@pytest.mark.parametrize("write", [to_mlir, to_onnx])
def test_a_refused_export_keeps_the_old_file(write, tmp_path, capfd):
    path = tmp_path / "model"
    path.write_text("old")
    recipe = Recipe(Lambda(lambda x: x + 1 if x.sum() > 0 else x), (torch.ones(3),))
    with pytest.raises(firebrick.UnsupportedError):
        write(recipe, path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    assert capfd.readouterr() == ("", "")


def test_onnx_refuses_what_one_file_cannot_hold(tmp_path, monkeypatch):
    model, x, path = nn.Linear(4, 4), torch.ones(2, 4), tmp_path / "model.onnx"
    with pytest.raises(firebrick.BuildError, match="this recipe has 2"):
        to_onnx(Recipe(model, Shapes((x,), (x[:1],))), path)
    with pytest.raises(firebrick.UnsupportedError, match="batch"):
        to_onnx(Recipe(Lambda(lambda x: x.view(int(x.shape[0]), 2, 2)), (x,), batch_axis=0), path)
    monkeypatch.setattr(onnx_export, "LARGEST_FILE", 79)
    with pytest.raises(firebrick.UnsupportedError, match="take 80 bytes"):
        to_onnx(Recipe(model, (x,)), path)


def test_safetensors_loads_back_with_tied_and_16_bit_tensors(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5).bfloat16())
        model[1].weight = model[0].weight
        model.register_buffer("transposed", torch.randn(2, 3).t())
        nn.init.normal_(model[2].weight)
        return model

    model, other = make(), make()
    path = to_safetensors(Recipe(model, (torch.ones(2).long(),)), tmp_path / "model.safetensors")
    other.load_state_dict(safetensors.torch.load_file(path), strict=True)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_pt2_builds_with_its_own_state_names(tmp_path):
    model, x = cnn().eval(), torch.randn(2, 3, 8, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    brick = firebrick.load(firebrick.build(pt2.recipe(tmp_path / "model.pt2"), tmp_path / "brick"))
    assert_close(brick.predict(x + 1), model(x + 1))
    assert brick.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("has_examples", [True, False])
def test_pt2_takes_nested_and_keyword_inputs(has_examples, tmp_path):
    model, keywords = Nested(), {"mode": "mean", "scale": torch.tensor(2.0)}
    program = torch.export.export(model, (nested_example()["batch"],), keywords)
    if not has_examples:
        program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    brick, batch = compiled(pt2.recipe(tmp_path / "model.pt2")), nested_example()["batch"]
    assert_close(brick.predict(batch, scale=3.0, mode="mean"), model(batch, 3.0, "mean"))


def test_pt2_refuses_other_files(tmp_path):
    (tmp_path / "text.pt2").write_text("no archive")
    torch.save({}, tmp_path / "weights.pt2")
    for name in ("text.pt2", "weights.pt2"):
        with pytest.raises(firebrick.BuildError, match=name):
            pt2.recipe(tmp_path / name)
