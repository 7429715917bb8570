import pytest
import torch

from firebrick.compile.events import observing
from firebrick.compile.ir.program import Program
from firebrick.compile.ir.verify import verify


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
