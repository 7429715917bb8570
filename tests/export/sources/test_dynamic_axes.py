"""ONNX files and .pt2 archives with dynamic axes, against ONNX Runtime and eager torch."""

import random

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.pipeline import plan_recipe
from firebrick.export.frontends import onnx as onnx_import
from firebrick.export.frontends import pt2
from firebrick.export.frontends.onnx.source import model_recipe
from firebrick.runtime.execution.shapes import InputShapes
from firebrick.runtime.model import poison_arenas
from firebrick.tools.narrowing import narrowed
from tests.support.architectures import config_of
from tests.support.compare import compiled
from tests.support.onnx_models import assert_matches_runtime, model_of, randn

slow = pytest.mark.slow
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "zeros": [0],
    "ones": [1],
    "twos": [2],
    "last": [-1],
    "end": [2**63 - 1],
    "start": [-(2**63)],
    "empty": np.float32([]),
}
# Each takes x[rows, 2, height, width], whose sizes are also `n`, `h` and `w`, as vectors.
GRAPHS = {
    "reshape": """area = Mul (h, w)  s = Concat <axis = 0> (zeros, last, area)
        y = Reshape (x, s)""",
    "expand": """s = Concat <axis = 0> (n, last, h, w)  rank = Shape (s)
        fill = ConstantOfShape <value = int64[1] {1}> (rank)  minus = Mul (fill, last)
        kept = Equal (s, minus)  t = Where (kept, fill, s)
        r = ReduceSum (x, twos)  y = Expand (r, t)""",
    "range": """k = Gather (shape, three)  r = Range (one, k, two)
        f = Cast <to = 1> (r)
        all = Range (zero, k, one)  g = Cast <to = 1> (all)  y = Concat <axis = 0> (f, g)""",
    "halves": """half = Div (h, twos)  a = Slice (x, half, end, twos)
        b = Slice (x, zeros, half, twos)
        c = Slice (x, last, start, twos, last)  y = Concat <axis = 2> (a, b, c)""",
    "root": """f = Cast <to = 1> (w)  r = Sqrt (f)  count = Size (x)  c = Cast <to = 1> (count)
        d = Div (x, r)  y = Add (d, c)""",
    "float32 sizes": """f = Cast <to = 1> (w)  share = Constant <value_float = 0.7> ()
        m = Mul (f, share)  floor = Floor (m)  k = Cast <to = 7> (floor)
        y = Slice (x, zeros, k, last)""",
    "pad to a multiple": """four = Constant <value_ints = [4]> ()  over = Mod (w, four)
        lack = Sub (four, over)  more = Mod (lack, four)  p = Concat <axis = 0> (ones, more)
        y = Pad (x, p, "", last)""",
    "tile": """r = Concat <axis = 0> (ones, n, ones, twos)  y = Tile (x, r)""",
    "if": """k = Gather (shape, zero)  single = Equal (k, one)
        y = If (single) <then_branch = a () => (float[] p) { p = Neg (x) },
            else_branch = b () => (float[] q) { q = Relu (x) }>""",
    "if of shapes": """wide = Greater (w, h)
        k = If (wide) <then_branch = a () => (int64[1] p) { p = Identity (h) },
            else_branch = b () => (int64[1] q) { q = Identity (w) }>
        y = Slice (x, zeros, k, last)""",
    "shape as a result": "area = ReduceProd (shape)  y = Concat <axis = 0> (shape, area)",
}
SLOW_GRAPHS = {
    **{
        f"pad {mode}": f"""p = Constant <value_ints = [2, 1]> ()
            y = Pad <mode = "{mode}"> (x, p, "", last)"""
        for mode in ("reflect", "edge", "wrap")
    },
    **{
        f"resize {mode} by scales": f"""s = Constant <value_floats = [1.0, 1.0, 2.0, 0.7]> ()
            y = Resize <mode = "{mode}"> (x, "", s)"""
        for mode in ("nearest", "linear", "cubic")
    },
    "resize to sizes": """s = Concat <axis = 0> (n, twos, w, h)
        y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners">
            (x, "", "", s)""",
    "same": """y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, kernel)""",
    "transposed": "y = ConvTranspose <strides = [2, 2], pads = [1, 0, 0, 1]> (x, kernel)",
    "max pool": "y = MaxPool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1> (x)",
    "average pool": """y = AveragePool <kernel_shape = [3, 3], strides = [2, 1],
        pads = [1, 1, 1, 1]> (x)""",
    "instance norm": """s = Constant <value_floats = [1.0, 2.0]> ()
        y = InstanceNormalization (x, s, s)""",
    "split": """a, b = Split <axis = 3, num_outputs = 2> (x)  y = Concat <axis = 3> (b, a)""",
    "triangle": """s = Concat <axis = 0> (h, w)  z = ConstantOfShape (s)  e = EyeLike (z)
        t = Trilu (x)  y = Add (t, e)""",
    "last element": "k = Gather (shape, three)  at = Sub (k, one)  y = Gather <axis = 3> (x, at)",
    "scan": """first = ReduceSum <keepdims = 0> (x, twos)
        total, y = Scan <num_scan_inputs = 1, scan_input_axes = [2], scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[N, 2, W] old, float[N, 2, W] row)
            => (float[N, 2, W] new, float[N, 2, W] out)
            { new = Add (old, row)  out = Tanh (new) }> (first, x)""",
    "loop": """k = Gather (shape, two)  go = Constant <value = bool {1}> ()
        final, y = Loop (k, go, x) <body = b (int64 i, bool on, float[] old)
            => (bool still, float[] new, float[] out)
            { still = Identity (on)  new = Tanh (old)  out = Gather <axis = 2> (new, i) }>""",
    "loop that stops": """k = Gather (shape, two)  go = Constant <value = bool {1}> ()
        y = Loop (k, go, x) <body = b (int64 i, bool on, float[] old) => (bool still, float[] new)
            { still = Less (i, three)  new = Tanh (old) }>""",
}
RANGES = [range(1, 4), 2, range(3, 14), range(3, 22)]


