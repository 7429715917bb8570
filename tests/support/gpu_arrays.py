"""Another library on the GPU, as small as can be. It has its own stream and its own DLPack."""

import ctypes
import struct
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

import numpy as np

from tests.support import cuda

_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}
_TENSOR = struct.Struct("QiiiBBHPPQPP")  # DLManagedTensor
_DELETER = ctypes.PYFUNCTYPE(None, c_void_p)


def _api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_capsule = _api("PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
_pointer_in = _api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)
_rename = _api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_NAME, _USED = b"dltensor", b"used_dltensor"


def call(function, *arguments):
    assert getattr(cuda.install(), function)(*arguments) == 0, function


def current_context():
    call("cuCtxGetCurrent", byref(context := c_void_p()))
    return context.value


class Gpu:
    """Inside `with`, its context is current."""

    def __init__(self, index):
        self.index, self.context, self.stream = index, c_void_p(), c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", byref(self.context), index)
        with self:
            call("cuStreamCreate", byref(self.stream), 1)

    def __enter__(self):
        call("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *error):
        call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def pinned(self, size):
        with self:
            call("cuMemHostAlloc", byref(host := c_void_p()), c_size_t(size + 1), 0)
        return np.frombuffer((ctypes.c_char * size).from_address(host.value), np.uint8)

    def clear(self, address, size):
        with self:
            call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), self.stream)
            call("cuStreamSynchronize", self.stream)

    def reading(self, address, size):
        """Queues a copy to the host, which the stand-in delays. Returns a function that waits."""
        host = self.pinned(size)
        with self:
            arguments = c_void_p(host.ctypes.data), c_uint64(address), c_size_t(size), self.stream
            call("cuMemcpyDtoHAsync_v2", *arguments)

        def finished():
            with self:
                call("cuStreamSynchronize", self.stream)
            return host

        return finished


gpu = cache(Gpu)


class Described:
    """An array's copy on a GPU, `skip` bytes into an allocation. Its upload is still in a queue."""

    def __init__(self, array, index=0, skip=0):
        self.array, self.gpu = array, gpu(index)
        first, stop = np.lib.array_utils.byte_bounds(array)
        self._host = host = self.gpu.pinned(stop - first)
        host[:] = np.frombuffer(ctypes.string_at(first, stop - first), np.uint8)
        with self.gpu:
            call("cuMemAlloc_v2", byref(memory := c_uint64()), c_size_t(max(skip + host.size, 1)))
            self.start, source = memory.value + skip, c_void_p(host.ctypes.data)
            arguments = c_uint64(self.start), source, c_size_t(host.size), self.gpu.stream
            call("cuMemcpyHtoDAsync_v2", *arguments)
        self.address = self.start + array.ctypes.data - first

    @property
    def __cuda_array_interface__(self):
        own = {"data": (self.address, True), "stream": self.gpu.stream.value}
        return self.array.__array_interface__ | own

    def is_unchanged(self):
        return np.array_equal(self.gpu.reading(self.start, self._host.size)(), self._host)


class Given(Described):
    def __dlpack_device__(self):
        return 2, self.gpu.index

    def __dlpack__(self, stream):
        with self.gpu:
            call("cuEventCreate", byref(event := c_void_p()), 2)
            call("cuEventRecord", event, self.gpu.stream)
            call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            call("cuEventDestroy_v2", event)
        array = self.array
        numbers = np.array([array.shape, [n // array.itemsize for n in array.strides]], np.int64)
        kind = array.ndim, _CODES[array.dtype.kind], 8 * array.itemsize, 1
        axes = [each.ctypes.data for each in numbers]
        fields = self.start, *self.__dlpack_device__(), *kind, *axes, self.address - self.start
        self._kept = numbers, ctypes.create_string_buffer(_TENSOR.pack(*fields, 0, 0))
        return _new_capsule(self._kept[1], _NAME, None)


class Taken:
    """A consumer's view of a dense array. It holds the memory until `release`."""

    def __init__(self, producer):
        self._gpu = gpu(producer.__dlpack_device__()[1])
        capsule = producer.__dlpack__(stream=self._gpu.stream.value, max_version=(1, 0))
        self._managed = _pointer_in(capsule, _NAME)
        _rename(capsule, _USED)
        fields = _TENSOR.unpack(ctypes.string_at(self._managed, _TENSOR.size))
        data, *device, rank, code, bits, _, shape, _, offset, _, self._deleter = fields
        assert tuple(device) == producer.__dlpack_device__()
        self.shape = struct.unpack(f"{rank}q", ctypes.string_at(shape, 8 * rank))
        self.dtype = np.dtype(f"{next(k for k, n in _CODES.items() if n == code)}{bits // 8}")
        self.address = data + offset

    def reading(self):
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        finished = self._gpu.reading(self.address, size)
        return lambda: finished().view(self.dtype).reshape(self.shape)

    def release(self):
        _DELETER(self._deleter)(self._managed)
