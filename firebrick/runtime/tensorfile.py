"""The safetensors container. The library cannot align entries or tell where one lies in a map."""

import json
import math
import mmap
import os
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from firebrick.runtime.errors import BrickError
from firebrick.runtime.files import PathLike, replacing
from firebrick.runtime.manifest import aligned

MAX_HEADER_SIZE = 100_000_000  # the safetensors library's own limit

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def write_tensors(
    path: PathLike, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    """Write the tensors back to back, in order, from an aligned start."""
    header: dict[str, object] = {"__metadata__": dict(metadata or {})}
    offset = 0
    for name, array in tensors.items():
        extent = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": extent}
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(aligned(8 + len(text)) - 8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in tensors.values():
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class TensorFile:
    """A safetensors file, mapped read-only."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        self.tensors: dict[str, np.ndarray] = {}
        self.offsets: dict[str, int] = {}
        with open(path, "rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            if file.read(1) != b"{" or header_size > MAX_HEADER_SIZE:
                raise BrickError(f"{self.path} is not a brick or any other safetensors file.")
            self.map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.bytes = np.frombuffer(self.map, np.uint8)
        start = 8 + header_size
        self._require_size(start)
        try:
            header = json.loads(self.map[8:start])
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            for name, entry in header.items():
                self._add(name, entry, start)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self.damaged(f"its header cannot be read ({error!r})") from error

    def damaged(self, cause: str) -> BrickError:
        return BrickError(f"{self.path} is damaged: {cause}. Copy it again, or rebuild it.")

    def _add(self, name: str, entry: dict, start: int) -> None:
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        first, last = entry["data_offsets"]
        if first < 0 or last - first != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{name} has shape {shape} but bytes {first} to {last}")
        self._require_size(start + last)
        self.offsets[name] = start + first
        self.tensors[name] = self.bytes[start + first : start + last].view(dtype).reshape(shape)

    def _require_size(self, size: int) -> None:
        if size > len(self.map):
            raise self.damaged(f"it is truncated to {len(self.map)} bytes, of at least {size}")