def graph_of(body):
    sizes = " ".join(
        f"{name} = Shape <start = {at}, end = {at + 1}> (x)"
        for name, at in (("n", 0), ("h", 2), ("w", 3))
    )
    text = f"(float[N, 2, H, W] x) => (y) {{ shape = Shape (x)  {sizes}  {body} }}"
    return model_of(text, 19, kernel=randn(2, 2, 3, 3), **CONSTANTS)


def lengths_of(recipe):
    """What each axis of each input takes, once the recipe is built."""
    (program,) = plan_recipe(narrowed(recipe)).manifest["predict"]["programs"]
    return [[axis.lengths for axis in axes] for axes in InputShapes(program).axes]


def exactly(size):
    return range(size, size + 1)


@pytest.mark.parametrize("graphs", [GRAPHS, pytest.param(SLOW_GRAPHS, marks=slow)])
def test_ops_and_shape_arithmetic_follow_free_sizes(graphs):
    models = {name: graph_of(body) for name, body in graphs.items()}
    recipes = [model_recipe(model, {"x": RANGES}) for model in models.values()]
    methods = {
        name: firebrick.Method(
            lambda modules, x, at=at: modules[at](x),
            each.inputs,
            dynamic_shapes=each.dynamic_shapes,
        )
        for at, (name, each) in enumerate(zip(models, recipes, strict=True))
    }
    brick = compiled(firebrick.Recipe(nn.ModuleList(x.model for x in recipes), methods=methods))
    poison_arenas(brick)
    draw = random.Random(0)
    # In float32, 10 * 0.7 is 7. In float64 it is just below.
    shapes = [(1, 2, 3, 3), (3, 2, 13, 21), (2, 2, 4, 10), (1, 2, 10, 20)]
    shapes += [(draw.randint(1, 3), 2, draw.randint(3, 13), draw.randint(3, 21)) for _ in range(4)]
    for name, model in models.items():
        for shape in shapes:
            try:
                assert_matches_runtime(brick.methods[name], model, {"x": randn(*shape)})
            except AssertionError as error:
                raise AssertionError(f"{name} at {shape}") from error


SUM = "(float[{}] a, float[{}] b) => (y) {{ y = {} (a, b) }}"


