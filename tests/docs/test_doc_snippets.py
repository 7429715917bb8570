"""Pages whose code leans on names that its text describes. This supplies them, and runs it."""

import shlex

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import firebrick
from tests.support.backend import counting
from tests.support.cli import report
from tests.support.compare import batch, mse, regressor
from tests.support.pages import blocks
from tests.support.tables import assert_like_people, people


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page, only=slice(None), **names):
    names |= {"firebrick": firebrick, "torch": torch, "nn": nn}
    for block in blocks(page)[only]:
        exec(block, names)
    return names


def run_first_command(page):
    words = shlex.split(blocks(page, "sh")[0].replace("\\\n", ""))
    report(*words[words.index("firebrick") + 1 :])


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    module, (x, y) = regressor(), batch(0)
    optimizer = torch.optim.AdamW(module.parameters())
    recipe = firebrick.Recipe(module, (x,), firebrick.Objective(mse, (x, y), optimizer))
    path = firebrick.build(recipe, tmp_path_factory.mktemp("docs") / "model.brick")
    names = {"x": x, "y": y, "example": x, "batches": [(x, y)] * 3, "loss": mse}
    return path, names | {"recipe": recipe, "module": regressor(), "optimizer": optimizer}


@pytest.fixture
def names(usual, tmp_path):
    (tmp_path / "model.brick").write_bytes(usual[0].read_bytes())
    return usual[1]


def test_verification(names):
    assert run("verification", **names)["report"].ok


def test_memory(names):
    other = firebrick.load("model.brick")
    state = run("memory", other=other, **names)["model"].state_dict()
    np.testing.assert_equal(state, other.state_dict())


@pytest.mark.slow
def test_jit(names):
    first = run("jit", slice(2), **names)
    assert f"# {first['step'].stats}" in blocks("jit")[0]
    assert first["model"].step_count == 4
    rest = run("jit", slice(2, None), **names)
    assert f"# {rest['fast'].stats.free}" in blocks("jit")[3]
    state = rest["model"].state_dict()
    np.testing.assert_array_equal(names["module"][0].bias.detach(), state["0.bias"])


@pytest.mark.slow
def test_backend():
    with counting() as counts:
        run("backend", slice(1))
    assert (counts.programs, counts.backward_calls, counts.eager_calls) == (2, 4, 0)


def test_meta():
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Parameter(torch.empty(4, 3))

    safetensors.torch.save_file({"positions": torch.ones(4, 3)}, "model.safetensors")
    found = run("meta", Transformer=Transformer, tokens=torch.zeros(4), objective=None)
    assert found["model"].positions.is_meta


def test_scan():
    found = run("scan", body=lambda c, x: (c + x, c), init=torch.tensor(0), xs=torch.arange(4))
    assert (found["carry"], found["ys"].tolist()) == (6, [0, 0, 1, 3])
    assert found["Smoother"](3)(torch.ones(2, 5, 3)).eq(1).all()


@pytest.mark.slow
def test_export(names, tmp_path):
    run("export", **names)
    assert {path.suffix for path in tmp_path.iterdir()} == {".brick", ".mlir", ".onnx"}


@pytest.mark.slow
def test_distributed(names):
    run("distributed", **names)
    assert firebrick.load("tuned.brick").step_count == 3


@pytest.mark.slow
def test_forecasting():
    run_first_command("forecasting")
    report("build", "zoo:lstm-vae", "-o", "lstm-vae.brick")
    promotions = (np.arange(314) % 9 == 0).astype(float)
    sales = 10 + 5 * promotions[:300]
    found = run("forecasting", slice(1), sales=sales, promotions=promotions[:, None])
    np.testing.assert_allclose(found["forecast"].point, 10 + 5 * promotions[300:], atol=1)
    scores = run("forecasting", slice(1, 2), normal_series=sales, series=sales)["scores"]
    assert len(scores) == len(sales)


@pytest.mark.slow
def test_tables():
    import pandas

    run_first_command("tables")
    pandas.DataFrame(people()).to_csv("people.csv", index=False)
    run("tables")
    assert_like_people(firebrick.Synthesizer(firebrick.load("fitted.brick")).sample(100, seed=0))


@pytest.mark.slow
def test_zoo():
    found = run("zoo")
    assert len(found["generate"](firebrick.load("mamba.brick"), [1, 2], 3)) == 5


@pytest.mark.slow
def test_huggingface():
    import transformers

    run_first_command("huggingface")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = np.arange(512).reshape(4, 128)
    found = run("huggingface", slice(4), ids=ids, mask=np.ones_like(ids), labels=ids)
    assert found["logits"].argmax(-1).tolist() == [1, 0]
    assert len(found["generate"](found["model"], [1, 2], 3)) == 5
    run("huggingface", slice(4, 5), transformers=transformers, name=name, tokenizer=tokenizer)
    assert firebrick.load("encoder.brick").check().ok
