"""The GPU's kernels and the runtime's device path, against goldens and the same brick's CPU module.

They run on the stand-in. With GPU_KIT, a folder from `make gpu-kit`, they run on a real GPU, and
need neither torch nor the compiler.
"""

import gc
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import firebrick
from firebrick.runtime import manifest
from firebrick.runtime.devices.gpu import memory
from firebrick.runtime.devices.gpu.driver import Allocation, CudaDriver
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.model import poison_arenas, session_of
from firebrick.runtime.state.spill import Spilled
from firebrick.tools.cli import main

KIT = os.environ.get("GPU_KIT")
DEVICE = "cuda"
pytestmark = [] if KIT else pytest.mark.standin
slow_without_a_gpu = (lambda test: test) if KIT else pytest.mark.slow


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    @cache
    def path_of(name):
        if KIT:
            return Path(KIT, f"{name}.brick")
        from tests.support.target_models import build

        return build(name, tmp_path_factory.mktemp(name), DEVICE)

    return path_of


@pytest.fixture
def load(brick):
    with ExitStack() as stack:

        def loaded(name, **options):
            if name == "tagger" and not KIT:  # it takes many steps, which test only the runtime
                from tests.support import cuda

                stack.enter_context(cuda.configured(races=False))
            return firebrick.load(brick(name), **{"device": DEVICE} | options)

        yield loaded


def tokens(number):
    return (np.random.default_rng(number).integers(11, size=(3, 7)),)


def tagged(number):
    return tuple(np.random.default_rng(number).integers(97, size=(2, 8, 48)))


def trained(model, batch, steps=2):
    return [model.train_step(*batch(number)).loss for number in range(steps)], model.state_dict()


def assert_close(actual, expected, atol=2e-5):
    np.testing.assert_allclose(actual[0], expected[0], rtol=atol)
    for key, array in expected[1].items():
        np.testing.assert_allclose(actual[1][key], array, rtol=1e-4, atol=atol, err_msg=key)


def held():
    """The bytes that are allocated on the GPU."""
    gc.collect()
    return sum(each.size for each in gc.get_objects() if type(each) is Allocation)


@pytest.mark.parametrize("name", ["kernels", "medley"] + ["tagger"] * bool(KIT))
def test_goldens(load, name):
    report = load(name).check()
    assert report.ok and len(report.comparisons) > 10, report


def test_the_kits_workloads_meet_their_goldens():
    paths = sorted(Path(KIT).glob("*/model.brick")) if KIT else pytest.skip("needs a GPU")
    reports = {path.parent.name: firebrick.load(path, device=DEVICE).check() for path in paths}
    assert reports and all(report.ok for report in reports.values()), reports


def test_training_equals_the_cpus_and_repeats(load):
    first = trained(load("medley"), tokens)
    assert_close(first, trained(load("medley", device="cpu"), tokens))
    np.testing.assert_equal(trained(load("medley"), tokens), first)


@slow_without_a_gpu
def test_kernels_with_free_sizes_equal_the_cpus(brick, load):
    models, rng = (
        [load("free_kernels", device=d) for d in (DEVICE, "cpu")],
        np.random.default_rng(0),
    )
    poison_arenas(models[0])
    for name, method in read_brick(brick("free_kernels")).manifest["methods"].items():
        (program,) = method["programs"]
        least, most = (manifest.table_at(program, end) for end in ("min", "max"))
        between = (np.geomspace(least, most, 9).round().astype(int)[n].tolist() for n in (3, 6, 7))
        for table in most, least, *between:
            shapes = ((manifest.shape_at(x, table), x["dtype"]) for x in program["inputs"])
            inputs = [
                rng.integers(9, size=shape)
                if dtype == "int64"
                else rng.standard_normal(shape, dtype)
                for shape, dtype in shapes
            ]
            for found, expected in zip(*(m.methods[name](*inputs) for m in models), strict=True):
                atol = 2e-5 * np.abs(expected).max(initial=1)
                np.testing.assert_allclose(found, expected, 0, atol, err_msg=f"{name} at {table}")


