"""Several targets in one brick, the choice among them, and building a brick from a brick."""

import json
import sys
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import firebrick
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.iree import native
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.planning import serialize
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.format.brick import module_name, read_brick, write_brick
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.system import detect
from firebrick.runtime.system.platform import OS
from tests.support.cli import brick as cli_brick
from tests.support.cli import labelled, python, refusal, report
from tests.support.compare import everything
from tests.support.target_models import RECIPES, medley, tokens

(HOST,) = (target.needed_for().name for target in resolve_targets(["cpu"]))
FOREIGN = "x86-64-v3" if HOST == "aarch64" else "aarch64"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "medley.brick"
    return firebrick.build(medley(dropout=0.2), path, check=False)


def attachment(path, name):
    return read_brick(path).attachments[name].data.tobytes()


def test_a_processors_name_stands_for_its_level():
    targets = resolve_targets(["cascadelake", "haswell", "x86-64-v4", "neoverse-n1"])
    levels = dict.fromkeys(target.needed_for().name for target in targets)
    assert list(levels) == ["x86-64-v4", "x86-64-v3", "aarch64"]


@pytest.mark.parametrize(
    ("lacking", "chosen"),
    [((), "x86-64-v4"), (["AVX512_SKX"], "x86-64-v3"), (["FMA3"], "x86-64-v2")],
)
def test_load_takes_the_best_module_that_runs(lacking, chosen, monkeypatch):
    modules = [t.module for t in resolve_targets(["x86-64-v3", "aarch64", "x86-64-v4", "nehalem"])]
    features = {name: name not in lacking for name in modules[2]["features"]}
    monkeypatch.setattr(detect, "__cpu_features__", features)
    monkeypatch.setattr(OS, "machine", lambda: "x86_64")
    assert detect.best_module(modules)["target"] == chosen
    features["AVX2"] = False
    with pytest.raises(firebrick.BrickError, match=r"x86-64-v3 needs AVX2.*an aarch64 processor"):
        detect.best_module(modules[:3])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for AMX")
@pytest.mark.parametrize(
    ("flag", "status", "chosen"),
    [("amx_bf16", 0, "amx"), ("amx_bf16", -1, "bf16"), ("avx512_bf16", 0, "bf16")],
)
def test_amx_is_taken_only_if_linux_grants_it(flag, status, chosen, monkeypatch):
    from firebrick.runtime.system.platform import linux

    modules = [target.module for target in resolve_targets(["sapphirerapids"])]
    monkeypatch.setattr(detect, "__cpu_features__", dict.fromkeys(modules[0]["features"], True))
    monkeypatch.setattr(OS, "machine", lambda: "x86_64")
    monkeypatch.setattr(linux, "_processor_flags", lambda: [flag])
    monkeypatch.setattr(linux, "_may_use_amx", linux._may_use_amx.__wrapped__)
    monkeypatch.setattr(linux.ctypes, "CDLL", lambda _: SimpleNamespace(syscall=lambda *_: status))
    assert detect.best_module(modules)["target"] == f"x86-64-v4-{chosen}"


def test_the_stored_kernels_give_the_module_that_the_source_did(built, tmp_path):
    again = firebrick.build(built, tmp_path / "again.brick")
    assert attachment(again, module_name(HOST)) == attachment(built, module_name(HOST))
    assert read_brick(again).manifest["verification"] == "verified by goldens"


def test_a_trained_brick_from_another_iree_goes_on_bit_for_bit(built, tmp_path):
    model = firebrick.load(built, seed=5)
    model.train_step(tokens(1))
    model.save(tmp_path / "trained.brick")
    old = read_brick(tmp_path / "trained.brick")
    old.manifest["iree_version"] = "3.1.0"
    old.attachments[module_name(HOST)] = Memory.of(b"bytecode of its day")
    write_brick(tmp_path / "old.brick", old)
    with pytest.raises(firebrick.BrickError, match=r"IREE 3\.1\.0.*firebrick build"):
        firebrick.load(tmp_path / "old.brick")

    new = firebrick.load(path := firebrick.build(tmp_path / "old.brick", tmp_path / "new.brick"))
    assert read_brick(path).manifest["verification"] == "unverified"
    assert new.train_step(tokens(2)) == model.train_step(tokens(2))
    assert everything(new) == everything(model) and new.step_count == 2


