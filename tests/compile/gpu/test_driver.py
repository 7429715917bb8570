"""What the runtime asks of NVIDIA's driver, and what it does when that fails, on the stand-in."""

import copy
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.runtime import manifest
from firebrick.runtime.devices.gpu import graphs
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.model import Model, poison_arenas
from firebrick.runtime.system import cuda as binding
from tests.support import cuda
from tests.support.compare import everything
from tests.support.gpu_arrays import Described, Given, Taken, current_context, gpu

pytestmark = pytest.mark.standin
OUT_OF_MEMORY, ILLEGAL_ADDRESS, NOT_SUPPORTED, UNKNOWN = 2, 700, 801, 999
MOST_ROWS = 20_000


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.register_buffer("latest", torch.zeros(6))

    def forward(self, x):
        return self.last(self.first(x).tanh())


def loss(model, x, y):
    return F.cross_entropy(logits := model(x), y), logits


def note(model, x):
    model.latest.copy_(x)
    return x, model.first(x).sum()


def unroll(model, x):
    return firebrick.scan(lambda h, row: (h := (h + row).tanh(), h), torch.zeros(6), x)[0]


def batch(number, rows=5):
    rng = np.random.default_rng(number)
    return rng.standard_normal((rows, 6), np.float32), rng.integers(3, size=rows)


def recipe():
    torch.manual_seed(0)
    module, (x, y), rows = Net(), map(torch.from_numpy, batch(0)), {0: Dim("rows", max=MOST_ROWS)}
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    objective = firebrick.Objective(
        loss,
        (x, y),
        optimizer,
        dynamic_shapes=(rows, rows),
        batch_weight=lambda _, x, y: (y >= 0).sum(),
    )
    methods = {
        "note": firebrick.Method(note, (x[0],)),
        "unroll": firebrick.Method(unroll, (x,), dynamic_shapes=(rows,)),
    }
    return firebrick.Recipe(
        module, (x,), objective, methods=methods, dynamic_shapes=(rows,), batch_axis=0
    )


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "net.brick"
    return firebrick.build(recipe(), path, ["cuda"], check=False, golden=False)


@pytest.fixture
def load(brick):
    def loaded(steps=0, **options):
        model = firebrick.load(brick, **{"device": "cuda"} | options)
        for number in range(steps):
            model.train_step(*batch(number))
        return model

    return loaded


def accumulated(model, x, y):
    model.accumulate(x[:3], y[:3])
    return model.train_step(x, y)


def test_the_signatures_are_those_of_cuda_h():
    headers = Path(find_spec("nvidia.cuda_runtime").submodule_search_locations[0], "include")
    declared = re.findall(r"PFN_(\w+)_v(\d+)\)\((.*)\);", (headers / "cudaTypedefs.h").read_text())
    narrow = r"(unsigned )?int|CUdevice_v1|CUresult|CU\w+_attribute|CUfunction_attribute"
    for name, kinds in binding.SIGNATURES.items():
        versions = {int(version): text for each, version, text in declared if each == name}
        text = versions[max(each for each in versions if each <= binding.API_VERSION)]
        types = [each.strip().rpartition(" ")[0] + "*" * ("*" in each) for each in text.split(",")]
        widths = [
            4 if re.fullmatch(narrow, x) else 1 if x == "unsigned char" else 8 for x in types if x
        ]
        assert widths == list(map(binding.ctypes.sizeof, kinds)), name


def test_steps_of_each_kind_and_size_equal_eagers(load):
    made, model = recipe(), load()
    poison_arenas(model)
    for number, rows in enumerate([5, 700, 1, 40]):
        x, y = batch(number, rows)
        parts = [(x[:3], y[:3]), (x, y)][rows != 40 :]
        given = [torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True)]
        made.train.optimizer.zero_grad()
        (len(parts) * F.cross_entropy(made.model(given[0]), given[1])).backward()
        made.train.optimizer.step()
        accumulated(model, x, y) if rows == 40 else model.train_step(x, y)
    for name, expected in made.model.named_parameters():
        np.testing.assert_allclose(model.state_dict()[name], expected.detach(), atol=2e-6)


