"""Changes the stand-in's machine, makes its calls fail, and gathers the faults that it sees."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support.cuda.library import install


@contextmanager
def configured(**settings: int) -> Iterator[None]:
    """Change settings for a while, here and in the processes that are started meanwhile.

    devices: how many GPUs there are (2). With 0, cuInit fails as the driver's does.
    capability: their compute capability (90).
    memory: the bytes that each has (8 GiB), of which `used_bytes` are taken.
    init: the code that cuInit returns (0).
    races: whether to check for races (True), which takes time and four times the memory.
    blocks: how many blocks of each launch to run (all). The results then mean nothing.
    """
    library = install()
    inherited = [os.environ["CUDA_STANDIN"]] if os.environ.get("CUDA_STANDIN") else []
    text = ",".join([*inherited, *(f"{name}={value:d}" for name, value in settings.items())])
    library.standin_finish()
    before = {name: library.standin_set(name.encode(), value) for name, value in settings.items()}
    try:
        with mock.patch.dict(os.environ, CUDA_STANDIN=text):
            yield
    finally:
        library.standin_finish()
        for name, value in before.items():
            library.standin_set(name.encode(), value)


@contextmanager
def failing(function: str, code: int, nth: int = 1) -> Iterator[None]:
    """Make the nth next call of `function`, named without `_v2`, fail with a CUresult.

    A sticky code, such as 700, kills the context until the block ends. A launch still succeeds
    then, and the error comes when its work is waited for. It is an error if no call failed.
    """
    library = install()
    library.standin_fail(function.encode(), nth, code)
    try:
        yield
    finally:
        left = library.standin_fail(function.encode(), 0, 0)
        library.standin_revive()
    assert not left, f"{function} was called {nth - left} times, so call {nth} did not fail"


def used_bytes(device: int = 0) -> int:
    """The device memory that is allocated."""
    return install().standin_used_bytes(device)


@contextmanager
def faults() -> Iterator[list[str]]:
    """Gather the faults of this process and its children. The list is filled when the block ends.

    They are hidden from any outer block, so this is also how a test expects a fault.
    """
    library, found = install(), []
    outer = os.environ.get("CUDA_STANDIN_FAULTS")
    with tempfile.NamedTemporaryFile(prefix="cuda-faults-") as file:
        os.environ["CUDA_STANDIN_FAULTS"] = file.name
        try:
            yield found
        finally:
            library.standin_revive()
            found += Path(file.name).read_text().split("\0")[:-1]
            os.environ["CUDA_STANDIN_FAULTS"] = outer or os.devnull