def test_a_checkpoint_travels_by_way_of_another_processor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **labelled(32))
    report("train", cli_brick("noisy"), "data.npz", "-o", "whole.brick", "--steps", 6)
    report("train", cli_brick("noisy"), "data.npz", "-o", "half.brick", "--steps", 3)
    facts = report("build", "half.brick", "-o", "away.brick", "--target", FOREIGN)
    assert [target["name"] for target in facts["targets"]] == [FOREIGN]
    assert f"{FOREIGN} needs" in refusal("train", "away.brick", "data.npz", "-o", "no.brick")
    script = (
        "import sys; sys.modules['torch'] = None; from firebrick.tools.cli import main;"
        "sys.exit(main(['build', 'away.brick', '-o', 'back.brick']))"
    )
    assert (done := python("-c", script)).returncode == 0, done.stderr
    report("train", "back.brick", "data.npz", "-o", "end.brick", "--resume", "--steps", 6)
    assert everything(firebrick.load("end.brick")) == everything(firebrick.load("whole.brick"))
    assert "is an input" in refusal("build", "back.brick", "-o", "back.brick")
    assert "missing.brick" in refusal("build", "missing.brick", "-o", "new.brick")


def test_free_sizes_are_retargeted_without_torch(tmp_path):
    source, path = cli_brick("free_classifier"), tmp_path / "new.brick"
    lowest = "aarch64" if HOST == "aarch64" else "x86-64-v2"
    script = (
        "import sys; sys.modules['torch'] = None; from firebrick.tools.cli import main;"
        "sys.exit(main(sys.argv[1:]))"
    )
    words = ["build", source, "-o", path, "--target", lowest, "--target", "emulated-gpu"]
    assert (done := python("-c", script, *words)).returncode == 0, done.stderr
    assert read_brick(path).manifest["verification"] == "verified by goldens"
    for device in "cpu", "emulated-gpu":
        old, new = firebrick.load(source), firebrick.load(path, device=device)
        for data in map(labelled, (8, 1, 5)):
            assert new.train_step(**data).loss == pytest.approx(old.train_step(**data).loss, 1e-5)
            np.testing.assert_allclose(new.predict(data["x"]), old.predict(data["x"]), atol=1e-5)


def code_and_plans(brick):
    names = [module_name(module["target"]) for module in brick.manifest["modules"]]
    described = json.loads(json.dumps({**brick.manifest, "progress": None}))
    return described, [brick.attachments[name].data.tobytes() for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["free_kernels", "free_medley", "tagger"])
def test_retargeting_gives_the_modules_and_plans_of_a_direct_build(name, monkeypatch):
    monkeypatch.setattr(native, "compile_into", keep_text)
    cpu, gpu = (compile_recipe(RECIPES[name](), [x], portable=True) for x in (FOREIGN, "cuda"))
    for old, target, direct in (cpu, "cuda", gpu), (gpu, FOREIGN, cpu):
        again = native.retargeted(old, resolve_targets([target]), cache=False)
        assert code_and_plans(again) == code_and_plans(direct)
        assert again.attachments.keys() == direct.attachments.keys()


def keep_text(brick, module, *, cache):
    brick.attachments[module_name(module.target.name)] = Memory.of(repr(module.text).encode())
    brick.manifest["modules"].append(module.description)


def test_modules_that_miss_the_goldens_are_not_written(tmp_path, monkeypatch):
    source = cli_brick("classifier")
    monkeypatch.setitem(FUNCTIONS, "tanh", FUNCTIONS["atan"])
    with pytest.raises(firebrick.VerificationError, match="miss the goldens"):
        firebrick.build(source, tmp_path / "new.brick")
    assert list(tmp_path.iterdir()) == []
    path = firebrick.build(source, tmp_path / "new.brick", check=False, golden=False)
    assert "goldens" not in read_brick(path).manifest


@pytest.mark.parametrize("node", [["Kernel", {"novelty": 1}], ["Novelty", {}]])
def test_kernels_from_a_later_release_are_refused(node, built, tmp_path):
    stored = json.loads(zlib.decompress(attachment(built, serialize.PROGRAMS)))
    stored["nodes"].append(node)
    later = {serialize.PROGRAMS: Memory.of(zlib.compress(json.dumps(stored).encode()))}
    brick = read_brick(built)
    write_brick(tmp_path / "later.brick", replace(brick, attachments=brick.attachments | later))
    with pytest.raises(firebrick.BrickError, match=r"(?i)novelty.*Upgrade"):
        firebrick.build(tmp_path / "later.brick", tmp_path / "new.brick")