@pytest.mark.parametrize("kind", ["step", "predict", "evaluate", "method"])
def test_a_call_is_one_upload_one_graph_and_one_wait(load, kind):
    model = load()
    call = {
        "step": model.train_step,
        "predict": lambda x, _: model.predict(x),
        "evaluate": model.evaluate,
        "method": lambda x, _: model.methods["note"](x[0]),
    }[kind]
    for rows in 3000, 9, 9:
        call(*batch(0, rows))
    gc.collect()
    for rows in 9, 4, 2000:
        with cuda.counted() as counts:
            call(*batch(1, rows))
        # A method commits once its checks have passed, and nothing waits for that.
        assert counts.graph_launches == 1 + (kind == "method") and counts.waits == 1
        assert not (counts.kernel_launches or counts.allocations or counts.device_copies)
        assert "cuGraphInstantiate" not in counts.calls
        assert len(counts.uploads) == len(counts.downloads) == 1
        assert sum(counts.uploads + counts.downloads) < 36_000 + 48 * rows


def test_a_staged_step_waits_only_for_what_the_host_must_know(load):
    model = load(2, rungs=["recompute"])
    with cuda.counted() as counts:
        model.train_step(*batch(2))
    assert counts.waits == 2  # for the loss, and for the decision


def test_a_free_loop_has_a_graph_for_each_recent_count(load, monkeypatch):
    monkeypatch.setattr(graphs, "KEPT_GRAPHS", 3)
    model = load()
    with cuda.counted() as counts:
        for rows in 2, 3, 2, 4, 5, 2, 3:
            x = batch(rows, rows)[0]
            expected = unroll(None, torch.from_numpy(x))
            np.testing.assert_allclose(model.methods["unroll"](x), expected, atol=1e-6)
    made = counts.calls["cuGraphInstantiate"]
    assert made in (1, 5)  # a loop that is one kernel needs only one
    assert made - counts.calls["cuGraphExecDestroy"] <= 3


@pytest.mark.parametrize("function", ["cuGraphCreate", "cuGraphInstantiate"])
def test_a_driver_without_graphs_launches_directly(load, function):
    with cuda.failing(function, NOT_SUPPORTED), cuda.counted() as counts:
        accumulated(model := load(2), *batch(2))
    accumulated(expected := load(2), *batch(2))
    assert everything(model) == everything(expected) and not counts.graph_launches


REFUSED = "cuModuleLoadDataEx cuMemAlloc cuMemHostAlloc cuGraphInstantiate cuGraphLaunch"


@pytest.mark.parametrize("function", [*REFUSED.split(), "cuMemcpyHtoDAsync"])
def test_a_refusal_changes_nothing_and_a_retry_gives_the_same_bits(load, function):
    """Each of the calls that a model's first steps make of that function fails in turn."""

    def calls(model):
        x, y = batch(0)
        yield from [lambda: model.train_step(x, y).loss] * 2
        yield lambda: model.accumulate(x[:2], y[:2]).loss
        yield lambda: model.train_step(x, y).loss
        yield lambda: model.methods["note"](x[0])[1]

    def run(model):
        for call in calls(model):
            try:
                yield call()
            except firebrick.DeviceError as error:
                assert function in str(error) and error.status == UNKNOWN
                yield call()

    list(run(load()))
    expected = load()
    with cuda.counted() as counts:
        results = list(run(expected))
    total = counts.calls[function]
    for nth in np.unique(np.linspace(1, total, min(total, 5)).round()):
        model = load()
        with cuda.failing(function, UNKNOWN, int(nth)):
            assert list(run(model)) == results
        assert everything(model) == everything(expected) and model.step_count == 3


@pytest.mark.parametrize("options", [{"rungs": ["page"]}, {"optimizer_in_backward": "two-pass"}])
def test_a_refused_launch_in_mid_update_is_made_again(load, options):
    expected, model = load(1, **options), load(1, **options)
    with cuda.counted() as counts:
        expected.train_step(*batch(1))
    with cuda.failing("cuLaunchKernel", OUT_OF_MEMORY, counts.kernel_launches):
        model.train_step(*batch(1))
    assert everything(model) == everything(expected)


