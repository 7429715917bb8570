"""Runs one compiled half on torch's tensors. This is the path of every call, so it does little."""

import ctypes
import math
import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from firebrick.export.dtypes import as_numpy, numpy_dtype
from firebrick.export.torch_compat import owns_storage, rest_worker_threads
from firebrick.runtime import sizes
from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.manifest import ALIGNMENT, ARENA, GRADIENT, STATE, Table
from firebrick.runtime.system.detect import MAX_THREADS
from firebrick.runtime.system.iree import DeferredCall, Executor, import_buffer
from firebrick.runtime.system.platform import OS
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.tools.backend.blocks import MANY_BLOCKS, Block, Pool
from firebrick.tools.backend.building import FRAME, LEAST_OWN_BYTES, Built
from firebrick.tools.backend.interface import Order
from firebrick.tools.backend.tracing import Port

# Torch would wake its threads to copy more elements than this.
_MOST_COPIED_BY_TORCH = 1 << 15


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


class _Views(NamedTuple):
    """An arena in a call with some sizes."""

    small_inputs: list[tuple[int, Tensor]]
    large_inputs: list[tuple[int, np.ndarray]]
    small_results: list[Tensor]
    large_results: list[_Layout]
    sizes: np.ndarray | None
    flags: memoryview
    threaded: frozenset[str]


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
        self._small = described["small"]
        self._large = {
            number: Pool(sizes.bound(size), kept_results, is_sparse=sizes.is_free(size))
            for number, size in ((n, each.byte_size) for n, each in self._results.items())
            if number not in described["small"]
        }
        self._places = [(ARENA, 0), (STATE, FRAME), *((STATE, n) for n in described["bound"])]
        self._places += [(GRADIENT, number) for number in self._large]
        self._unmoved = Recent()  # the addresses of weights that have to stay where they are
        self._lock, self._process = threading.Lock(), (0, 0)

    def run(
        self, inputs: Any, table: Table, frame: Tensor | None = None, saves: bool = False
    ) -> tuple[dict[int, Tensor], Tensor | None]:
        """Returns the results, and with `saves`, the frame that its backward half takes."""
        with self._lock:
            if self._process != (os.getpid(), torch.get_num_threads()):
                self._start()
            arena = self._arenas.take()
            views = arena.views.get(table) or self._views(arena, table)
            for number, view in views.small_inputs:
                tensor = inputs[number]
                view.copy_(tensor.detach() if tensor.requires_grad else tensor)
            for number, array in views.large_inputs:
                array[...] = as_numpy(inputs[number])
            if views.sizes is not None:
                views.sizes[:] = table
            if frame is not None and frame.data_ptr() % ALIGNMENT:  # a hook has moved it
                frame = frame.clone()
            places = [views.threaded, arena.address, 0 if frame is None else frame.data_ptr()]
            copies, blocks = [], []
            for number, strides in self._bound:
                address = (tensor := inputs[number]).data_ptr()
                if not address or address % ALIGNMENT or tensor.stride() != strides:
                    if address % ALIGNMENT and address not in self._unmoved:
                        self._align(tensor)
                    copies.append(_dense(tensor, self._inputs[number].order))
                    address = copies[-1].data_ptr()
                places.append(address)
            for pool in self._large.values():
                blocks.append(block := pool.take())
                places.append(block.address)
            calls = self._calls.get(key := tuple(places)) or self._bind(key)
            if views.threaded:
                rest_worker_threads()  # they would take the pool's cores
                OS.deferring_to_workers(run_uninterrupted, calls)
            else:
                for invoke, function, arguments, returned in calls:
                    invoke(function, arguments, returned)
            if any(views.flags):
                raise FailedCheckError
            results = dict(zip(self._small, map(Tensor.clone, views.small_results), strict=True))
            for number, block, layout in zip(self._large, blocks, views.large_results, strict=True):
                tensor = block.lend(layout.over(block.data))
                # Whoever kept a small tensor would keep a far larger block.
                results[number] = tensor if tensor.nbytes >= LEAST_OWN_BYTES else tensor.clone()
            for number, dtype in self._widened:
                results[number] = results[number].to(dtype)
            return results, arena.lend(arena.data[:]) if saves else None

    @torch.inference_mode(False)
    def _align(self, tensor: Tensor) -> None:
        """Moves a weight out of a checkpoint's map, where safetensors leaves it at any address.

        Nothing can tell, as long as no other tensor views it.
        """
        is_own = isinstance(tensor, torch.nn.Parameter) and owns_storage(tensor)
        if is_own and not tensor.is_inference() and OS.is_private_file_map(tensor.data_ptr()):
            tensor.data = tensor.detach().clone()
        else:
            self._unmoved.keep(tensor.data_ptr(), None)

    def _start(self) -> None:
        """Threads do not survive a fork, and their number follows torch's."""
        described, schedule, threads = self.description, self._schedule, torch.get_num_threads()
        threaded, gains = described["threaded"], described["gains"]
        self._executor = Executor(self._code, min(threads, MAX_THREADS), threaded, gains)
        self._arenas = Pool(schedule["scratch_size"], MANY_BLOCKS, is_sparse="sizes" in schedule)
        self._calls, self._buffers, self._process = Recent(), Recent(), (os.getpid(), threads)

    @torch.inference_mode(False)
    def _views(self, arena: Block, table: Table) -> _Views:
        schedule, data = self._schedule, arena.data
        copied = zip(self.description["copied"], schedule["inputs"], strict=True)
        inputs = [(n, self._inputs[n].at(table).over(data, offset)) for n, offset in copied]
        small = zip(self._small, schedule["outputs"], strict=False)
        views = _Views(
            [(n, torch.from_numpy(x)) for n, x in inputs if x.size <= _MOST_COPIED_BY_TORCH],
            [(n, x) for n, x in inputs if x.size > _MOST_COPIED_BY_TORCH],
            [torch.from_numpy(self._results[n].at(table).over(data, at)) for n, at in small],
            [self._results[number].at(table) for number in self._large],
            np.ndarray(len(table), np.int64, data, schedule["sizes"]) if table else None,
            data[schedule["flags"] :][: self.description["checks"]].data,
            self._executor.threaded((each["function"] for each in schedule["segments"]), table),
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
