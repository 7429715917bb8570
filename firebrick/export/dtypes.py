"""The dtypes that a brick can hold."""

import numpy as np
import torch

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float32 float64"
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _TO_NUMPY:
        raise NotImplementedError(f"{dtype} is not supported; use float32")
    return _TO_NUMPY[dtype]


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares a CPU tensor's memory."""
    numpy_dtype(tensor.dtype)
    return tensor.numpy(force=True)