def test_a_step_that_ran_is_kept_if_its_download_fails_once(load):
    model = load(2)
    with cuda.failing("cuMemcpyDtoHAsync", UNKNOWN):
        model.train_step(*batch(2))
    assert everything(model) == everything(load(3)) and model.step_count == 3


@pytest.mark.parametrize("function", REFUSED.split())
def test_running_out_of_memory_anywhere_steps_down(load, function):
    expected, model = load(2, lossy=False), load(lossy=False)
    with cuda.failing(function, OUT_OF_MEMORY):
        for number in range(2):
            model.train_step(*batch(number))
    assert model.memory.rungs and not expected.memory.rungs
    for name, array in expected.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], array, atol=1e-6)


def test_the_plan_covers_what_is_allocated_and_closing_frees_it(load):
    gc.collect()
    before, model = cuda.used_bytes(), load(2)
    small = 16 << 10  # the control block, the coefficients, the sums of squares, and rounding
    assert 0 < cuda.used_bytes() - before <= model.memory.planned_peak + small
    model.close()
    gc.collect()
    assert cuda.used_bytes() == before


def test_a_fault_is_reported_as_one_and_gives_no_numbers(load, tmp_path):
    model, other, (x, y) = load(2), load(2), batch(0)
    calls = [lambda: model.train_step(x, y)] * 2 + [
        model.state_dict,
        lambda: other.predict(x),
        load,
    ]
    with cuda.failing("cuGraphLaunch", ILLEGAL_ADDRESS):
        for call in *calls, lambda: other.save(tmp_path / "lost.brick"):
            with pytest.raises(
                firebrick.DeviceError, match=r"faulted.*ILLEGAL_ADDRESS.*new process"
            ):
                call()
        assert np.isfinite(load(device="cuda:1").predict(x)).all()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_own", [False, True])
def test_a_threads_context_stays_as_it_was(load, has_own):
    def work():
        before, (x, y) = current_context(), batch(0)
        for options in {}, {"rungs": ["page"]}:
            held = [load(2, **options)]
            for call in (
                lambda model: accumulated(model, x, y),
                lambda model: model.predict(Given(x)),
                lambda model: list(model.clone().state_chunks()),
            ):
                call(held[0])
                assert current_context() == before
            with pytest.raises(IndexError):
                held[0].train_step(x, y + 9)
            with cuda.failing("cuMemcpyHtoDAsync", UNKNOWN), pytest.raises(firebrick.DeviceError):
                held[0].predict(x)
            held.clear()
            gc.collect()
            assert current_context() == before

    def on_another_gpu():
        with gpu(1):
            work()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(on_another_gpu if has_own else work).result()


@pytest.mark.parametrize("rungs", [[], ["recompute"]])
def test_an_interrupted_step_is_whole_or_undone(load, rungs):
    model, expected, outcomes = load(2, rungs=rungs), load(2, rungs=rungs), set()
    former = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start, given = time.perf_counter(), batch(2)
    model.train_step(*given)
    took, context = time.perf_counter() - start, current_context()
    try:
        for delay in np.geomspace(1e-5, 3 * took, 60):
            count = model.step_count
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                model.train_step(*given)
                time.sleep(60)
            except KeyboardInterrupt:
                outcomes.add(model.step_count - count)
            assert current_context() == context
    finally:
        signal.signal(signal.SIGALRM, former)
    while expected.step_count < model.step_count:
        expected.train_step(*given)
    assert outcomes == {0, 1} and everything(model) == everything(expected)


def printed(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=240)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"devices": 0}, "CUDA_VISIBLE_DEVICES"),
        pytest.param({"init": 803}, "reboot", marks=pytest.mark.slow),
    ],
)
def test_inspect_says_why_cuda_does_not_start(brick, settings, cause):
    with cuda.configured(**settings):
        assert cause in printed(sys.executable, "-m", "firebrick", "inspect", brick)


