"""Callers' arrays, in whatever form they come, as numpy arrays of the dtype that was built."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.format.container import widened

DLPACK_CPU, DLPACK_CUDA = 1, 2
_DLPACK_MANAGED = 13  # CUDA's memory that the host can read too


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that an array is on, if it is on one. Where it does not say, 0."""
    if not hasattr(value, "__dlpack_device__"):
        return 0 if hasattr(value, "__cuda_array_interface__") else None
    with suppress(BufferError, RuntimeError, TypeError, ValueError):
        kind, number = value.__dlpack_device__()
        return number if kind in (DLPACK_CUDA, _DLPACK_MANAGED) else None
    return None


def materialised(value: Any) -> Any:
    """torch exports neither tensors that need gradients nor lazily negated ones."""
    return value.detach().resolve_conj().resolve_neg() if hasattr(value, "resolve_neg") else value


def placed_like(results: Sequence[np.ndarray], inputs: Iterable[Any]) -> Sequence[Any]:
    """Arrays that were put together on the host. If an input is on a GPU, they go there too."""
    there = next((each for each in inputs if not isinstance(each, np.ndarray)), None)
    return results if there is None else list(map(there.beside, results))


def as_array(value: Any, name: str) -> np.ndarray:
    """Convert a numpy array, anything with DLPack, a number or a nested list."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{name} has masked elements; fill them first.")
    try:
        if hasattr(value, "resolve_neg"):
            value = materialised(value)
            is_low_precision = str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
            value = value.float() if is_low_precision else value
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        _refuse_gpu(value, name)
        raise InputError(f"{name} cannot be read as an array on the CPU: {error}") from error
    if (array := widened(array)).dtype.kind not in "biufc":
        _refuse_gpu(value, name)
        found = f"an array of {array.dtype}" if array.ndim else repr(value)
        raise InputError(f"{name} must be an array of numbers; got {found}.")
    return array


def _refuse_gpu(value: Any, name: str) -> None:
    if gpu_of(value) is not None:
        raise InputError(
            f"{name} is on a GPU, and here it must be on the host. Copy it there, as with .cpu(). "
            'Only calls of a model on "cuda" read it where it is, unless the brick is of format 1.'
        )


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
