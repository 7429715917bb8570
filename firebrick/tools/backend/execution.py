"""Runs one compiled half on torch's tensors. This is the path of every call, so it does little."""

import ctypes
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from firebrick.export.dtypes import as_numpy, numpy_dtype
from firebrick.export.torch_compat import rest_worker_threads
from firebrick.runtime import sizes
from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import ALIGNMENT, ARENA, GRADIENT, STATE, Table
from firebrick.runtime.system.detect import MAX_THREADS
from firebrick.runtime.system.iree import DeferredCall, Executor, import_buffer
from firebrick.runtime.system.platform import OS
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.tools.backend.building import FRAME, LEAST_OWN_BYTES, Built
from firebrick.tools.backend.interface import Order
from firebrick.tools.backend.tracing import Port

# A graph that every layer of a model shares has a frame and gradients alive for each layer.
MANY_BLOCKS, FEW_BLOCKS = 64, 4


class FailedCheckError(Exception):
    """Compiled code has met data that torch would reject, such as an index that is out of range."""


class _Layout(NamedTuple):
    """A dense array in one call, as numpy's constructor takes it."""

    shape: list[int]
    dtype: np.dtype
    strides: list[int]

    def over(self, data: np.ndarray, offset: int = 0) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, data, offset, self.strides)


class _Type:
    """A port without its graph. `dtype` is torch's, and the code holds a 16-bit one as float32."""

    def __init__(self, port: Port) -> None:
        self.shape, self.order, self.dtype = port.shape, port.order, port.dtype
        self.stored = numpy_dtype(port.node.meta["val"].dtype)
        self.is_widened = port.node.meta["val"].dtype != port.dtype
        self.byte_size = math.prod(self.shape) * self.stored.itemsize

    def at(self, table: Table) -> _Layout:
        shape = [sizes.evaluate(size, table) for size in self.shape]
        strides, step = [0] * len(shape), self.stored.itemsize
        for axis in reversed(self.order):
            strides[axis], step = step, step * max(shape[axis], 1)
        return _Layout(shape, self.stored, strides)


class _Block:
    def __init__(self, size: int, *, is_sparse: bool) -> None:
        """A sparse one is planned for larger calls than most, so it takes small pages."""
        allocate = OS.reserve_addresses if is_sparse else OS.allocate
        self.data = Memory(*allocate(size), size).data
        self.address: int = self.data.ctypes.data
        self.views = Recent()  # of an arena, by the table of sizes


class _Pool:
    """Blocks that come back when their tensor dies. New memory would fault on every page."""

    def __init__(self, size: int, kept: int, *, is_sparse: bool) -> None:
        self._size, self._is_sparse = max(size, ALIGNMENT), is_sparse
        self.free: deque[_Block] = deque(maxlen=kept)

    def take(self) -> _Block:
        return self.free.pop() if self.free else _Block(self._size, is_sparse=self._is_sparse)

    def lend(self, block: _Block, array: np.ndarray) -> Tensor:
        """`array` is a new view of the block. The tensor's storage is all that then holds it."""
        weakref.finalize(array, self.free.append, block).atexit = False
        return torch.from_numpy(array)


class _Views(NamedTuple):
    inputs: list[tuple[int, np.ndarray]]
    small: list[tuple[int, np.ndarray]]
    large: list[_Layout]
    sizes: np.ndarray | None
    flags: memoryview