def test_a_missing_or_old_driver_is_named(load, monkeypatch):
    with cuda.failing("cuModuleLoadDataEx", 222), pytest.raises(firebrick.DeviceError, match="old"):
        load(1)
    with pytest.raises(firebrick.BrickError, match=r"number 2 \(this process sees 2"):
        load(device="cuda:2")
    monkeypatch.setattr(binding, "_started", binding._started.__wrapped__)
    monkeypatch.setattr(binding, "LEAST_DRIVER", 99_010)
    with pytest.raises(firebrick.BrickError, match=r"needs 99\.1 or later"):
        load()
    monkeypatch.setattr(binding, "_addresses", binding._addresses.__wrapped__)
    monkeypatch.setattr(binding.OS, "cuda_library", "libabsent.so.1")
    with pytest.raises(firebrick.BrickError, match=r"libabsent\.so\.1, cannot be loaded"):
        load()


FORKING = """
import os, sys, firebrick, numpy as np
(model := firebrick.load(sys.argv[1], device="cuda")).predict(x := np.ones((2, 6)))
if not os.fork():
    for call in lambda: model.predict(x), lambda: firebrick.load(sys.argv[1], device="cuda"):
        try:
            call()
        except firebrick.FirebrickError as error:
            print(error)
    sys.exit()
print("then", os.wait()[1], model.predict(x).shape)
"""


def test_a_forked_child_is_told_to_spawn(brick):
    text = printed(sys.executable, "-c", FORKING, brick)
    assert text.count('"spawn"') == 2 and "then 0 (2, 3)" in text, text


RANKS = """
import sys, firebrick, numpy as np
from mpi4py.MPI import COMM_WORLD as world
model = firebrick.load(sys.argv[1], device="cuda", communicator=world)
data, rows = np.load(sys.argv[2] + "/batch.npz"), [slice(2), slice(2, None)][world.rank]
for _ in range(2):
    model.train_step(data["x"][rows], data["y"][rows])
np.savez(f"{sys.argv[2]}/{model.device[-1]}.npz", rank=world.rank, **model.state_dict())
"""


def test_ranks_take_the_gpus_in_turn(brick, load, tmp_path):
    np.savez(tmp_path / "batch.npz", **dict(zip("xy", batch(0), strict=True)))
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    text, alone = printed(launcher, "-n", 2, sys.executable, "-c", RANKS, brick, tmp_path), load(1)
    alone.train_step(*batch(0))
    for rank in range(2):
        found = np.load(tmp_path / f"{rank}.npz")
        assert found["rank"] == rank, text
        for name, array in alone.state_dict().items():
            np.testing.assert_allclose(found[name], array, atol=1e-6)


def test_arrays_on_the_gpu_are_read_and_written_where_they_lie(load):
    model, expected, kept = load(2), load(2), []
    for number, rows in enumerate([5, 5, 300, 300, 7]):
        x, y = batch(number, rows)
        given = [kind(each) for kind, each in zip([Given, Described], (x, y), strict=True)]
        with cuda.counted() as counts:
            step, logits = model.train_step(*given), model.predict(given[0])
        wanted = expected.train_step(x, y)
        assert step.loss == wanted.loss and all(each.is_unchanged() for each in given)
        if number:
            own = sum(counts.uploads) - x.nbytes - y.nbytes  # the producer's may have been counted
            assert max(own, sum(counts.downloads)) < 2048 and not counts.device_copies
            assert counts.graph_launches == counts.waits == 2
        kept += [(Taken(step.aux), wanted.aux), (Taken(logits), expected.predict(x))]
    assert model.train_step(*batch(9)).loss == expected.train_step(*batch(9)).loss
    model.close()
    for taken, wanted in kept:
        np.testing.assert_array_equal(taken.reading()(), wanted, strict=True)
        taken.release()


def test_a_results_memory_is_reused_only_once_its_consumer_is_done(load):
    model, expected, reads = load(), load(), []
    # These inputs are the model's own, so that taking them does not wait for the consumer's stream.
    given = [model.predict(Given(X)).beside(batch(number)[0]) for number in range(7)]
    with cuda.counted() as counts:
        for number in range(50):
            taken = Taken(model.predict(given[number % 7]))
            reads.append(taken.reading())
            taken.release()
    for number, finished in enumerate(reads):
        np.testing.assert_equal(finished(), expected.predict(batch(number % 7)[0]))
    assert len([size for size in counts.allocations if size > X.nbytes]) < 30