def test_training_at_changing_sizes_equals_the_cpus(load):
    def ragged(number):
        shape = [(3, 7), (6, 41), (1, 2), (2, 300 if KIT else 70), (5, 1), (3, 7)][number]
        return (np.random.default_rng(number).integers(11, size=shape),)

    poison_arenas(model := load("free_medley"))
    assert_close(trained(model, ragged, 6), trained(load("free_medley", device="cpu"), ragged, 6))


def test_accumulation_equals_the_cpus(load):
    def run(model):
        losses = [model.accumulate(*tokens(number)).loss for number in range(3)]
        return [*losses, model.apply_gradients(scale=1 / 3).grad_norm], model.state_dict()

    assert_close(run(load("medley")), run(load("medley", device="cpu")))


def test_a_bad_index_or_gradient_changes_nothing(load):
    model = load("medley")
    _, before = trained(model, tokens, steps=2)
    with pytest.raises(IndexError):
        model.train_step(tokens(0)[0] + 1000)
    np.testing.assert_equal(model.state_dict(), before)
    model.load_state_dict({"head.bias": np.full(11, np.nan)}, strict=False)
    before = model.state_dict()
    assert model.train_step(*tokens(0)).skipped
    np.testing.assert_equal(model.state_dict(), before)


def test_state_moves_between_the_gpu_and_the_cpu(load, tmp_path):
    model = load("medley")
    trained(model, tokens)
    model.save(tmp_path / "saved.brick")
    model.save_state(tmp_path / "state.safetensors")
    (other := load("medley")).set_state_chunks(model.state_chunks())
    np.testing.assert_equal(other.predict(*tokens(0)), model.predict(*tokens(0)))
    expected = trained(model, tokens)
    saved, state = tmp_path / "saved.brick", tmp_path / "state.safetensors"
    np.testing.assert_equal(trained(firebrick.load(saved, device=DEVICE), tokens), expected)
    np.testing.assert_equal(trained(load("medley", state=state), tokens), expected)
    assert_close(trained(firebrick.load(saved), tokens), expected)


def test_clones_share_memory_train_side_by_side_and_give_it_back(load):
    model, expected = load("tagger"), trained(load("tagger"), tagged)
    clones = [model.clone() for _ in range(3)]
    model.predict(tagged(0)[0])
    alone = held()
    for clone in clones:
        clone.predict(tagged(0)[0])
    assert held() == alone
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda clone: trained(clone, tagged), clones):
            np.testing.assert_equal(result, expected)
    before, weights = held(), sum(array.nbytes for array in expected[1].values())
    clones[0].close()
    assert before - held() > 2 * weights  # its own, and two moments
    np.testing.assert_equal(trained(model, tagged), expected)


@pytest.mark.parametrize(
    "options",
    [{"rungs": ["recompute"]}, {"rungs": ["page"]}, {"optimizer_in_backward": "two-pass"}],
    ids=str,
)
def test_exact_rungs_give_the_same_bits(load, options):
    expected = trained(load("tagger"), tagged)
    np.testing.assert_equal(trained(load("tagger", **options), tagged), expected)


@pytest.mark.parametrize(
    ("rung", "atol"), [("micro-batch", 2e-5), ("bf16-moments", 1e-4), ("int8-moments", 1e-3)]
)
def test_other_rungs_equal_the_cpus(load, rung, atol):
    with warnings.catch_warnings(action="ignore"):
        runs = (trained(load("tagger", device=d, rungs=[rung]), tagged) for d in (DEVICE, "cpu"))
        assert_close(*runs, atol=atol)


@pytest.mark.parametrize(("host_bytes", "kind"), [(1 << 30, memory.Parked), (0, Spilled)])
def test_paging_goes_to_host_memory_and_then_to_disk(load, monkeypatch, host_bytes, kind):
    monkeypatch.setattr(memory, "available_memory", lambda: host_bytes)
    model = load("medley", rungs=["page"])
    np.testing.assert_equal(trained(model, tokens), trained(load("medley"), tokens))
    assert {type(store) for store in session_of(model).state.moments().values()} == {kind}


