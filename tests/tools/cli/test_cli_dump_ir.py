"""firebrick build --dump-ir"""

import csv
from pathlib import Path

import pytest
import torch

import firebrick
from firebrick.compile.ir.program import Kind
from firebrick.compile.iree.compiler import compile_module
from firebrick.compile.passes.pass_list import PASSES, Variant
from firebrick.compile.pipeline import plan_recipe
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.format.brick import module_name, read_brick
from firebrick.tools.dump_ir import dumping_ir
from tests.support.cli import brick, recipe, refusal, report, source
from tests.support.compare import batch, regressor


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(folder="ir"):
    with Path(folder, "times.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def files(folder="ir"):
    return {path.name for path in Path(folder).iterdir()}


def test_each_pass_leaves_its_ir_and_its_time_and_the_brick_is_the_same():
    report("build", source("classifier"), "-o", "model.brick", "--dump-ir", "new/ir")
    assert Path("model.brick").read_bytes() == brick("classifier").read_bytes()
    listed = rows("new/ir")
    assert {row["file"] for row in listed} - {""} == files("new/ir") - {"times.tsv"}
    passes = [
        each.name for each in PASSES if Variant.FAST in each.variants and Kind.CPU in each.kinds
    ]
    for program in ("predict", "gradient.train", "evaluate.train"):
        own = [row for row in listed if row["subject"] == program]
        assert [row["stage"] for row in own] == ["trace", "lower", *passes]
        assert [row["file"] for row in own] == sorted(row["file"] for row in own)
        assert all(float(row["seconds"]) > 0 for row in own[1:])
    assert [row["stage"] for row in listed[-5:]] == [
        "plan",
        "generate",
        "compile",
        "check",
        "write",
    ]
    (module,) = Path("new/ir").glob("*.mlir")
    (target,) = resolve_targets([module.name.partition(".")[0]])
    code = read_brick("model.brick").attachments[module_name(target.name)]
    assert compile_module(module.read_text(), target) == b"".join(x for _, x in code.pieces())


def test_free_sizes_are_printed_by_name():
    with dumping_ir("ir"):
        plan_recipe(recipe("free_classifier"))
    assert "torch.float32[rows, 4]" in Path("ir/predict.00-trace.fx").read_text()
    lowered = Path("ir/predict.01-lower.ir").read_text()
    assert "size rows: from 1 to 8" in lowered and "float32[4*rows]" in lowered


def test_a_dump_replaces_an_earlier_one_and_nothing_else():
    with dumping_ir("ir"):
        plan_recipe(firebrick.Recipe(regressor(), batch(0)[:1]))
    for kept in ("ir/notes.ir", "outside.ir"):
        Path(kept).write_text("mine")
    with Path("ir/times.tsv").open("a") as index:
        index.write("0\tlower\tpredict\t../outside.ir\n")
    report(
        "build", brick("classifier"), "-o", "arm.brick", "--target", "aarch64", "--dump-ir", "ir"
    )
    assert files() > {"times.tsv", "notes.ir", "aarch64.00-generate.mlir"}
    assert not any(name.endswith((".fx", "lower.ir")) for name in files())
    assert Path("outside.ir").read_text() == Path("ir/notes.ir").read_text() == "mine"


@pytest.mark.parametrize("folder", ["times.tsv", "."])
def test_a_file_of_the_users_is_never_overwritten(folder):
    Path("times.tsv").write_text("mine")
    words = ["build", source("classifier"), "-o", "model.brick", "--dump-ir", folder]
    assert "times.tsv" in refusal(*words)


def test_any_name_of_a_method_gives_files_of_its_own_inside_the_folder():
    names = ["../up", "..\tup", "Step", "step", "长" * 300]
    method = firebrick.Method(lambda model, x: model(x), batch(0)[:1])
    with dumping_ir("ir"):
        plan_recipe(firebrick.Recipe(regressor(), methods=dict.fromkeys(names, method)))
    lowered = [row["file"] for row in rows() if row["stage"] == "lower"]
    assert len({name.lower() for name in lowered}) == len(names)
    assert files() >= set(lowered) and files(".") == {"ir"}


def test_a_refused_build_leaves_what_it_had_reached():
    methods = {
        "fine": firebrick.Method(lambda model, x: model(x), batch(0)[:1]),
        "ragged": firebrick.Method(lambda _, x: torch.unique(x), batch(0)[:1]),
    }
    with pytest.raises(firebrick.UnsupportedError), dumping_ir("ir"):
        plan_recipe(firebrick.Recipe(regressor(), methods=methods))
    assert "method.fine.01-lower.ir" in files()
