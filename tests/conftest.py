import gc
import sys
from collections import Counter
from contextlib import nullcontext
from importlib import metadata

import pytest
import torch

from firebrick.compile.events import observing
from firebrick.compile.ir.program import Program
from firebrick.compile.ir.verify import verify
from tests.support import cuda


def pytest_configure():
    if not cuda.unavailable():
        cuda.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported modules are millions of objects, which every full collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and cuda.unavailable():
        pytest.skip(cuda.unavailable())


@pytest.fixture(scope="module", autouse=True)
def no_cuda_faults_in_shared_fixtures():
    yield from _no_cuda_faults()


@pytest.fixture(autouse=True)
def no_cuda_faults():
    yield from _no_cuda_faults()


def _no_cuda_faults():
    with nullcontext([]) if cuda.unavailable() else cuda.faults() as found:
        yield
    if found:
        pytest.fail("The CUDA stand-in saw:\n" + "\n".join(found[:20]), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def ir_verified_after_every_pass():
    def observer(event):
        if isinstance(event.result, Program):
            verify(event.result, event.name)

    with observing(observer):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ptxas():
    """NVIDIA's assembler, from the wheel in the dev extra. It needs no GPU and no toolkit."""
    if sys.platform == "darwin":
        pytest.skip("NVIDIA has no ptxas for macOS")
    (file,) = (each for each in metadata.files("nvidia-cuda-nvcc-cu12") if each.stem == "ptxas")
    return file.locate()
