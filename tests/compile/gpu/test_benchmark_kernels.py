"""What can be known of the benchmarks' kernels without a GPU: registers, transactions and banks."""

import pytest

from benchmarks.harness import on_gpu
from benchmarks.harness.on_gpu import WORK
from benchmarks.speed import gpu as benchmark
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.model import Model
from tests.support import cuda
from tests.support.frames import spilling

HOT_SHARE = 0.02  # of a step's instructions, or of its sectors


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name == "mlp" else pytest.mark.slow) for name in WORK],
)
def built(request):
    work = WORK[request.param]
    return work, compile_recipe(work.recipe(), ["cuda"])


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_kernel_spills_or_has_a_large_frame(built, architecture, ptxas, tmp_path):
    assert not spilling(built[1], architecture, ptxas, tmp_path)


@pytest.mark.standin
def test_hot_kernels_are_coalesced_and_free_of_bank_conflicts(built):
    """Only each launch's first blocks run, so the numbers that the step computes are garbage."""
    with cuda.configured(blocks=2, races=False), Model(built[1], 1, device="cuda") as model:
        step = built[0].ours(model)
        with cuda.counted() as counts:
            step(0)
    kernels = {}
    for launch in counts.launches:
        kernels.setdefault(launch.name, []).append(launch)

    def total(launches, field):
        return sum(getattr(x, field) * x.grid[0] / x.blocks for x in launches)

    poor = {}
    for name, launches in kernels.items():
        fields = "instructions", "load_sectors"
        if all(total(launches, x) < HOT_SHARE * total(counts.launches, x) for x in fields):
            continue
        excess = total(launches, "load_sectors") / max(total(launches, "least_load_sectors"), 1)
        conflicts = total(launches, "bank_conflicts") / max(total(launches, "shared_wavefronts"), 1)
        if excess > 1.5 or conflicts > 0.25:
            poor[name] = round(excess, 2), round(conflicts, 2)
    assert kernels and not poor


@pytest.mark.slow
@pytest.mark.standin
@pytest.mark.parametrize("name", ["mlp", "decoding"])
def test_the_benchmark_gives_its_contenders_the_same_work(name, tmp_path, monkeypatch):
    """torch runs on the CPU here."""
    small = {"vocab_size": 99, "hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 2}
    monkeypatch.setattr(on_gpu, "DECODER", on_gpu.DECODER | small | {"initializer_range": 0.2})
    monkeypatch.setattr(on_gpu, "CONTEXT", 40)
    monkeypatch.setattr(benchmark, "_steps", {})
    benchmark.build(name, tmp_path)
    assert benchmark.warm_up(name, tmp_path, tmp_path, ["eager"], "cpu") == []
    assert [row[0] for row in benchmark.race(1)] == ["eager", "firebrick"]