def test_a_gpu_that_runs_out_of_memory_steps_down(load, monkeypatch):
    expected = trained(roomy := load("tagger", lossy=False), tagged)
    most, allocate = session_of(roomy).placement.plan.room.scratch - 1, CudaDriver.allocate
    # No GPU has this much, so the refusal is the driver's own.
    monkeypatch.setattr(
        CudaDriver, "allocate", lambda s, n: allocate(s, n if n <= most else 1 << 50)
    )
    model = load("tagger", lossy=False)
    assert_close(trained(model, tagged), expected)
    assert model.memory.rungs and not roomy.memory.rungs


def test_the_command_line_takes_a_device(brick, load, tmp_path, monkeypatch):
    path = str(brick("medley").resolve())
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", tokens=np.concatenate([tokens(number)[0] for number in range(3)]))
    words = ["train", path, "data.npz", "-o", "out.brick", "--no-shuffle"]
    assert main(["verify", path, "--device", DEVICE]) == main([*words, "--device", DEVICE]) == 0
    expected = trained(load("medley"), tokens, 3)[1]
    np.testing.assert_equal(firebrick.load("out.brick").state_dict(), expected)


def test_a_device_that_is_not_there_is_explained(load):
    with pytest.raises(firebrick.InputError, match=r"'gpu'.*'cuda:1'"):
        load("kernels", device="gpu")
    with pytest.raises(firebrick.BrickError, match=f'needs device="{DEVICE}"'):
        load("kernels", device="cpu")
    with pytest.raises(firebrick.BrickError, match="--target cuda"):
        load("kernels", device="cuda:99")


def test_torchs_tensors_pass_both_ways_with_no_copy(load):
    torch = pytest.importorskip("torch")
    if not KIT or not torch.cuda.is_available():
        pytest.skip("needs a GPU, and a torch with CUDA")
    model, expected = load("tagger"), load("tagger")
    busy, results = torch.ones(4096, 4096, device="cuda"), []
    for number in range(40):
        batch = tagged(number)
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            given = [torch.from_numpy(each + 1).cuda() for each in batch]
            for each in given:  # these values are written only once a long product has ended
                each -= 1 + (busy @ busy)[0, 0].isnan().long()
            step, wanted = model.train_step(*given), expected.train_step(*batch)
            assert step.loss == wanted.loss
            logits = torch.from_dlpack(result := model.predict(given[0]))
            assert logits.is_cuda and logits.data_ptr() == result.address
            np.testing.assert_equal([each.cpu().numpy() for each in given], batch)
        results += [(logits, expected.predict(batch[0]))] * (number % 3 == 0)
        np.testing.assert_equal(np.asarray(step.aux["best"]), wanted.aux["best"])
    for logits, wanted in results:
        np.testing.assert_equal(logits.cpu().numpy(), wanted)
    strided = given[0].int().T.contiguous().T
    np.testing.assert_equal(np.asarray(model.predict(strided)), expected.predict(batch[0]))
    with pytest.raises(firebrick.InputError, match="is on a GPU"):
        load("tagger", device="cpu").predict(given[0])


FORMAT_1 = """
import sys, numpy as np, firebrick
x, y = np.linspace(-2, 3, 20, dtype="f").reshape(5, 4) ** 3, np.arange(5) % 3
first, second = (firebrick.load(sys.argv[1], device="cuda", rungs=r) for r in ([], ["page"]))
report = first.check()
assert report.ok and len(report.comparisons) > 5, report
for model in first, second:
    assert model.train_step(x, y).loss > model.accumulate(x, y).loss == model.apply_gradients().loss
np.testing.assert_equal(first.state_dict(), second.state_dict())
assert first.state_dict()["1.num_batches_tracked"] == 2
"""


def test_a_module_of_format_1_runs_as_it_is():
    """It has its own process, since IREE's driver has to be the first to look for libcuda.so."""
    path = Path(__file__).parents[2] / "fixtures" / "format-1-cuda.brick"
    subprocess.run([sys.executable, "-c", FORMAT_1, path], check=True, timeout=240)
