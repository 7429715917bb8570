"""A stand-in for NVIDIA's libcuda.so.1, which runs PTX on the CPU. See docs/internals/gpu.md."""

from tests.support.cuda.control import configured, failing, faults, used_bytes
from tests.support.cuda.counts import Counts, Launch, counted
from tests.support.cuda.library import install, unavailable

__all__ = [
    "Counts",
    "Launch",
    "configured",
    "counted",
    "failing",
    "faults",
    "install",
    "unavailable",
    "used_bytes",
]
