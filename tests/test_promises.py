"""What a release has promised: its files keep opening, and its names keep working.

`python -m tests.test_promises` adds new names to the list. With `--files`, it writes the files of
a format version that has not been released. Never rewrite those of one that has.
"""

import dataclasses
import inspect
import itertools
import platform
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import safetensors.numpy
import torch

import firebrick
from firebrick.compile.ir.dispatches import StructuralKeys, concurrent_groups
from firebrick.compile.ir.expressions import Expression
from firebrick.compile.ir.kernel import MainOp
from firebrick.compile.planning import serialize
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.manifest import FORMAT_VERSION
from firebrick.tools import cli
from tests.support.cli import report
from tests.support.compare import compiled
from tests.support.target_models import medley, tokens

FIXTURES = Path(__file__).with_name("fixtures")
NAMES = FIXTURES / "public-names.txt"


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path_factory):
    """The brick, its state file, and the brick compiled for this machine and this IREE."""
    old = FIXTURES / f"format-{request.param}.brick"
    new = firebrick.build(old, tmp_path_factory.mktemp("stored") / "new.brick")
    return old, old.with_suffix(".safetensors"), new


def test_a_stored_brick_opens_whole(stored):
    old, _, new = stored
    assert report("inspect", old)["goldens"]
    assert report("inspect", new)["verification"] == "verified by goldens"
    state = firebrick.load(new).state_dict()
    tensors = safetensors.numpy.load_file(old)
    assert state.keys() == medley().model.state_dict().keys()
    for key, array in state.items():
        np.testing.assert_array_equal(array, tensors[key], strict=True)


def test_stored_kernels_that_run_side_by_side_share_no_memory(stored):
    data = read_brick(stored[0]).attachments[serialize.ATTACHMENT].data.tobytes()
    for segment in serialize.loads(data, StructuralKeys()):
        for group in concurrent_groups(segment.dispatches):
            for one, other in itertools.permutations(group, 2):
                for written, used in itertools.product(one.writes, other.buffers):
                    (argument, at), (its_argument, start) = map(segment.places.get, (written, used))
                    overlaps = at - used.byte_size < start < at + written.byte_size
                    assert written is used or argument != its_argument or not overlaps


@pytest.mark.slow
@pytest.mark.standin
def test_a_stored_brick_meets_its_goldens_on_cuda(stored, tmp_path):
    new = firebrick.build(stored[0], tmp_path / "new.brick", ["cuda"])
    assert report("inspect", new)["verification"] == "verified by goldens"


def test_a_stored_brick_keeps_its_free_sizes(stored):
    old, _, new = stored
    ids = np.arange(5 * 23).reshape(5, 23) % 11
    if old.name == "format-1.brick":
        with pytest.raises(firebrick.ShapeError):
            firebrick.load(new).predict(ids)
    else:
        expected = medley().model.eval()(torch.from_numpy(ids)).detach()
        np.testing.assert_allclose(firebrick.load(new).predict(ids), expected, atol=1e-5)


def test_a_stored_state_resumes_its_training(stored):
    _, state, new = stored
    model = firebrick.load(new, state=state)
    assert (model.step_count, model.param_groups[0]["lr"]) == (3, 0.02)
    # They depend on the weights, the moments, the step counts and the random stream.
    np.testing.assert_allclose(later_losses(model), model.metadata["later losses"], rtol=1e-4)