class Runner:
    """`inputs` and `results` are by the numbers that the description uses."""

    def __init__(
        self,
        built: Built,
        inputs: Mapping[int, Port],
        results: Mapping[int, Port],
        kept_results: int,
    ) -> None:
        self.description = described = built.description
        self._code, self._schedule = np.frombuffer(built.code, np.uint8), described["schedule"]
        self._inputs = {n: _Type(inputs[n]) for n in (*described["copied"], *described["bound"])}
        self._results = {number: _Type(results[number]) for number in described["results"]}
        self._widened = [(n, each.dtype) for n, each in self._results.items() if each.is_widened]
        self._bound = []
        for number in described["bound"]:
            layout = self._inputs[number].at(())
            strides = tuple(stride // layout.dtype.itemsize for stride in layout.strides)
            self._bound.append((number, strides))
        is_free = "sizes" in self._schedule
        self._arenas = _Pool(self._schedule["scratch_size"], MANY_BLOCKS, is_sparse=is_free)
        self._large = {
            number: _Pool(sizes.bound(size), kept_results, is_sparse=sizes.is_free(size))
            for number, size in ((n, each.byte_size) for n, each in self._results.items())
            if number not in described["small"]
        }
        self._places = [(ARENA, 0), (STATE, FRAME), *((STATE, n) for n in described["bound"])]
        self._places += [(GRADIENT, number) for number in self._large]
        self._functions = {segment["function"] for segment in self._schedule["segments"]}
        self._lock, self._process = threading.Lock(), (0, 0)

    def run(
        self, inputs: Any, table: Table, frame: Tensor | None = None, *, saves: bool = False
    ) -> tuple[dict[int, Tensor], Tensor | None]:
        """Returns the results, and with `saves`, the frame that its backward half takes."""
        with self._lock:
            if (process := (os.getpid(), torch.get_num_threads())) != self._process:
                self._start(process)
            arena = self._arenas.take()
            views = arena.views.get(table) or self._views(arena, table)
            for number, view in views.inputs:
                view[...] = as_numpy(inputs[number])
            if views.sizes is not None:
                views.sizes[:] = table
            if frame is not None and frame.data_ptr() % ALIGNMENT:  # a hook has moved it
                frame = frame.clone()
            addresses, copies = [arena.address, 0 if frame is None else frame.data_ptr()], []
            for number, strides in self._bound:
                address = (tensor := inputs[number]).data_ptr()
                if not address or address % ALIGNMENT or tensor.stride() != strides:
                    copies.append(_dense(tensor, self._inputs[number].order))
                    address = copies[-1].data_ptr()
                addresses.append(address)
            blocks = [pool.take() for pool in self._large.values()]
            addresses += [block.address for block in blocks]
            threaded = self._threaded.get(table)
            key = self._choose_threaded(table) if threaded is None else threaded, *addresses
            calls = self._calls.get(key) or self._bind(key)
            if key[0]:
                rest_worker_threads()  # they would take the pool's cores
                OS.deferring_to_workers(run_uninterrupted, calls)
            else:
                run_uninterrupted(calls)
            if any(views.flags):
                raise FailedCheckError
            results = self._collected(views, blocks)
            if saves:
                return results, self._arenas.lend(arena, arena.data[:])
            self._arenas.free.append(arena)
            return results, None

    def _collected(self, views: _Views, blocks: Sequence[_Block]) -> dict[int, Tensor]:
        results = {number: torch.from_numpy(view.copy("K")) for number, view in views.small}
        for (number, pool), block, layout in zip(
            self._large.items(), blocks, views.large, strict=True
        ):
            array = layout.over(block.data)
            if array.nbytes < LEAST_OWN_BYTES:  # whoever kept it would keep a far larger block
                results[number] = torch.from_numpy(array.copy("K"))
                pool.free.append(block)
            else:
                results[number] = pool.lend(block, array)
        for number, dtype in self._widened:
            results[number] = results[number].to(dtype)
        return results

    def _start(self, process: tuple[int, int]) -> None:
        """Threads do not survive a fork, and their number follows torch's."""
        threads, described = min(process[1], MAX_THREADS), self.description
        self._executor = Executor(self._code, threads, described["threaded"], described["gains"])
        self._threaded, self._calls, self._buffers = Recent(), Recent(), Recent()
        self._process = process

    def _choose_threaded(self, table: Table) -> frozenset[str]:
        self._threaded.keep(table, threaded := self._executor.threaded(self._functions, table))
        return threaded

    def _views(self, arena: _Block, table: Table) -> _Views:
        schedule, described, data = self._schedule, self.description, arena.data
        inputs = zip(described["copied"], schedule["inputs"], strict=True)
        small = zip(described["small"], schedule["outputs"], strict=False)
        views = _Views(
            [(n, self._inputs[n].at(table).over(data, offset)) for n, offset in inputs],
            [(n, self._results[n].at(table).over(data, offset)) for n, offset in small],
            [self._results[number].at(table) for number in self._large],
            np.ndarray(len(table), np.int64, data, schedule["sizes"]) if table else None,
            data[schedule["flags"] :][: described["checks"]].data,
        )
        arena.views.keep(table, views)
        return views

    def _bind(self, key: tuple[Any, ...]) -> list[DeferredCall]:
        """A call holds only addresses, so it stays right for whatever tensors come to lie there."""
        threaded, *addresses = key
        starts, calls = dict(zip(self._places, addresses, strict=True)), []
        for segment in self._schedule["segments"]:
            arguments, function = segment["arguments"], segment["function"]
            buffers = [self._buffer(starts[kind, n] + at, size) for kind, n, at, size in arguments]
            calls.append(self._executor.prepare(function, buffers, function in threaded))
        self._calls.keep(key, calls)
        return calls

    def _buffer(self, address: int, size: int) -> Any:
        if (buffer := self._buffers.get((address, size))) is None:
            data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
            self._buffers.keep((address, size), buffer := import_buffer(data))
        return buffer


def _dense(tensor: Tensor, order: Order) -> Tensor:
    """The tensor, or else a copy, that is aligned and has its axes in this order in memory."""
    stored = tensor.detach().permute(order)
    if not (stored.is_contiguous() and stored.data_ptr() and stored.data_ptr() % ALIGNMENT == 0):
        stored = torch.empty(stored.shape, dtype=stored.dtype).copy_(stored)
    return stored
