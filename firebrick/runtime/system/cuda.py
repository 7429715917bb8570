"""NVIDIA's driver library: its functions, its errors, and the GPUs that it finds."""

import atexit
import ctypes
import itertools
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache, partial
from typing import Any, TypeVar

from firebrick.runtime.errors import DeviceError
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.platform import OS

T = TypeVar("T")

API_VERSION = 11030
"""Functions are resolved as CUDA 11.3 had them, so no later driver changes a signature."""
LEAST_DRIVER = 11060  # the first that reads the version of PTX that IREE writes

OUT_OF_MEMORY, UNSUPPORTED_PTX_VERSION, NOT_SUPPORTED = 2, 222, 801
# The errors after which the driver refuses all work in the context, until the process ends.
STICKY = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_ADVICE = {
    3: "CUDA does not work in a process that was forked after its parent had used it",
    34: "the library that was found is the toolkit's stub, and not the driver",
    46: "another process has the GPU to itself",
    100: "there is no GPU, or CUDA_VISIBLE_DEVICES hides it, or the container was given none",
    221: "the driver's PTX compiler, libnvidia-ptxjitcompiler, is missing",
    UNSUPPORTED_PTX_VERSION: "the driver is too old for the brick's PTX, so update it",
    802: "a service that the GPUs need, such as the fabric manager, is not running",
    803: "the library and the kernel module are of different versions, as before a reboot",
    804: "this GPU cannot use the forward-compatible library that was found",
}
_MAJOR, _MINOR = 75, 76  # among a device's attributes


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


_HANDLE, _ADDRESS, _NEW = c_void_p, c_uint64, POINTER(c_void_p)
SIGNATURES: dict[str, Sequence[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_NEW, c_int],
    "cuCtxGetCurrent": [_NEW],
    "cuCtxSetCurrent": [_HANDLE],
    "cuCtxSynchronize": [],
    "cuMemGetInfo": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemAlloc": [POINTER(_ADDRESS), c_size_t],
    "cuMemFree": [_ADDRESS],
    "cuMemHostAlloc": [_NEW, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemsetD8Async": [_ADDRESS, c_ubyte, c_size_t, _HANDLE],
    "cuMemcpyHtoDAsync": [_ADDRESS, c_void_p, c_size_t, _HANDLE],
    "cuMemcpyDtoHAsync": [c_void_p, _ADDRESS, c_size_t, _HANDLE],
    "cuMemcpyDtoDAsync": [_ADDRESS, _ADDRESS, c_size_t, _HANDLE],
    "cuPointerGetAttribute": [c_void_p, c_int, _ADDRESS],
    "cuStreamCreate": [_NEW, c_uint],
    "cuStreamSynchronize": [_HANDLE],
    "cuStreamWaitEvent": [_HANDLE, _HANDLE, c_uint],
    "cuEventCreate": [_NEW, c_uint],
    "cuEventRecord": [_HANDLE, _HANDLE],
    "cuEventDestroy": [_HANDLE],
    "cuModuleLoadDataEx": [_NEW, c_void_p, c_uint, POINTER(c_int), POINTER(c_void_p)],
    "cuModuleUnload": [_HANDLE],
    "cuModuleGetFunction": [_NEW, _HANDLE, c_char_p],
    "cuFuncSetAttribute": [_HANDLE, c_int, c_int],
    "cuLaunchKernel": [_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p],
    "cuGraphCreate": [_NEW, c_uint],
    "cuGraphDestroy": [_HANDLE],
    "cuGraphAddKernelNode": [_NEW, _HANDLE, POINTER(_HANDLE), c_size_t, POINTER(KernelNode)],
    "cuGraphAddEmptyNode": [_NEW, _HANDLE, POINTER(_HANDLE), c_size_t],
    "cuGraphInstantiate": [_NEW, _HANDLE, _NEW, c_char_p, c_size_t],
    "cuGraphExecKernelNodeSetParams": [_HANDLE, _HANDLE, POINTER(KernelNode)],
    "cuGraphExecDestroy": [_HANDLE],
    "cuGraphLaunch": [_HANDLE, _HANDLE],
}

_finalisers: dict[int, weakref.ref[Any]] = {}
_serials = itertools.count()
# Neither a forked child nor a process that is exiting may call the driver.
OS.register_at_fork(after_in_child=_finalisers.clear)
atexit.register(_finalisers.clear)


class _Statuses(dict[int, None]):
    """Checks a function's result by looking it up, so that success runs no bytecode."""

    def __init__(self, fail: Callable[[int], Exception]) -> None:
        self[0], self._fail = None, fail

    def __missing__(self, status: int) -> None:
        raise self._fail(status)


@cache
def _addresses() -> dict[str, int]:
    try:
        resolve = ctypes.CDLL(OS.cuda_library).cuGetProcAddress
    except OSError as error:
        raise DeviceError(
            f"NVIDIA's driver, {OS.cuda_library}, cannot be loaded: {error}"
        ) from None
    except AttributeError:
        raise DeviceError(_too_old("older than 11.3")) from None
    resolve.argtypes, found = [c_char_p, _NEW, c_int, c_uint64], {}
    for name in SIGNATURES:
        status = resolve(name.encode(), address := c_void_p(), API_VERSION, 0)
        if status or not address.value:
            cause = _ADVICE.get(status, f"error {status}")
            raise DeviceError(f"{OS.cuda_library} does not give {name}: {cause}")
        found[name] = address.value
    return found


class Library:
    """The driver's functions as attributes. They raise MemoryError or DeviceError."""

    def __init__(self) -> None:
        self.unchecked: dict[str, Any] = {}
        for name, address in _addresses().items():
            kind = ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])
            self.unchecked[name], checked = kind(address), kind(address)
            checked.restype = _Statuses(partial(self._error, name)).__getitem__
            setattr(self, name, checked)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is not among the driver's SIGNATURES")

    def _error(self, function: str, status: int) -> Exception:
        self.unchecked["cuGetErrorName"](status, name := c_char_p())
        problem = f"{function} failed with {name.value.decode() if name.value else status}"
        if status in STICKY:
            problem = (
                f"The GPU has faulted: {problem}. The cause is in a kernel that ran earlier, in "
                "Firebrick or another library, or in the hardware. CUDA now refuses all work on "
                "this GPU until the process ends, so what was in its memory is lost. Models on the "
                "CPU still work. Start a new process, and load the last saved brick or state."
            )
        if status == OUT_OF_MEMORY:
            return MemoryError(problem)
        return DeviceError(
            f"{problem}: {_ADVICE[status]}" if status in _ADVICE else problem, status
        )


