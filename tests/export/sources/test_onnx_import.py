"""ONNX files as sources, against ONNX Runtime and ONNX's own node tests."""

import dataclasses
import random
import re
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import firebrick
from firebrick.export.frontends import onnx as onnx_import
from firebrick.export.frontends.onnx.source import model_recipe
from firebrick.tools.interchange import to_onnx
from scripts import onnx_nodes
from tests.support.cli import ROOT
from tests.support.compare import compiled
from tests.support.onnx_models import assert_interprets, assert_matches_runtime, model_of, randn


def saved(model, folder, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def one_node(kind, opset, inputs, outputs=1, **attributes):
    """The first input is the graph's, and the others are initializers or left out."""
    names = [f"in{at}" * (x is not None) for at, x in enumerate(inputs)]
    node = helper.make_node(kind, names, [f"out{at}" for at in range(outputs)], **attributes)
    graph = helper.make_graph(
        [node],
        "g",
        [helper.make_tensor_value_info("in0", onnx.TensorProto.FLOAT, inputs[0].shape)],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [
            numpy_helper.from_array(np.asarray(x), n)
            for n, x in zip(names, inputs, strict=True)
            if n
        ][1:],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    assert_interprets(model, in0=inputs[0])


def test_a_file_builds_with_its_names_shapes_and_external_weights(tmp_path):
    weights = {"layer.0.weight": randn(12, 300), "layer": randn(300), "training": randn(300)}
    model = model_of(
        """(float[N, 3, 4] "input.1") => (float[N, 300] y, int64[N] best) {
            rows = Shape <end = 1> ("input.1")
            shape = Concat <axis = 0> (rows, rest)
            flat = Reshape ("input.1", shape)
            h = Gemm (flat, "layer.0.weight", layer)
            y = Mul (h, training)
            best = ArgMax <axis = 1, keepdims = 0> (y)
        }""",
        rest=[-1],
        **weights,
    )
    path = saved(model, tmp_path, save_as_external_data=True, location="weights")
    with pytest.raises(firebrick.BuildError, match=r"is \[2, 4, 4\]; it must be \['N', 3, 4\]"):
        onnx_import.recipe(path, {"input.1": [2, 4, 4]})
    with pytest.raises(firebrick.BuildError, match=r"\['x'\].*\['input\.1'\]"):
        onnx_import.recipe(path, {"x": [2, 3, 4]})
    recipe = dataclasses.replace(onnx_import.recipe(path, {"input.1": [2, 3, 4]}), batch_axis=0)
    brick, x = firebrick.load(firebrick.build(recipe, tmp_path / "brick")), randn(5, 3, 4)
    assert_matches_runtime(brick.predict, path, {"input.1": x})
    assert np.array_equal(brick.predict(x).best, brick.predict(x).y.argmax(1))
    state = brick.state_dict()
    assert state.keys() == {"layer.0.weight", "layer_", "training_"}
    brick.load_state_dict({**state, "training_": np.zeros(300)})
    assert not brick.predict(x).y.any()
    (tmp_path / "weights").unlink()
    with pytest.raises(firebrick.BuildError, match="weights"):
        onnx_import.recipe(path, {"input.1": [2, 3, 4]})


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x08\x07"])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(firebrick.BuildError, match="cannot be read as an ONNX model"):
        onnx_import.recipe(tmp_path / "model.onnx")


def test_everything_unsupported_is_named_at_once():
    model = model_of(
        """(float[4] x, int64[2] shape, string[1] text) => (float[4] y) {
            a = my.Special (x)
            b = NonZero (a)
            c = Reshape (x, shape)
            d = Cast <to = 10> (x)
            e = Relu <slope = 2> (x)
            f = LSTM <input_forget = 1> (x, x, x)
            y = Add (x, half)
        }""",
        half=np.ones(4, np.float16),
    )
    with pytest.raises(firebrick.UnsupportedError) as caught:
        model_recipe(model, {})
    for problem in (
        "my.Special: this op",
        "NonZero: the size of its result depends on the data\n  at node 'b'",
        "Reshape: a shape or setting depends on the values of the input 'shape'",
        "Cast: the dtype float16",
        "Relu: it has no attribute slope",
        "LSTM: input_forget=1",
        "input 'text': the dtype string",
        "initializer 'half': the dtype float16",
    ):
        assert problem in str(caught.value)


def test_an_initializer_that_decides_a_shape_is_no_state():
    text = """(float[1, 1, 2, 2] x) => (float[] y) {
        s = Abs (scales)
        r = Resize (x, "", s)
        y = Mul (r, w)
    }"""
    model = model_of(text, scales=np.float32([1, 1, 2, 3]), w=randn(6))
    assert list(model_recipe(model, {}).model.state_dict()) == ["w"]
    assert_interprets(model, x=randn(1, 1, 2, 2))


def test_control_flow_functions_and_bounds_compile(tmp_path):
    model = model_of(
        """(float[3, 2] x, int64[2, 2] at) => (float[3, 2] y, float[4, 3, 2] all, float[2] picked) {
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater (total, zero)
            start = If (positive) <
                then_branch = yes () => (float[3, 2] a) { a = my.Twice <slope = 0.25> (x) },
                else_branch = no () => (float[3, 2] b) { b = Neg (x) }>
            y, all = Loop (turns, "", start) <
                body = body (int64 i, bool go, float[3, 2] old)
                        => (bool on, float[3, 2] new, float[3, 2] seen) {
                    on = Identity (go)
                    step = Cast <to = 1> (i)
                    new = Add (old, step)
                    seen = Identity (old)
                }>
            picked = GatherND (x, at)
        }
        <domain: "my", opset_import: ["": 18]> Twice <slope> (p) => (q) {
            r = LeakyRelu <alpha: float = @slope> (p)
            q = Add (r, r)
        }""",
        zero=np.float32(0),
        turns=4,
    )
    brick, x = compiled(onnx_import.recipe(saved(model, tmp_path))), randn(3, 2)
    for sign in (1, -1):
        assert_matches_runtime(
            brick.predict, model, {"x": sign * x, "at": np.int64([[0, -1], [2, 0]])}
        )
    for bad in ([0, 2], [1, -3], [3, 0]):
        with pytest.raises(IndexError):
            brick.predict(x, [bad, [0, 0]])


@pytest.mark.parametrize(
    ("kind", "opset", "rest", "attributes"),
    [
        ("Softmax", 11, [], {}),
        ("Softmax", 13, [], {}),
        ("LogSoftmax", 11, [], {"axis": -2}),
        ("Hardmax", 11, [], {}),
        ("Clip", 10, [], {"max": 0.5}),
        ("Clip", 11, [None, np.float32(0.5)], {}),
        ("Pad", 10, [], {"pads": [0, 0, 1, -1, 0, 0, 0, 2], "value": 3.0}),
        ("Slice", 9, [], {"starts": [1], "ends": [-1], "axes": [2]}),
        ("Split", 11, [], {"outputs": 2, "axis": 1, "split": [1, 2]}),
        ("Unsqueeze", 11, [], {"axes": [-1, 1]}),
        ("ReduceSum", 11, [], {"axes": [1, -1]}),
        ("ReduceL2", 17, [], {"axes": [0], "keepdims": 0}),
        ("TopK", 9, [], {"outputs": 2, "k": 2}),
        ("Dropout", 10, [], {"ratio": 0.5}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
        ("Upsample", 9, [np.float32([1, 1, 2, 3])], {"mode": "linear"}),
        ("Resize", 10, [np.float32([1, 1, 0.6, 0.7])], {}),
        ("BatchNormalization", 7, [np.float32([1, 2, 3])] * 4, {"spatial": 1}),
        ("GroupNormalization", 21, [np.float32([1, 2, 3])] * 2, {"num_groups": 1}),
    ],
)
def test_ops_mean_what_their_opset_says(kind, opset, rest, attributes):
    one_node(kind, opset, [randn(2, 3, 4, 5), *rest], **attributes)


def some(draw, low, high, count=2):
    return [draw.randint(low, high) for _ in range(count)]


@pytest.mark.parametrize("seed", range(25))
def test_windows_with_random_attributes(seed):
    draw, rank = random.Random(seed), seed % 3 + 1
    x, kernel = randn(2, 4, *some(draw, 6, 9, rank)), some(draw, 2, 3, rank)
    window = {"kernel_shape": kernel, "strides": some(draw, 1, 2, rank)}
    if seed % 4:
        window |= {"pads": some(draw, 0, 1, 2 * rank), "dilations": some(draw, 1, 2, rank)}
    else:
        window |= {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    ceil_mode = draw.randint(0, 1) if seed % 4 else 0
    one_node("Conv", 19, [x, randn(6, 2, *kernel), randn(6)], group=2, **window)
    one_node("ConvTranspose", 19, [x, randn(4, 3, *kernel), randn(6)], group=2, **window)
    one_node("MaxPool", 19, [x], 2, ceil_mode=ceil_mode, storage_order=seed % 2, **window)
    one_node("AveragePool", 19, [x], ceil_mode=ceil_mode, count_include_pad=1 - ceil_mode, **window)


@pytest.mark.parametrize("seed", range(40))
def test_resize_and_slice_with_random_attributes(seed):
    draw = random.Random(seed)
    x = randn(1, 2, *some(draw, 3, 10))
    scales = np.float32([1, 1, *(tenths / 10 for tenths in some(draw, 7, 25))])
    one_node(
        "Resize",
        19,
        [x, None, scales] if seed % 2 else [x, None, None, [1, 2, *some(draw, 2, 14)]],
        mode=draw.choice(["nearest", "linear", "cubic"]),
        nearest_mode=draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        coordinate_transformation_mode=draw.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
    )
    steps = [draw.choice([-3, -1, 1, 2]) for _ in range(2)]
    one_node("Slice", 13, [x, some(draw, -12, 12), some(draw, -12, 12), [-1, 2], steps])


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_with_lengths_and_both_directions(kind, gates):
    weights = [randn(2, 3 * gates, 4), randn(2, 3 * gates, 3), randn(2, 6 * gates)]
    states = [randn(2, 2, 3), randn(2, 2, 3), randn(2, 9)][: 3 if kind == "LSTM" else 1]
    inputs = [randn(5, 2, 4), *weights, np.int32([5, 2]), *states]
    outputs = 3 if kind == "LSTM" else 2
    one_node(kind, 14, inputs, outputs, hidden_size=3, direction="bidirectional", clip=1.5)


def small_bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    model = BertModel(BertConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    mask = torch.arange(6) < torch.tensor([[6], [4], [1]])
    return model, {"input_ids": torch.randint(50, (3, 6)), "attention_mask": mask.long()}


def small_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    return ResNetForImageClassification(config), {"pixel_values": torch.randn(3, 3, 32, 32)}


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_bert, small_resnet])
def test_torchs_exports_build_at_another_batch_size(make, tmp_path):
    model, inputs = make()
    example = {name: x[:2] for name, x in inputs.items()}
    path = to_onnx(firebrick.Recipe(model, example, batch_axis=0), tmp_path / "model.onnx")
    recipe = onnx_import.recipe(path, {name: x.shape for name, x in inputs.items()})
    brick = firebrick.load(firebrick.build(recipe, tmp_path / "brick"))
    assert_matches_runtime(brick.predict, path, {name: x.numpy() for name, x in inputs.items()})


@pytest.mark.slow
def test_minilm(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    inputs = {
        "input_ids": torch.randint(1000, 20000, (2, 12)).numpy(),
        "attention_mask": (np.arange(12) < [[12], [7]]).astype(np.int64),
        "token_type_ids": np.zeros((2, 12), np.int64),
    }
    recipe = onnx_import.recipe(path, dict.fromkeys(inputs, (2, 12)))
    brick = firebrick.load(firebrick.build(recipe, tmp_path / "brick"))
    assert_matches_runtime(brick.predict, path, inputs)


def documented_passes():
    """How many node tests the manual says pass as they stand, and how many with fixed shapes."""
    page = (ROOT / "docs/reference/export.md").read_text()
    rows = ("pass as they stand", "pass with their shape inputs as initializers")
    return [int(re.search(rf"{row} \| ([\d,]+)", page)[1].replace(",", "")) for row in rows]


def test_the_manuals_pass_rate_is_that_of_its_table():
    page = " ".join((ROOT / "docs/reference/export.md").read_text().split())
    found = re.search(r"Of the ([\d,]+) cases in onnx .*? ([\d,]+) pass \((.*?)\)", page)
    cases, passes = int(found[1].replace(",", "")), sum(documented_passes())
    assert (found[2], found[3]) == (f"{passes:,}", f"{passes / cases:.1%}")


@pytest.mark.slow
def test_as_many_onnx_node_tests_pass_as_the_manual_says_and_none_is_wrong():
    results = list(onnx_nodes.outcomes(onnx_nodes.node_cases()))
    assert [each for each in results if each[1] in (onnx_nodes.WRONG, onnx_nodes.CRASHED)] == []
    counts, claimed = Counter(outcome for _, outcome, _ in results), documented_passes()
    # A later onnx has more cases, so more may pass.
    assert counts[onnx_nodes.PASSED] >= claimed[0]
    assert counts[onnx_nodes.PASSED] + counts[onnx_nodes.PASSED_FIXED] >= sum(claimed)