X = batch(3, 8)[0]
AWKWARD = {
    "float64": lambda: Given(X.astype(np.float64)),
    "bfloat16": lambda: Given(X.astype(ml_dtypes.bfloat16)),
    "transposed": lambda: Given(np.asfortranarray(X)),
    "reversed": lambda: Described(X[::-2]),
    "broadcast": lambda: Given(np.broadcast_to(X[0], (4, 6))),
    "misaligned": lambda: Given(X, skip=4),
    "empty": lambda: Given(X[:0]),
    "in pieces": lambda: Given(np.tile(X, (MOST_ROWS // 8 + 1, 1))),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_cannot_be_read_as_it_is_is_converted(load, name):
    model, given = load(), AWKWARD[name]()
    result = model.predict(given)
    expected = recipe().model(torch.from_numpy(given.array.astype(np.float32, order="C")))
    assert result.__dlpack_device__() == (2, 0) and given.is_unchanged()
    np.testing.assert_allclose(np.asarray(result), expected.detach(), atol=1e-6)


@pytest.mark.parametrize("kind", ["page", "micro-batch", "two-pass", "cpu plan"])
def test_every_way_to_step_takes_arrays_on_the_gpu(brick, load, kind):
    if kind == "cpu plan":  # which does not promise to leave the inputs alone
        stored = read_brick(brick)
        for entry in manifest.entries(stored.manifest).values():
            del entry["programs"][0]["schedule"]["host_size"]
        model, expected = Model(stored, 1, device="cuda"), load()
    else:
        options = {"optimizer_in_backward": kind} if kind == "two-pass" else {"rungs": [kind]}
        model, expected = load(**options), load(**options)
    for number in range(3):
        x, y = batch(number, 6)
        step, wanted = model.train_step(Given(x), y), expected.train_step(x, y)
        assert step.loss == wanted.loss and step.aux.__dlpack_device__() == (2, 0)
        np.testing.assert_equal(np.asarray(copy.deepcopy(step.aux)), wanted.aux)
    assert everything(model) == everything(expected)


def test_a_method_is_done_with_the_callers_arrays_when_it_returns(load):
    model, given = load(), Given(X[0])
    same, _ = model.methods["note"](given)
    for address in given.address, same.address:
        gpu(0).clear(address, X[0].nbytes)
    np.testing.assert_equal(model.state_dict()["latest"], X[0])
    reversed_view = same.beside(X[1])[::-1]
    np.testing.assert_equal(np.asarray(model.methods["note"](reversed_view)[0]), X[1, ::-1])


def test_an_array_that_cannot_be_taken_is_refused_by_name(load):
    model, (x, y) = load(), batch(0)
    theirs = load(device="cuda:1").predict(Given(x, 1)).beside(x)
    for _ in range(3):
        model.train_step(model.predict(Given(x)).beside(x), y)
    for other in Given(x, 1), Described(x, 1), theirs:
        with pytest.raises(firebrick.InputError, match="x is on cuda:1, and the model on cuda:0"):
            model.train_step(other, y)
    with pytest.raises(firebrick.InputError, match=r"y holds 0\.5"):
        model.train_step(x, Given(np.full(5, 0.5)))
    with pytest.raises(firebrick.InputError, match=r"x cannot be read on the GPU.*dtype"):
        model.train_step(Given(x.astype(ml_dtypes.float8_e4m3fn)), y)
    for there in theirs, Described(x):
        with pytest.raises(firebrick.InputError, match="latest is on a GPU"):
            model.load_state_dict({"latest": there}, strict=False)


def test_the_emulated_gpu_trains_as_eager_does(tmp_path):
    module = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    x, y = map(torch.from_numpy, batch(0))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    objective = firebrick.Objective(lambda m, x, y: F.cross_entropy(m(x), y), (x, y), optimizer)
    made = firebrick.Recipe(module, (x,), objective)
    path = firebrick.build(made, tmp_path / "a.brick", ["emulated-gpu"], check=False, golden=True)
    assert firebrick.load(path, device="emulated-gpu").check().ok
