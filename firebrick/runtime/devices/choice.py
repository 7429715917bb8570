"""Turns a device's name into a device, with the module of the brick that runs on it."""

import math
import re

import numpy as np

from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.devices.gpu.device import GpuDevice
from firebrick.runtime.errors import InputError
from firebrick.runtime.format.brick import Brick, module_name
from firebrick.runtime.manifest import CPU, CUDA, EMULATED
from firebrick.runtime.system.detect import best_module, gpu_count


def choose_device(
    brick: Brick, device: str, local_rank: int = 0, local_ranks: int = 1, *, control_bytes: int = 0
) -> tuple[CpuDevice, int]:
    """Returns the device, and the number of ranks that share its memory.

    This process is number `local_rank` of the `local_ranks` on its machine. Unless `device` names
    one GPU, those ranks are dealt out over all of them. `control_bytes` is the size of the brick's
    largest control block.
    """
    if not (match := re.fullmatch(rf"{CPU}|{EMULATED}|{CUDA}(?::([0-9]+))?", str(device))):
        raise InputError(
            f"device is {device!r}; choose {CPU!r}, {CUDA!r}, a GPU such as 'cuda:1', "
            f"or {EMULATED!r}."
        )
    kind, gpu, sharers = match[0].partition(":")[0], int(match[1] or 0), 1
    if local_ranks > 1:
        gpus = max(1, gpu_count()) if kind == CUDA else 1
        gpu = gpu if match[1] else local_rank % gpus
        sharers = math.ceil(local_ranks / gpus)
    module = best_module(brick.manifest["modules"], kind, gpu)
    stored = brick.attachments[module_name(module["target"])]
    code = np.empty(stored.size, np.uint8)
    stored.read(0, code)
    if kind == CPU:
        return CpuDevice(module, code), sharers
    return GpuDevice(module, code, gpu if kind == CUDA else None, control_bytes), sharers
