"""The modules that this machine can run, and the memory and cores that it has for them."""

import bisect
import contextlib
import sys

import psutil
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from firebrick.runtime.errors import BrickError, DeviceError
from firebrick.runtime.manifest import CPU, CUDA, Module
from firebrick.runtime.system import cuda
from firebrick.runtime.system.platform import OS

MAX_THREADS = 64


def available_memory() -> int:
    """The bytes that the machine has free, within the limits of this process's container."""
    return min([psutil.virtual_memory().available, *OS.memory_quotas()])


def allocatable(most: int) -> int:
    """The largest allocation up to `most` that succeeds now. No page of it is touched."""
    most = min(most, sys.maxsize)
    if most <= 0 or _can_allocate(most):
        return max(0, most)
    return bisect.bisect_left(range(1, most + 1), True, key=lambda size: not _can_allocate(size))


def _can_allocate(size: int) -> bool:
    with contextlib.suppress(MemoryError, OSError), OS.map_zeros(size):
        return True
    return False


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota.

    More threads would spend the quota early in each period, and then all be stopped.
    """
    return min([len(OS.cores()), *OS.core_quotas()])


def default_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


def gpu_count() -> int:
    """The number of GPUs that this process may use. If CUDA cannot start, that is 0."""
    with contextlib.suppress(DeviceError):
        return len(cuda.capabilities())
    return 0


def missing_features(module: Module, gpu: int = 0) -> list[str]:
    """What the module needs and this machine lacks, in numpy's names where it has them."""
    if module["device"] == CUDA:
        try:
            gpus = cuda.capabilities()
        except DeviceError as error:
            return [f"an NVIDIA GPU ({error})"]
        if gpu >= len(gpus):
            return [f"an NVIDIA GPU number {gpu} (this process sees {len(gpus)}, from number 0)"]
        found, wanted = gpus[gpu], int(module["features"][0].removeprefix("sm_"))
        return [f"compute capability {wanted / 10}, not {found / 10}"] * (found < wanted)
    if OS.machine() != module["machine"]:
        return [f"an {module['machine']} processor"]
    return [x for x in module["features"] if not (__cpu_features__.get(x) or OS.offers(x))]


def best_module(modules: list[Module], device: str = CPU, gpu: int = 0) -> Module:
    """Of the device's modules that this machine can run, the one that uses the most features.

    Raises BrickError if there is none, since running any other could end the process with SIGILL.
    """

    def lacks(module: Module) -> list[str]:
        is_other = module["device"] != device
        return [f'device="{module["device"]}"'] if is_other else missing_features(module, gpu)

    if not (runnable := [module for module in modules if not lacks(module)]):
        needs = "; ".join(f"{each['target']} needs {', '.join(lacks(each))}" for each in modules)
        raise BrickError(
            f"This machine can run none of the brick's targets on {device}: {needs}. To compile it "
            f"anew, and keep its state: firebrick build OLD -o NEW --target {device}"
        )
    return max(runnable, key=lambda module: (len(module["features"]), module["features"]))


def runnable_devices(modules: list[Module]) -> list[str]:
    """The devices that have a module which this machine can run, with the CPU first."""
    return sorted({module["device"] for module in modules if not missing_features(module)})


def default_device(modules: list[Module]) -> str:
    return next(iter(runnable_devices(modules)), modules[0]["device"])