def ask(function: Any, kind: Any, *arguments: Any) -> Any:
    """Calls a function that returns its answer, of type `kind`, through its first argument."""
    function(answer := kind(), *arguments)
    return answer.value


@cache
def _started() -> tuple[Library, int]:
    """The library after cuInit, and the process that called it."""
    library = Library()
    library.cuInit(0)
    if (version := ask(library.cuDriverGetVersion, c_int)) < LEAST_DRIVER:
        raise DeviceError(_too_old(_dotted(version)))
    return library, os.getpid()


def _too_old(version: str) -> str:
    return f"the driver is for CUDA {version}, and the PTX needs {_dotted(LEAST_DRIVER)} or later"


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def capabilities() -> list[int]:
    """Each GPU's compute capability, as 80 for 8.0. Raises DeviceError if CUDA cannot start."""
    try:
        library, process = _started()
    except MemoryError as error:
        raise DeviceError(f"{error}: it reserves much address space, so lift ulimit -v") from None
    if process != os.getpid():
        raise DeviceError(f'{_ADVICE[3]}; use multiprocessing\'s "spawn" method')
    found = []
    for index in range(ask(library.cuDeviceGetCount, c_int)):
        device = ask(library.cuDeviceGet, c_int, index)
        major, minor = (
            ask(library.cuDeviceGetAttribute, c_int, n, device) for n in (_MAJOR, _MINOR)
        )
        found.append(10 * major + minor)
    return found


def when_gone(owner: object, calls: Iterable[DeferredCall]) -> None:
    """Makes native calls once `owner` is collected. Unlike `__del__`, this swallows no Ctrl-C."""
    serial = next(_serials)
    made = itertools.starmap(operator.call, [*calls, (_finalisers.pop, serial, None)])
    # The callback's argument, the dead reference, becomes the default of `next`.
    _finalisers[serial] = weakref.ref(owner, partial(next, map(deque, [made], [0])))


class Context(Library):
    """A GPU's primary context, which torch uses too. It is current only inside `attached`."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, device = index, ask(self.cuDeviceGet, c_int, index)
        self._handle = ask(self.cuDevicePrimaryCtxRetain, c_void_p, device)
        self._set_current = self.unchecked["cuCtxSetCurrent"]

    def attached(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` in this context, and then gives the thread its own back."""
        self.cuCtxGetCurrent(former := c_void_p())
        try:
            self.cuCtxSetCurrent(self._handle)
            return function(*arguments)
        finally:
            self._set_current(former)

    def release_with(self, owner: object, calls: Iterable[DeferredCall]) -> None:
        """`when_gone`, in this context. The calls must not raise."""
        former, set_current = c_void_p(), self._set_current
        entering = (self.unchecked["cuCtxGetCurrent"], former), (set_current, self._handle)
        when_gone(owner, [*entering, *calls, (set_current, former)])

    def free_memory(self) -> int:
        return self.attached(ask, self.cuMemGetInfo, c_size_t, c_size_t())
