"""Arguments and results: nesting, casting, shapes, rows and methods."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.lowering import program
from tests.support.compare import batch, compiled, everything, regressor

Pair = namedtuple("Pair", "low high")


@dataclass
class Reply:
    scores: torch.Tensor
    ends: Pair
    note: str | None = None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear = nn.Embedding(11, 5), nn.Linear(5, 3)

    def forward(self, x, ids):
        return self.linear(x + self.embed(ids))


class Nested(nn.Module):
    def forward(self, parts, scale, mode="sum"):
        left, (right,) = parts["left"], parts["right"]
        scores = (left - 2 * right if mode == "sum" else left * right) * scale
        return Reply(scores, Pair(scores.min(), scores.max())), [scores > 0], {"rows": len(left)}


@pytest.fixture(scope="module")
def tagger():
    module, inputs = Tagger(), (batch(0)[0], torch.arange(8, dtype=torch.int32))
    return compiled(firebrick.Recipe(module, inputs)), module, inputs


@pytest.fixture(scope="module")
def nested():
    example = {
        "parts": {"left": torch.ones(4), "right": [np.ones(4, "f")]},
        "scale": 1.0,
        "mode": "sum",
    }
    return compiled(firebrick.Recipe(Nested(), example))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, ids: (x, ids),
        lambda x, ids: (x.clone().requires_grad_(), ids.long()),
        lambda x, ids: (x.t().contiguous().t(), ids.repeat_interleave(2)[::2]),
        lambda x, ids: (x.double().numpy(), ids.numpy().astype(np.uint8)),
        lambda x, ids: (np.asfortranarray(x), ids.numpy().astype(np.float64)),
        lambda x, ids: (x.numpy().astype(">f4"), ids.numpy().astype(">i8")),
        lambda x, ids: (x.numpy()[::-1].copy()[::-1], ids.tolist()),
        lambda x, ids: (torch._neg_view(-x), ids),
    ],
)
def test_any_form_of_the_same_numbers_gives_the_same_result(tagger, convert):
    model, module, inputs = tagger
    np.testing.assert_allclose(
        model.predict(*convert(*inputs)), module(*inputs).detach(), atol=1e-6
    )


@pytest.mark.parametrize(
    ("x", "ids", "message"),
    [
        (0.0, 2**31, "ids holds 2147483648, which does not fit its int32"),
        (0.0, 1.5, "ids holds 1.5"),
        (0.0, np.nan, "ids holds nan"),
        (1e60, 0, "x holds 1e\\+60, which does not fit its float32"),
        (1j, 0, "x is complex128"),
        ("one", 0, "x must be an array of numbers"),
    ],
)
def test_a_value_that_would_change_is_refused(tagger, x, ids, message):
    with pytest.raises(firebrick.InputError, match=message):
        tagger[0].predict(np.full((8, 5), x), np.full(8, ids))


def test_a_wrong_shape_names_both(tagger):
    with pytest.raises(
        firebrick.ShapeError, match=r"x: float32\[17, 5\].*x: float32\[8, 5\]"
    ) as caught:
        tagger[0].predict(np.zeros((17, 5), "f"), np.zeros(17, int))
    assert "batch_axis=0" in str(caught.value)
    with pytest.raises(firebrick.ShapeError, match=r"x: float32\[5\]"):
        tagger[0].predict(np.zeros(5, "f"), np.zeros(8, "i"))


def test_wrong_arguments_name_both(tagger):
    model, _, (x, ids) = tagger
    np.testing.assert_array_equal(model.predict(ids=ids, x=x), model.predict(x, ids))
    with pytest.raises(
        firebrick.ArgumentError, match=r"got 1 positional argument; .* takes 2: x, ids"
    ):
        model.predict(x)
    with pytest.raises(TypeError, match=r"got 3 positional arguments; .* takes 2"):
        model.predict(x, ids, ids)
    with pytest.raises(firebrick.ArgumentError, match=r"keywords tokens; .* x, ids"):
        model.predict(x, tokens=ids)
    with pytest.raises(firebrick.BrickError, match="cannot train"):
        model.train_step(x, ids)


def test_results_nest_as_the_models_do_and_floats_are_inputs(nested):
    parts = {"right": [torch.randn(4)], "left": torch.randn(4)}
    reply, (positive,), counts = nested.predict(scale=-2.5, mode="sum", parts=parts)
    expected, (expected_positive,), _ = Nested()(parts, -2.5)
    np.testing.assert_allclose(reply.scores, expected.scores, rtol=1e-6)
    np.testing.assert_allclose([reply.ends.low, reply["ends"][1]], list(expected.ends), rtol=1e-6)
    np.testing.assert_array_equal(positive, expected_positive.numpy(), strict=True)
    assert (reply.note, counts) == (None, {"rows": 4})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "product"}, "mode is 'product'; this brick has mode fixed at 'sum'"),
        ({"parts": {"left": np.ones(4)}}, r"has keys \['left'\]; .*\['left', 'right'\]"),
        ({"parts": {"left": np.ones(4), "right": []}}, "parts.right is 0 items; .* takes 1"),
    ],
)
def test_another_constant_or_nesting_is_refused(nested, change, message):
    arguments = {"parts": {"left": np.ones(4), "right": [np.ones(4)]}, "scale": 1.0, "mode": "sum"}
    with pytest.raises(firebrick.ArgumentError, match=message):
        nested.predict(**arguments | change)


def test_shapes_builds_several_and_lists_them():
    module = regressor()
    model = compiled(
        firebrick.Recipe(module, firebrick.Shapes((torch.ones(2, 5),), (torch.ones(3, 4, 5),)))
    )
    for x in (torch.randn(2, 5), torch.randn(3, 4, 5)):
        np.testing.assert_allclose(model.predict(x), module(x).detach(), atol=1e-6)
    with pytest.raises(firebrick.ShapeError, match=r"\[1, 5\].*\[2, 5\]; or .*\[3, 4, 5\]"):
        model.predict(torch.ones(1, 5))


@pytest.mark.parametrize("axis", [0, 1])
def test_batch_axis_serves_any_number_of_rows(axis):
    class Shifted(nn.Module):
        def forward(self, ids, shift):
            return torch.arange(3.0)[ids - 10] + shift

    def example(rows):
        return torch.randint(10, 13, (rows, 2)).movedim(0, axis), 0.25

    model = compiled(
        firebrick.Recipe(Shifted(), firebrick.Shapes(example(3), example(8)), batch_axis=axis)
    )
    for rows in (0, 1, 3, 4, 8, 9, 21):
        ids, _ = example(rows)
        np.testing.assert_array_equal(
            model.predict(ids, 0.5), Shifted()(ids, 0.5).numpy(), strict=True
        )
    with pytest.raises(firebrick.ShapeError):
        model.predict(torch.full((5, 5), 10), 0.5)


def test_batch_axis_is_refused_where_rows_are_not_independent(tmp_path):
    class Pooled(nn.Module):
        def forward(self, x):
            return x.mean()

    with pytest.raises(firebrick.BuildError, match="one row for each"):
        compiled(firebrick.Recipe(Pooled(), batch(0)[:1], batch_axis=0))
    with pytest.raises(firebrick.VerificationError, match="batch_axis"):
        firebrick.build(firebrick.Recipe(nn.Softmax(0), batch(0)[:1], batch_axis=0), tmp_path / "a")


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 100, 4))
        self.register_buffer("length", torch.tensor([0]))

    def append(self, key):
        self.keys[:, self.length] = key * 2
        self.length += 1
        return self.keys.sum(1)


def test_a_methods_writes_commit_on_success_and_only_their_slice(monkeypatch):
    sizes, commit_kernels = [], program.commit_kernels

    def recording(*arguments):
        kernels = commit_kernels(*arguments)
        sizes.extend(kernel.size for kernel in kernels)
        return kernels

    monkeypatch.setattr(program, "commit_kernels", recording)
    module = Cache()
    methods = {"append": firebrick.Method(Cache.append, (torch.ones(2, 1, 4),))}
    model = compiled(firebrick.Recipe(module, methods=methods))
    assert sorted(sizes) == [1, 8]
    for key in torch.randn(100, 2, 1, 4):
        np.testing.assert_allclose(model.methods["append"](key), module.append(key), atol=1e-4)
    before = everything(model)
    with pytest.raises(IndexError):
        model.methods["append"](key)
    assert everything(model) == before


def test_predict_repeats_its_noise_and_a_method_draws_anew():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    x = torch.zeros(6)
    methods = {"sample": firebrick.Method(Noisy.forward, (x,))}
    model = compiled(firebrick.Recipe(Noisy(), (x,), methods=methods))
    first = model.predict(x)
    assert len({model.methods["sample"](x).tobytes() for _ in range(5)}) == 5
    np.testing.assert_array_equal(model.predict(x), first)


def test_buffers_that_swap_read_their_old_values():
    class Swap(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("a", torch.arange(9.0).reshape(3, 3))
            self.register_buffer("b", -torch.arange(9.0).reshape(3, 3))

        def turn(self):
            self.a, self.b = self.b.t(), self.a.flip(0)

    module = Swap()
    model = compiled(firebrick.Recipe(module, methods={"turn": firebrick.Method(Swap.turn, ())}))
    for _ in range(3):
        assert model.methods["turn"]() is module.turn()
        np.testing.assert_equal(
            model.state_dict(), {k: v.numpy() for k, v in module.state_dict().items()}
        )
