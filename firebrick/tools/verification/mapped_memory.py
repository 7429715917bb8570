"""Memory in temporary files, for the many copies of the weights that a large check goes through.

They are ordinary arrays and tensors, so the check itself is the same: the user's own model runs,
and so does the brick on its top rung. But only the part that is in use is resident. The rest is in
the system's file cache, which goes to disk if memory is short.
"""

import mmap
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from firebrick.export.tensors.deferred import Values, trim_heap
from firebrick.export.tensors.lazy import plain_torch
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.system.platform import OS

# Anything smaller stays in ordinary memory.
LEAST_BYTES = 256 << 10
_INTERVAL = 0.005  # seconds between two readings of the resident size


class MappedMemory:
    def __init__(self, allowance: int) -> None:
        """`allowance` is how far the process may grow before mapped pages are given back."""
        self._allowance, self._lock = allowance, threading.Lock()
        # A file is deleted, mostly before it has reached the disk, when its last array dies.
        self._maps = WeakValueDictionary[int, mmap.mmap]()  # by address
        self._filling: mmap.mmap | None = None
        self._used = 0

    def zeros(self, size: int) -> Memory:
        """Ordinary memory if the size is small, or the disk is full."""
        if size >= LEAST_BYTES:
            with self._lock, suppress(OSError):
                if self._filling is None or self._used + size > len(self._filling):
                    self._filling, self._used = self._new_map(size), 0
                start = self._used
                self._used += size + -size % mmap.PAGESIZE
                return Memory(self._filling, start, size)
        return Memory.zeros(size)

    def holds(self, address: int) -> bool:
        with self._lock:
            return any(0 <= address - start < len(each) for start, each in self._maps.items())

    def sweep_until(self, stop: threading.Event) -> None:
        """Drops the maps' pages whenever the process is too large. They return when touched."""
        process = psutil.Process()
        least = process.memory_info().rss
        ceiling = least + self._allowance
        while not stop.wait(_INTERVAL):
            least = min(least, size := process.memory_info().rss)
            # Eager's own tensors can be over the ceiling, and then a sweep frees little.
            if size > max(ceiling, least + self._allowance // 16):
                self._sweep()
                least = process.memory_info().rss

    def _sweep(self) -> None:
        with self._lock:
            for pages in self._maps.values():
                pages.madvise(mmap.MADV_DONTNEED)  # a shared map keeps its contents

    def _new_map(self, size: int) -> mmap.mmap:
        # Each map holds a file descriptor, so their number must not grow with the model.
        size = max(size, self._allowance // 8)
        with tempfile.TemporaryFile(dir=OS.folder_on_disk()) as file:
            OS.reserve(file.fileno(), 0, size)  # or a write to a full disk would end the process
            pages = mmap.mmap(file.fileno(), size)
        with suppress(OSError, AttributeError):  # fewer faults, where the file system allows it
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._maps[np.frombuffer(pages, np.uint8).ctypes.data] = pages
        return pages


_ACTIVE = ContextVar[MappedMemory | None]("mapped_memory", default=None)
active = _ACTIVE.get


@contextmanager
def mapping(allowance: int) -> Iterator[None]:
    """Within this, the functions below use mapped memory. Outside, they use ordinary memory."""
    memory, stop = MappedMemory(allowance), threading.Event()
    sweeper = threading.Thread(target=memory.sweep_until, args=[stop], daemon=True)
    sweeper.start()
    token = _ACTIVE.set(memory)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
        stop.set()
        sweeper.join()


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or tensor.dtype
    size = tensor.numel() * dtype.itemsize
    if not (memory := active()) or size < LEAST_BYTES:
        return torch.empty_like(tensor, dtype=dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return torch.from_numpy(memory.zeros(size).data).view(dtype).as_strided(tensor.shape, strides)


def kept(values: Values) -> Values:
    """The values, or a mapped copy of them."""
    memory = active()
    if not memory or not isinstance(values, np.ndarray) or values.nbytes < LEAST_BYTES:
        return values
    copy = memory.zeros(values.nbytes).data.view(values.dtype).reshape(values.shape)
    np.copyto(copy, values)
    return copy


def give_back_heap() -> None:
    """Call it once large tensors have been freed."""
    if active():
        trim_heap()


def saving_activations() -> AbstractContextManager[Any]:
    """Within this, autograd keeps mapped copies of what it saves for the backward pass."""
    if not (memory := active()):
        return nullcontext()

    def pack(tensor: Tensor) -> Tensor:
        with plain_torch():
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
            if not is_plain or tensor.nbytes < LEAST_BYTES or 0 in tensor.stride():
                return tensor.detach()
            if not tensor.data_ptr() or memory.holds(tensor.data_ptr()):
                return tensor.detach()
            return empty_like(tensor).copy_(tensor.detach())

    return saved_tensors_hooks(pack, lambda tensor: tensor)
