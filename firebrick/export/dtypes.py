"""The dtypes that a brick can hold."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float32 float64 complex64"
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_TO_NUMPY |= {torch.bfloat16: _BFLOAT16, torch.float16: np.dtype(np.float16)}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _TO_NUMPY:
        raise NotImplementedError(unsupported(dtype))
    return _TO_NUMPY[dtype]


def unsupported(dtype: torch.dtype) -> str:
    return f"{dtype} is not supported; use {'complex64' if dtype.is_complex else 'float32'}"


def as_reals(shape: Sequence[int], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype that kernels see. A complex tensor gains a last axis of size 2."""
    return ((*shape, 2), np.finfo(dtype).dtype) if dtype.kind == "c" else (tuple(shape), dtype)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor as an array, which shares a CPU tensor's memory. Its dtype must suit a brick."""
    numpy_dtype(tensor.dtype)
    return as_numpy(tensor)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Like `to_numpy`, but also for dtypes that a brick cannot hold."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(_BFLOAT16)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