@pytest.mark.parametrize(
    ("a", "b", "op", "given", "expected"),
    [
        (
            "n, m",
            "n, 1",
            "Add",
            {"a": [range(2, 6), 3]},
            [[range(2, 6), exactly(3)], [range(2, 6), exactly(1)]],
        ),
        ("n", "n", "Add", {"b": [5]}, [[exactly(5)]] * 2),
        ("N", "N", "Add", {"a": [range(16, 65, 16)]}, [[range(16, 65, 16)]] * 2),
        ("?", "?", "Add", {"b": [range(1, 9)]}, [[range(1, 9)]] * 2),
        (
            "n",
            '"2*n + 1"',
            "Concat <axis = 0>",
            {"b": [range(2, 11)]},
            [[range(1, 5)], [range(3, 10, 2)]],
        ),
        (
            "n",
            "m",
            "Concat <axis = 0>",
            {"a": [range(4)], "b": [range(1, 4)]},
            [[range(4)], [range(1, 4)]],
        ),
    ],
)
def test_the_given_shapes_reach_every_axis_of_one_size(a, b, op, given, expected):
    assert lengths_of(model_recipe(model_of(SUM.format(a, b, op)), given)) == expected


@pytest.mark.parametrize(
    ("axes", "flag"),
    [("time, batch", "1..512,1..32"), ("?, 3, ?, ?", "1..16,3,1..256,1..256")],
)
def test_an_axis_without_a_bound_gets_one_and_says_so(axes, flag):
    with pytest.warns(UserWarning, match=f"as with --shape x={flag}"):
        model_recipe(model_of(f"(float[{axes}] x) => (y) {{ y = Neg (x) }}"), {})


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"a": [range(1, 5), 2], "b": [range(1, 6), 2]}, "where n is 1..4"),
        ({"a": [3, range(1, 5)]}, r"is \[3, 1..4\]; it must be \['n', 2\]"),
        ({"a": [range(5, 1), 2]}, "ranges that rise"),
        ({"a": [1.5, 2]}, "it must be"),
    ],
)
def test_bad_shapes_are_explained(given, problem):
    with pytest.raises(firebrick.BuildError, match=problem):
        model_recipe(model_of(SUM.format("n, 2", "n, 2", "Add")), given)


@pytest.mark.filterwarnings("ignore:The file does not bound")
def test_a_default_range_is_narrowed_and_a_given_one_is_refused():
    text = """(float[1, length] x) => (y) {
        n = Shape <start = 1> (x)  kept = Slice (positions, zeros, n)  y = Add (x, kept)
    }"""
    model = model_of(text, positions=randn(40), zeros=[0])
    with pytest.warns(UserWarning, match="length only from 1 to 40"):
        assert lengths_of(model_recipe(model, {})) == [[exactly(1), range(1, 41)]]
    with pytest.raises(firebrick.UnsupportedError, match=r"(?s)node 'y' \(Add\).*min=1, max=40"):
        lengths_of(model_recipe(model, {"x": [1, range(1, 64)]}))


def test_a_branch_on_a_size_that_changes_the_shape_is_refused():
    text = """(float[rows, 3] x) => (y) {
        n = Shape <end = 1> (x)  single = Equal (n, ones)
        y = If (single) <then_branch = a () => (float[] p) { p = Squeeze (x, zeros) },
            else_branch = b () => (float[] q) { q = Identity (x) }>
    }"""
    with pytest.raises(firebrick.UnsupportedError, match="min=2, max=8"):
        plan_recipe(model_recipe(model_of(text, ones=[1], zeros=[0]), {"x": [range(1, 9), 3]}))


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.AutoModel.from_config(config_of("bert"))

    def forward(self, ids, mask):
        return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state

    @staticmethod
    def inputs(rows, length, _):
        mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
        return {"ids": torch.randint(50, (rows, length)), "mask": mask.long()}


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.down, self.head = nn.Sequential(*layers), nn.Linear(4, 2)

    def forward(self, x):
        small = self.down(x)
        large = nn.functional.interpolate(small, x.shape[2:], mode="bilinear")
        return large, self.head(small.mean((2, 3)))

    @staticmethod
    def inputs(rows, height, width):
        return {"x": torch.randn(rows, height, width, 3).permute(0, 3, 1, 2).contiguous()}


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]

    @staticmethod
    def inputs(rows, length, _):
        return {"x": torch.randn(rows, length, 3)}


SIZES = [(1, 8, 8), (4, 40, 40), (3, 9, 23), (2, 17, 12)]


