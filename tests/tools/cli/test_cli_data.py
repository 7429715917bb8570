"""Data files in, and predictions out."""

import mmap
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from firebrick.tools.cli.data import Data
from tests.support.cli import brick, labelled, recipe, refusal, report

# Exact in bfloat16, so that every way of saving them holds the same numbers.
X = torch.from_numpy(labelled(27)["x"]).bfloat16().float().numpy()
Y = labelled(27)["y"]


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("clean.npz", x=X, y=Y)


def npz(save=np.savez, path="d.npz", **arrays):
    Path(path).parent.mkdir(exist_ok=True)
    save(path, **arrays)
    return [path]


def npy(x, y, names=("x", "y")):
    for name, array in zip(names, (x, y), strict=True):
        np.save(name, array)
    return [f"{name}.npy" for name in names]


def tensors(x):
    safetensors.torch.save_file({"x": x, "y": torch.from_numpy(Y).int()}, "d.safetensors")
    return ["d.safetensors"]


WAYS = {
    "float64 and int32": lambda: npz(x=X.astype(float), y=Y.astype(np.int32)),
    "float labels": lambda: npz(x=X, y=Y.astype(float)),
    "compressed": lambda: npz(np.savez_compressed, x=X, y=Y.astype(np.uint8)),
    "extra keys": lambda: npz(notes=np.array([{}, None]), y=Y, ids=np.arange(5), x=X),
    "folder with an equals sign": lambda: npz(path="lr=1/d.npz", x=X, y=Y),
    "other keys": lambda: npz(a=X, b=Y) and ["x=d.npz:a", "y=d.npz:b"],
    "named by file": lambda: npy(X, Y),
    "fortran": lambda: npy(np.asfortranarray(X), Y),
    "big-endian": lambda: npy(X.astype(">f4"), Y.astype(">i8")),
    "named on the line": lambda: npy(X, Y, "ab") and ["x=a.npy", "y=b.npy"],
    "overriding": lambda: [*npz(x=-X, y=Y), "x=clean.npz"],
    "safetensors": lambda: tensors(torch.from_numpy(X)),
    "bfloat16": lambda: tensors(torch.from_numpy(X).bfloat16()),
}


@pytest.mark.parametrize("way", WAYS)
def test_files_as_people_save_them_give_the_clean_result(way):
    words = WAYS[way]()
    for verb, suffix in (("train", "brick"), ("predict", "npy")):
        given = [word for word in words if verb == "train" or not word.startswith("y=")]
        report(verb, brick("classifier"), "clean.npz", "-o", f"expected.{suffix}")
        report(verb, brick("classifier"), *given, "-o", f"actual.{suffix}")
        assert Path(f"actual.{suffix}").read_bytes() == Path(f"expected.{suffix}").read_bytes()


def test_unnamed_arrays_go_by_position():
    np.savez("d.npz", X, Y)
    for name in ("clean", "d"):
        report("train", brick("classifier"), f"{name}.npz", "-o", f"{name}.brick")
    assert Path("d.brick").read_bytes() == Path("clean.brick").read_bytes()


