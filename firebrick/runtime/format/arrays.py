"""Callers' arrays, in whatever form they come, as numpy arrays of the dtype that was built."""

from typing import Any

import ml_dtypes
import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.format.container import widened


def as_array(value: Any, name: str) -> np.ndarray:
    """Convert a numpy array, anything with DLPack, a number or a nested list."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{name} has masked elements; fill them first.")
    try:
        if hasattr(value, "resolve_neg"):
            # torch exports neither tensors that need gradients nor lazily negated ones.
            value = value.detach().resolve_conj().resolve_neg()
            is_low_precision = str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
            value = value.float() if is_low_precision else value
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array on the CPU: {error}") from error
    if (array := widened(array)).dtype.kind not in "biufc":
        found = f"an array of {array.dtype}" if array.ndim else repr(value)
        raise InputError(f"{name} must be an array of numbers; got {found}.")
    return array


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or dtype == ml_dtypes.bfloat16


def cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Convert to `dtype`. Floats may be rounded; any other change of value raises InputError."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise InputError(f"{name} is {array.dtype}; this brick takes {dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    changed = np.isinf(converted) & np.isfinite(array) if is_inexact(dtype) else converted != array
    if changed.any():
        raise InputError(f"{name} holds {array[changed].flat[0]}, which does not fit its {dtype}.")
    return converted
