"""What IREE's binding does not tell about NVIDIA's GPUs, from their driver's library."""

import ctypes
from functools import cache, partial
from typing import Any

from firebrick.runtime.errors import BrickError
from firebrick.runtime.system.platform import OS

_MAJOR, _MINOR = 75, 76  # among the driver's device attributes


@cache
def _library() -> Any:
    return ctypes.CDLL(OS.cuda_library)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise BrickError(f"NVIDIA's driver answered {function} with {name.value or status!r}.")


def _ask(function: str, kind: Any, *arguments: Any) -> Any:
    """Call a function that returns its answer, of type `kind`, through its first argument."""
    answer = kind()
    _call(function, ctypes.byref(answer), *arguments)
    return answer


def count() -> int:
    """The number of GPUs that this process may use. With no driver, that is 0."""
    try:
        _call("cuInit", 0)
    except (OSError, BrickError):
        return 0
    return _ask("cuDeviceGetCount", ctypes.c_int).value


def capability(index: int) -> int:
    """A GPU's compute capability as one number, such as 80 for 8.0."""
    device = _ask("cuDeviceGet", ctypes.c_int, index)
    major, minor = (_ask("cuDeviceGetAttribute", ctypes.c_int, n, device) for n in (_MAJOR, _MINOR))
    return 10 * major.value + minor.value


class Context:
    """The GPU's primary context, which IREE and torch use too."""

    def __init__(self, index: int) -> None:
        device = _ask("cuDeviceGet", ctypes.c_int, index)
        handle = _ask("cuDevicePrimaryCtxRetain", ctypes.c_void_p, device)
        # Makes the context current, as IREE does only on the thread that created its device.
        # If that fails, the thread's next call to the driver says so.
        self.attach_thread = partial(_library().cuCtxSetCurrent, handle)

    def free_memory(self) -> int:
        self.attach_thread()
        return _ask("cuMemGetInfo_v2", ctypes.c_size_t, ctypes.byref(ctypes.c_size_t())).value