@pytest.mark.parametrize("way", ["fortran", "safetensors"])
def test_files_are_mapped(way):
    owner = Data(WAYS[way]())["x"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(getattr(owner, "obj", owner), mmap.mmap)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def raw(path, content):
    Path(path).write_bytes(content)
    return [path]


def truncated(words):
    return raw(words[0], Path(words[0]).read_bytes()[:-20]) + words[1:]


def flipped(words):
    content = bytearray(Path(words[0]).read_bytes())
    content[250] ^= 0xFF
    return raw(words[0], content)


FAULTS = {
    "no y; it has x, labels, and this brick takes x, y": lambda: npz(x=X, labels=Y),
    "x has 27, y has 26": lambda: npz(x=X, y=Y[1:]),
    "x has 27, y has 8": lambda: npz(x=X, y=Y[:8]),
    "float32[27, 3], y: int64[27]; this brick has x: float32[8, 4]": lambda: npz(x=X[:, 1:], y=Y),
    "y: int64[27, 1]": lambda: npz(x=X, y=Y[:, None]),
    "y: int64[];": lambda: npz(x=X, y=1),
    "y holds 0.5": lambda: npz(x=X, y=np.append(Y[1:], 0.5)),
    "x holds 1e+300": lambda: npz(x=np.full(X.shape, 1e300), y=Y),
    "y must be an array of numbers": lambda: npz(x=X, y=Y.astype(str)),
    "y in d.npz: it holds Python objects": lambda: npz(x=X, y=np.array([Touch()] * 27)),
    "y.npy: it holds Python objects": lambda: npy(X, np.array([Touch()] * 27)),
    "p.npy: it holds Python objects": lambda: raw("p.npy", pickle.dumps(Touch())),
    "Cannot read empty.npz": lambda: raw("empty.npz", b""),
    "Cannot read d.npz": lambda: truncated(npz(x=X, y=Y)),
    "Cannot read x in d.npz": lambda: flipped(npz(np.savez_compressed, x=X, y=Y)),
    "Cannot read x.npy": lambda: truncated(npy(X, Y)),
    "d.safetensors is damaged": lambda: truncated(tensors(torch.from_numpy(X))),
    "d.csv is not a data file": lambda: raw("d.csv", b"1,2"),
    "absent.npz: No such file": lambda: ["absent.npz"],
    "Both clean.npz and d.npz have x": lambda: ["clean.npz", *npz(x=X)],
    "clean.npz has no z; it has x, y": lambda: ["x=clean.npz:z"],
    "no argument z": lambda: ["clean.npz", "z=1"],
    "x is given twice": lambda: ["x=clean.npz", "x=clean.npz"],
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_data_is_named(message):
    assert message in refusal("train", brick("classifier"), *FAULTS[message](), "-o", "out.brick")


@pytest.mark.parametrize("rows", [1, 8, 16, 27, 8011])
def test_predict_serves_any_number_of_independent_rows(rows):
    np.save("anything.npy", x := labelled(rows)["x"])
    report("predict", brick("classifier"), "anything.npy", "-o", "out.npy")
    expected = recipe("classifier").model(torch.from_numpy(x))
    torch.testing.assert_close(torch.from_numpy(np.load("out.npy")), expected)


def test_predict_never_splits_rows_that_were_not_declared_independent():
    for rows in (7, 16):
        np.save("x.npy", X[:rows])
        said = refusal("predict", brick("noisy"), "x.npy", "-o", "out.npz")
        assert f"float32[{rows}, 4]; this brick has input: float32[8, 4]" in said
        assert "not even into whole batches" in said
    np.save("x.npy", X[:8])
    report("predict", brick("noisy"), "x.npy", "-o", "out.npz")
    expected = recipe("noisy").model.eval()(torch.from_numpy(X[:8]))
    torch.testing.assert_close(torch.from_numpy(np.load("out.npz")["output"]), expected)


@pytest.mark.parametrize(
    ("output", "read", "mode"),
    [("out.npz", np.load, "raw"), ("out.safetensors", safetensors.numpy.load_file, "negated")],
)
def test_predict_writes_every_output(output, read, mode):
    np.savez("d.npz", x=X, gain=-3.0, mode=mode)
    report("predict", brick("awkward"), "d.npz", "-o", output)
    expected = recipe("awkward").model(torch.from_numpy(X), -3.0, mode)
    actual = {key: torch.from_numpy(array) for key, array in read(output).items()}
    torch.testing.assert_close(actual, {f"output.{key}": v for key, v in expected.items()})


def test_an_optional_argument_is_never_dropped():
    predict = ["predict", brick("optional"), "-o", "out.npy"]
    report(*predict, "clean.npz")
    plain = np.load("out.npy")
    report(*predict, *npz(x=X, shift=np.ones((27, 6))))
    np.testing.assert_allclose(np.load("out.npy"), plain + 1, atol=1e-6)
    assert "shift: float64[27, 5]" in refusal(*predict, *npz(x=X, shift=np.ones((27, 5))))


def test_predict_refusals():
    awkward = ["predict", brick("awkward"), "clean.npz", "gain=1"]
    assert "mode=raw and mode=negated" in refusal(*awkward, "-o", "out.npz")
    assert "output.scores, output.best" in refusal(*awkward, "mode=raw", "-o", "out.npy")
    plain = ["predict", brick("classifier")]
    assert "is an input" in refusal(*plain, "clean.npz", "-o", "clean.npz")
    assert "out.csv is not a data file" in refusal(*plain, "clean.npz", "-o", "out.csv")
    assert "0 rows" in refusal(*plain, *npz(x=X[:0]), "-o", "out.npz")


def test_predict_warns_of_values_that_are_not_finite():
    words = npz(x=np.append(X, [[np.nan] * 4], axis=0))
    assert "3 of the 84" in report("predict", brick("classifier"), *words, "-o", "o.npy")["said"]