@pytest.mark.slow
def test_a_stored_state_resumes_in_a_brick_of_today(stored, tmp_path):
    """Its optimizer is traced, where that of format 1 was written by hand."""
    old, state, _ = stored
    recipe = medley(dropout=0.2, free=old.name != "format-1.brick")
    objective = dataclasses.replace(recipe.train, average_decay=0.5)
    compiled(dataclasses.replace(recipe, train=objective)).save(tmp_path / "today.brick")
    model = firebrick.load(tmp_path / "today.brick", state=state)
    np.testing.assert_allclose(later_losses(model), model.metadata["later losses"], rtol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored module is for x86")
def test_a_stored_module_trains_as_it_did(stored):
    old, state, _ = stored
    model = firebrick.load(old, state=state)
    assert later_losses(model) == model.metadata["later losses"]


# What bricks call each class of the IR and its fields. A release may only add to these.
STORED_IR = {
    "Affine": "offset strides",
    "Buffer": "dtype size place",
    "Constant": "value dtype",
    "Position": "address dtype",
    "Load": "buffer address indirect",
    "Apply": "function operands dtype",
    "Result": "dtype",
    "Rule": "scalars updates",
    "Store": "target value",
    "Reduction": "function extents operand",
    "Product": "extents left right rounding panels",
    "QuantizedMatmul": "extents left right rounding panels groups scale input_scale transposed "
    "rounds",
    "Repack": "extents source panels rounding",
    "Scatter": "function",
    "Cumulative": "function axis",
    "Sort": "length keys positions",
    "Attention": "queries keys width value_width scale causal query key value bias dropout "
    "peak share count past softcap",
    "Past": "capacity key value length window",
    "AttentionParts": "attention output query key",
    "Columns": "start count value",
    "AttentionOutput": "attention output",
    "AttentionGradients": "attention output overlap query key value",
    "ToPlanes": "image sides starts steps matrices planes",
    "FromPlanes": "planes sides matrices",
    "Rows": "stages local",
    "Kernel": "shape stores core location sizes",
    "Loop": "count body counter",
}


def test_the_ir_keeps_its_stored_names():
    found = {name: " ".join(serialize.stored_fields(name)) for name in serialize.CLASSES}
    assert found == STORED_IR
    assert {*get_args(MainOp), *get_args(Expression)} <= set(serialize.CLASSES.values())


def later_losses(model):
    losses = [model.train_step(tokens(number)).loss for number in range(3, 6)]
    return [*losses, model.averaged().evaluate(tokens(0)).loss]


def public_names():
    for module in firebrick, firebrick.models:
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"zoo:{name}" for name in firebrick.models.names())
    for verb, parser in cli.parsers()[1].items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield from (
                    f"firebrick {verb} {flag} {each}".strip()
                    for each in ["", *(action.choices or ())]
                )


def described(name, value):
    yield name
    is_class = inspect.isclass(value)
    if is_class and issubclass(value, Exception):
        bases = (base.__name__ for base in value.__mro__[1:-3])
        yield from (f"{name} is a {base}" for base in bases)
    elif callable(value) and value not in (
        firebrick.Model,
        firebrick.Trainer,
        firebrick.MemoryPlan,
    ):
        for position, each in enumerate(inspect.signature(value).parameters.values()):
            place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position
            yield f"{name}({place}: {each.replace(annotation=each.empty)})"
    if is_class:
        own = [base for base in value.__mro__ if base.__module__.startswith("firebrick")]
        members = {
            key: None for base in own for key in (*vars(base), *inspect.get_annotations(base))
        }
        for key in (key for key in members if not key.startswith("_")):
            member = inspect.getattr_static(value, key, None)
            is_method = inspect.isroutine(member) and inspect.isroutine(getattr(value, key))
            yield from described(f"{name}.{key}", getattr(value, key) if is_method else None)


def test_no_public_name_has_changed():
    assert set(NAMES.read_text().splitlines()) - set(public_names()) == set()


def test_every_public_name_is_listed():
    assert set(public_names()) - set(NAMES.read_text().splitlines()) == set()


def test_dir_lists_the_public_names():
    assert set(firebrick.__all__) <= set(dir(firebrick))


def write_files():
    path, recipe = FIXTURES / f"format-{FORMAT_VERSION}.brick", medley(dropout=0.2, free=True)
    recipe = dataclasses.replace(recipe, train=dataclasses.replace(recipe.train, average_decay=0.5))
    firebrick.build(recipe, path, ["x86-64-v2"])
    model = firebrick.load(path, seed=7)
    model.param_groups[0]["lr"] = 0.02
    for number in range(3):
        model.train_step(tokens(number))
    model.metadata["later losses"] = later_losses(model.clone())
    model.save_state(path.with_suffix(".safetensors"))


if __name__ == "__main__":
    NAMES.write_text("\n".join(sorted({*NAMES.read_text().splitlines(), *public_names()})) + "\n")
    if "--files" in sys.argv:
        write_files()
