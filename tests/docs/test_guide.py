"""Each page of the guide runs from start to end, and gives what its text says."""

import ast
import re
import shlex
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import firebrick
from firebrick.export.decompositions import table
from tests.support.cli import ROOT, report
from tests.support.pages import blocks, fences

OWN_MODEL = (ROOT / "docs/guide/own-model.md").read_text()
REWRITES = re.findall(
    r"^#+ ([^\n]+)\n(?:(?!^#).)*?^```diff\n(.*?)^```\n\n```text\n(.*?)\n```",
    OWN_MODEL,
    re.DOTALL | re.MULTILINE,
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "_USERS", {})


def follow(page):
    """Does as a reader would: saves the blocks that start with a file's name, and runs the rest."""
    names = {}
    for language, code in fences(page):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh" and not code.startswith("pip install"):
            for line in code.splitlines():
                program, *words = shlex.split(line)
                assert program == "firebrick"
                report(*words)
    return names


def has_in_order(text, gist):
    """Whether the text has the gist's words, where … stands for any others."""
    return re.search(".*".join(re.escape(part.strip()) for part in gist.split("…")), text, re.S)


def test_the_first_page_shows_its_script():
    assert (ROOT / "examples/own_loop/classifier.py").read_text().endswith(blocks("own-loop")[0])


@pytest.mark.slow
def test_own_loop(caplog):
    names = follow("own-loop")
    assert names["accuracy"] > 0.9 and np.mean(names["guesses"] == names["y"][1500:1700]) > 0.9
    assert (names["step"].stats.misses, names["step"].stats.fallbacks) == (2, 0)
    assert names["brick"].is_scheduled and names["loss"] < 0.2
    assert caplog.messages[0].startswith(blocks("own-loop", "text")[0].strip())


def test_first_brick():
    names = follow("first-brick")
    assert names["accuracy"] > 0.95
    assert report("inspect", "circle.brick")["verification"] == "verified"
    assert np.mean(np.load("scores.npy").argmax(1) == names["y"]) > 0.95


def test_own_model():
    found = follow("own-model")["report"]
    assert found.ok and not found.doubts
    assert len(REWRITES) == OWN_MODEL.count("```diff")


@pytest.mark.parametrize(("title", "diff", "gist"), REWRITES, ids=[each[0] for each in REWRITES])
def test_a_model_is_refused_and_its_rewrite_builds(title, diff, gist):
    def run_without(sign):
        # In a file, so that the build can quote its lines and takes it for the user's own code.
        lines = [line[1:] for line in diff.splitlines() if not line.startswith(sign)]
        (path := Path("model.py").resolve()).write_text(blocks("own-model")[0] + "\n".join(lines))
        exec(compile(path.read_text(), path, "exec"), {"__name__": "model"})

    with warnings.catch_warnings(), pytest.raises((firebrick.BuildError, UserWarning)) as refusal:
        warnings.filterwarnings("error", ".* is marked inconclusive")
        run_without("+")
    assert has_in_order(str(refusal.value), gist), refusal.value
    assert not Path("model.brick").exists()
    run_without("-")
    assert report("inspect", "model.brick")["verification"] == "verified"


def test_the_quoted_messages_are_in_the_source():
    messages = []
    for path in (ROOT / "firebrick").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            texts = [part.value for part in parts if isinstance(part, ast.Constant)]
            messages += ["".join(texts)] if texts and isinstance(texts[0], str) else []
    cells = re.findall(r'^\| (".*?") \|', OWN_MODEL, re.MULTILINE)
    gists = [gist for cell in cells for gist in re.findall(r'"(.*?)"', cell)]
    assert gists
    text = "\n".join(messages)
    assert [gist for gist in gists if not has_in_order(text, gist)] == []


def test_sizes():
    names = follow("sizes")
    assert names["accuracy"] > 0.95 and names["reader"].step_count == 10
    assert (names["features"].shape, names["cleaned"].shape) == ((1, 16), (1, 3, 90, 250))


@pytest.mark.slow
def test_memory_limit():
    names = follow("memory-limit")
    free, tight, rounded = names["free"], names["tight"], names["rounded"]
    assert not free.memory.rungs and "page" in tight.memory.rungs
    assert tight.memory.planned_peak <= 60e6 < free.memory.planned_peak
    np.testing.assert_equal(tight.state_dict(), free.state_dict())
    assert any("moments" in rung for rung in rounded.memory.rungs)
    assert "page" not in rounded.memory.rungs
    assert names["least"].step_count == 1 and 10e6 < names["least"].memory.limit < 60e6
    assert firebrick.load("streamed.brick").check().ok


def test_in_an_app():
    Path("circle.py").write_text(blocks("first-brick")[0])
    names = follow("in-an-app")
    base, restored, x = names["base"], names["restored"], names["x"]
    for request, reply in zip(names["requests"][:2], names["replies"], strict=False):
        assert reply == {"inside": base.predict(request).argmax(1).tolist()}
    assert "this brick has" in names["replies"][2]["error"]
    assert (restored.step_count, base.step_count) == (50, 0)
    assert np.mean(restored.predict(x).argmax(1) == (x[:, 0] > 0)) > 0.9


@pytest.mark.slow
def test_fine_tune():
    shutil.copy(ROOT / "LICENSE", "text.txt")
    names = follow("fine-tune")
    assert names["after"] < names["before"]
    prompt = torch.tensor([names["tokenizer"].encode("You may not use this").ids])
    theirs = names["net"].generate(input_ids=prompt, max_new_tokens=20, do_sample=False)
    assert names["generated"].tokens == theirs[0, prompt.shape[1] :].tolist()


@pytest.mark.slow
def test_text():
    names = follow("text")
    assert "Paris" in names["reply"].text and "Rome" in names["answer"]
    assert [story.reason for story in names["stories"]] == ["stop", "stop"]
    assert 5 * names["fluent"] < names["jumbled"]
    assert names["heard"].reason == "stop"
    assert names["recalled"].text == names["told"]["content"]
