"""Other tools' formats, as sources and as exports."""

from pathlib import Path

import iree.compiler
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from tests.support.cli import brick, labelled, recipe, refusal, report, source

X = labelled(8)["x"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def expected():
    return recipe("classifier").model(torch.from_numpy(X)).detach().numpy()


def test_export_takes_the_format_from_the_suffix_or_the_flag():
    report("export", source("classifier"), "-o", "model.onnx")
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(actual, expected(), atol=1e-6)
    report("export", source("classifier"), "-o", "weights.onnx", "--format=safetensors")
    state = dict(recipe("classifier").model.state_dict())
    torch.testing.assert_close(safetensors.torch.load_file("weights.onnx"), state)
    report("export", source("classifier"), "-o", "model.mlir")
    assert iree.compiler.compile_file("model.mlir", extra_args=["--compile-to=input"])


def test_export_refusals():
    assert "--format" in refusal("export", source("classifier"), "-o", "model.txt")
    assert "not as onnx" in refusal("export", brick("classifier"), "-o", "model.onnx")
    assert "absent.brick: No such" in refusal("export", "absent.brick", "-o", "w.safetensors")


def test_a_pt2_source():
    program = torch.export.export(recipe("classifier").model, (torch.from_numpy(X),))
    torch.export.save(program, "model.pt2")
    report("build", "model.pt2", "-o", "model.brick")
    report("predict", "model.brick", "x.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), expected(), atol=1e-6)
    assert "cannot train" in refusal("train", "model.brick", "x.npy", "-o", "out.brick")


def test_an_onnx_source_with_a_dynamic_axis():
    header = '<ir_version: 10, opset_import: ["": 18]>'
    graph = "g (float[rows, 4] x) => (float[rows, 4] y) { y = Tanh(x) }"
    onnx.save(onnx.parser.parse_model(header + graph), "model.onnx")
    build = ["build", "model.onnx", "-o", "model.brick"]
    assert "ranges that rise" in refusal(*build, "--shape=x=8..2,4")
    assert "pixels=1,3,224,224" in refusal(*build, "--shape=x=-1,4")
    assert "is an input" in refusal("export", "model.onnx", "-o", "model.onnx", "--shape=x=8,4")
    report(*build, "--shape", "x=2..12:2,4")
    report("predict", "model.brick", "x.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), np.tanh(X), atol=1e-6)


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_missing_and_damaged_files(name):
    assert name in refusal("build", name, "-o", "out.brick")
    Path(name).write_text("not a model")
    assert name in refusal("build", name, "-o", "out.brick")


def test_flags_that_a_source_would_ignore_are_refused():
    build = ["build", "-o", "out.brick"]
    assert "--batch-size" in refusal(*build, source("classifier"), "--batch-size=4")
    assert "--shape" in refusal(*build, source("classifier"), "--shape=x=1,2")
    assert "--train" in refusal(*build, "hf:folder", "--lr=0.1")


@pytest.mark.slow
def test_fine_tuning_a_hugging_face_folder():
    import transformers

    kind = transformers.DistilBertForSequenceClassification
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=16, n_layers=1, n_heads=2, hidden_dim=16
    )
    kind(config).save_pretrained("bert")
    flags = ["hf:bert", "--train", "--lr=0.01", "--batch-size=4", "--length=6"]
    report("build", *flags, "-o", "bert.brick")
    report("verify", "bert.brick", *flags)
    assert "is an input" in refusal("export", "hf:bert", "-o", "bert/model.safetensors")

    tokens = torch.randint(1, 20, (42, 6))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    np.savez("data.npz", **inputs, labels=tokens[:, 0] % 2)
    epochs = report("train", "bert.brick", "data.npz", "-o", "tuned.brick", "--epochs=15")["epochs"]
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2
    report("predict", "tuned.brick", "data.npz", "-o", "out.npz")
    report("export", "tuned.brick", "-o", "bert/model.safetensors")
    logits = kind.from_pretrained("bert")(**inputs).logits.detach()
    np.testing.assert_allclose(np.load("out.npz")["output.logits"], logits, atol=1e-4)