def free_axes(kind):
    """By input, the name of each free axis."""
    one, other = (kind.inputs(*sizes) for sizes in ((2, 9, 11), (3, 11, 14)))
    names = {1: "rows", 2: "first", 3: "second"}
    return {
        key: {
            at: names[b - a]
            for at, (a, b) in enumerate(zip(x.shape, other[key].shape, strict=True))
            if a != b
        }
        for key, x in one.items()
    }


DIMS = {"rows": Dim("rows", max=4), **{x: Dim(x, min=8, max=40) for x in ("first", "second")}}


def dynamic_shapes(kind):
    return {
        key: {at: DIMS[name] for at, name in axes.items()} for key, axes in free_axes(kind).items()
    }


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [Bert, Cnn, Lstm])
def test_files_of_both_of_torchs_exporters(kind, dynamo, tmp_path):
    model, example, path = kind().eval(), kind.inputs(2, 12, 14), tmp_path / "model.onnx"
    free = {"dynamic_shapes": dynamic_shapes(kind)} if dynamo else {"dynamic_axes": free_axes(kind)}
    arguments = tuple(example.values())
    torch.onnx.export(model, arguments, path, input_names=list(example), dynamo=dynamo, **free)
    name, first = next(iter(example.items()))
    ranges = {key: range(max(dim.min, 1), dim.max + 1) for key, dim in DIMS.items()}
    axes = free_axes(kind)[name]
    shape = [ranges[axes[at]] if at in axes else size for at, size in enumerate(first.shape)]
    brick = firebrick.load(firebrick.build(onnx_import.recipe(path, {name: shape}), tmp_path / "b"))
    for sizes in SIZES:
        inputs = {key: x.numpy() for key, x in kind.inputs(*sizes).items()}
        assert_matches_runtime(brick.predict, onnx.load(path), inputs)


def archive(folder, model, example, dynamic_shapes, *, has_example=True):
    program = torch.export.export(model, (), example, dynamic_shapes=dynamic_shapes)
    program.example_inputs = program.example_inputs if has_example else None
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def assert_matches_eager(brick, model, inputs):
    with torch.no_grad():
        expected = model(**inputs)
    found = torch.utils._pytree.tree_map(torch.from_numpy, brick.predict(**inputs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@slow
@pytest.mark.parametrize("kind", [Bert, Cnn])
def test_archives_of_whole_models(kind, tmp_path):
    model = kind().eval()
    path = archive(tmp_path, model, kind.inputs(2, 12, 14), dynamic_shapes(kind))
    brick = firebrick.load(firebrick.build(pt2.recipe(path), tmp_path / "brick"))
    for sizes in SIZES:
        assert_matches_eager(brick, model, kind.inputs(*sizes))


class Pairs(nn.Module):
    def forward(self, x, longer):
        pairs = longer[:, 1:].reshape(x.shape[0], -1, 2)
        return (pairs.sum(2) + x + torch.arange(x.shape[1])) / x.shape[1]


def pairs(rows, n):
    return {"longer": torch.randn(rows, 2 * n + 1), "x": torch.randn(rows, n)}


@pytest.mark.parametrize("has_example", [True, pytest.param(False, marks=slow)])
def test_an_archive_keeps_its_ranges_and_derived_sizes(has_example, tmp_path):
    rows, n = Dim("rows"), Dim("n", min=3, max=9)
    free = {"longer": {0: rows, 1: 2 * n + 1}, "x": {0: rows, 1: n}}
    path = archive(tmp_path, Pairs(), pairs(2, 4), free, has_example=has_example)
    with pytest.warns(UserWarning, match="longer=1..32,7..19:2 --shape x=1..32,3..9"):
        brick = compiled(pt2.recipe(path))
    for sizes in (1, 3), (32, 9), (5, 6):
        assert_matches_eager(brick, Pairs(), pairs(*sizes))
    with pytest.raises(firebrick.ShapeError, match=r"is 21, but .* is at most 19"):
        brick.predict(**pairs(2, 10))
    given = pt2.recipe(path, {"x": [range(1, 100), 5]})
    assert lengths_of(given) == [[range(1, 100), exactly(11)], [range(1, 100), exactly(5)]]
    with pytest.raises(firebrick.BuildError, match="from 3 to 9"):
        pt2.recipe(path, {"x": [2, range(1, 9)]})
