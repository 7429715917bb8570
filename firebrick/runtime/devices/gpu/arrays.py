"""Arrays in a GPU's memory, and how they pass to and from other libraries with no copy."""

import ctypes
import math
from ctypes import c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from firebrick.runtime.devices.gpu.driver import Allocation, CudaDriver
from firebrick.runtime.devices.gpu.memory import OnGpu
from firebrick.runtime.errors import DeviceError, InputError
from firebrick.runtime.format.arrays import DLPACK_CPU, DLPACK_CUDA, as_array, gpu_of, materialised
from firebrick.runtime.system.cuda import STICKY

_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}  # DLPack's for numpy's kinds
_BFLOAT = 4
_DTYPES = {(_CODES[x.kind], 8 * x.itemsize): x for x in map(np.dtype, "?bhiqBHIQefdFD")}
_DTYPES[_BFLOAT, 16] = np.dtype(ml_dtypes.bfloat16)
_DEVICE_ORDINAL = 9  # among a pointer's attributes

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @staticmethod
    def inside(capsule: Any) -> "_Tensor":
        """Capsules pass both ways in DLPack's unversioned form, which every library knows."""
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class GpuArray:
    """An array in a GPU's memory, which it keeps allocated.

    `torch.from_dlpack`, and its like in CuPy and JAX, take it with no copy. `numpy.asarray` copies
    it to the host.
    """

    def __init__(
        self,
        driver: CudaDriver,
        owner: Any,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        """`strides` are in bytes. With none, it is dense."""
        self._driver, self.owner, self.address = driver, owner, address
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        dense = tuple([math.prod(shape[n + 1 :]) * dtype.itemsize for n in range(self.ndim)])
        self._strides = dense if strides is None else strides
        self.is_dense = self._strides == dense or all(
            length == 1 or one == other
            for length, one, other in zip(shape, self._strides, dense, strict=True)
        )

    def __repr__(self) -> str:
        return f"GpuArray({self.dtype}{list(self.shape)}, on cuda:{self._driver.context.index})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __getitem__(self, index: Any) -> "GpuArray":
        """A view. It takes only integers and slices."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(type(part) in (int, slice) for part in parts):
            raise TypeError("A GpuArray takes only integers and slices; see torch.from_dlpack.")
        view = self._outline()[*parts, ...]
        return GpuArray(
            self._driver, self.owner, view.ctypes.data, view.shape, self.dtype, view.strides
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An array on a GPU cannot reach the host without a copy.")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        first, stop = np.lib.array_utils.byte_bounds(self._outline())
        data = np.empty(stop - first, np.uint8)
        OnGpu(Allocation(self._driver, first, data.size), 0, data.size).read(0, data)
        array = np.ndarray(self.shape, self.dtype, data, self.address - first, self._strides)
        return np.asarray(array, dtype, order="C")

    def __deepcopy__(self, memo: Any) -> "GpuArray":
        return self.beside(np.asarray(self))

    def item(self) -> Any:
        return np.asarray(self).item()

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._driver.context.index

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A call returns only once its results are written, so no stream has to wait for them."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != DLPACK_CPU or copy is False:
                raise BufferError(f"{self!r} cannot be exported to the device {dl_device}.")
            return np.asarray(self).__dlpack__()
        array = self.__deepcopy__(None) if copy else self
        # numpy's capsule has a native deleter, which is safe on any thread and in any state.
        capsule = array._outline().__dlpack__()
        tensor = _Tensor.inside(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _CODES.get(self.dtype.kind, _BFLOAT)
        return capsule

    def beside(self, array: np.ndarray) -> "GpuArray":
        """A copy of a host's array, on this one's GPU."""
        memory = self._driver.allocate(array.nbytes)
        OnGpu(memory, 0, array.nbytes).write(0, np.ravel(array).view(np.uint8))
        self._driver.run(self._driver.waiting)
        return GpuArray(self._driver, memory, memory.address, array.shape, array.dtype)

    def _outline(self) -> np.ndarray:
        """An array of numpy's with this address and these strides. Reading it would crash."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self._strides,
            "typestr": self.dtype.str if self.dtype.kind in _CODES else "<u2",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


def as_input(driver: CudaDriver, value: Any, name: str) -> Any:
    """A caller's array: as a GpuArray if it is on the GPU, and otherwise as numpy's."""
    if type(value) is np.ndarray or (gpu := gpu_of(value)) is None:
        return as_array(value, name)
    own = driver.context.index
    try:
        if not hasattr(value, "__dlpack__"):
            array, gpu = _described(driver, value)
        elif gpu == own:
            array = value if type(value) is GpuArray else driver.attached(_taken, driver, value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, DeviceError) and error.status in STICKY:
            raise
        raise InputError(f"{name} cannot be read on the GPU: {error}") from error
    if gpu != own:
        raise InputError(f"{name} is on cuda:{gpu}, and the model on cuda:{own}. Move it there.")
    return array


def _taken(driver: CudaDriver, value: Any) -> GpuArray:
    """The producer makes our stream wait for the array. The unused capsule lets go of it."""
    capsule = materialised(value).__dlpack__(stream=driver.stream)
    tensor = _Tensor.inside(capsule)
    dtype, rank = _DTYPES.get((tensor.code, tensor.bits)), tensor.ndim
    if dtype is None or tensor.lanes != 1:
        raise TypeError(f"Firebrick does not take its dtype, {getattr(value, 'dtype', 'unnamed')}.")
    strides = tuple([n * dtype.itemsize for n in tensor.strides[:rank]]) if tensor.strides else None
    shape = tuple(tensor.shape[:rank]) if rank else ()
    return GpuArray(driver, capsule, tensor.data + tensor.byte_offset, shape, dtype, strides)


def _described(driver: CudaDriver, value: Any) -> tuple[GpuArray, int]:
    """An array that has only `__cuda_array_interface__`, and the GPU that it is on."""
    interface, context = value.__cuda_array_interface__, driver.context
    dtype, address = np.dtype(interface["typestr"]), interface["data"][0]
    if interface.get("mask") is not None or dtype not in _DTYPES.values():
        raise TypeError(f"Firebrick takes neither masks nor the dtype {dtype}.")
    strides = interface.get("strides")
    array = GpuArray(
        driver, value, address, tuple(interface["shape"]), dtype, strides and tuple(strides)
    )
    gpu = c_int(context.index)
    if array.size:
        driver.attached(context.cuPointerGetAttribute, ctypes.byref(gpu), _DEVICE_ORDINAL, address)
    if (stream := interface.get("stream")) and gpu.value == context.index:
        driver.follow(stream)
    return array, gpu.value
